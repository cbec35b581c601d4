//! Each check on its own: the model tells one lie, and the check that is meant for it must notice.

mod accounting;
mod conformance;
mod efficiency;
mod liar;
mod session;
