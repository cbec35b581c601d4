//! What a trace says about its device.

use strum::{Display, EnumString, VariantArray, VariantNames};

use crate::{Bytes, GIB};

/// The simulated device before the first op.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceSpec {
    /// What the allocator can obtain. The context and the reserve come on top.
    pub capacity: Bytes,
    /// What the driver keeps for itself.
    pub reserve: Bytes,
    /// What each process pays for its context.
    pub context: Bytes,
    /// The size of a physical page: 2 MiB or 64 KiB.
    pub page: Bytes,
    /// Where new ranges go.
    pub addresses: AddressOrder,
    /// Whether the processes are MPS clients, which share the server's context.
    pub mps: bool,
    /// The index of the GPU that the allocator is on. Other GPUs are of the same size.
    pub gpu: u32,
    /// Whether streams start out finishing their work at once, rather than when told to.
    pub idle_streams: bool,
    /// Whether a request is refused unless the recording shows it granted.
    pub recorded_grants_only: bool,
}

/// Where the driver puts a new range.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumString, VariantArray, VariantNames,
)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum AddressOrder {
    /// Directly below the last one, which is the best single guess at a real driver (R60).
    #[default]
    Descending,
    /// Directly above the last one.
    Ascending,
    /// Where a range was last given back, if it fits there.
    Reused,
    /// Above or below, with gaps, in a fixed irregular pattern.
    Scattered,
}

impl DeviceSpec {
    /// The largest capacity, reserve or context.
    pub const LARGEST: Bytes = Bytes(1 << 56);

    /// The total that CUDA reports, which leaves out the driver's reserve.
    pub fn total(&self) -> Bytes {
        self.capacity + self.context
    }
}

impl Default for DeviceSpec {
    fn default() -> DeviceSpec {
        DeviceSpec {
            capacity: Bytes(80 * GIB),
            reserve: Bytes::ZERO,
            context: Bytes::ZERO,
            page: Bytes::mib(2),
            addresses: AddressOrder::default(),
            mps: false,
            gpu: 0,
            idle_streams: false,
            recorded_grants_only: false,
        }
    }
}
