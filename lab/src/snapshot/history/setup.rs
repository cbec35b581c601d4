//! What a history's ops run on: the GPU, the starting layout, and what had to be guessed (R55, R59).

use allocheck_model::sim::DeviceSpec;
use allocheck_model::trace::Expect;
use allocheck_model::{Counter, Counters, Kind, Op, PoolId, StreamId, Trace};

use super::{Teller, is_release};
use crate::gpus::{DRIVER_MARGIN, gpu_note};
use crate::job::Job;
use crate::snapshot::reservations::Reservations;
use crate::snapshot::start::{self, Fate, OldBlock, OldBlocks};
use crate::snapshot::{Entry, Snapshot};

impl Teller<'_> {
    pub(super) fn finish(mut self) -> Job {
        let Snapshot { gpu, gpus, policy, policy_note, segments, entries, .. } = self.snapshot;
        for tensor in &self.snapshot.tensors {
            let address = tensor.span.address;
            if !self.live.contains_key(&address) && !self.old.contains_key(&address) {
                let stream = self.past.ranges.at(address).map_or(StreamId(0), |r| r.home.stream);
                let (id, fate) = (self.new_id(tensor.stack), Fate::Survives(tensor.span.size));
                self.old
                    .insert(address, OldBlock { id, requested: tensor.requested, stream, fate });
            }
        }
        let Teller { mut job, past, old, .. } = self;
        let settings = policy.settings();
        let reservations = Reservations::of(&past.ranges, entries, &past.map_homes);
        let roomy = DeviceSpec::default().capacity.max(past.peak_reserved * 2);
        let card =
            self.card.map(|card| card.saturating_sub(DRIVER_MARGIN).min(DeviceSpec::LARGEST));
        let largest = reservations
            .largest_gpu(policy.mapping_page(Kind::Large))
            .unwrap_or(DeviceSpec::LARGEST);
        let capacity = card.unwrap_or(roomy).min(largest).max(past.peak_reserved);

        let trace = &mut job.trace;
        trace.setup.policy = Some(policy.clone());
        trace.setup.device = DeviceSpec {
            capacity,
            gpu: *gpu,
            idle_streams: true,
            recorded_grants_only: self.was_refused,
            ..DeviceSpec::default()
        };
        trace.room_is_assumed = true;
        let reserved = Counters::default().with(Counter::Reserved, self.reserved.0);
        trace.expect(Expect::Counters(Box::new(reserved)), entries.len() as u32);
        trace.inferred.extend(policy_note.clone());
        match start::layout(&past.ranges, &old, entries, policy, &reservations, capacity) {
            Some(start) if start.is_empty() => {}
            Some(start) => {
                trace.setup.start = start;
                trace.inferred.push(format!(
                    "the history begins with {} reserved, whose blocks were worked out from the end",
                    past.first_reserved.approximate()
                ));
            }
            None => start_from_requests(trace, &old),
        }
        let ordinary_maps =
            settings.expandable && past.ranges.iter().any(|range| !range.expandable);
        let on_side_stream = |e: &Entry| is_release(e) && e.stream != StreamId(0);
        let is_labelled = policy.family().rules().only_captures_suspend;
        if segments.iter().any(|segment| segment.home.owner != PoolId::DEFAULT)
            || !is_labelled && entries.iter().any(on_side_stream)
            || !past.owners.is_empty()
        {
            trace.inferred.push(
                "a snapshot does not show when graphs are captured, and a private pool that was \
                 destroyed before it leaves no label, so its blocks are replayed as ordinary ones"
                    .into(),
            );
        }
        if ordinary_maps {
            trace.inferred.push("the settings changed while the job ran".into());
        }
        if settings.gc_threshold.is_some() && entries.iter().any(is_release) {
            trace
                .inferred
                .push("garbage collection depends on the job's limit: give --limit".into());
        }
        job.notes.extend(gpu_note(*gpu, gpus));
        job
    }
}

/// For a snapshot that no allocator could have written: its old blocks become the first requests.
fn start_from_requests(trace: &mut Trace, old: &OldBlocks) {
    trace.prepend(old.values().map(|old| Op::alloc(old.id, old.requested, old.stream)).collect());
    trace.setup.device.recorded_grants_only = false;
    trace.inferred.push(
        "its segments and its history do not fit together, so the replay starts from no segments"
            .into(),
    );
}
