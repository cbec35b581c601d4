//! Pages that stand alone: no script, and nothing fetched. Whatever comes from a trace is escaped.

mod explanation;
mod segment_map;
mod timeline;

use allocheck_model::{Address, AllocId};
use maud::{DOCTYPE, Markup, PreEscaped, html};
use rustc_hash::FxHashMap;

pub use explanation::explanation;
use segment_map::segment_map;
use timeline::timeline;

use crate::compare::{COLUMNS, Comparison, Row};

/// A whole page.
fn page(title: &str, body: &Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:";
                link rel="icon" href="data:,";
                title { (title) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body { h1 { (title) } (body) }
        }
    };
    page.into_string()
}

/// The page of `compare`.
pub fn comparisons(all: &[Comparison]) -> String {
    page("allocheck compare", &html! { @for one in all { (comparison(one)) } })
}

/// One trace's table, timelines and segment maps.
fn comparison(comparison: &Comparison) -> Markup {
    let rows = &comparison.rows;
    let advice = comparison.advice();
    let is_best = |row: &Row| advice.as_ref().is_some_and(|best| std::ptr::eq(best.row, row));
    // A policy that takes the whole GPU would flatten every other chart.
    let mut peaks: Vec<_> = rows.iter().map(|(_, row)| row.peak.reserved).collect();
    peaks.sort_unstable();
    let usual = peaks.get(peaks.len().saturating_sub(1) / 2).copied().unwrap_or_default();
    let scale = peaks.into_iter().rfind(|peak| peak.0 / 2 <= usual.0).unwrap_or_default();
    html! {
        section {
            h2 { (comparison.name) }
            div.scroll {
                table.figures {
                    caption { "Sizes in MiB. Rounding, holes and idle are the waste at the peak." }
                    tr { @for heading in COLUMNS { th { (heading) } } }
                    @for (index, cells) in comparison.cells().iter().enumerate() {
                        @let row = rows.get(index).map(|(_, row)| row);
                        tr.best[row.is_some_and(is_best)].failed[row.is_none_or(|row| row.replay.shortages() > 0)] { @for cell in cells { td { (cell) } } }
                    }
                }
            }
            @if let Some(advice) = &advice {
                p { @if advice.conf.is_empty() { "No setting beats PyTorch's defaults here: " } @else { "Best of PyTorch's settings here: " } code { "PYTORCH_CUDA_ALLOC_CONF=" (advice.conf) } }
            }
            ul.notes { @for note in comparison.notes() { li { (note) } } }
            h3 { "Over time" }
            (legend(&["requested", "allocated", "reserved", "failure"]))
            div.charts {
                @for (name, row) in rows {
                    figure {
                        figcaption { (name) }
                        (timeline(&row.replay, scale.max(row.peak.reserved)))
                    }
                }
            }
            h3 { "Segments" }
            (legend(&["live", "pinning", "pending", "free"]))
            @for (index, (name, row)) in rows.iter().enumerate() {
                details open[index == 0] {
                    summary { (name) @if row.replay.ooms > 0 { ", at its last failure" } @else { ", at its peak" } }
                    @if let Some(message) = &row.moment.last_oom { p.message { (message) } }
                    (map_of(comparison, row))
                }
            }
        }
    }
}

fn map_of(Comparison { job, .. }: &Comparison, row: &Row) -> Markup {
    let Some(layout) = &row.moment.layout else {
        return html! { p { "The subject does not show its segments." } };
    };
    let ids: FxHashMap<Address, AllocId> = row.moment.live.iter().copied().collect();
    let stack_at = |address| ids.get(&address).map(|id| job.origin(*id)).unwrap_or_default();
    segment_map(layout, row.policy.as_ref(), &job.stacks, &stack_at)
}

/// The key to a picture's colours.
fn legend(classes: &[&str]) -> Markup {
    html! { p.legend { @for class in classes { span { i class=(class) {} (class) } } } }
}
