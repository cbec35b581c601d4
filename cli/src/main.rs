//! The `allocheck` binary: arguments, wiring and printing.

mod bench;
mod check;
mod files;
mod gate;
mod lab;
mod options;
mod output;
mod record;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use output::Outcome;

/// Checks GPU caching allocators against a reference model, with no GPU.
///
/// Exit status: 0 for a pass, 1 if a check failed or a replay did not match its recording, 2 if the
/// run was inconclusive or the command could not do its job.
#[derive(Parser)]
#[command(name = "allocheck", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON object on standard output, with sizes in bytes
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    Check(check::Args),
    Gate(gate::Args),
    Bench(bench::Args),
    #[command(flatten)]
    Lab(lab::Command),
    /// Print a shell's completion script
    #[command(
        after_help = "Example:\n  allocheck completions bash > ~/.local/share/bash-completion/completions/allocheck"
    )]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

fn main() -> ExitCode {
    if std::env::args_os().nth(1).is_some_and(|first| first == allocheck_runner::WORKER_ARGUMENT) {
        return ExitCode::from(if allocheck_runner::serve_as_worker().is_ok() { 0 } else { 2 });
    }
    let Cli { command, json } = Cli::parse();
    let outcome = match command {
        Command::Check(args) => args.run(),
        Command::Gate(args) => args.run(),
        Command::Bench(args) => args.run(),
        Command::Lab(command) => command.run(),
        Command::Completions { shell } => Ok(completions(shell)),
    };
    output::finish(outcome, json)
}

fn completions(shell: clap_complete::Shell) -> Outcome {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "allocheck", &mut script);
    let text = String::from_utf8_lossy(&script).into_owned();
    let json = serde_json::json!({ "script": text });
    Outcome::done(text, json)
}
