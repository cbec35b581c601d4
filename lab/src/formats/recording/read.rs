//! From a recording to a trace that expects its answers.

use std::collections::BTreeMap;

use allocheck_model::policy::Family;
use allocheck_model::sim::{DeviceSpec, StreamOp};
use allocheck_model::trace::{Expect, PACKED_PAGE, TraceError};
use allocheck_model::{
    Action, Address, AllocId, Bytes, Counter, DriverCall, Home, Kind, MemoryStats, Op, Policy,
    PoolId, Request, Segment, Span, StreamId, Trace,
};
use rustc_hash::FxHashMap;
use serde::Deserialize;

use crate::error::ReadError;
use crate::gpus::DRIVER_MARGIN;
use crate::input::Input;
use crate::snapshot::StateName;

#[derive(Deserialize)]
struct Header {
    /// The subject, if allocheck made the recording. It may then have no policy.
    allocheck: Option<String>,
    policy: Option<Policy>,
    torch: Option<String>,
    cupy: Option<String>,
    jax: Option<String>,
    preallocate: Option<bool>,
    conf: Option<String>,
    limit_bytes: Option<Bytes>,
    device_total_bytes: Option<Bytes>,
    device_free_bytes: Option<Bytes>,
    /// The rest of the setup, as the lines of a trace.
    #[serde(default)]
    setup: Vec<String>,
    op: Option<String>,
}

#[derive(Deserialize)]
struct Row {
    op: RowKind,
    id: Option<u64>,
    size: Option<Bytes>,
    stream: Option<u32>,
    pool: Option<PoolId>,
    addr: Option<Address>,
    oom: Option<String>,
    driver: Option<Vec<(Action, Address, Bytes)>>,
    after: Option<FxHashMap<CounterName, u64>>,
    segments: Option<Vec<RecordedSegment>>,
    memory_stats: Option<BTreeMap<String, i64>>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum RowKind {
    Alloc,
    Free,
    RecordStream,
    Hold,
    Drain,
    EmptyCache,
    Layout,
    FinalStats,
}

/// A counter that we know, or any other.
#[derive(PartialEq, Eq, Hash)]
struct CounterName(Option<Counter>);

impl<'de> Deserialize<'de> for CounterName {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(CounterName(<&str>::deserialize(deserializer)?.parse().ok()))
    }
}

#[derive(Deserialize)]
struct RecordedSegment {
    addr: Address,
    size: Bytes,
    stream: StreamId,
    kind: Kind,
    #[serde(default)]
    pool: PoolId,
    blocks: Vec<(Bytes, StateName)>,
}

impl From<RecordedSegment> for Segment {
    fn from(recorded: RecordedSegment) -> Segment {
        let RecordedSegment { addr, size, stream, kind, pool, blocks } = recorded;
        let (span, home) = (Span::new(addr, size), Home { owner: pool, kind, stream });
        let segment = Segment { span, home, expandable: false, blocks: Vec::new() };
        segment.tiled(blocks.into_iter().map(|(size, recorded)| (size, recorded.into())))
    }
}

pub fn read(text: Input) -> Result<Trace, ReadError> {
    let mut reader = Reader::default();
    text.for_each_line(|line, content| {
        let read = match content.trim() {
            content if content.is_empty() || content.starts_with('#') => Ok(()),
            content if reader.has_header => parse(content).and_then(|row| reader.row(row, line)),
            content => parse(content).and_then(|header| reader.header(header)),
        };
        read.map_err(|cause| ReadError::Line(TraceError::new(line, &cause)))
    })?;
    Ok(reader.trace)
}

fn parse<'a, T: Deserialize<'a>>(line: &'a str) -> Result<T, String> {
    // Each line is parsed alone, so the parser's own line number is always 1.
    serde_json::from_str(line).map_err(|error| error.to_string().replace("line 1 column", "column"))
}

#[derive(Default)]
struct Reader {
    trace: Trace,
    has_header: bool,
    /// Whether releases of one size come in no fixed order, so that they are taken lowest first.
    releases_by_size: bool,
    ids: FxHashMap<u64, AllocId>,
}

