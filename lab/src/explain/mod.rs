//! From an out-of-memory error to its cause and the cheapest fix.
//!
//! [`Evidence`] reads the files. They are reconciled into one case, whose bytes are added up in an
//! [`Account`]; the [`Verdict`] weighs that, and a history is replayed under other settings.
//!
//! ```
//! use allocheck_lab::explain::{Cause, Evidence, Explanation};
//! use allocheck_lab::input::Input;
//!
//! let log = "CUDA out of memory. Tried to allocate 2.00 GiB (GPU 0; 16.00 GiB total capacity; \
//!     9.00 GiB already allocated; 512.00 MiB free; 15.00 GiB reserved in total by PyTorch)";
//! let mut evidence = Evidence::default();
//! evidence.read(Input::new(log.as_bytes()), None)?;
//! assert_eq!(Explanation::of(evidence, None)?.verdict.cause, Cause::Fragmentation);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod account;
mod case;
mod cause;
mod derivation;
mod fixes;
mod moment;
mod read;
mod trials;
mod workspace;

use allocheck_harness::CannotRun;
use allocheck_model::Bytes;

pub use account::Account;
pub use cause::{Cause, Verdict};
pub use derivation::Step;
pub use fixes::{Cost, Fix};
pub use moment::{FailedRequest, Moment};
pub use read::{Evidence, Figures, Message, Reading, Wording};
pub use trials::Trial;

use crate::compare::{self, Comparison, ENDS_IN_OOM};
use crate::error::ReadError;
use crate::what_if::Contender;
use case::Case;

/// What [`Evidence`] can be read from.
pub const ACCEPTED: &str = "  - PyTorch's out-of-memory message, or a log that holds it
  - a snapshot from torch.cuda.memory._dump_snapshot()
  - the text of torch.cuda.memory_summary(), or memory_stats() as JSON
  - the table of nvidia-smi, or the CSV, with its header, of --query-compute-apps or --query-gpu
  - a trace, in any format that `allocheck replay` reads";

/// Why evidence cannot be explained.
#[derive(Debug, thiserror::Error)]
pub enum ExplainError {
    /// A snapshot's history makes no trace.
    #[error(transparent)]
    Read(#[from] ReadError),
    /// The history cannot be replayed.
    #[error(transparent)]
    Replay(#[from] CannotRun),
}

/// All that can be said of the evidence.
pub struct Explanation {
    /// Whether it shows a failure. If not, this is only an account of the memory.
    pub failed: bool,
    /// The cause.
    pub verdict: Verdict,
    /// The command that would tell the plausible causes apart, where there is one.
    pub next_command: Option<&'static str>,
    /// The message that is explained.
    pub message: Option<Message>,
    /// Its figures as printed. With no message, those that the other sources give.
    pub figures: Figures,
    /// Who holds the GPU.
    pub account: Account,
    /// Why the cache did not serve, given a snapshot or a trace.
    pub derivation: Vec<Step>,
    /// What to do, the cheapest first.
    pub fixes: Vec<Fix>,
    /// The history under the job's own settings and then under others, the best first.
    pub trials: Vec<Trial>,
    /// What a reader must know to trust all this.
    pub notes: Vec<String>,
    /// The segments.
    pub moment: Option<Moment>,
    /// The history. It has no rows until [`Explanation::compare`] gives it some.
    pub comparison: Option<Comparison>,
}

impl Explanation {
    /// Explains the evidence. `limit` is the process's, which a snapshot does not record.
    pub fn of(evidence: Evidence, limit: Option<Bytes>) -> Result<Explanation, ExplainError> {
        let mut case = Case::of(evidence, limit)?;
        let verdict = cause::verdict(&case);
        let next_command = fixes::next_command(&case, &verdict);
        let has_failure = case.failure().is_some();
        // A history that lacks the failure cannot show what would cure it.
        let history = case.history.take().filter(|_| has_failure == case.failed);
        let comparison = history
            .map(|job| Comparison::new("The history".into(), job, None, case.figures.allowed));
        let mut trials = Vec::new();
        if let Some(comparison) = &comparison {
            trials = trials::run(&comparison.what_if, case.failed)?;
            case.notes.extend_from_slice(comparison.what_if.inferred());
            if comparison.ends_in_oom && trials.iter().any(|trial| trial.helps) {
                case.notes.push(ENDS_IN_OOM.into());
            }
        }
        let printed = case.message.as_ref().filter(|message| message.completeness() > 0);
        Ok(Explanation {
            failed: case.failed,
            next_command,
            figures: printed.map_or(case.figures, |message| message.figures),
            derivation: derivation::derive(&case),
            fixes: fixes::fixes(&case, &verdict, &trials),
            verdict,
            trials,
            comparison,
            message: case.message,
            account: case.account,
            notes: case.notes,
            moment: case.moment,
        })
    }

    /// Runs the job's own settings and the advised ones in full, for a page.
    pub fn compare(&mut self) {
        let advised = self.fixes.iter().filter_map(|fix| fix.predicted.as_ref());
        let policies = self.trials.first().into_iter().chain(advised).map(|trial| &trial.policy);
        let named = policies.map(|policy| (policy.to_string(), Contender::Policy(policy.clone())));
        compare::run_all(self.comparison.as_mut_slice(), &[named.collect()], || {});
    }

    /// What came of the settings that are not advised, in a sentence.
    pub fn other_trials(&self) -> Option<String> {
        let (own, others) = self.trials.split_first()?;
        let helping = others.iter().filter(|trial| trial.helps).count();
        let goal = if self.failed { "get past the failure" } else { "lower the peak" };
        Some(format!(
            "other settings replayed: {}; those that {goal}: {helping}; peak reserved as it is: {}",
            others.len(),
            own.peak_reserved.approximate()
        ))
    }
}
