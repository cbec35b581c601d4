//! The allocators that allocheck ships.
//!
//! [`Fast`] places every block exactly where the reference model does, at a fraction of the cost. It
//! shares types and settings with the model and never a decision, since a shared bug would pass as
//! agreement. [`Locked`] is the same allocator under PyTorch's own contract.

pub mod fast;
mod lock;
mod locked;

pub use fast::{Basic, Fast, Full, Handle};
pub use lock::{Guard, Lock, Poisoned};
pub use locked::{ByAddress, InvalidPointer, Locked};
