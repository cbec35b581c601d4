//! Requested, allocated and reserved bytes over a run.

use allocheck_harness::{Replay, Usage};
use allocheck_model::Bytes;
use maud::{Markup, html};

const WIDTH: f64 = 360.0;
const HEIGHT: f64 = 110.0;
/// The room for a line of text above the plot, and below it.
const MARGIN: f64 = 16.0;

/// A chart whose top stands for `scale`. Each step shows the highest sizes of a stretch of ops.
pub(super) fn timeline(replay: &Replay, scale: Bytes) -> Markup {
    let (course, floor) = (&replay.course, MARGIN + HEIGHT);
    let step = WIDTH / course.timeline.len().max(1) as f64;
    let area = |size: fn(&Usage) -> Bytes| {
        let height = |usage| floor - HEIGHT * size(usage).0 as f64 / scale.0.max(1) as f64;
        let steps = course
            .timeline
            .iter()
            .zip(1u32..)
            .map(|(usage, n)| format!("V{:.1}H{:.1}", height(usage), f64::from(n) * step));
        format!("M0 {floor}{}V{floor}Z", steps.collect::<String>())
    };
    let place =
        |moment: usize| format!("{:.1}", ((moment / course.ops_per_point()) as f64 + 0.5) * step);
    let peak = format!("peak reserved {}", replay.peak.reserved.approximate());
    html! {
        svg.timeline viewBox={ "0 0 " (WIDTH) " " (floor + MARGIN) } role="img" aria-label=(peak) {
            rect.plot y=(MARGIN) width=(WIDTH) height=(HEIGHT) {}
            path.reserved d=(area(|usage| usage.reserved)) {}
            path.allocated d=(area(|usage| usage.allocated)) {}
            path.requested d=(area(|usage| usage.requested)) {}
            @for moment in course.first_oom.into_iter().chain(course.last_oom) {
                line.failure x1=(place(moment)) x2=(place(moment)) y1=(MARGIN) y2=(floor) {}
            }
            text y=(MARGIN - 4.0) { (scale.approximate()) }
            text x=(WIDTH) y=(MARGIN - 4.0) text-anchor="end" { (peak) }
            text y=(floor + 12.0) { "0" }
            text x=(WIDTH) y=(floor + 12.0) text-anchor="end" { "ops →" }
        }
    }
}
