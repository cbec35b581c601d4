//! A real GPU as a [`Device`](allocheck_model::Device), and the means to check an allocator on one.
//!
//! It builds with no toolkit, and loads the driver when a GPU is first opened. All memory is plain device
//! memory, never managed.
#![allow(unsafe_code, reason = "this is the CUDA boundary")]

mod context;
mod device;
mod driver_pool;
mod mirror;
mod on_gpu;
mod patterns;

pub use context::{NoGpu, load_driver};
pub use device::CudaDevice;
pub use driver_pool::DriverPool;
pub use on_gpu::{Card, GpuFault, OnGpu};
pub use patterns::{Corruption, Patterns};
