//! Reads the text format.

use std::str::FromStr;

use rustc_hash::FxHashMap;
use strum::VariantNames;

use super::words::{Fault, Words};
use super::{Expect, FORMAT_VERSION, Op, PACKED_PAGE, StartSegment, Trace};
use crate::sim::{DeviceSpec, Holder, Refusal};
use crate::{
    AllocId, Block, BlockState, Bytes, Counter, DriverCall, Home, KIB, MemoryStats, Policy, PoolId,
    PoolOptions, Request, Segment, Span, suggest,
};

/// A line that cannot be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {cause}")]
pub struct TraceError {
    /// Counted from 1.
    pub line: u32,
    /// What is wrong with it.
    pub cause: String,
}

impl TraceError {
    /// A cause may quote a line of any length, so a long one loses its middle.
    pub fn new(line: u32, cause: &str) -> TraceError {
        let cause = match cause.len() {
            ..600 => cause.to_owned(),
            length => {
                let (head, tail) =
                    (cause.floor_char_boundary(100), cause.ceil_char_boundary(length - 300));
                format!("{}...{}", &cause[..head], &cause[tail..])
            }
        };
        TraceError { line, cause }
    }
}

const HEADERS: [&str; 17] = [
    "format",
    "policy",
    "contract",
    "capacity",
    "limit",
    "reserve",
    "context",
    "page",
    "addresses",
    "gpu",
    "mps",
    "streams",
    "grants",
    "room",
    "inferred",
    "segment",
    "unmapped",
];

const OPS: [&str; 18] = [
    "alloc",
    "free",
    "use",
    "done",
    "drain",
    "hold",
    "empty_cache",
    "pool",
    "enter",
    "capture",
    "leave",
    "release",
    "refuse",
    "library",
    "process",
    "peer",
    "settings",
    "expect",
];

const CLAIMS: [&str; 13] = [
    "ok",
    "oom",
    "address",
    "offset",
    "size",
    "pool",
    "driver",
    "free",
    "largest_free",
    "process",
    "blocks",
    "layout",
    "stat",
];

impl FromStr for Trace {
    type Err = TraceError;

    fn from_str(text: &str) -> Result<Trace, TraceError> {
        let mut parser = Parser::default();
        (1..).zip(text.lines()).try_for_each(|(number, line)| parser.read(number, line))?;
        Ok(parser.finish())
    }
}

/// Reads a trace a line at a time.
#[derive(Debug, Default)]
pub struct Parser {
    trace: Trace,
    line: u32,
    /// The latest allocation of each name.
    ids: FxHashMap<Box<str>, AllocId>,
    headers_seen: Vec<String>,
}

impl Parser {
    /// Takes the line with this number.
    pub fn read(&mut self, number: u32, line: &str) -> Result<(), TraceError> {
        self.line = number;
        self.statement(Words::new(line)).map_err(|cause| TraceError::new(number, &cause))
    }

    /// The trace that the lines make.
    pub fn finish(self) -> Trace {
        self.trace
    }

    fn statement(&mut self, mut words: Words) -> Result<(), Fault> {
        if words.is_empty() {
            return Ok(());
        }
        let first = words.word("a keyword or a name")?;
        if words.eat("=") {
            self.binding(first, &mut words)?;
            return words.end();
        }
        let keyword = first.to_ascii_lowercase();
        if keyword == "expect" {
            let what = expectation(&mut words)?;
            self.trace.expect(what, self.line);
        } else if OPS.contains(&keyword.as_str()) {
            let op = self.op(&keyword, &mut words)?;
            self.trace.push(op, self.line);
        } else if HEADERS.contains(&keyword.as_str()) {
            self.header(keyword, &mut words)?;
        } else {
            let hint = suggest(first, OPS.iter().chain(&HEADERS));
            return Err(format!("unknown keyword `{first}`; {hint}"));
        }
        words.end()
    }

    fn binding(&mut self, name: &str, words: &mut Words) -> Result<(), Fault> {
        let id = self.bind(name);
        if words.eat("block") {
            return self.start_block(Some(id), words);
        }
        words.require("alloc")?;
        self.trace.push(alloc(id, words)?, self.line);
        Ok(())
    }

    fn bind(&mut self, name: &str) -> AllocId {
        let id = self.new_id(name.into());
        self.ids.insert(name.into(), id);
        id
    }

    fn new_id(&mut self, name: Box<str>) -> AllocId {
        self.trace.names.push(name);
        AllocId(self.trace.names.len() as u32 - 1)
    }

    /// A name that was never bound is no error, since its line may have been dropped.
    fn id(&mut self, words: &mut Words) -> Result<AllocId, Fault> {
        let name = words.word("the name of a block")?;
        Ok(self.ids.get(name).copied().unwrap_or_else(|| self.bind(name)))
    }

