//! The segments at one moment, and the blocks that pin them.

use allocheck_model::{Address, Block, BlockState, Bytes, Policy, Segment};
use maud::{Markup, html};

use crate::job::{StackId, Stacks};
use crate::waste::{Pin, pins};

const WIDTH: f64 = 1100.0;
const ROW: f64 = 15.0;
const GAP: f64 = 3.0;
/// About how many rows all the memory takes.
const ROWS: f64 = 12.0;
/// A block is drawn at least this wide, and not at all if its neighbours have covered it, which bounds
/// the size of the page.
const NARROWEST: f64 = 0.7;
const MOST_SEGMENTS: usize = 1500;
const MOST_PINS: usize = 8;
const MOST_BLOCKS_OF_A_PIN: usize = 3;
const MOST_FRAMES: usize = 24;

/// A picture of the layout on one scale, and a table of the blocks that pin most. `stack_at` tells
/// where the block at an address was allocated.
pub(super) fn segment_map(
    layout: &[Segment],
    policy: Option<&Policy>,
    stacks: &Stacks,
    stack_at: &dyn Fn(Address) -> StackId,
) -> Markup {
    let mut pins = pins(layout, policy);
    pins.truncate(MOST_PINS);
    let source = |block: &Block| {
        stacks.source_line(stack_at(block.span.address)).map(|f| cut(f.to_string()))
    };
    html! {
        (picture(layout, &pins, &source))
        @if layout.len() > MOST_SEGMENTS {
            p { "The largest " (MOST_SEGMENTS) " of " (layout.len()) " segments are shown." }
        }
        @if !pins.is_empty() {
            table.pins {
                tr { th { "segment" } th { "holes" } th { "pinned by" } th { "allocated at" } }
                @for pin in &pins {
                    @for (index, block) in pin.blocks.iter().take(MOST_BLOCKS_OF_A_PIN).enumerate() {
                        tr.first[index == 0] {
                            td { @if index == 0 { (pin.segment.span.size.approximate()) } }
                            td { @if index == 0 { (pin.holes.approximate()) } }
                            td {
                                (block.span.size.approximate())
                                @if index + 1 == MOST_BLOCKS_OF_A_PIN && pin.blocks.len() > index + 1 {
                                    " and " (pin.blocks.len() - index - 1) " more"
                                }
                            }
                            td {
                                @if let Some(line) = source(block) {
                                    details {
                                        summary { (line) }
                                        @for frame in stacks.frames(stack_at(block.span.address)).take(MOST_FRAMES) {
                                            div { (cut(frame.to_string())) }
                                        }
                                    }
                                } @else { "not recorded" }
                            }
                        }
                    }
                }
            }
        }
    }
}

/// A C++ name can run to pages.
fn cut(mut text: String) -> String {
    text.truncate(text.floor_char_boundary(240));
    text
}

/// Segments flow like words, largest first, and one that is longer than a row wraps.
fn picture(layout: &[Segment], pins: &[Pin], source: &dyn Fn(&Block) -> Option<String>) -> Markup {
    let mut segments: Vec<_> = layout.iter().collect();
    segments.sort_by_key(|segment| std::cmp::Reverse(segment.span.size));
    segments.truncate(MOST_SEGMENTS);
    let total: f64 = segments.iter().map(|segment| segment.span.size.0 as f64).sum();
    let width =
        |size: Bytes| size.0 as f64 / total * WIDTH * ROWS.min(segments.len().max(4) as f64);
    let (mut pen, mut shapes) = (0.0f64, Vec::new());
    for &segment in &segments {
        let is_pinned = pins.iter().any(|pin| {
            std::ptr::eq(pin.segment, segment) && pin.blocks.len() <= MOST_BLOCKS_OF_A_PIN
        });
        let length = width(segment.span.size).max(2.0);
        if length <= WIDTH / 4.0 && pen % WIDTH + length > WIDTH {
            pen = (pen / WIDTH).ceil() * WIDTH;
        }
        shapes.push(bar(
            pen,
            length,
            "free",
            &format!("free, in a segment of {}", segment.span.size.approximate()),
        ));
        let mut drawn_to = pen;
        for block in segment.blocks.iter().filter(|block| block.state != BlockState::Free) {
            let start =
                pen + width(Bytes(block.span.address.0.saturating_sub(segment.span.address.0)));
            let end = (start + width(block.span.size).max(if is_pinned { 2.0 } else { NARROWEST }))
                .min(pen + length);
            if is_pinned || end - drawn_to >= NARROWEST / 2.0 {
                let class = if is_pinned { "pinning".to_owned() } else { block.state.to_string() };
                let origin =
                    source(block).filter(|_| is_pinned || end - start > 2.0).unwrap_or_default();
                let start = start.max(drawn_to).min(end);
                shapes.push(bar(
                    start,
                    end - start,
                    &class,
                    &format!("{} {origin}", block.span.size.approximate()),
                ));
                drawn_to = end;
            }
        }
        pen += length + GAP;
    }
    let height = ((pen - GAP) / WIDTH).ceil().max(1.0) * (ROW + GAP);
    html! {
        svg.map viewBox={ "0 0 " (WIDTH) " " (height) } role="img" aria-label="segments and their blocks" {
            @for shape in shapes { (shape) }
        }
    }
}

/// A stretch of the rows, which are taken as one long line.
fn bar(start: f64, length: f64, class: &str, title: &str) -> Markup {
    let end = start + length;
    let piece = |row: u32| {
        let left = f64::from(row) * WIDTH;
        let (from, to) = ((start - left).max(0.0), (end - left).min(WIDTH));
        format!("M{from:.1} {}H{to:.1}v{ROW}H{from:.1}Z", f64::from(row) * (ROW + GAP))
    };
    let outline: String = ((start / WIDTH) as u32..=(end / WIDTH) as u32).map(piece).collect();
    html! { path class=(class) d=(outline) { title { (title) } } }
}
