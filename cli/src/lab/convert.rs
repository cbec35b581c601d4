//! `allocheck convert`.

use std::path::PathBuf;

use allocheck_lab::formats::{Format, compressed_as};
use allocheck_model::Policy;
use anyhow::Context;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde_json::json;

use super::gpu_options::GpuOptions;
use crate::files;
use crate::output::{Outcome, counted, field, say, spinner};

/// Write a trace as our text, as minimalloc CSV, or as a snapshot for PyTorch's viewer
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allocheck convert examples/recordings/gpt2-fixed.default.pickle.xz job.trace
  allocheck convert workload:kv-cache lifetimes.csv
  allocheck convert job.trace expandable.pickle --policy pytorch,expandable_segments:True")]
pub struct Args {
    /// The trace, in any supported format; - for standard input
    input: PathBuf,
    /// The file to write: .trace, .csv or .pickle, with .gz or .xz after that to compress it
    output: PathBuf,
    /// The format, whatever the name
    #[arg(long, value_name = "FORMAT", ignore_case = true, value_parser = format())]
    to: Option<Format>,
    /// What if it had run under this policy?
    #[arg(long)]
    policy: Option<Policy>,
    #[command(flatten)]
    gpu_options: GpuOptions,
}

fn format() -> impl TypedValueParser<Value = Format> {
    PossibleValuesParser::new(Format::names()).try_map(|name| name.parse::<Format>())
}

impl Args {
    pub fn run(self) -> anyhow::Result<Outcome> {
        let name = self.output.display();
        let format = self.to.or(Format::of(&self.output));
        let format = format.with_context(|| {
            format!("{name}: end the name in .trace, .csv or .pickle, or give --to")
        })?;
        files::check_output(&self.output, std::slice::from_ref(&self.input))?;
        let _spinner = spinner("converting");
        let mut job = files::read_job(&self.input, self.gpu_options.gpu)?;
        job.trace.change_setup(self.policy, self.gpu_options.capacity, self.gpu_options.limit);
        files::write(&self.output, &compressed_as(&self.output, format.write(&job)?)?)?;

        let ops = job.trace.ops.len();
        let mut text = String::new();
        say!(
            text,
            "{}",
            field("wrote", &format!("{name}: {} as {format}", counted(ops as u64, "op")))
        );
        job.notes.iter().for_each(|note| say!(text, "{}", field("note", note)));
        let json = json!({"output": name.to_string(), "format": format.to_string(), "ops": ops, "notes": job.notes});
        Ok(Outcome::done(text, json))
    }
}
