//! Gets a subject ready to run.

use std::sync::Arc;

use allocheck_cuda::DriverPool;
use allocheck_harness::{Budget, Campaign, CannotRun, InProcess, Plan, Violation};
use allocheck_impls::{Fast, Full, Locked};
use allocheck_model::reference::model_of;
use allocheck_model::{Allocator, Bytes, Policy, Setup, Trace};

use super::SubjectName;
use super::card::{BYTES_PER_CASE, DeviceName, GpuShare, on_gpu};
use super::sub_allocator::OffsetAllocator;
use crate::Runner;
use crate::task::{Host, Local, MakeHotPath};
use crate::timing;

/// How a subject is to be run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Options {
    /// How many threads call it at once.
    pub threads: usize,
    /// Whether foreign code runs in this process, where a debugger sees it. Then it gets one case only.
    pub in_process: bool,
    /// What is underneath it.
    pub device: DeviceName,
    /// The most that it may hold of a GPU, if not the usual share.
    pub share: Option<Bytes>,
}

impl Default for Options {
    fn default() -> Options {
        Options { threads: 1, in_process: false, device: DeviceName::Sim, share: None }
    }
}

/// Names the known bug that a violation is, if it is one.
pub(crate) type Known = dyn Fn(&Violation, &Trace) -> Option<&'static str> + Sync;

/// A subject that is ready to run.
pub struct Loaded {
    /// What runs the cases.
    pub subject: Runner,
    /// The cases that it gets when no policy is named.
    pub plan: Plan,
    /// A budget that takes it seconds, not minutes.
    pub budget: Budget,
    /// What its real callers may ask of it, and no case does.
    pub not_covered: &'static [&'static str],
    /// Its known bugs.
    pub known: Box<Known>,
}

impl Loaded {
    pub(crate) fn new(host: impl Host + 'static, plan: Plan, options: Options) -> Loaded {
        let (host, threads) = (Arc::new(host), options.threads);
        let subject = Runner { host, threads, card: None, is_the_model: false };
        let budget = Campaign::default().budget;
        Loaded { subject, plan, budget, not_covered: &[], known: Box::new(|_, _| None) }
    }

    /// Its plan, with the policies that the user named in place of its own.
    pub fn plan_under(&self, policies: &[Policy]) -> Plan {
        let unclaimed_too = self.plan.unclaimed_too && policies.is_empty();
        let policies = if policies.is_empty() { &self.plan.policies } else { policies };
        // A setting that is named must not change in mid-case.
        let reconfigure =
            self.plan.reconfigure && policies.iter().all(|p| p.named().next().is_none());
        Plan { policies: policies.to_vec(), unclaimed_too, reconfigure, ..self.plan.clone() }
    }

    /// The policy that it follows in a trace: `claimed` or else its usual one, with the trace's settings
    /// if that policy has them.
    pub fn policy_in(&self, setup: &Setup, claimed: Option<&Policy>) -> Option<Policy> {
        let own = claimed.cloned().or_else(|| self.usual_policy())?;
        let conf = setup.policy.as_ref().map(Policy::conf).filter(|conf| !conf.is_empty());
        Some(conf.and_then(|conf| Policy::new(own.family(), &conf).ok()).unwrap_or(own))
    }

    /// The policy that it follows in a trace that names none.
    pub fn usual_policy(&self) -> Option<Policy> {
        match self.plan.policies.as_slice() {
            [] => None,
            _ if self.plan.unclaimed_too => None,
            [only] => Some(only.clone()),
            _ => Some(Policy::default()),
        }
    }
}

impl SubjectName {
    /// Refuses a policy that one of our own allocators would silently take for PyTorch's.
    pub fn can_follow(&self, policy: &Policy) -> Result<(), CannotRun> {
        match self {
            SubjectName::Fast | SubjectName::FastLocked if policy.family().is_peer() => {
                Err(CannotRun(format!(
                    "the fast allocator does not follow the policy `{policy}`: name another --policy, or use the subject `model`"
                )))
            }
            _ => Ok(()),
        }
    }

    /// Gets the subject ready. A real peer may first have to be fetched and its bridge built.
    pub fn load(&self, mut options: Options) -> Result<Loaded, CannotRun> {
        if *self == SubjectName::CudaAsync && options.device == DeviceName::Sim {
            options.device = DeviceName::Cuda(0);
        }
        let DeviceName::Cuda(gpu) = options.device else { return self.load_on(options, None) };
        let card = GpuShare::find(gpu, options.share)?;
        let mut loaded = self.load_on(options, Some(gpu))?;
        (loaded.plan.largest_device, loaded.plan.bytes_per_case) = (card.share, BYTES_PER_CASE);
        // A case in a worker pays for a context of its own.
        loaded.budget = Budget::Cases(if self.is_foreign() { 100 } else { 1_000 });
        loaded.subject.card = Some(card);
        Ok(loaded)
    }

    fn load_on(&self, options: Options, gpu: Option<u32>) -> Result<Loaded, CannotRun> {
        let mut plan = Plan::every_policy();
        let (allocators, hot_paths): (_, Option<Box<MakeHotPath>>) = match *self {
            SubjectName::Fast => {
                (InProcess::new(|setup, _| Fast::<Full>::new(setup)), Some(Box::new(timing::fast)))
            }
            SubjectName::FastLocked => {
                (InProcess::new(|setup, _| Locked::new(setup)), Some(Box::new(timing::fast_locked)))
            }
            SubjectName::Model => (InProcess::boxed(|setup, _| model_of(setup)), None),
            SubjectName::Planted(bug) => {
                plan = allocheck_planted::plan();
                (bug.subject(), None)
            }
            SubjectName::OffsetAllocator => {
                plan = Plan::claiming("tlsf".parse().ok()).without_settings();
                (
                    InProcess::new(|setup, _| OffsetAllocator::new(setup)),
                    Some(Box::new(timing::offset_allocator)),
                )
            }
            SubjectName::CudaAsync => {
                plan = Plan::default().without_settings();
                let pool = move |setup: &Setup| {
                    let pool = DriverPool::open(gpu.unwrap_or_default(), setup);
                    pool.unwrap_or_else(|error| {
                        std::panic::resume_unwind(Box::new(CannotRun(error.to_string())))
                    })
                };
                let timed = move |setup: &Setup, device| {
                    timing::hot_path(Box::new(pool(setup)) as Box<dyn Allocator>, setup, device)
                };
                (InProcess::new(move |setup, _| pool(setup)), Some(Box::new(timed)))
            }
            #[cfg(target_os = "linux")]
            _ => return crate::foreign::load(self, options, gpu),
            #[cfg(not(target_os = "linux"))]
            _ => return Err(CannotRun("foreign allocators can only be run on Linux".into())),
        };
        let mut loaded = Loaded::new(on_gpu(Local { allocators, hot_paths }, gpu), plan, options);
        loaded.subject.is_the_model = *self == SubjectName::Model;
        Ok(if options.threads > 1 {
            Loaded { budget: Budget::Cases(3_000), ..loaded }
        } else {
            loaded
        })
    }
}
