//! Where the reserved bytes go that nobody asked for, and which live blocks keep them there.

use allocheck_model::{Block, BlockState, Bytes, Policy, Segment};
use serde::Serialize;

/// Reserved less requested, at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Waste {
    /// What blocks in use have beyond their requests.
    pub rounding: Bytes,
    /// Free bytes that cannot be given back, since a block in use shares their segment or page.
    pub holes: Bytes,
    /// Free bytes that could be.
    pub idle: Bytes,
}

impl Waste {
    /// The waste of a layout, whose live and pending blocks were asked for `requested`. What is
    /// `reserved` but not in the layout counts as idle.
    pub fn of(
        layout: &[Segment],
        requested: Bytes,
        reserved: Bytes,
        policy: Option<&Policy>,
    ) -> Waste {
        let in_use: Bytes = layout.iter().map(|s| s.span.size - s.bytes(BlockState::Free)).sum();
        let holes = layout.iter().map(|segment| holes(segment, policy)).sum();
        Waste {
            rounding: in_use.saturating_sub(requested),
            holes,
            idle: reserved.saturating_sub(in_use + holes),
        }
    }
}

/// The free bytes of a segment, or of a mapped run, that `empty_cache()` would leave.
pub(crate) fn holes(segment: &Segment, policy: Option<&Policy>) -> Bytes {
    let page = policy.map_or(Policy::SMALL_PAGE, |policy| policy.mapping_page(segment.home.kind));
    let releasable = |block: &Block| match segment.expandable {
        true => {
            let offset = Bytes(block.span.address.0.saturating_sub(segment.span.address.0));
            (offset + block.span.size).down(page).saturating_sub(offset.up(page))
        }
        false if block.span == segment.span => block.span.size,
        false => Bytes::ZERO,
    };
    let free = segment.blocks.iter().filter(|block| block.state == BlockState::Free);
    free.map(|block| block.span.size - releasable(block)).sum()
}

/// A segment that the blocks in use in it keep from being released.
#[derive(Clone, Debug)]
pub(crate) struct Pin<'a> {
    /// The segment.
    pub segment: &'a Segment,
    /// Its holes.
    pub holes: Bytes,
    /// Its blocks in use.
    pub blocks: Vec<&'a Block>,
}

/// The pinned segments, those with the most bytes of holes for each block in use first.
pub(crate) fn pins<'a>(layout: &'a [Segment], policy: Option<&Policy>) -> Vec<Pin<'a>> {
    let pin = |segment: &'a Segment| Pin {
        segment,
        holes: holes(segment, policy),
        blocks: segment.blocks.iter().filter(|block| block.state != BlockState::Free).collect(),
    };
    let is_pinned = |pin: &Pin| pin.holes > Bytes::ZERO && !pin.blocks.is_empty();
    let mut pins: Vec<_> = layout.iter().map(pin).filter(is_pinned).collect();
    pins.sort_by_key(|pin| std::cmp::Reverse(pin.holes.0 / pin.blocks.len() as u64));
    pins
}