impl Reader {
    fn header(&mut self, header: Header) -> Result<(), String> {
        if header.op.is_some() {
            return Err("a recording begins with a header, not an op".into());
        }
        let rest: Trace =
            header.setup.join("\n").parse().map_err(|error| format!("its `setup`: {error}"))?;
        for (id, name) in (0..).map(AllocId).zip(&rest.names) {
            self.ids
                .extend(name.strip_prefix('t').and_then(|n| n.parse().ok()).map(|n: u64| (n, id)));
        }
        (self.trace.setup, self.trace.names) = (rest.setup, rest.names);
        let policy = match header.allocheck {
            Some(_) => header.policy.clone(),
            None => Some(self.policy(&header)?),
        };
        let total = header.device_total_bytes.unwrap_or(DeviceSpec::default().capacity);
        if total > DeviceSpec::LARGEST {
            return Err(format!(
                "{total} is more than the largest device, {}",
                DeviceSpec::LARGEST
            ));
        }
        let obtainable = header.device_free_bytes.map(|free| free.saturating_sub(DRIVER_MARGIN));
        let setup = &mut self.trace.setup;
        setup.policy = policy;
        setup.limit = header.limit_bytes;
        setup.device.capacity = obtainable.unwrap_or(total).min(total);
        setup.device.context = total - setup.device.capacity;
        setup.device.idle_streams = true;
        if header.cupy.is_some() {
            setup.device.page = PACKED_PAGE;
            self.releases_by_size = true;
        }
        self.has_header = true;
        Ok(())
    }

    fn policy(&mut self, header: &Header) -> Result<Policy, String> {
        let policy = match header {
            Header { torch: Some(version), conf, .. } => {
                let family = format!("pytorch@{version}").parse().unwrap_or_else(|_| {
                    let nearest = Family::Pytorch2_11;
                    let note = format!("PyTorch {version} is not modelled, so {nearest} stands in");
                    self.trace.inferred.push(note);
                    nearest
                });
                Policy::new(family, conf.as_deref().unwrap_or_default())
            }
            Header { cupy: Some(_), .. } => "cupy".parse(),
            Header { jax: Some(_), preallocate: Some(true), .. } => {
                "bfc,allow_growth:False".parse()
            }
            Header { jax: Some(_), .. } => "bfc".parse(),
            _ => return Err("the header names no allocator, as in \"torch\": \"2.11.0\"".into()),
        };
        policy.map_err(|error| error.to_string())
    }

    fn row(&mut self, mut row: Row, line: u32) -> Result<(), String> {
        if let Some(calls) = row.driver.as_mut().filter(|_| self.releases_by_size) {
            calls.chunk_by_mut(|a, b| (a.0, a.2) == (b.0, b.2)).for_each(<[_]>::sort_unstable);
        }
        if let Some(op) = self.op(&row)? {
            self.trace.push(op, line);
        }
        let call = |(action, address, size)| DriverCall { action, span: Span::new(address, size) };
        let known = |(CounterName(counter), value)| Some((counter?, value));
        let answers = [
            row.addr.map(Expect::Address),
            row.oom.map(|message| Expect::Oom(Some(message.into()))),
            row.driver.map(|calls| Expect::Driver(calls.into_iter().map(call).collect())),
            (row.after.filter(|after| !after.is_empty())).map(|after| {
                Expect::Counters(Box::new(after.into_iter().filter_map(known).collect()))
            }),
            row.segments.map(|all| Expect::Layout(all.into_iter().map(Segment::from).collect())),
        ];
        let stats = row.memory_stats.into_iter().flatten();
        let stats = stats.filter(|(key, _)| MemoryStats::keys().contains(key));
        for what in
            answers.into_iter().flatten().chain(stats.map(|(k, v)| Expect::Stat(k.into(), v)))
        {
            self.trace.expect(what, line);
        }
        Ok(())
    }

    fn op(&mut self, row: &Row) -> Result<Option<Op>, String> {
        let stream = match row.stream {
            Some(StreamId::LIMIT..) => {
                return Err(format!("streams are numbered below {}", StreamId::LIMIT));
            }
            stream => stream.map(StreamId).ok_or("missing field `stream`"),
        };
        let id = row.id.ok_or("missing field `id`");
        Ok(Some(match row.op {
            RowKind::Alloc => Op::Alloc {
                request: Request::new(
                    row.size.ok_or("missing field `size`")?,
                    stream.unwrap_or_default(),
                ),
                id: self.new_id(id?),
                pool: row.pool.unwrap_or_default(),
            },
            RowKind::Free => Op::Free(self.known_id(id?)),
            RowKind::RecordStream => Op::Use(self.known_id(id?), stream?),
            RowKind::Hold => Op::Stream(StreamOp::Hold, stream?),
            RowKind::Drain => Op::Stream(StreamOp::Drain, stream?),
            RowKind::EmptyCache => Op::EmptyCache(None),
            RowKind::Layout | RowKind::FinalStats => return Ok(None),
        }))
    }

    fn new_id(&mut self, recorded: u64) -> AllocId {
        let id = AllocId(self.trace.names.len() as u32);
        self.trace.names.push(format!("t{recorded}").into());
        self.ids.insert(recorded, id);
        id
    }

    /// As in the text format, the line that made a block may have been dropped.
    fn known_id(&mut self, recorded: u64) -> AllocId {
        self.ids.get(&recorded).copied().unwrap_or_else(|| self.new_id(recorded))
    }
}
