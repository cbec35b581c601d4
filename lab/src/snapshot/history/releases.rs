//! A snapshot does not log `empty_cache()`, so its releases must be told from those of a retry (R57).

use allocheck_model::policy::Settings;
use allocheck_model::reference::sizes::pytorch;
use allocheck_model::{Bytes, PoolId, Request};

use super::{Teller, is_release};
use crate::snapshot::ranges::kind_of_release;
use crate::snapshot::{Entry, Event, start};

impl Teller<'_> {
    /// How many of the calls before a request came from `empty_cache()` and not from its miss.
    pub(super) fn explicit_releases(&self, request: &Entry, pool: PoolId) -> usize {
        let releases = &self.calls[..self.calls.iter().take_while(|call| is_release(call)).count()];
        let settings = self.settings();
        // A miss releases under the request's own stack.
        let is_foreign = |call: &Entry| call.stack != request.stack;
        let own = releases.iter().rev().take_while(|call| !is_foreign(call)).count();
        let (foreign, own) = releases.split_at(releases.len() - own);
        let size = request.span.size.0.clamp(1, Request::TOO_LARGE.0);
        let size = pytorch::round(size, &settings.divisions);
        let home = start::home_of(request, pool, settings);
        let would_have_served = |call: &Entry| {
            let (block, limits) =
                (call.span.size.0, (settings.max_split, settings.max_non_split_rounding));
            (call.stream, call.pool) == (request.stream, request.pool)
                && kind_of_release(call, settings.large_segment) == home.kind
                && block >= size
                && !pytorch::refuses(block, size, limits.0.0, limits.1.0)
        };
        let grants = &self.calls[releases.len()..];
        // Pages that are mapped again at once were in the hole that the request then takes.
        let was_mapped = |grant: &Entry| {
            grant.event == Event::SegmentMap
                && settings.max_split == Settings::NO_MAX_SPLIT
                && own
                    .iter()
                    .any(|call| call.stream == grant.stream && call.span.contains(grant.span))
        };
        // A map may exceed R8's size by a page, and be granted all the same (R16).
        let slack = if settings.expandable { settings.large_segment } else { Bytes::ZERO };
        let need = Bytes(pytorch::segment(size, settings.large_segment.0)) + slack;
        let gone = foreign.iter().fold(0, |sum, call| call.span.size.0.saturating_add(sum));
        let had_room = self.reserved.saturating_sub(Bytes(gone)) + need <= self.past.peak_reserved;
        let is_miss = match request.event {
            // R26: there is no retry during a routing.
            _ if pool != PoolId::DEFAULT && settings.max_split == Settings::NO_MAX_SPLIT => false,
            Event::Oom => true,
            _ if grants.iter().all(was_mapped) => false,
            _ if settings.gc_threshold.is_some() => true,
            _ => !had_room && !own.iter().any(would_have_served),
        };
        if is_miss { foreign.len() } else { releases.len() }
    }
}
