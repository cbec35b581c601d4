//! The exhaustive search at a chosen depth: `cargo run --release -p allocheck-proofs --example search 6`.

use std::process::ExitCode;
use std::time::Instant;

use allocheck_impls::{Fast, Full};
use allocheck_proofs::search::{POLICIES, Searched, search};

fn main() -> ExitCode {
    let Some(Ok(depth)) = std::env::args().nth(1).map(|text| text.parse()) else {
        eprintln!("give the depth, such as 6");
        return ExitCode::from(2);
    };
    for policy in POLICIES {
        let started = Instant::now();
        match search(&|setup, _| Box::new(Fast::<Full>::new(setup)), policy, depth) {
            Ok(Searched { states, sequences }) => {
                let seconds = started.elapsed().as_secs_f64();
                println!(
                    "{policy}: depth {depth}, {states} states, {sequences} sequences, {seconds:.0} s"
                );
            }
            Err(failure) => {
                println!("{failure}");
                return ExitCode::FAILURE;
            }
        }
    }
    ExitCode::SUCCESS
}
