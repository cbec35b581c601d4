//! The accounting checks: what the subject says of itself, against what can be counted from outside.

use allocheck_model::{
    Address, Block, BlockState, Bytes, Counter, Kind, MIB, PoolId, Segment, Span,
};

use super::{Live, Scene};
use crate::Check;
use crate::check::Checked;

/// Checks the counters, as far as running totals allow.
#[inline]
pub(crate) fn check_counters(scene: &mut Scene) -> Checked {
    let counter = |name| scene.counters.get(name).map(Bytes);
    let (held, live) = (scene.device().held(), &scene.live);
    let (live_requested, live_allocated) = scene.executor.live_bytes();
    // A counter that is not kept has the value that is seen from outside.
    let reserved = counter(Counter::Reserved).unwrap_or(held);
    let allocated = counter(Counter::Allocated).unwrap_or(live_allocated);
    let active = counter(Counter::Active).unwrap_or(allocated);
    if !(reserved >= active && active >= allocated && allocated >= live_requested) {
        return Err(Check::CounterOrder.broken(format!(
            "reserved is {reserved}, active {active}, allocated {allocated} and live requested {}",
            live_requested
        )));
    }
    expect_counter(scene, Counter::Reserved, held.0, "the driver has given")?;
    expect_counter(
        scene,
        Counter::Allocations,
        live.with_bytes() as u64,
        "the live blocks number",
    )?;
    if live.unsized_count == 0 {
        expect_counter(scene, Counter::Allocated, live_allocated.0, "the live blocks have")?;
    }
    // The counter may include what pending blocks were asked for, which is at most their size.
    let pending = counter(Counter::Active).unwrap_or(reserved) - allocated;
    let requested = counter(Counter::Requested).unwrap_or(live_requested);
    if requested < live_requested || requested - live_requested > pending {
        expect_counter(scene, Counter::Requested, live_requested.0, "the live blocks asked for")?;
    }
    let keeps = |name| scene.counters.get(name).is_some();
    let is_ordered = [Counter::Reserved, Counter::Active, Counter::Allocated].map(keeps);
    let is_recounted = [Counter::Reserved, Counter::Allocations, Counter::Requested].map(keeps);
    let has_sizes = keeps(Counter::Allocated) && live.unsized_count == 0 && live.len() > 0;
    scene.coverage().made_if(Check::CounterOrder, is_ordered.contains(&true));
    scene.coverage().made_if(Check::Recount, is_recounted.contains(&true) || has_sizes);
    Ok(())
}

#[inline]
fn expect_counter(scene: &Scene, counter: Counter, counted: u64, source: &str) -> Checked {
    match scene.counters.get(counter) {
        Some(told) if told != counted => Err(Check::Recount.broken(format!(
            "`{counter}` is {}, but {source} {}",
            counter.show(told),
            counter.show(counted)
        ))),
        _ => Ok(()),
    }
}

/// Checks the subject's whole layout, which is in address order.
pub(crate) fn check_layout(scene: &mut Scene, layout: &[Segment]) -> Checked {
    let mut live = scene.live.in_address_order();
    let (mut floor, mut reserved, mut active, mut inactive_split) = (Address::NULL, 0, 0, 0);
    for segment in layout {
        check_tiling(scene, segment, floor)?;
        floor = segment.span.end();
        reserved += segment.span.size.0;
        for block in &segment.blocks {
            match block.state {
                BlockState::Live => check_live_block(scene, segment, block, live.next())?,
                BlockState::Free if !segment.expandable && segment.blocks.len() > 1 => {
                    inactive_split += block.span.size.0;
                }
                _ => {}
            }
            if matches!(block.state, BlockState::Live | BlockState::Pending) {
                active += block.span.size.0;
            }
        }
    }
    if let Some(Live { span, .. }) = live.next() {
        return Err(Check::Tiling.broken(format!("the layout lacks the live {span}")).at(*span));
    }
    drop(live);
    let held = scene.device().held();
    if held != Bytes(reserved) {
        let reserved = Bytes(reserved);
        let evidence = format!("the segments have {reserved}, but the driver has given {held}");
        return Err(Check::Tiling.broken(evidence));
    }
    expect_counter(scene, Counter::Active, active, "the live and pending blocks have")?;
    expect_counter(scene, Counter::InactiveSplit, inactive_split, "the split free blocks have")?;
    let is_recounted =
        [Counter::Active, Counter::InactiveSplit].map(|name| scene.counters.get(name).is_some());
    let (features, has_live) = (*scene.features(), scene.live.with_bytes() > 0);
    let coverage = scene.coverage();
    coverage.made(Check::Tiling);
    coverage.made_if(Check::Size, has_live);
    coverage.made_if(Check::Recount, is_recounted.contains(&true));
    coverage.made_if(Check::Merging, features.merges && !layout.is_empty());
    coverage.made_if(Check::PoolMixing, features.separate_pools && has_live);
    Ok(())
}

