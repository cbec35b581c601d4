//! The same requests under another policy, or with other room (R59, R60).

use std::ops::Range;

use super::{Expect, Op, StartSegment, Trace};
use crate::policy::Policy;
use crate::reference::sizes::pytorch;
use crate::sim::DeviceSpec;
use crate::{BlockState, Bytes, Request};

/// The page of a device that is to put ranges wherever a real driver packed them.
pub const PACKED_PAGE: Bytes = Bytes(512);

impl Trace {
    /// Overrides parts of the setup, and says whether that makes this a what-if, whose recorded
    /// answers no longer apply. A value that the trace has already does not, and where the room was
    /// only assumed, nor does one that explains the recording.
    pub fn change_setup(
        &mut self,
        policy: Option<Policy>,
        capacity: Option<Bytes>,
        limit: Option<Bytes>,
    ) -> bool {
        let own = &self.setup;
        let other_policy =
            policy.as_ref().zip(own.policy.as_ref()).is_some_and(|(a, b)| !a.is_equivalent(b));
        let given = capacity.into_iter().chain(limit).min();
        let was_assumed = self.room_is_assumed || own.device.recorded_grants_only;
        let other_room = match was_assumed {
            true => given.is_some_and(|room| !self.recorded_room().contains(&room)),
            false => {
                capacity.is_some_and(|size| size != own.device.capacity)
                    || limit.is_some_and(|size| Some(size) != own.limit)
            }
        };
        if given.is_some() {
            self.room_is_assumed = false;
        }
        if other_policy || other_room {
            self.forget_answers();
        }
        let setup = &mut self.setup;
        setup.policy = policy.or(setup.policy.take());
        setup.limit = limit.or(setup.limit);
        // Reservations grow with the GPU (R29), and the recorded ones must not come to overlap.
        let is_reserving = setup.policy.as_ref().is_some_and(|policy| policy.settings().expandable);
        let keeps_answers = was_assumed && is_reserving && !(other_policy || other_room);
        let most = if keeps_answers { setup.device.capacity } else { DeviceSpec::LARGEST };
        setup.device.capacity = capacity.map_or(setup.device.capacity, |size| size.min(most));
        other_policy || other_room
    }

    /// The same requests with nothing recorded about their answers, to be run under other rules.
    /// The blocks of a warm start become the first ops. A limit that the recording shows but does
    /// not state is taken to be as low as it can have been.
    pub fn forget_answers(&mut self) {
        let room = std::mem::take(&mut self.room_is_assumed).then(|| self.recorded_room());
        if let Some(room) = room.filter(|room| room.end <= self.setup.device.capacity) {
            self.setup.limit = Some(room.start);
            self.inferred.push(format!(
                "the job was refused memory, so its limit is taken to be the {} that it obtained; \
                 give --limit if it is known",
                room.start.approximate()
            ));
        }
        let start = std::mem::take(&mut self.setup.start);
        self.prepend(start.iter().flat_map(StartSegment::requests).collect());
        self.expectations = Vec::new();
        let device = &mut self.setup.device;
        device.recorded_grants_only = false;
        if device.page == PACKED_PAGE {
            device.page = DeviceSpec::default().page;
        }
    }

    /// The limits or capacities that would have granted what the recording shows granted, and
    /// refused what it shows refused.
    pub fn recorded_room(&self) -> Range<Bytes> {
        let policy = self.setup.policy.clone().unwrap_or_default();
        let settings = policy.settings();
        let mapped = |start: &StartSegment| {
            start.segment.span.size.saturating_sub(start.segment.bytes(BlockState::Unmapped)).0
        };
        let mut reserved = self.setup.start.iter().map(mapped).fold(0, u64::saturating_add);
        let (mut enough, mut too_much) = (reserved, u64::MAX);
        for expectation in &self.expectations {
            // R16 tests R8's size, whatever is then mapped.
            let want = || match self.ops[..expectation.after].last()? {
                Op::Alloc { request, .. } => {
                    let size = request.size.0.clamp(1, Request::TOO_LARGE.0);
                    let size = pytorch::round(size, &settings.divisions);
                    Some(pytorch::segment(size, settings.large_segment.0))
                }
                _ => None,
            };
            match &expectation.what {
                Expect::Oom(_) => {
                    too_much = too_much.min(reserved.saturating_add(want().unwrap_or(u64::MAX)));
                }
                Expect::Driver(calls) => {
                    let want = want();
                    let is_retry = calls.iter().any(|call| call.action.releases());
                    if let Some(want) = want.filter(|_| is_retry && settings.gc_threshold.is_none())
                    {
                        too_much = too_much.min(reserved.saturating_add(want));
                    }
                    for call in calls {
                        let size = call.span.size.0;
                        if call.action.grows() {
                            let tested = size.min(want.unwrap_or(size));
                            enough = enough.max(reserved.saturating_add(tested));
                            reserved = reserved.saturating_add(size);
                        } else {
                            reserved = reserved.saturating_sub(size);
                        }
                    }
                }
                _ => {}
            }
        }
        Bytes(enough)..Bytes(too_much)
    }
}
