//! One allocator for each GPU, behind a lock of its own.

use std::ffi::c_int;
use std::sync::{Mutex, OnceLock};

use allocheck_cuda::CudaDevice;
use allocheck_impls::{ByAddress, Guard, Lock};
use allocheck_model::policy::Family;
use allocheck_model::{Address, Bytes, Device, Policy, Setup, StreamId};

/// As many as PyTorch can have.
const MOST_GPUS: usize = 120;

static CARDS: [OnceLock<Result<Lock<Card>, String>>; MOST_GPUS] = [const { OnceLock::new() }; _];

/// The policy and the limit, if they were set.
static CONFIGURED: Mutex<Option<(Policy, Option<Bytes>)>> = Mutex::new(None);

pub(crate) struct Card {
    pub allocator: ByAddress,
    device: CudaDevice,
    streams: u32,
}

fn parse(policy: &str) -> Result<Policy, String> {
    match policy.parse::<Policy>().map_err(|error| error.to_string())? {
        policy if Family::ALL.contains(&policy.family()) => Ok(policy),
        policy => Err(format!("the fast allocator does not have the policy `{policy}`")),
    }
}

pub(crate) fn configure(policy: &str, limit: Option<Bytes>) -> Result<(), String> {
    let policy = parse(policy)?;
    *CONFIGURED.lock().expect("nothing panics with it in hand") = Some((policy, limit));
    Ok(())
}

/// `ALLOCHECK_POLICY`, or else PyTorch's policy with the settings that PyTorch would read (R44).
fn policy_of_the_environment() -> Result<Policy, String> {
    let conf = || {
        ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"]
            .into_iter()
            .find_map(|name| std::env::var(name).ok())
    };
    parse(
        &std::env::var("ALLOCHECK_POLICY")
            .unwrap_or_else(|_| format!("pytorch,{}", conf().unwrap_or_default())),
    )
}

fn start(gpu: u32) -> Result<Lock<Card>, String> {
    let configured = CONFIGURED.lock().expect("nothing panics with it in hand").clone();
    let (policy, limit) =
        configured.map_or_else(|| policy_of_the_environment().map(|policy| (policy, None)), Ok)?;
    let mut device = CudaDevice::open(gpu).map_err(|error| error.to_string())?;
    let mut setup = Setup { limit, ..Setup::under(policy) };
    setup.device.capacity = device.memory_info().total;
    Ok(Lock::new(Card { allocator: ByAddress::new(&setup), device, streams: 0 }))
}

/// A GPU whose allocator has panicked is not used again, since its books may be wrong.
fn lock(card: &'static Result<Lock<Card>, String>) -> Result<Guard<'static, Card>, String> {
    card.as_ref()?.lock().map_err(|error| error.to_string())
}

/// The GPU with this index, which is started at its first use.
#[inline]
pub(crate) fn open(index: c_int) -> Result<Guard<'static, Card>, String> {
    let slot = CARDS.get(index as usize).ok_or_else(|| format!("there is no GPU {index}"))?;
    lock(slot.get_or_init(|| start(index as u32)))
}

/// The GPUs that have been used, each locked in its turn.
pub(crate) fn opened() -> impl Iterator<Item = Guard<'static, Card>> {
    CARDS.iter().filter_map(|slot| lock(slot.get()?).ok())
}

/// A `cudaStream_t`. Rust code has no way to make one.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Stream(usize);

impl Card {
    #[inline]
    fn stream(&mut self, Stream(handle): Stream) -> StreamId {
        // SAFETY: a `Stream` only ever comes from a C caller, who promises a valid one.
        let stream = unsafe { self.device.adopt_stream(handle) };
        if stream.0 == self.streams {
            self.streams += 1;
            self.allocator.fast().rank_next_stream(handle as u64);
        }
        stream
    }

    #[inline]
    pub fn allocate(&mut self, size: Bytes, handle: Stream) -> Result<Address, String> {
        let stream = self.stream(handle);
        // The default stream cannot be captured, so the usual request is spared the question.
        if handle.0 != 0 && self.device.is_capturing(stream) == Ok(true) {
            return Err("the allocheck allocator does not support CUDA graph capture: a graph would go on \
                        using blocks that are handed out again. Use PyTorch's own allocator for graphs."
                .into());
        }
        let block = self.allocator.allocate(&mut self.device, size, stream);
        block.map(|block| block.address).map_err(|error| error.to_string())
    }

    #[inline]
    pub fn release(&mut self, block: Address) -> Result<(), String> {
        self.allocator.release(&mut self.device, block).map_err(|error| error.to_string())
    }

    /// Says whether the block is this GPU's.
    pub fn share(&mut self, block: Address, handle: Stream) -> bool {
        self.allocator.holds(block) && {
            let stream = self.stream(handle);
            self.allocator.share(block, stream).is_ok()
        }
    }

    pub fn empty_cache(&mut self) {
        self.allocator.fast().flush(&mut self.device, None);
    }
}
