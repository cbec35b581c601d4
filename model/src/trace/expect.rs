//! What a trace says should hold: a recording's answers, or a scenario's worked figures.

use std::fmt;

use crate::{Address, BlockState, Bytes, Counters, DriverCall, Home, Kind, Segment};

/// A claim about one point of a trace.
#[derive(Clone, Debug, PartialEq)]
pub struct Expectation {
    /// How many ops come before it.
    pub after: usize,
    /// Its line in the file.
    pub line: u32,
    /// The claim.
    pub what: Expect,
}

/// A claim about the last request, the last op or the allocator's state.
#[derive(Clone, Debug, PartialEq)]
pub enum Expect {
    /// The request succeeded.
    Ok,
    /// The request failed, with this message if one is given.
    Oom(Option<Box<str>>),
    /// The block's address.
    Address(Address),
    /// The block's distance from the start of its segment or reservation.
    Offset(Bytes),
    /// The block's size.
    Size(Bytes),
    /// The kind of the block's pool.
    Kind(Kind),
    /// Every call of the op that a recording would show.
    Driver(Box<[DriverCall]>),
    /// Some counters.
    Counters(Box<Counters>),
    /// The total of the free blocks.
    Free(Bytes),
    /// The largest free block.
    LargestFree(Bytes),
    /// What `nvidia-smi` shows for this process, or for another.
    ProcessMemory(Option<u32>, Bytes),
    /// The blocks of every segment, in address order.
    Blocks(Box<[Vec<(Bytes, BlockState)>]>),
    /// Every segment, exactly.
    Layout(Box<[Segment]>),
    /// One key of `memory_stats()`.
    Stat(Box<str>, i64),
}

/// Blocks as a trace spells them: `4MiB free, 6MiB live`.
fn block_list(blocks: impl Iterator<Item = (Bytes, BlockState)>) -> String {
    blocks.map(|(size, state)| format!("{size} {state}")).collect::<Vec<_>>().join(", ")
}

/// A segment without its blocks: `0x200000 20MiB large @s1 in p2`.
pub(super) fn segment_head(segment: &Segment) -> String {
    let Home { owner, kind, stream } = segment.home;
    let mut text = format!("{} {} {kind} @{stream}", segment.span.address, segment.span.size);
    if owner.0 != 0 {
        text += &format!(" in {owner}");
    }
    text + if segment.expandable { " expandable" } else { "" }
}

impl fmt::Display for Segment {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let blocks = self.blocks.iter().map(|block| (block.span.size, block.state));
        write!(f, "{}: {}", segment_head(self), block_list(blocks))
    }
}

fn segments(f: &mut fmt::Formatter, word: &str, texts: Vec<String>) -> fmt::Result {
    match texts.is_empty() {
        true => write!(f, "{word} none"),
        false => write!(f, "{word} {}", texts.join(" | ")),
    }
}

/// The text after `expect`.
impl fmt::Display for Expect {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Expect::Ok => write!(f, "ok"),
            Expect::Oom(None) => write!(f, "oom"),
            Expect::Oom(Some(message)) => write!(f, "oom {}", super::words::quoted(message)),
            Expect::Address(address) => write!(f, "address {address}"),
            Expect::Offset(offset) => write!(f, "offset {offset}"),
            Expect::Size(size) => write!(f, "size {size}"),
            Expect::Kind(kind) => write!(f, "pool {kind}"),
            Expect::Driver(calls) => write!(f, "driver {}", DriverCall::list(calls)),
            Expect::Counters(counters) => {
                let shown = counters.iter().map(|(name, n)| format!("{name} {}", name.show(n)));
                f.write_str(&shown.collect::<Vec<_>>().join(", "))
            }
            Expect::Free(size) => write!(f, "free {size}"),
            Expect::LargestFree(size) => write!(f, "largest_free {size}"),
            Expect::ProcessMemory(None, size) => write!(f, "process self {size}"),
            Expect::ProcessMemory(Some(pid), size) => write!(f, "process {pid} {size}"),
            Expect::Blocks(all) => segments(
                f,
                "blocks",
                all.iter().map(|one| block_list(one.iter().copied())).collect(),
            ),
            Expect::Layout(all) => {
                segments(f, "layout", all.iter().map(Segment::to_string).collect())
            }
            Expect::Stat(key, value) => write!(f, "stat {key} {value}"),
        }
    }
}
