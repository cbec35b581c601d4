//! Each check on its own: the model tells one lie, and the check that is meant for it must notice.

mod accounting;
mod cases;
mod conformance;
mod efficiency;
mod liar;
mod replays;
mod session;
mod threads;
mod verdicts;
