//! What makes two states equal: all that the policy's next decision can depend on.
//!
//! That is the segments in address order with their blocks, and for each block in use its request and
//! what it waits for. New segments go below all others, so their order is also that of their ages, and
//! the addresses themselves are left out.

use std::collections::BTreeMap;

use allocheck_harness::Session;
use allocheck_model::sim::StreamOp;
use allocheck_model::{Action, Address, AllocId, BlockState, Op, Request, StreamId};

/// How far a block's use on the other stream has got.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Use {
    Unshared,
    Shared,
    Awaited,
    Finished,
}

struct Handed {
    id: AllocId,
    request: Request,
    live: bool,
    usage: Use,
}

impl Handed {
    fn other_stream(&self) -> StreamId {
        StreamId(1 - self.request.stream.0)
    }
}

/// The last block that was handed out at each address.
#[derive(Default)]
pub(super) struct State(BTreeMap<Address, Handed>);

impl State {
    pub fn apply(&mut self, session: &mut Session, op: &Op) {
        session.apply(op);
        let calls = &session.device().seen().calls;
        // `cudaFree` waits for every stream.
        let all_finish = calls.iter().any(|call| call.action == Action::SegmentFree);
        for block in self.0.values_mut() {
            let finishes = all_finish || *op == Op::Stream(StreamOp::Done, block.other_stream());
            let is_freed = *op == Op::Free(block.id);
            block.live &= !is_freed;
            block.usage = match block.usage {
                Use::Unshared if *op == Op::Use(block.id, block.other_stream()) => Use::Shared,
                Use::Shared if is_freed => Use::Awaited,
                Use::Awaited if finishes => Use::Finished,
                same => same,
            };
        }
        if let (&Op::Alloc { id, request, .. }, Some((_, Ok(block)))) = (op, session.last_answer())
        {
            self.0.insert(block.address, Handed { id, request, live: true, usage: Use::Unshared });
        }
    }

    /// A free of each live block, and its use on the other stream if it has none yet.
    pub fn ops_on_blocks(&self) -> Vec<Op> {
        let live = || self.0.values().filter(|block| block.live);
        let unshared = live().filter(|block| block.usage == Use::Unshared);
        let uses = unshared.map(|block| Op::Use(block.id, block.other_stream()));
        live().map(|block| Op::Free(block.id)).chain(uses).collect()
    }

    /// The state as numbers. Every size on the small device fits in 32 bits.
    pub fn key(&self, session: &Session) -> Box<[u32]> {
        let mut layout = session.subject().layout().expect("a searched allocator tells its layout");
        layout.sort_unstable_by_key(|segment| segment.span.address);
        let mut key = Vec::new();
        for segment in layout {
            key.extend([
                segment.blocks.len() as u32,
                segment.home.stream.0,
                segment.home.kind as u32,
            ]);
            for block in segment.blocks {
                key.extend([block.span.size.0 as u32, block.state as u32]);
                let in_use = matches!(block.state, BlockState::Live | BlockState::Pending);
                if let Some(handed) = self.0.get(&block.span.address).filter(|_| in_use) {
                    key.extend([handed.request.size.0 as u32, handed.usage as u32]);
                }
            }
        }
        key.into()
    }
}
