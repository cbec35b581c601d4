//! The commands that work on other tools' files, run as a user would run them.

mod compare;
mod convert;
mod explain;
mod formats;
mod jobs;
#[allow(dead_code, reason = "it is shared with the other commands' tests")]
#[path = "../commands/shell.rs"]
mod shell;
mod worst;

/// A path under `examples/recordings/`.
fn recording(name: &str) -> String {
    shell::example(&format!("recordings/{name}"))
}

/// A size in JSON.
#[track_caller]
fn bytes(value: &serde_json::Value) -> u64 {
    value.as_u64().unwrap()
}
