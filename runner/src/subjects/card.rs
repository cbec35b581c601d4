//! Puts a subject on a real GPU.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;
use std::sync::{Arc, Mutex};

use allocheck_cuda::{Card, CudaDevice, GpuFault, OnGpu};
use allocheck_harness::{CannotRun, Check, InProcess, Violation};
use allocheck_model::sim::Holder;
use allocheck_model::trace::{Expect, Expectation};
use allocheck_model::{Bytes, Device, GIB, Op, Trace};
use serde::{Deserialize, Serialize};

use crate::task::Local;

/// Unless told otherwise, a run keeps to a quarter of what is free, and to no more than this.
const LARGEST_USUAL_SHARE: Bytes = Bytes(8 * GIB);

/// A real driver maps page by page, so only short cases can afford requests of gigabytes.
pub(super) const BYTES_PER_CASE: Bytes = Bytes(64 * GIB);

/// Makes `--device cuda` use the CUDA shim, so that the code for real GPUs runs with none.
#[cfg(target_os = "linux")]
const SHIM_VARIABLE: &str = "ALLOCHECK_STAND_IN_CARD";

/// What is underneath a subject.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum DeviceName {
    /// The simulated device alone.
    #[default]
    Sim,
    /// The GPU with this index.
    Cuda(u32),
}

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            DeviceName::Sim => write!(f, "sim"),
            DeviceName::Cuda(0) => write!(f, "cuda"),
            DeviceName::Cuda(gpu) => write!(f, "cuda:{gpu}"),
        }
    }
}

impl FromStr for DeviceName {
    type Err = CannotRun;

    fn from_str(text: &str) -> Result<DeviceName, CannotRun> {
        match (text, text.strip_prefix("cuda:").map(str::parse)) {
            ("sim", _) => Ok(DeviceName::Sim),
            ("cuda", _) => Ok(DeviceName::Cuda(0)),
            (_, Some(Ok(gpu))) => Ok(DeviceName::Cuda(gpu)),
            _ => Err(CannotRun("a device is sim, cuda or cuda:N".into())),
        }
    }
}

/// A GPU, and how much of it a run may use.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct GpuShare {
    /// Its index.
    pub gpu: u32,
    /// Its name.
    pub name: String,
    /// The most that is held on it at once.
    pub share: Bytes,
}

/// Makes sure that it is the driver that the GPU's code finds, whatever is loaded later. If the
/// stand-in plays the driver, `cuda_names` are those that a subject will want of it.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
pub(crate) fn load_driver(cuda_names: &BTreeSet<String>) -> Result<(), CannotRun> {
    #[cfg(target_os = "linux")]
    if std::env::var_os(SHIM_VARIABLE).is_some() {
        use allocheck_foreign::shim;
        let mut setup = allocheck_model::Setup::default();
        (setup.device.capacity, setup.device.idle_streams) = (Bytes(1024 * GIB), true);
        shim::keep(Box::new(crate::timing::SharedDevice::new(&setup)));
        shim::install(cuda_names).map_err(|error| CannotRun(error.0))?;
    }
    allocheck_cuda::load_driver().map_err(|error| CannotRun(error.to_string()))
}

impl GpuShare {
    pub(crate) fn find(gpu: u32, share: Option<Bytes>) -> Result<GpuShare, CannotRun> {
        load_driver(&BTreeSet::new())?;
        let mut card = CudaDevice::open(gpu).map_err(|error| CannotRun(error.to_string()))?;
        let free = card.memory_info().free;
        let share = share.unwrap_or(Bytes(free.0 / 4).min(LARGEST_USUAL_SHARE)).min(free);
        if share < Bytes::mib(2) {
            return Err(CannotRun(format!(
                "a share of {share} is less than one page of the GPU, 2MiB"
            )));
        }
        Ok(GpuShare { gpu, name: card.name(), share: share.down(Bytes::mib(2)) })
    }

    /// Holds a trace to the share, and drops what it expects of another driver's addresses. The total that
    /// its policy sees stays as it was, unless the trace has other processes.
    pub fn confine(&self, trace: &mut Trace) {
        let is_of_addresses = |e: &Expectation| {
            matches!(e.what, Expect::Address(_) | Expect::Driver(_) | Expect::Layout(_))
        };
        if trace.expectations.iter().any(is_of_addresses) || !trace.setup.start.is_empty() {
            trace.forget_answers();
        }
        let setup = &mut trace.setup;
        let beyond = setup.device.capacity.saturating_sub(self.share);
        setup.device.capacity -= beyond;
        // The total is kept up by a larger context, which another process would have to pay too.
        if !trace.ops.iter().any(|op| matches!(op, Op::Claim(Holder::Process(_), _))) {
            setup.device.context += beyond;
        }
    }
}

fn report(fault: GpuFault) -> ! {
    let corruption = match fault {
        GpuFault::Corruption(corruption) => corruption,
        // Unwinding would make it a crash of the subject.
        #[cfg(target_os = "linux")]
        GpuFault::OwnDriver => allocheck_foreign::exit::cannot_run(
            "the subject opens libcuda.so.1 by itself, so on a real GPU its calls cannot be seen; check it with --device sim",
        ),
        #[cfg(not(target_os = "linux"))]
        GpuFault::OwnDriver => unreachable!("no foreign code is loaded"),
    };
    let violation = Violation {
        focus: Some(corruption.block),
        ..*Check::Overlap.broken(corruption.to_string())
    };
    std::panic::resume_unwind(Box::new(violation))
}

/// The same allocators, on the GPU if there is one. A GPU is opened at the first case, so a fork gets its own.
pub(crate) fn on_gpu(local: Local, gpu: Option<u32>) -> Local {
    let Some(gpu) = gpu else { return local };
    let idle: Arc<Mutex<Vec<Card>>> = Arc::default();
    let allocators = InProcess::new(move |setup, device: &mut dyn Device| {
        let (idle, spare) =
            (Arc::clone(&idle), idle.lock().expect("nothing panics with it in hand").pop());
        let card = spare.map_or_else(|| Card::open(gpu), Ok);
        let card = card.unwrap_or_else(|error| {
            std::panic::resume_unwind(Box::new(CannotRun(error.to_string())))
        });
        let done = move |card| idle.lock().expect("nothing panics with it in hand").push(card);
        OnGpu::new(card, device, |device| local.allocators.factory()(setup, device), report, done)
    });
    Local { allocators, hot_paths: local.hot_paths }
}