    fn op(&mut self, keyword: &str, words: &mut Words) -> Result<Op, Fault> {
        Ok(match keyword {
            "alloc" => alloc(self.new_id(format!("_{}", self.line).into()), words)?,
            "free" => Op::Free(self.id(words)?),
            "use" => Op::Use(self.id(words)?, words.stream()?),
            "empty_cache" => Op::EmptyCache((!words.is_empty()).then(|| words.pool()).transpose()?),
            "pool" => {
                let (pool, no_split) = (words.pool()?, words.eat("no_split"));
                let use_on_oom = words.eat("use_on_oom");
                Op::Pool(
                    pool,
                    PoolOptions { no_split: no_split | words.eat("no_split"), use_on_oom },
                )
            }
            "enter" => Op::Enter(words.pool()?),
            "capture" => {
                let pool = words.pool()?;
                Op::Capture(
                    pool,
                    if words.is_empty() { Default::default() } else { words.stream()? },
                )
            }
            "leave" => Op::Leave(words.pool()?),
            "release" => Op::Release(words.pool()?),
            "refuse" => Op::Refuse(refusal(words)?),
            "library" => Op::Claim(Holder::Library, words.size()?),
            "process" => Op::Claim(Holder::Process(words.number("", "a pid")?), words.size()?),
            "peer" => {
                let mapper = words.number("gpu", "a GPU such as gpu0")?;
                words.require("maps")?;
                let owner = words.number("gpu", "a GPU such as gpu1")?;
                Op::Claim(Holder::Peer { owner, mapper }, words.size()?)
            }
            "settings" => {
                let (conf, policy) =
                    (words.rest(), self.trace.setup.policy.clone().unwrap_or_default());
                // A value that only the other settings rule out makes an op that does not apply.
                let alone = |_| Policy::plain(policy.family()).reconfigured(conf);
                policy.reconfigured(conf).or_else(alone).map_err(|error| error.to_string())?;
                Op::Configure(conf.into())
            }
            _ => Op::Stream(keyword.parse().expect("the rest are stream ops"), words.stream()?),
        })
    }

    fn header(&mut self, keyword: String, words: &mut Words) -> Result<(), Fault> {
        if !self.trace.ops.is_empty() {
            return Err(format!("`{keyword}` must come before the first op"));
        }
        let setup = &mut self.trace.setup;
        match keyword.as_str() {
            "segment" => return self.start_segment(words),
            "unmapped" => return self.start_block(None, words),
            "inferred" => {
                self.trace.inferred.push(words.rest().to_owned());
                return Ok(());
            }
            _ if self.headers_seen.contains(&keyword) => {
                return Err(format!("`{keyword}` is given twice"));
            }
            "format" => match words.number("", "a version number")? {
                1..=FORMAT_VERSION => {}
                version => return Err(format!("format {version} needs a newer allocheck")),
            },
            "policy" => setup.policy = Some(words.rest().parse().map_err(|e| format!("{e}"))?),
            "contract" => setup.contract = words.rest().parse()?,
            "capacity" => setup.device.capacity = device_size(words)?,
            "reserve" => setup.device.reserve = device_size(words)?,
            "context" => setup.device.context = device_size(words)?,
            "limit" => setup.limit = Some(words.size()?),
            "page" => match words.size()? {
                page if [PACKED_PAGE.0, 64 * KIB, 2048 * KIB].contains(&page.0) => {
                    setup.device.page = page
                }
                page => return Err(format!("a page is 512, 64KiB or 2MiB, not {page}")),
            },
            "addresses" => setup.device.addresses = words.choice("an order of addresses")?,
            "gpu" => setup.device.gpu = words.number("gpu", "a GPU's index")?,
            "room" => self.trace.room_is_assumed = words.require("assumed").map(|()| true)?,
            "mps" => setup.device.mps = true,
            "streams" => setup.device.idle_streams = words.require("idle").map(|()| true)?,
            _ => setup.device.recorded_grants_only = words.require("recorded").map(|()| true)?,
        }
        self.headers_seen.push(keyword);
        Ok(())
    }

    fn start_segment(&mut self, words: &mut Words) -> Result<(), Fault> {
        let mut segment = segment_head(words)?;
        segment.blocks.push(Block { span: segment.span, state: BlockState::Free });
        self.trace.setup.start.push(StartSegment { segment, live: Vec::new() });
        Ok(())
    }

    /// Cuts a live block, or an unmapped one if there is no id, out of the last segment's free end.
    fn start_block(&mut self, id: Option<AllocId>, words: &mut Words) -> Result<(), Fault> {
        let span = Span::new(words.address()?, words.size()?);
        let start = self.trace.setup.start.last_mut().filter(|_| self.trace.ops.is_empty());
        let start = start.ok_or("a block must follow its `segment`, before the first op")?;
        let blocks = &mut start.segment.blocks;
        let end = blocks.pop_if(|last| last.state == BlockState::Free && last.span.contains(span));
        let end = end.ok_or("a block must lie in its segment, above the blocks before it")?.span;
        let state = if id.is_some() { BlockState::Live } else { BlockState::Unmapped };
        let pieces = [
            Block { span: Span::between(end.address, span.address), state: BlockState::Free },
            Block { span, state },
            Block { span: Span::between(span.end(), end.end()), state: BlockState::Free },
        ];
        blocks.extend(pieces.into_iter().filter(|piece| piece.span.size > Bytes::ZERO));
        if let Some(id) = id {
            start.live.push((id, if words.eat("for") { words.size()? } else { span.size }));
        }
        Ok(())
    }
}

