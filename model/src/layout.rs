//! A picture of an allocator's memory: segments, tiled by blocks.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantNames};

use crate::{Bytes, PoolId, Span, StreamId};

/// Which of an owner's two pools a segment is in.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Display,
    EnumString,
    VariantNames,
    Serialize,
    Deserialize,
)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// For requests of at most 1 MiB.
    Small,
    /// For larger ones. An allocator with one pool calls it large.
    #[default]
    Large,
}

/// What a segment belongs to for life (R2), and so which requests it may serve.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Home {
    /// The default owner or a private pool.
    pub owner: PoolId,
    /// Small or large.
    pub kind: Kind,
    /// The stream.
    pub stream: StreamId,
}

/// What a block is doing (R3).
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantNames, Serialize, Deserialize,
)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[serde(rename_all = "lowercase")]
pub enum BlockState {
    /// Handed out.
    Live,
    /// Freed, but another stream may still use it.
    Pending,
    /// Cached.
    Free,
    /// Addresses of an expandable segment with no memory behind them.
    Unmapped,
}

/// A piece of a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Block {
    /// Where it lies.
    pub span: Span,
    /// What it is doing.
    pub state: BlockState,
}

/// One range obtained from the driver.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment {
    /// Where it lies.
    pub span: Span,
    /// Whose it is.
    pub home: Home,
    /// Whether it is made of pages mapped into a reservation.
    pub expandable: bool,
    /// Its blocks, in address order.
    pub blocks: Vec<Block>,
}

impl Segment {
    /// This segment with blocks of these sizes and states, laid end to end from its start.
    #[must_use]
    pub fn tiled(mut self, blocks: impl IntoIterator<Item = (Bytes, BlockState)>) -> Segment {
        let mut address = self.span.address;
        let place = |(size, state)| {
            let span = Span::new(address, size);
            address = span.end();
            Block { span, state }
        };
        self.blocks = blocks.into_iter().map(place).collect();
        self
    }

    /// This segment with these blocks, which lie in it and apart. What they leave is free.
    #[must_use]
    pub fn around(mut self, taken: impl IntoIterator<Item = (Span, BlockState)>) -> Segment {
        let mut taken: Vec<_> = taken.into_iter().collect();
        taken.sort_unstable_by_key(|(span, _)| *span);
        taken.push((Span::new(self.span.end(), Bytes::ZERO), BlockState::Free));
        let mut reached = self.span.address;
        self.blocks.clear();
        for (span, state) in taken {
            let gap = Block { span: Span::between(reached, span.address), state: BlockState::Free };
            self.blocks.extend([gap, Block { span, state }].iter().filter(|b| b.span.size.0 > 0));
            reached = span.end();
        }
        self
    }

    /// The total size of the blocks in `state`.
    pub fn bytes(&self, state: BlockState) -> Bytes {
        self.blocks.iter().filter(|block| block.state == state).map(|block| block.span.size).sum()
    }

    /// One segment for each run of mapped blocks, which is how PyTorch shows a reservation (R50).
    pub fn mapped_runs(&self) -> impl Iterator<Item = Segment> {
        self.blocks.split(|block| block.state == BlockState::Unmapped).filter_map(|run| {
            let span = Span::new(run.first()?.span.address, run.iter().map(|b| b.span.size).sum());
            Some(Segment { span, blocks: run.to_vec(), ..*self })
        })
    }
}
