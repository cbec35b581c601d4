//! The commands that work on traces.

mod compare;
mod convert;
mod explain;
mod gpu_options;
mod replay;
mod worst;

use crate::output::Outcome;

#[derive(clap::Subcommand)]
pub enum Command {
    Replay(replay::Args),
    Compare(compare::Args),
    Worst(worst::Args),
    Explain(explain::Args),
    Convert(convert::Args),
}

impl Command {
    pub fn run(self) -> anyhow::Result<Outcome> {
        match self {
            Command::Replay(args) => args.run(),
            Command::Compare(args) => args.run(),
            Command::Worst(args) => args.run(),
            Command::Explain(args) => args.run(),
            Command::Convert(args) => args.run(),
        }
    }
}
