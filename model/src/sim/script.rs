//! A recorded driver's answers for one op.

use std::collections::VecDeque;

use crate::{Action, Address, Bytes, DriverCall, DriverError};

#[derive(Debug)]
pub(super) struct Script {
    grants_only: bool,
    to_come: VecDeque<DriverCall>,
    /// A block that opens a segment starts it, so its address tells the segment's.
    pub block: Option<Address>,
    /// A real driver's answer to the call that comes next.
    dictated: Option<Result<Address, DriverError>>,
}

/// A refusal, or leave to grant if there is room: at this address, if there is one.
type Answer = Result<Option<Address>, DriverError>;

impl Script {
    pub fn new(grants_only: bool) -> Script {
        Script { grants_only, to_come: VecDeque::new(), block: None, dictated: None }
    }

    #[inline]
    pub fn clear(&mut self) {
        self.to_come.clear();
        (self.block, self.dictated) = (None, None);
    }

    pub fn load(&mut self, calls: &[DriverCall], block: Option<Address>) {
        self.to_come.clear();
        self.to_come.extend(calls);
        self.block = block;
    }

    pub fn dictate(&mut self, answer: Option<Address>) {
        self.dictated = Some(answer.ok_or(DriverError::OutOfMemory));
    }

    pub fn dictated(&self) -> Answer {
        self.dictated.transpose()
    }

    /// Notes that a call was made.
    pub fn advance(&mut self, action: Action) {
        self.to_come.pop_front_if(|next| next.action == action);
    }

    /// Refusals are not recorded, so a grant that follows releases was refused before them.
    pub fn answer(&self, action: Action, size: Bytes) -> Answer {
        let is_next = |call: &DriverCall| call.action == action && call.span.size == size;
        if self.grants_only && !self.to_come.front().is_some_and(is_next) {
            return Err(DriverError::OutOfMemory);
        }
        self.grant(action)
    }

    /// Reservations are not recorded, but the first pages of a new one are at its base (R54).
    pub fn reservation(&self) -> Answer {
        self.grant(Action::SegmentMap)
    }

    fn grant(&self, action: Action) -> Answer {
        let recorded = self.to_come.iter().find(|call| call.action == action);
        Ok(self.dictated()?.or(recorded.map(|call| call.span.address)).or(self.block))
    }
}