fn device_size(words: &mut Words) -> Result<Bytes, Fault> {
    match words.size()? {
        size if size > DeviceSpec::LARGEST => {
            Err(format!("{size} is more than the largest device, {}", DeviceSpec::LARGEST))
        }
        size => Ok(size),
    }
}

fn alloc(id: AllocId, words: &mut Words) -> Result<Op, Fault> {
    let mut request = Request { size: words.size()?, ..Request::default() };
    let mut pool = PoolId::DEFAULT;
    loop {
        if words.peek() == "@" {
            request.stream = words.stream()?;
        } else if words.eat("in") {
            pool = words.pool()?;
        } else if words.eat("align") {
            let alignment = u32::try_from(words.size()?.0).ok().filter(|n| n.is_power_of_two());
            request.alignment = alignment.ok_or("an alignment is a power of two, 2GiB at most")?;
        } else {
            return Ok(Op::Alloc { id, request, pool });
        }
    }
}

fn refusal(words: &mut Words) -> Result<Refusal, Fault> {
    let mut refusal = Refusal::ONCE;
    while !words.is_empty() {
        if words.eat("times") {
            refusal.times = words.number("", "a count")?;
        } else if words.eat("after") {
            refusal.after = words.number("", "a count")?;
        } else {
            refusal.call = words.choice("a driver call")?;
        }
    }
    Ok(refusal)
}

fn segment_head(words: &mut Words) -> Result<Segment, Fault> {
    let span = Span::new(words.address()?, words.size()?);
    let mut home = Home { kind: words.choice("a kind of pool")?, ..Home::default() };
    if words.peek() == "@" {
        home.stream = words.stream()?;
    }
    if words.eat("in") {
        home.owner = words.pool()?;
    }
    Ok(Segment { span, home, expandable: words.eat("expandable"), blocks: Vec::new() })
}

fn block_list(words: &mut Words) -> Result<Vec<(Bytes, BlockState)>, Fault> {
    words.list(",", |words| Ok((words.size()?, words.choice("a block's state")?)))
}

fn expectation(words: &mut Words) -> Result<Expect, Fault> {
    if words.peek().parse::<Counter>().is_ok() {
        let counters =
            words.list(",", |words| Ok((words.choice("a counter")?, words.size()?.0)))?;
        return Ok(Expect::Counters(Box::new(counters.into_iter().collect())));
    }
    let claim = words.word("what to expect")?;
    Ok(match claim.to_ascii_lowercase().as_str() {
        "ok" => Expect::Ok,
        "oom" => Expect::Oom((!words.is_empty()).then(|| words.rest().into())),
        "address" => Expect::Address(words.address()?),
        "offset" => Expect::Offset(words.size()?),
        "size" => Expect::Size(words.size()?),
        "pool" => Expect::Kind(words.choice("a kind of pool")?),
        "free" => Expect::Free(words.size()?),
        "largest_free" => Expect::LargestFree(words.size()?),
        "process" if words.eat("self") => Expect::ProcessMemory(None, words.size()?),
        "process" => Expect::ProcessMemory(Some(words.number("", "a pid")?), words.size()?),
        "stat" => Expect::Stat(stat_key(words)?, words.number("", "a whole number")?),
        "driver" => Expect::Driver(words.list(",", driver_call)?.into()),
        "blocks" => Expect::Blocks(words.list("|", block_list)?.into()),
        "layout" => Expect::Layout(words.list("|", whole_segment)?.into()),
        _ => {
            let hint = suggest(claim, CLAIMS.iter().chain(Counter::VARIANTS));
            return Err(format!("cannot expect `{claim}`; {hint}"));
        }
    })
}

fn stat_key(words: &mut Words) -> Result<Box<str>, Fault> {
    match words.word("a key of memory_stats()")? {
        key if MemoryStats::keys().contains(key) => Ok(key.into()),
        key => Err(format!("`{key}` is no statistic; {}", suggest(key, MemoryStats::keys()))),
    }
}

fn driver_call(words: &mut Words) -> Result<DriverCall, Fault> {
    let (action, size) = (words.choice("a driver action")?, words.size()?);
    words.require("at")?;
    Ok(DriverCall { action, span: Span::new(words.address()?, size) })
}

fn whole_segment(words: &mut Words) -> Result<Segment, Fault> {
    let head = segment_head(words)?;
    words.require(":")?;
    Ok(head.tiled(block_list(words)?))
}
