//! What every command prints, and how it ends.

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use allocheck_harness::{Judgement, Verdict};
use anstyle::{AnsiColor, Style};
use indicatif::{ProgressBar, ProgressStyle};

/// How long a log goes without a word.
const SILENCE: Duration = Duration::from_secs(10);

/// A command's result, in both of its forms.
pub struct Outcome {
    pub verdict: Verdict,
    pub text: String,
    pub json: serde_json::Value,
}

impl Outcome {
    /// The result of a command that judges nothing.
    pub fn done(text: String, json: serde_json::Value) -> Outcome {
        Outcome { verdict: Verdict::Pass, text, json }
    }

    /// The result of one that does. The verdict and its reasons are the first keys of the JSON.
    pub fn judged(judgement: &Judgement, text: String, rest: serde_json::Value) -> Outcome {
        let mut json =
            serde_json::json!({"verdict": judgement.verdict(), "reasons": judgement.reasons()});
        rest.as_object().into_iter().flatten().for_each(|(key, value)| json[key] = value.clone());
        Outcome { verdict: judgement.verdict(), text, json }
    }
}

/// The line that gives a verdict on `what`, and the reasons unless it is a failure, which is printed whole.
pub fn verdict_lines(judgement: &Judgement, what: &str) -> String {
    let verdict = judgement.verdict();
    let style = match verdict {
        Verdict::Pass => good,
        Verdict::Approximate | Verdict::Inconclusive => notable,
        Verdict::Fail => bad,
    };
    let reasons = judgement.reasons().iter().filter(|_| verdict != Verdict::Fail);
    let reasons: String = reasons.map(|reason| field("because", reason) + "\n").collect();
    format!("{} {what}\n{reasons}", style(&format!("{verdict:<9}")))
}

/// Appends a line to a `String`.
macro_rules! say {
    ($text:expr, $($format:tt)*) => {{
        $text.push_str(&format!($($format)*));
        $text.push('\n');
    }};
}
pub(crate) use say;

/// Prints the result and gives the exit status.
pub fn finish(outcome: anyhow::Result<Outcome>, json: bool) -> ExitCode {
    let printed = outcome.and_then(|outcome| {
        let text = if json { format!("{:#}\n", outcome.json) } else { outcome.text };
        match anstream::stdout().write_all(text.as_bytes()) {
            // A reader that has seen enough does not change the verdict.
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(outcome.verdict),
        }
    });
    match printed {
        Ok(verdict) => ExitCode::from(verdict.exit_status()),
        Err(error) => {
            let _ = writeln!(anstream::stderr(), "{}: {error:#}", bad("error"));
            ExitCode::from(2)
        }
    }
}

fn styled(text: &str, colour: AnsiColor) -> String {
    let style = Style::new().bold().fg_color(Some(colour.into()));
    format!("{style}{text}{style:#}")
}

pub fn good(text: &str) -> String {
    styled(text, AnsiColor::Green)
}

pub fn bad(text: &str) -> String {
    styled(text, AnsiColor::Red)
}

pub fn notable(text: &str) -> String {
    styled(text, AnsiColor::Yellow)
}

/// A count with its thousands apart.
pub fn count(number: u64) -> String {
    indicatif::HumanCount(number).to_string()
}

/// A count with its noun: `1 op`, `2,000 ops`.
pub fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

/// A labelled paragraph, with its lines under each other.
pub fn field(label: &str, text: &str) -> String {
    let (first, rest) = (format!("{label:<10}"), " ".repeat(10));
    let options = textwrap::Options::new(100).initial_indent(&first).subsequent_indent(&rest);
    textwrap::fill(
        text,
        options.break_words(false).word_splitter(textwrap::WordSplitter::NoHyphenation),
    )
}

/// A sign of life on standard error for work of unknown length.
pub fn spinner(doing: &'static str) -> ProgressBar {
    let spinner = ProgressBar::new_spinner().with_message(doing);
    spinner.enable_steady_tick(Duration::from_millis(200));
    shown_in_logs(spinner.with_finish(indicatif::ProgressFinish::AndClear))
}

/// A bar on standard error.
pub fn progress_bar(length: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:32} {percent:>3}%  {elapsed}  {msg}");
    let bar = ProgressBar::new(length).with_style(style.expect("the template is valid"));
    bar.enable_steady_tick(Duration::from_millis(200));
    shown_in_logs(bar.with_finish(indicatif::ProgressFinish::AndClear))
}

/// Where standard error is no terminal, a bar writes a line now and then instead.
fn shown_in_logs(bar: ProgressBar) -> ProgressBar {
    if bar.is_hidden() {
        let weak = bar.downgrade();
        std::thread::spawn(move || {
            loop {
                std::thread::sleep(SILENCE);
                let Some(bar) = weak.upgrade() else { return };
                let percent = |all: u64| 100 * bar.position().min(all) / all.max(1);
                let share = bar.length().map(|all| format!(", {}%", percent(all)));
                let (seconds, share) = (bar.elapsed().as_secs(), share.unwrap_or_default());
                let _ = writeln!(io::stderr(), "after {seconds} s{share}: {}", bar.message());
            }
        });
    }
    bar
}

/// A flag that the first Ctrl-C sets. The second ends the process.
pub fn interruption() -> &'static AtomicBool {
    static INTERRUPTED: AtomicBool = AtomicBool::new(false);
    let mut first = None;
    // It can only fail if it is set already.
    let _ = ctrlc::set_handler(move || {
        INTERRUPTED.store(true, Ordering::Relaxed);
        // `timeout` and job runners signal the process and then its group, which is one request.
        if first.get_or_insert_with(Instant::now).elapsed() > Duration::from_millis(100) {
            std::process::exit(130);
        }
    });
    &INTERRUPTED
}

/// Columns with a heading each. All but the first `labels` are aligned to the right.
pub fn table(
    headings: impl IntoIterator<Item = String>,
    rows: Vec<Vec<String>>,
    labels: usize,
) -> String {
    let mut table = comfy_table::Table::new();
    table
        .load_preset(comfy_table::presets::NOTHING)
        .set_header(headings.into_iter().collect::<Vec<_>>())
        .add_rows(rows);
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 1));
        if index >= labels {
            column.set_cell_alignment(comfy_table::CellAlignment::Right);
        }
    }
    table.trim_fmt() + "\n"
}
