//! `allocheck check`.

mod effort;
mod result;

use std::path::PathBuf;

use allocheck_model::Policy;
use allocheck_runner::{SubjectName, catalogue};
use serde_json::json;

pub use effort::Effort;

use crate::options::Typed;
use crate::output::Outcome;
use crate::{files, record};

/// Check an allocator on generated sequences, and shrink what fails
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allocheck check
  allocheck check planted:coalesce-across-segments
  allocheck check --policy pytorch@2.5,max_split_size_mb:128 --time 60s")]
pub struct Args {
    /// What to check; --list names them all
    #[arg(default_value = "fast")]
    subject: Typed<SubjectName>,
    /// The policy that the subject claims: NAME[@VERSION][,key:value...]. Settings that are not
    /// named are drawn
    #[arg(long)]
    policy: Option<Typed<Policy>>,
    /// Also save one long case as a recording (.jsonl, .jsonl.gz)
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
    /// List the subjects
    #[arg(long)]
    list: bool,
    #[command(flatten)]
    effort: Effort,
}

impl Args {
    pub fn run(self) -> anyhow::Result<Outcome> {
        if self.list {
            return Ok(list());
        }
        if let Some(path) = &self.record {
            let mut inputs = self.effort.saved_files()?;
            inputs.extend(self.subject.value.file().map(PathBuf::from));
            files::check_output(path, &inputs)?;
        }
        let loaded = self.effort.load(&self.subject.value, self.policy.as_ref())?;
        let mut result = self.effort.check(&self.subject, &loaded, self.policy.as_ref())?;
        if let Some(path) = &self.record {
            let recorded = record::long_case(&result.plan, result.checked.seed).and_then(|trace| {
                let transcript =
                    loaded.subject.transcribe(&trace, self.effort.campaign(&loaded).bounds())?;
                record::save(path, &self.subject.text, &loaded, &trace, &transcript)
            });
            result.checked.notes.extend(files::unwritten(recorded, &mut result.checked.judgement));
        }
        Ok(result.outcome())
    }
}

fn list() -> Outcome {
    let subjects = catalogue();
    let width = subjects.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    let text =
        subjects.iter().map(|(name, meaning)| format!("{name:width$}  {meaning}\n")).collect();
    let rows: Vec<_> =
        subjects.iter().map(|(name, what)| json!({"name": name, "description": what})).collect();
    Outcome::done(text, json!({ "subjects": rows }))
}
