//! What a subject answered to each op of a trace.

use allocheck_model::{Address, Bytes, Counters, DriverCall, Op, Trace};
use serde::{Deserialize, Serialize};

use crate::{CannotRun, Factory, Observer, Replay, Session, Watcher, replay_watched};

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
    let answers = Vec::with_capacity(trace.ops.len());
    let mut transcriber = Transcriber { ops: &trace.ops, answers, counters: Counters::default() };
    let replay = replay_watched(new, trace, watcher, &mut transcriber)?;
    if replay.run.cut.is_none() && replay.run.violation.is_none() {
        transcriber.fill_to(trace.ops.len());
    }
    Ok(Transcript { answers: transcriber.answers, replay })
}

struct Transcriber<'a> {
    ops: &'a [Op],
    answers: Vec<Answer>,
    counters: Counters,
}

impl Transcriber<'_> {
    /// A free that is held back for another stream runs out of its turn, or never.
    fn fill_to(&mut self, count: usize) {
        let nothing = Answer { block: None, calls: Vec::new(), counters: self.counters };
        self.answers.resize(self.answers.len().max(count), nothing);
    }
}

impl Observer for Transcriber<'_> {
    fn after_op(&mut self, index: usize, applied: bool, session: &Session) {
        self.fill_to(index + 1);
        self.counters = *session.counters();
        let is_request = applied && matches!(self.ops[index], Op::Alloc { .. });
        let calls = session.device().seen().calls.iter().filter(|call| call.action.is_recorded());
        self.answers[index] = Answer {
            block: session.last_answer().filter(|_| is_request).map(|(_, answer)| match answer {
                Ok(block) => Ok((block.address, block.size)),
                Err(error) => Err(error.to_string()),
            }),
            calls: calls.copied().collect(),
            counters: self.counters,
        };
    }
}
