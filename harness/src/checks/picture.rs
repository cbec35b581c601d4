//! A small drawing of the segments that a violation concerns.

use allocheck_model::{Block, BlockState, Bytes, Segment, Span};

use super::Scene;

/// How many blocks are drawn on either side of those in question.
const CONTEXT: usize = 3;

/// The segments that `focus` touches, with its blocks underlined.
pub(super) fn around(scene: &Scene, focus: Span) -> Option<String> {
    let told = scene.layout().ok().flatten().unwrap_or_default();
    let mut segments: Vec<_> = told.into_iter().filter(|s| s.span.overlaps(focus)).collect();
    if segments.is_empty() {
        let ends = [focus.address, focus.end().max(focus.address + Bytes(1)) - Bytes(1)];
        let mut regions: Vec<_> =
            ends.iter().filter_map(|at| scene.device().region_at(*at)).collect();
        regions.dedup();
        segments =
            regions.into_iter().map(|region| seen_from_outside(scene, region.span)).collect();
    }
    let drawings: Vec<_> = segments.iter().take(2).map(|segment| draw(segment, focus)).collect();
    (!drawings.is_empty()).then(|| drawings.join("\n"))
}

/// A driver's range as its live blocks and the gaps between them.
fn seen_from_outside(scene: &Scene, span: Span) -> Segment {
    let mut blocks = Vec::new();
    let mut top = span.end();
    for live in scene.live.overlapping(span) {
        blocks.push((top.max(live.span.end()) - live.span.end(), BlockState::Free));
        blocks.push((live.span.size, BlockState::Live));
        top = live.span.address;
    }
    blocks.push((top.max(span.address) - span.address, BlockState::Free));
    let segment = Segment { span, home: Default::default(), expandable: false, blocks: Vec::new() };
    segment.tiled(blocks.into_iter().rev().filter(|(size, _)| *size > Bytes::ZERO))
}

fn draw(segment: &Segment, focus: Span) -> String {
    let in_focus = |block: &Block| block.span.overlaps(focus);
    let first = segment.blocks.iter().position(in_focus).unwrap_or(0).saturating_sub(CONTEXT);
    let shown = &segment.blocks[first..segment.blocks.len().min(first + 2 * CONTEXT + 2)];
    let mut row = String::from(if first == 0 { "[" } else { "... |" });
    let mut marks = " ".repeat(row.len());
    for block in shown {
        let label = format!("{} {}", block.span.size, block.state);
        marks += &format!(" {}  ", (if in_focus(block) { "^" } else { " " }).repeat(label.len()));
        row += &format!(" {label} |");
    }
    if first + shown.len() == segment.blocks.len() {
        row.replace_range(row.len() - 1.., "]");
    } else {
        row += " ...";
    }
    format!("segment of {}\n{row}\n{}", segment.span, marks.trim_end())
}
