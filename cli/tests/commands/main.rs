//! Each command, run as a user would run it.

mod bench;
#[cfg(target_os = "linux")]
mod card;
mod check;
#[cfg(target_os = "linux")]
mod foreign;
mod gate;
mod outputs;
#[cfg(target_os = "linux")]
mod peers;
mod replay;
mod shell;
