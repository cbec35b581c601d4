//! The commands that work on traces.

mod replay;

use crate::output::Outcome;

#[derive(clap::Subcommand)]
pub enum Command {
    Replay(replay::Args),
}

impl Command {
    pub fn run(self) -> anyhow::Result<Outcome> {
        match self {
            Command::Replay(args) => args.run(),
        }
    }
}