fn check_tiling(scene: &Scene, segment: &Segment, floor: Address) -> Checked {
    let span = segment.span;
    let broken = |evidence: String| Err(Check::Tiling.broken(evidence).at(span));
    let is_the_drivers = if segment.expandable {
        scene.device().backs(span)
    } else {
        scene.device().region_at(span.address).is_some_and(|region| region.span == span)
    };
    if span.address < floor || !is_the_drivers {
        return broken(format!("the segment of {span} is not one that the driver gave"));
    }
    let (mut reached, mut free_below) = (span.address, false);
    for block in &segment.blocks {
        if block.span.address != reached || block.span.size == Bytes::ZERO {
            return broken(format!("the block of {} should begin at {reached}", block.span));
        }
        let is_free = block.state == BlockState::Free;
        if is_free && free_below && scene.features().merges {
            let evidence = format!("two free blocks meet at {reached}");
            return Err(Check::Merging
                .broken(evidence)
                .at(Span::new(reached - Bytes(1), Bytes(2))));
        }
        (reached, free_below) = (block.span.end(), is_free);
    }
    if reached != span.end() {
        return broken(format!("the blocks of the segment of {span} end at {reached}"));
    }
    Ok(())
}

fn check_live_block(
    scene: &Scene,
    segment: &Segment,
    block: &Block,
    live: Option<&Live>,
) -> Checked {
    let span = block.span;
    if let Some(live) = live.filter(|live| live.span.address == span.address)
        && live.request.size > span.size
    {
        let evidence = format!("a request for {} got {span}", live.request.size);
        return Err(Check::Size.broken(evidence).at(span));
    }
    let matches =
        |live: &&Live| if live.tells_size { live.span == span } else { span.contains(live.span) };
    let Some(live) = live.filter(matches) else {
        let evidence =
            format!("the layout's live block of {span} is not the next that was handed out");
        return Err(Check::Tiling.broken(evidence).at(span));
    };
    let (home, request) = (segment.home, live.request);
    let kind = if request.size.0 <= MIB { Kind::Small } else { Kind::Large };
    let owner = live.owner.unwrap_or(home.owner);
    let is_borrowed = owner == PoolId::DEFAULT && scene.pools().lends(home.owner);
    let at_home = home.stream == request.stream
        && (home.kind == kind || scene.policy().is_none())
        && (home.owner == owner || is_borrowed);
    if at_home || !scene.features().separate_pools {
        return Ok(());
    }
    let evidence = format!(
        "a request for {} on {} for {owner} is in a {} segment of {} and {}",
        request.size, request.stream, home.kind, home.stream, home.owner
    );
    Err(Check::PoolMixing.broken(evidence).at(span))
}

/// Checks what `empty_cache` has left.
pub(crate) fn check_cache_is_empty(scene: &mut Scene) -> Checked {
    if scene.pools().is_routing() {
        return Ok(());
    }
    let Some(layout) = scene.layout()? else { return Ok(()) };
    scene.coverage().made(Check::EmptyCache);
    for segment in layout.iter().filter(|segment| !scene.pools().is_held(segment.home.owner)) {
        let should_have_gone = |block: &&Block| match block.state {
            BlockState::Free => block.span == segment.span || covers_a_page(scene, segment, block),
            state => state == BlockState::Pending && scene.policy().is_some(),
        };
        if let Some(Block { span, state }) = segment.blocks.iter().find(should_have_gone) {
            return Err(Check::EmptyCache.broken(format!("the {state} {span} was kept")).at(*span));
        }
    }
    Ok(())
}

/// Only a policy with reservations promises to unmap the pages inside a segment that is partly live.
fn covers_a_page(scene: &Scene, segment: &Segment, block: &Block) -> bool {
    let policy = scene.policy().filter(|policy| policy.family().rules().has_reservations);
    let Some(policy) = policy.filter(|_| segment.expandable) else { return false };
    let page = policy.mapping_page(segment.home.kind);
    // A mapped run begins on a page boundary.
    let offset = block.span.address - segment.span.address;
    offset.up(page) + page <= offset + block.span.size
}

/// To be called once everything is freed and the cache is emptied.
pub(crate) fn check_nothing_is_held(scene: &mut Scene) -> Checked {
    scene.coverage().made(Check::Leak);
    match scene.device().held() {
        Bytes::ZERO => Ok(()),
        held => Err(Check::Leak.broken(format!("{held} was never given back"))),
    }
}
