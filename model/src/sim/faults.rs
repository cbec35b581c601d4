//! Refusals that a trace injects.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantArray, VariantNames};

/// A driver call, or a class of them.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Display,
    EnumString,
    VariantArray,
    VariantNames,
    Serialize,
    Deserialize,
)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
pub enum Call {
    /// Either of the calls that take physical memory: `malloc` and `create`.
    #[default]
    Memory,
    /// `cudaMalloc`.
    Malloc,
    /// `cuMemCreate`.
    Create,
    /// `cuMemAddressReserve`.
    Reserve,
    /// `cuMemMap`.
    Map,
    /// `cuMemSetAccess`.
    SetAccess,
    /// `cudaFree`.
    Free,
    /// `cuMemRelease`.
    Release,
    /// `cuMemUnmap`.
    Unmap,
    /// `cuMemAddressFree`.
    Unreserve,
    /// `cudaEventRecord`.
    RecordEvent,
    /// `cudaEventQuery`.
    QueryEvent,
    /// Any wait for an event or a stream.
    Wait,
    /// Every call.
    Any,
}

impl Call {
    /// Whether a refusal of it is the ordinary lack of memory that every policy has rules for.
    pub fn takes_memory(self) -> bool {
        matches!(self, Call::Memory | Call::Malloc | Call::Create)
    }

    pub(super) fn obtains(self) -> bool {
        self.takes_memory() || matches!(self, Call::Reserve | Call::Map | Call::SetAccess)
    }

    fn includes(self, call: Call) -> bool {
        self == call || self == Call::Any || self == Call::Memory && call.takes_memory()
    }
}

/// An order to refuse calls that would have succeeded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    /// Which calls it counts.
    pub call: Call,
    /// How many of them pass first.
    pub after: u32,
    /// How many are then refused.
    pub times: u32,
}

impl Refusal {
    /// The next call for memory is refused.
    pub const ONCE: Refusal = Refusal { call: Call::Memory, after: 0, times: 1 };
}

/// The refusals that are still to come: the latest order for each kind of call.
#[derive(Debug, Default)]
pub(super) struct Faults(Vec<Refusal>);

impl Faults {
    pub fn add(&mut self, refusal: Refusal) {
        self.0.retain(|earlier| earlier.call != refusal.call);
        self.0.extend((refusal.times > 0).then_some(refusal));
    }

    pub fn refuses(&mut self, call: Call) -> bool {
        let mut refused = false;
        self.0.retain_mut(|refusal| {
            if refusal.call.includes(call) {
                refused |= refusal.after == 0;
                refusal.times -= u32::from(refusal.after == 0);
                refusal.after = refusal.after.saturating_sub(1);
            }
            refusal.times > 0
        });
        refused
    }
}
