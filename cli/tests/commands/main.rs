//! Each command, run as a user would run it.

mod check;
mod replay;
mod shell;
