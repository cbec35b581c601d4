//! What a subject answered to each op of a trace.

use allocheck_model::{Address, Bytes, Counters, DriverCall, Op, Trace};
use serde::{Deserialize, Serialize};

use crate::{CannotRun, Factory, Replay, Session, Watcher, replay_watched};

/// All that one op showed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Answer {
    /// For a request: its block, with the size if that is told, or the failure's message.
    pub block: Option<Result<(Address, Option<Bytes>), String>>,
    /// The driver calls that a recording would show.
    pub calls: Vec<DriverCall>,
    /// The counters afterwards.
    pub counters: Counters,
}

/// The answers to a trace's ops, as far as the subject got.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Transcript {
    /// One for each op.
    pub answers: Vec<Answer>,
    /// How that same run went.
    pub replay: Replay,
}

/// Runs a trace on a fresh allocator, and writes down its answers.
pub fn transcribe(
    new: &Factory,
    trace: &Trace,
    watcher: &mut dyn Watcher,
) -> Result<Transcript, CannotRun> {
    let mut answers = Vec::with_capacity(trace.ops.len());
    let (mut running, mut ops_done) = (None, 0);
    let mut note_last = |next: usize, session: &Session| {
        // A free that is held back for another stream runs out of its turn, or never.
        let nothing = Answer { block: None, calls: Vec::new(), counters: *session.counters() };
        answers.resize(answers.len().max(next).max(running.map_or(0, |last| last + 1)), nothing);
        let Some(last) = running.replace(next) else {
            ops_done = session.run().ops;
            return;
        };
        let op = &trace.ops[last];
        let applied = std::mem::replace(&mut ops_done, session.run().ops) != ops_done;
        let answer = session.last_answer().filter(|_| applied && matches!(op, Op::Alloc { .. }));
        let calls = session.device().seen().calls.iter().filter(|call| call.action.is_recorded());
        answers[last] = Answer {
            block: answer.map(|(_, answer)| match answer {
                Ok(block) => Ok((block.address, block.size)),
                Err(error) => Err(error.to_string()),
            }),
            calls: calls.copied().collect(),
            counters: *session.counters(),
        };
    };
    let replay = replay_watched(new, trace, watcher, &mut note_last)?;
    Ok(Transcript { answers, replay })
}
