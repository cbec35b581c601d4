//! The page of `explain`.

use maud::html;

use super::{comparison, legend, page, segment_map};
use crate::explain::Explanation;

/// The cause, the account and the fixes, then the segments and the history where there are any.
pub fn explanation(one: &Explanation) -> String {
    let (verdict, total) = (&one.verdict, one.account.total());
    let history = one.comparison.as_ref().filter(|history| !history.rows.is_empty());
    // The history shows its own failure.
    let moment = one.moment.as_ref().filter(|m| m.failure.is_none() || history.is_none());
    let body = html! {
        section {
            h2 { @if one.failed { "Cause: " (verdict.cause) } @else { "No failure" } }
            p { (verdict.reason) }
            @if !verdict.also_plausible.is_empty() {
                p { "Also plausible:" @for cause in &verdict.also_plausible { " " code { (cause) } } }
            }
            @if let Some(command) = one.next_command { p { "To tell them apart: " code { (command) } } }
            table.account {
                @for (name, size) in one.account.parts() {
                    tr {
                        td { (name) }
                        td { (size.approximate()) }
                        td { meter max=(total.0) value=(size.0) {} }
                    }
                }
            }
            ul { @for step in &one.derivation { li { b { (step.rule) } " " (step.finding) } } }
            @if !one.fixes.is_empty() {
                h3 { "Fixes, the cheapest first" }
                ol { @for fix in &one.fixes { li { (fix) } } }
            }
            ul.notes { @for note in one.other_trials().iter().chain(&one.notes) { li { (note) } } }
            @if let Some(moment) = moment {
                h3 { @if moment.failure.is_some() { "Segments at the failure" } @else { "Segments" } }
                (legend(&["live", "pinning", "pending", "free"]))
                (segment_map(&moment.layout, Some(&moment.policy), &moment.stacks, &|at| moment.stack_at(at)))
            }
        }
        @if let Some(history) = history { (comparison(history)) }
    };
    page("allocheck explain", &body)
}
