//! What to do about a cause, the cheapest first, and how to tell it from its rivals.

use std::fmt;

use allocheck_model::Bytes;
use serde::Serialize;
use strum::Display;

use super::case::Case;
use super::cause::{Cause, Verdict};
use super::read::Wording;
use super::trials::Trial;

/// How many settings are advised, of those that help.
const MOST_SETTINGS: usize = 2;

/// What a fix costs, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, Serialize)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Cost {
    /// A variable or a flag.
    Setting,
    /// A change to the program, or to what else runs.
    Change,
    /// Speed, or more hardware.
    Throughput,
}

/// One thing to do.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Fix {
    /// What it costs.
    pub cost: Cost,
    /// What to do.
    pub action: String,
    /// What a replay predicts, if it is a setting that could be tried.
    pub predicted: Option<Trial>,
}

impl fmt::Display for Fix {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.action)?;
        let Some(Trial { ooms, peak_reserved, .. }) = &self.predicted else { return Ok(()) };
        write!(f, " (replayed: {ooms} failed, {} reserved at most)", peak_reserved.approximate())
    }
}

pub(super) fn fixes(case: &Case, verdict: &Verdict, trials: &[Trial]) -> Vec<Fix> {
    let is_hip = case.message.as_ref().is_some_and(|message| message.is_hip);
    let variable = if is_hip { "PYTORCH_HIP_ALLOC_CONF" } else { "PYTORCH_CUDA_ALLOC_CONF" };
    let tried = trials.iter().filter(|trial| trial.helps).take(MOST_SETTINGS).map(|trial| Fix {
        cost: Cost::Setting,
        action: match trial.conf.as_str() {
            "" => format!("unset {variable}"),
            conf => format!("set {variable}={conf}"),
        },
        predicted: Some(trial.clone()),
    });
    let mut fixes: Vec<_> = tried.collect();
    let mut add = |cost, action| fixes.push(Fix { cost, action, predicted: None });
    let is_expandable = case.message.as_ref().is_some_and(|message| message.is_expandable)
        || case.moment.as_ref().is_some_and(|moment| moment.policy.settings().expandable);
    let has_holes = verdict.causes().any(|cause| cause == Cause::Fragmentation);
    if has_holes && trials.is_empty() && !is_expandable {
        let action = format!(
            "set {variable}=expandable_segments:True (PyTorch 2.1 and later; not tried by replay)"
        );
        add(Cost::Setting, action);
    }
    let has_sign = |cause: &Cause| *cause == Cause::Workspace && case.workspace.is_given();
    let causes =
        [verdict.cause].into_iter().chain(verdict.also_plausible.iter().copied().filter(has_sign));
    causes.flat_map(|cause| remedies(case, cause)).for_each(|(cost, action)| add(cost, action));
    let missing = case.over_limit().filter(|_| verdict.cause == Cause::Limit).or(case.shortfall());
    let is_hopeless = matches!(
        verdict.cause,
        Cause::Undetermined | Cause::TooLargeRequest | Cause::DriverReserve
    );
    if let Some(missing) = missing.filter(|size| !is_hopeless && *size <= case.account.in_use()) {
        let action = format!(
            "hold at least {} less: a smaller batch, activation checkpointing, lower precision \
             or sharding",
            missing.approximate()
        );
        add(Cost::Throughput, action);
    }
    fixes.sort_by_key(|fix| fix.cost);
    fixes
}

fn remedies(case: &Case, cause: Cause) -> Vec<(Cost, String)> {
    let change = |action: &str| (Cost::Change, action.to_owned());
    match cause {
        Cause::Fragmentation => vec![change(
            "keep tensor shapes steady (pad or bucket batches), and allocate long-lived tensors \
             first",
        )],
        Cause::OtherProcess => vec![
            (Cost::Setting, "move to a free GPU with CUDA_VISIBLE_DEVICES".into()),
            match case.account.others.first().and_then(|process| process.pid) {
                Some(pid) => {
                    change(&format!("have process {pid} stopped, or made to give memory back"))
                }
                None => change(
                    "find the other processes with nvidia-smi on the host, and have them stopped",
                ),
            },
        ],
        Cause::NonTorchMemory => vec![change(
            "destroy unused NCCL process groups and make fewer; cap any other GPU library in the \
             process",
        )],
        Cause::PrivatePools => vec![change(
            "delete graphs that are no longer replayed, or capture them into one pool \
             (torch.cuda.graph(g, pool=...))",
        )],
        Cause::Workspace => vec![(
            Cost::Setting,
            "set torch.backends.cudnn.benchmark = False, or cap workspaces in MiB with \
             CUDNN_CONV_WSCAP_DBG"
                .into(),
        )],
        Cause::DriverReserve => {
            let free = case.figures.free.unwrap_or_default().approximate();
            vec![change(&format!(
                "size the request by torch.cuda.mem_get_info() ({free} free), not by the GPU's \
             total"
            ))]
        }
        Cause::Limit => {
            let needed = case.figures.requested.map(|request| request + case.account.reserved());
            let target = needed.map(|size| format!(" to over {}", Bytes::approximate(size)));
            let action = format!(
                "raise the limit{} (set_per_process_memory_fraction)",
                target.unwrap_or_default()
            );
            vec![(Cost::Setting, action)]
        }
        Cause::TooLargeRequest if case.wording() == Wording::Exabyte => {
            vec![change(
                "find the size that overflowed or was never initialized in the failing call",
            )]
        }
        Cause::TooLargeRequest => vec![
            change(
                "check the shapes in the failing call for an unintended broadcast or input size",
            ),
            (
                Cost::Throughput,
                "compute that tensor in chunks, or spread it over several GPUs".into(),
            ),
        ],
        Cause::CardFull => vec![change(
            "drop tensors that are no longer needed (kept losses and outputs), and run inference \
             under torch.no_grad()",
        )],
        Cause::Undetermined => Vec::new(),
    }
}

/// The one command that would best tell the plausible causes apart.
pub(super) fn next_command(case: &Case, verdict: &Verdict) -> Option<&'static str> {
    let is_open = |cause| verdict.also_plausible.contains(&cause);
    let account = &case.account;
    let holders_unknown = account.outside_pytorch.is_none() || account.own_pid.is_some();
    if !case.failed || verdict.also_plausible.is_empty() {
        None
    } else if is_open(Cause::Limit) && case.figures.allowed.is_none() {
        Some("grep -rn memory_fraction .  # then give the limit with --limit")
    } else if case.figures.requested.is_none() && case.message.is_none() {
        Some("allocheck explain LOG FILE...  # with the log that holds the error message")
    } else if (is_open(Cause::OtherProcess) || is_open(Cause::NonTorchMemory)) && holders_unknown {
        Some(
            "nvidia-smi --query-compute-apps=pid,process_name,used_memory --format=csv  # while \
             the job runs",
        )
    } else if case.history.is_none()
        && !is_open(Cause::TooLargeRequest)
        && verdict.cause != Cause::TooLargeRequest
    {
        Some(
            "torch.cuda.memory._record_memory_history()  # at the start; then \
             _dump_snapshot(PATH) at the failure",
        )
    } else if is_open(Cause::Workspace) || verdict.cause == Cause::Workspace {
        Some("CUDNN_CONV_WSCAP_DBG=128 python ...  # a failure that then goes away was a workspace")
    } else if account.driver_reserve.is_none()
        && verdict.causes().any(|c| c == Cause::DriverReserve)
    {
        Some(
            "nvidia-smi --query-gpu=memory.total,memory.reserved,memory.used,memory.free \
             --format=csv",
        )
    } else {
        None
    }
}
