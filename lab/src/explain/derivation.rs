//! Why the cache could not serve a request, rule by rule, and what keeps its holes there.

use allocheck_model::reference::sizes::{is_small, pytorch};
use allocheck_model::{BlockState, Bytes, Home, Kind, PoolId, Segment};
use serde::Serialize;

use super::case::Case;
use super::moment::Moment;
use crate::job::StackId;
use crate::waste::{holes, pins};

const MOST_PINS: usize = 3;

/// One step of the derivation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Step {
    /// What it is about, in a word.
    pub rule: &'static str,
    /// What holds.
    pub finding: String,
}

pub(super) fn derive(case: &Case) -> Vec<Step> {
    let Some(moment) = &case.moment else { return Vec::new() };
    let mut steps = Vec::new();
    let mut step = |rule, finding| steps.push(Step { rule, finding });
    if let Some(failure) = moment.failure {
        let (size, segment) = moment.sizes(failure.size);
        let is_pooled = !moment.policy.family().is_peer();
        let kind = if is_pooled && is_small(size.0) { Kind::Small } else { Kind::Large };
        let home = Home { owner: failure.owner, kind, stream: failure.stream };
        let owner = match home.owner {
            PoolId::DEFAULT => String::new(),
            pool => format!(" of private pool {pool}"),
        };
        let origin = source(moment, failure.stack);
        step(
            "request",
            format!(
                "rounded to {}, for the {kind} pool{owner} on stream {}{origin}",
                size.approximate(),
                home.stream
            ),
        );
        step("lookup", lookup(moment, home, size));
        step("growth", growth(case, segment));
    } else {
        let all: Vec<_> = free_blocks(moment, |_| true).collect();
        let largest = all.iter().max().copied().unwrap_or_default().approximate();
        step(
            "layout",
            format!(
                "segments: {}; free blocks: {}, the largest of {largest}",
                moment.layout.len(),
                all.len()
            ),
        );
    }
    if let (None, Some(segment)) = (moment.failure, case.figures.requested) {
        step("growth", growth(case, segment));
    }
    step("flush", flush(moment));
    for pin in pins(&moment.layout, Some(&moment.policy)).iter().take(MOST_PINS) {
        let smallest = pin.blocks.iter().min_by_key(|block| block.span.size).expect("it has one");
        let holder = match (pin.blocks.len(), smallest.span.size.approximate()) {
            (1, size) => format!("one block of {size}"),
            (count, size) => format!("{count} blocks, the smallest of {size}"),
        };
        let origin = source(moment, moment.stack_at(smallest.span.address));
        step("pinned", format!("{} by {holder}{origin}", pin.holes.approximate()));
    }
    steps
}

/// A frame's text is the file's, and goes to a terminal.
fn source(moment: &Moment, stack: StackId) -> String {
    let Some(frame) = moment.stacks.source_line(stack) else { return String::new() };
    let text: String = frame.to_string().chars().filter(|c| !c.is_control()).take(200).collect();
    format!(", from {text}")
}

fn free_blocks(moment: &Moment, wanted: impl Fn(Home) -> bool) -> impl Iterator<Item = Bytes> {
    let blocks = moment.layout.iter().filter(move |s| wanted(s.home)).flat_map(|s| &s.blocks);
    blocks.filter(|block| block.state == BlockState::Free).map(|block| block.span.size)
}

/// R7, R10, R11, R14, R25.
fn lookup(moment: &Moment, home: Home, size: Bytes) -> String {
    let own: Vec<_> = free_blocks(moment, |other| other == home).collect();
    let total: Bytes = own.iter().copied().sum();
    let settings = moment.policy.settings();
    let is_refused = |block: Bytes| {
        pytorch::refuses(block.0, size.0, settings.max_split.0, settings.max_non_split_rounding.0)
    };
    let mut text = match (own.iter().filter(|hole| **hole >= size).min(), own.iter().max()) {
        (_, None) => "that pool has no free block on that stream".to_owned(),
        (Some(&fit), _) if is_refused(fit) => {
            format!(
                "a hole of {} is large enough, but max_split_size_mb forbids its use",
                fit.approximate()
            )
        }
        (Some(fit), _) => format!(
            "a hole of {} is large enough, but became free only in the flush, after which the \
             cache is not searched again",
            fit.approximate()
        ),
        (None, Some(largest)) if own.len() == 1 => {
            format!("the only hole there, of {}, is too small", largest.approximate())
        }
        (None, Some(largest)) => format!(
            "{} holes there hold {}, but the largest has {}, and holes join neither across a \
             live block nor across segments",
            own.len(),
            total.approximate(),
            largest.approximate()
        ),
    };
    let elsewhere: [(&str, &dyn Fn(Home) -> bool); 3] = [
        ("has another owner", &|other| other.owner != home.owner),
        ("is in the other pool", &|other| other.owner == home.owner && other.kind != home.kind),
        ("is another stream's", &|other| {
            other != home && Home { stream: home.stream, ..other } == home
        }),
    ];
    for (why, wanted) in elsewhere {
        if let Some(block) = free_blocks(moment, wanted).max().filter(|block| *block >= size) {
            text += &format!("; a free block of {} {why}", block.approximate());
        }
    }
    text
}

/// R16.
fn growth(case: &Case, segment: Bytes) -> String {
    let need = match case.moment.as_ref().is_some_and(|moment| moment.policy.settings().expandable)
    {
        true => format!("mapping more pages needs up to {}", segment.approximate()),
        false => format!("a new segment needs {}", segment.approximate()),
    };
    match (case.over_limit(), case.figures.free) {
        (Some(over), _) => format!("{need}, which is {} over the limit", over.approximate()),
        (None, Some(free)) => format!("{need}, and the GPU has {} free", free.approximate()),
        (None, None) => format!("{need}, which was refused"),
    }
}

/// R20, R27.
fn flush(moment: &Moment) -> String {
    let releasable = |s: &Segment| s.bytes(BlockState::Free) - holes(s, Some(&moment.policy));
    let ordinary = moment.layout.iter().filter(|segment| segment.home.owner == PoolId::DEFAULT);
    let released = ordinary.map(releasable).sum::<Bytes>().approximate();
    let text = format!("empty_cache() would release {released}");
    match moment.private_free() {
        Bytes::ZERO => text,
        kept => format!(
            "{text}; private pools keep {} free while their graphs live",
            kept.approximate()
        ),
    }
}
