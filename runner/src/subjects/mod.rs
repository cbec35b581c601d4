//! Subjects: how they are spelt, and what each is once it is loaded.

pub(crate) mod card;
mod loading;
mod names;
pub(crate) mod sub_allocator;

#[cfg(target_os = "linux")]
pub(crate) use loading::Known;
pub use loading::{Loaded, Options};
#[cfg(target_os = "linux")]
pub(crate) use names::Peer;
pub use names::{SubjectName, catalogue};
