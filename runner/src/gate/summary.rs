//! The gate's result in Markdown, which reads as well in a terminal as on a pull request.

use allocheck_harness::Failure;
use allocheck_model::Bytes;

use super::{Measured, MemoryRow, Side, SpeedRow};

/// A user's text, with nothing in it that Markdown or HTML would act on.
fn text(raw: &str) -> String {
    let escape = |c: char| match c {
        _ if c.is_control() => " ".to_owned(),
        '\\' | '`' | '*' | '_' | '[' | ']' | '<' | '>' | '|' | '&' | '~' | '$' => format!("\\{c}"),
        _ => c.to_string(),
    };
    raw.chars().map(escape).collect()
}

/// A block of code that nothing inside can end.
fn indented(code: &str) -> String {
    code.lines().map(|line| format!("    {line}").trim_end().to_owned() + "\n").collect()
}

/// A list with a blank line after it, or nothing.
fn list(items: &[String]) -> String {
    let lines: String =
        items.iter().map(|item| format!("- {}\n", text(&item.replace('`', "")))).collect();
    if lines.is_empty() { lines } else { lines + "\n" }
}

fn difference(sides: &[Side; 2], Failure { violation, trace, .. }: &Failure) -> String {
    let header =
        trace.header().into_iter().filter(|line| !line.starts_with("policy") || line.contains(','));
    let lines: Vec<_> = header.chain(trace.ops.iter().map(|op| trace.line(op))).collect();
    let answers = sides.iter().zip(violation.answers.iter().flatten());
    let answers: String =
        answers.map(|(side, answer)| format!("- {}: {}\n", text(side.name), answer)).collect();
    format!(
        "They answer the last of these {} ops differently:\n\n{}\n{answers}",
        trace.ops.len(),
        indented(&lines.join("\n"))
    )
}

/// The summary. `checked` says what the new side's campaign ran.
pub fn markdown(sides: &[Side; 2], measured: &Measured, checked: &str) -> String {
    let ([old, new], judgement) =
        (sides.each_ref().map(|side| text(side.name)), &measured.judgement);
    let mut page = format!("## Gate: {}\n\nOld: {old}. New: {new}.\n\n", judgement.verdict());
    page += &list(judgement.reasons());
    page += "### Checks\n\n";
    page += &indented(checked);
    if let Some(stray) = &measured.stray {
        page +=
            &format!("\n{}", indented(&format!("FAIL {stray}\nThe whole trace:\n{}", stray.trace)));
    }
    if !measured.skipped.is_empty() {
        page += &format!("\n### Skipped\n\n{}\n", list(&measured.skipped).trim_end());
    }
    if measured.memory.is_empty() {
        return page;
    }

    page += "\n### Behaviour\n\n";
    page += &measured
        .difference
        .as_ref()
        .map_or("No difference was found.\n".to_owned(), |found| difference(sides, found));

    page += "\n### Peak reserved\n\n| Trace | Old | New | Change | OOMs | Ignored ops |\n";
    page += "|---|--:|--:|--:|--:|--:|\n";
    for MemoryRow { trace, peak_reserved: [old, new], ooms, ignored_ops, .. } in &measured.memory {
        let change = old.zip(*new).map_or("skipped".to_owned(), |(old, new)| {
            format!("{:+.1}%", 100.0 * (new.0 as f64 - old.0 as f64) / old.0.max(1) as f64)
        });
        let [old, new] =
            [old, new].map(|size| size.map_or("fails a check".into(), Bytes::approximate));
        let [ooms, ignored] = [ooms, ignored_ops].map(|counts| {
            counts.map(|count| count.map_or("-".into(), |count| count.to_string())).join(" → ")
        });
        page += &format!("| {} | {old} | {new} | {change} | {ooms} | {ignored} |\n", text(trace));
    }

    if measured.speed.is_empty() {
        return page;
    }
    page += "\n### Speed\n\n| Workload | Old ns/op | New ns/op | Ratio | At least |\n|---|--:|--:|--:|--:|\n";
    for SpeedRow { workload, ns_per_op: [old, new], ratio, ratio_at_least, .. } in &measured.speed {
        page += &format!(
            "| {} | {old:.1} | {new:.1} | {ratio:.2} | {ratio_at_least:.2} |\n",
            text(workload)
        );
    }
    page
}
