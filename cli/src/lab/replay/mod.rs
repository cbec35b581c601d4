//! `allocheck replay`.

mod result;

use std::path::PathBuf;

use allocheck_harness::{Bounds, Judgement, Limits, Subject};
use allocheck_lab::compare::{ENDS_IN_OOM, ends_in_oom};
use allocheck_lab::job::Job;
use allocheck_lab::what_if::replay_alone;
use allocheck_model::{Policy, Trace};
use allocheck_runner::{Options, SubjectName};

use super::gpu_options::GpuOptions;
use crate::options::{Deny, Place, Typed};
use crate::output::{Outcome, spinner};
use crate::{files, record};
use result::{Replayed, describe_gpus};

/// Who names no subject asks about the trace, and on a long one the model would double the wait.
const MOST_OPS_IN_LOCKSTEP: usize = 200_000;

/// Run a trace or a recording with every check, and compare it with what it expects
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allocheck replay examples/chapter/fragmentation.trace
  allocheck replay examples/recordings/default.holes.jsonl.gz --subject model
  allocheck replay examples/recordings/default.holes.jsonl.gz --policy documented")]
pub struct Args {
    /// The trace, in any supported format, compressed or not; - for standard input
    trace: PathBuf,
    /// What to run it on [default: fast, or model under a peer's policy]
    #[arg(long)]
    subject: Option<Typed<SubjectName>>,
    /// What if it had run under this policy?
    #[arg(long)]
    policy: Option<Typed<Policy>>,
    #[command(flatten)]
    gpu_options: GpuOptions,
    /// Fail on these findings too
    #[arg(long, value_name = "CLASS")]
    deny: Option<Deny>,
    /// Also print PyTorch's memory_summary() table
    #[arg(long)]
    summary: bool,
    /// Also print what nvidia-smi would show at the end
    #[arg(long)]
    smi: bool,
    /// Save the run as a recording (.jsonl, .jsonl.gz)
    #[arg(long, value_name = "FILE", conflicts_with = "threads")]
    record: Option<PathBuf>,
    /// Run a foreign subject in this process, where a debugger or a sanitizer sees it
    #[arg(long, conflicts_with_all = ["threads", "record"])]
    in_process: bool,
    #[command(flatten)]
    place: Place,
}

impl Args {
    pub fn run(self) -> anyhow::Result<Outcome> {
        let library = self.subject.as_ref().and_then(|subject| subject.value.file());
        let inputs: Vec<_> =
            library.map(PathBuf::from).into_iter().chain([self.trace.clone()]).collect();
        self.record.iter().try_for_each(|path| files::check_output(path, &inputs))?;
        let _spinner = spinner("replaying");
        let Job { mut trace, mut notes, .. } = files::read_job(&self.trace, self.gpu_options.gpu)?;
        let policy = self.policy.as_ref().map(|policy| policy.value.clone());
        let died = ends_in_oom(&trace);
        let what_if = trace.change_setup(policy, self.gpu_options.capacity, self.gpu_options.limit);
        if died && what_if {
            notes.push(ENDS_IN_OOM.to_owned());
        }
        let subject = self.subject_for(&trace)?;
        let loaded =
            subject.value.load(Options { in_process: self.in_process, ..self.place.options() })?;
        trace.setup.policy = trace.setup.policy.take().or(loaded.usual_policy());
        trace.setup.policy.iter().try_for_each(|policy| subject.value.can_follow(policy))?;
        if let Some(card) = loaded.subject.card() {
            card.confine(&mut trace);
            notes.push(format!(
                "on {}, with up to {} of it; recorded addresses are not compared",
                card.name, card.share
            ));
        }
        trace.setup.contract = self.place.contract().or(trace.setup.contract);
        let limits = Limits { timeout: self.place.timeout(), gives_up: false };
        let bounds = Bounds { limits, ..Bounds::default() };
        let threads = self.place.options().threads;
        let is_plain = self.subject.is_none() && loaded.subject.card().is_none() && threads == 1;
        let mut recorded = Ok(());
        let replay = if let Some(path) = &self.record {
            let transcript = loaded.subject.transcribe(&trace, bounds)?;
            recorded = record::save(path, &subject.text, &loaded, &trace, &transcript);
            loaded.subject.confirmed(transcript.replay, &trace, bounds)?
        } else if is_plain && trace.ops.len() > MOST_OPS_IN_LOCKSTEP {
            notes.push(
                "a trace this long is held against the model only if --subject is given".into(),
            );
            replay_alone(&trace)?
        } else {
            loaded.subject.replay_confirmed(&trace, bounds)?
        };

        let deny = self.deny.is_some();
        let mut judgement = Judgement::of_replay(&replay, &trace, deny);
        notes.extend(files::unwritten(recorded, &mut judgement));
        let typed = self.policy.as_ref().map(|policy| policy.text.clone());
        let replayed = Replayed {
            path: &self.trace,
            trace: &trace,
            replay: &replay,
            judgement: &judgement,
            violation: replay.violation(deny),
            subject: &subject.text,
            policy: typed.or(trace.setup.policy.as_ref().map(Policy::to_string)),
            what_if,
            judges_subject: self.subject.is_some(),
            notes,
        };
        let mut text = replayed.text();
        if let Some(stats) = replay.memory_stats.as_ref().filter(|_| self.summary) {
            text += &stats.summary(trace.setup.device.gpu, false);
        }
        if self.smi {
            describe_gpus(&mut text, &replay);
        }
        Ok(Outcome::judged(&judgement, text, replayed.json()))
    }

    fn subject_for(&self, trace: &Trace) -> anyhow::Result<Typed<SubjectName>> {
        let peer = trace.setup.policy.as_ref().filter(|policy| policy.family().is_peer());
        let usual = if peer.is_some() { "model" } else { "fast" };
        Ok(self.subject.clone().map_or_else(|| usual.parse(), Ok)?)
    }
}
