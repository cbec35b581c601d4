//! Each command, run as a user would run it.

mod bench;
#[cfg(target_os = "linux")]
mod card;
mod check;
#[cfg(target_os = "linux")]
mod foreign;
mod gate;
#[cfg(target_os = "linux")]
mod gate_coverage;
mod outputs;
#[cfg(target_os = "linux")]
mod peers;
mod released;
mod replay;
#[cfg(target_os = "linux")]
mod saved;
mod shell;
#[cfg(target_os = "linux")]
mod verdicts;
