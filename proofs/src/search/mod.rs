//! Runs an allocator beside the model on every sequence of moves up to a depth, with every check.
//!
//! The search is breadth-first, so a counterexample is a shortest one. Sequences that end in equal
//! states are merged. An allocator cannot be copied, so each sequence is run from the start.

mod state;

use allocheck_harness::{Factory, Failure, Session};
use allocheck_model::sim::{DeviceSpec, Refusal, StreamOp};
use allocheck_model::{AllocId, Bytes, MIB, Op, Setup, StreamId, Trace};
use rustc_hash::FxHashSet;

use state::State;

/// The policies that are searched: one for each way of breaking ties, splitting and growing.
pub const POLICIES: [&str; 5] = [
    "documented",
    "pytorch",
    "pytorch@2.16",
    "pytorch@2.5,expandable_segments:True",
    "pytorch,max_split_size_mb:20",
];

/// The least request, both sides of the small limit and of the shared segment's, and one that leaves
/// exactly 1 MiB of its segment.
const SIZES: [u64; 6] = [1, MIB, MIB + 1, 10 * MIB - 512, 10 * MIB, 19 * MIB];

const STREAMS: [StreamId; 2] = [StreamId(0), StreamId(1)];

/// Room for two shared segments and a small one.
const CAPACITY: Bytes = Bytes::mib(42);

/// A request asks for memory at most this often in a row (R15).
const MOST_TRIES: u32 = 3;

/// What a search went through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Searched {
    /// The different states.
    pub states: usize,
    /// The sequences that were run and checked.
    pub sequences: u64,
}

struct Search<'a> {
    new: &'a Factory<'a>,
    setup: Setup,
    seen: FxHashSet<Box<[u32]>>,
    /// A sequence to each state that was first seen at this depth, with the ops that can follow.
    frontier: Vec<(Vec<Op>, Vec<Op>)>,
    is_last_depth: bool,
    sequences: u64,
}

/// Checks every sequence of at most `depth` moves. A request and its refusals are one move.
///
/// # Panics
/// If `policy` is misspelt.
pub fn search(new: &Factory, policy: &str, depth: usize) -> Result<Searched, Box<Failure>> {
    let device = DeviceSpec { capacity: CAPACITY, ..DeviceSpec::default() };
    let setup = Setup { device, ..Setup::under(policy.parse().expect("it is a policy")) };
    let (seen, frontier) = Default::default();
    let mut search = Search { new, setup, seen, frontier, is_last_depth: false, sequences: 0 };
    search.visit(Vec::new())?;
    for level in 1..=depth {
        search.is_last_depth = level == depth;
        for (path, on_blocks) in std::mem::take(&mut search.frontier) {
            search.extend(&path, on_blocks)?;
        }
    }
    Ok(Searched { states: search.seen.len(), sequences: search.sequences })
}

impl Search<'_> {
    fn extend(&mut self, path: &[Op], on_blocks: Vec<Op>) -> Result<(), Box<Failure>> {
        let done = STREAMS.map(|stream| Op::Stream(StreamOp::Done, stream));
        for op in on_blocks.into_iter().chain(done).chain([Op::EmptyCache(None)]) {
            self.visit([path, &[op]].concat())?;
        }
        let id = AllocId(path.len() as u32);
        for request in STREAMS.iter().flat_map(|&s| SIZES.map(|size| Op::alloc(id, Bytes(size), s)))
        {
            let grants = self.visit([path, std::slice::from_ref(&request)].concat())?;
            for (after, times) in
                (0..grants).flat_map(|after| (1..=MOST_TRIES).map(move |n| (after, n)))
            {
                let refuse = |after, times| Op::Refuse(Refusal { after, times, ..Refusal::ONCE });
                // Refusing no calls drops the refusals that were not used.
                self.visit(
                    [path, &[refuse(after, times), request.clone(), refuse(0, 0)]].concat(),
                )?;
            }
        }
        Ok(())
    }

    /// Runs and checks a sequence. Returns how often its last op obtained memory.
    fn visit(&mut self, path: Vec<Op>) -> Result<u32, Box<Failure>> {
        self.sequences += 1;
        // Every prefix has been recounted already, and a long case is only recounted at its end.
        let mut session =
            Session::start(self.new, &self.setup, usize::MAX).expect("there is no layout");
        let mut state = State::default();
        path.iter().for_each(|op| state.apply(&mut session, op));
        let calls = &session.device().seen().calls;
        let grants = calls.iter().filter(|call| call.action.grows()).count() as u32;
        let key = session.violation().is_none().then(|| state.key(&session));
        if let Some(violation) = session.finish().violation {
            let trace = Trace::new(self.setup.clone(), path);
            return Err(Box::new(Failure { minimal: true, ..Failure::new(violation, trace) }));
        }
        if key.is_some_and(|key| self.seen.insert(key)) && !self.is_last_depth {
            self.frontier.push((path, state.ops_on_blocks()));
        }
        Ok(grants)
    }
}
