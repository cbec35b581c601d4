//! Brings the sources together. They may have been taken at different times, or of different jobs.

use allocheck_model::{Bytes, ProcessUse};

use super::ExplainError;
use super::account::{Account, ORDINARY_CONTEXT, agree};
use super::moment::{FailedRequest, Moment};
use super::read::{Counters, Evidence, Figures, Message, Smi, Wording};
use super::workspace::Sign;
use crate::job::Job;

/// One failure, or one state with none.
#[derive(Default)]
pub struct Case {
    /// Whether any source shows a failure.
    pub failed: bool,
    pub message: Option<Message>,
    /// The message's figures, completed from the other sources.
    pub figures: Figures,
    pub account: Account,
    /// What this process may hold outside PyTorch without being to blame.
    pub context: Bytes,
    pub workspace: Sign,
    pub moment: Option<Moment>,
    pub history: Option<Job>,
    pub notes: Vec<String>,
    /// The processes that some source lists by their ids.
    listed: Vec<ProcessUse>,
    driver_reserve: Option<Bytes>,
}

impl Case {
    pub fn of(evidence: Evidence, limit: Option<Bytes>) -> Result<Case, ExplainError> {
        let Evidence { messages, message_count, counters, smi, record } = evidence;
        let (moment, history) = record.map(Moment::of).transpose()?.unzip();
        let history = history.flatten();
        let mut case = Case { moment, history, context: ORDINARY_CONTEXT, ..Case::default() };
        case.take_message(messages, message_count);
        case.figures.allowed = limit.or(case.figures.allowed);
        case.failed = case.message.is_some()
            || case.failure().is_some()
            || counters.is_some_and(|counters| counters.ooms > 0);
        let has_layout = case.take_moment();
        let counters = counters.filter(|counters| case.take_counters(counters, has_layout));
        case.take_smi(&smi);
        case.add_up(has_layout, counters);

        let traceback = case.message.as_ref().and_then(|message| message.in_convolution);
        let recorded = case.history.as_ref().zip(case.failure());
        case.workspace = match recorded.map(|(job, failure)| Sign::of_history(job, &failure)) {
            None | Some(Sign::Unknown) => Sign::of_traceback(traceback, case.figures.requested),
            Some(sign) => sign,
        };
        Ok(case)
    }

    fn note(&mut self, note: impl Into<String>) {
        self.notes.push(note.into());
    }

    /// Chooses the message, and drops a moment that contradicts it.
    fn take_message(&mut self, messages: Vec<Message>, count: u64) {
        let fits = |message: &Message| self.moment.as_ref().map(|moment| matches(message, moment));
        let message = messages.into_iter().max_by_key(|m| (m.completeness(), fits(m)));
        let fits = message.as_ref().and_then(fits);
        if count > 1 {
            let which = if fits == Some(true) { "one that fits the layout" } else { "whole one" };
            self.note(format!("of {count} messages, this is the last {which}"));
        }
        if fits == Some(false) {
            self.note("the snapshot or trace is not of this failure, and is left out");
            (self.moment, self.history) = (None, None);
        }
        self.message = message.or_else(|| self.moment.as_ref()?.message.clone());
        let Some(message) = &self.message else { return };
        (self.figures, self.listed) = (message.figures, message.processes.clone());
        // The `documented` policy's wording, whose device has no other users.
        if let Figures { allocated: None, reserved: Some(all), unallocated: Some(cached), .. } =
            self.figures
        {
            self.figures.allocated = Some(all.saturating_sub(cached));
            self.figures.free = self.figures.capacity.map(|device| device.saturating_sub(all));
        }
    }

    /// Completes the figures from the moment, and says whether its layout is that of the failure.
    fn take_moment(&mut self) -> bool {
        let Case { moment: Some(moment), figures, .. } = self else { return false };
        self.notes.extend_from_slice(&moment.notes);
        // A snapshot with no history may have been taken once the failing call's tensors had died.
        let allocated = Account::of(figures, Some(moment), None).in_use() + moment.private_free();
        if moment.failure.is_none() && figures.allocated.is_some_and(|a| !agree(a, allocated)) {
            self.note("the snapshot was taken after the failure, with other blocks live");
            return false;
        }
        if let Some(failure) = moment.failure {
            figures.requested.get_or_insert(moment.sizes(failure.size).1);
            figures.free = figures.free.or(failure.free);
        }
        let Some(setup) = self.history.as_ref().map(|job| &job.trace.setup) else { return true };
        figures.allowed = figures.allowed.or(setup.effective_limit());
        // A recording's real message says more of the GPU than its simulation does.
        if let (Some(card), None) = (&moment.card, &moment.message) {
            (figures.capacity, figures.free) = (Some(card.total - card.reserved), Some(card.free));
            (self.context, self.driver_reserve) = (setup.device.context, Some(card.reserved));
            let (own, others): (Vec<_>, _) =
                card.processes.iter().cloned().partition(|p| p.pid.is_none());
            figures.this_process = own.first().map(|own| own.used);
            self.listed = if setup.device.mps { Vec::new() } else { others };
        }
        true
    }

    /// Completes the figures from the counters, and says whether to go by them. A layout says more.
    fn take_counters(&mut self, counters: &Counters, has_layout: bool) -> bool {
        let figures = &mut self.figures;
        let Some(allocated) = figures.allocated else {
            if !has_layout {
                (figures.allocated, figures.reserved) =
                    (Some(counters.allocated), Some(counters.reserved));
            }
            return !has_layout;
        };
        let allocated = allocated.saturating_sub(figures.private_pools.unwrap_or_default());
        let is_same_state = agree(allocated, counters.allocated);
        if !is_same_state {
            self.note(format!(
                "the summary or statistics are not of this failure, and are left out: they have {} \
                 allocated, and the message {}",
                counters.allocated.approximate(),
                allocated.approximate()
            ));
        }
        is_same_state && !has_layout
    }

    fn take_smi(&mut self, smi: &Smi) {
        let traced = self.history.as_ref().map(|job| job.trace.setup.device.gpu);
        let gpu = self.message.as_ref().and_then(|message| message.gpu).or(traced).unwrap_or(0);
        let card = smi.gpu_of(&self.figures, gpu);
        match card {
            Some(card) if card.index != gpu && smi.cards.len() > 1 => self.note(format!(
                "the GPU is taken to be nvidia-smi's GPU {}, by its size and free memory",
                card.index
            )),
            None if !smi.cards.is_empty() => self.note("nvidia-smi shows no GPU of this size"),
            _ => {}
        }
        let reserve = card.and_then(|card| card.complete(&mut self.figures));
        self.driver_reserve = self.driver_reserve.or(reserve);
        if self.listed.is_empty() && smi.processes.is_some() {
            match smi.processes_within(&self.figures, card.map_or(gpu, |card| card.index)) {
                Some(processes) => self.listed = processes,
                None => self.note(
                    "nvidia-smi's processes hold more than this GPU had in use, and are left out",
                ),
            }
            // Its list does not say which of them is the job.
            let is_own =
                |p: &ProcessUse| self.figures.this_process.is_some_and(|own| agree(own, p.used));
            match self.listed.iter().position(is_own) {
                Some(own) => drop(self.listed.remove(own)),
                None if self.figures.this_process.is_some() => self.listed.clear(),
                None => {}
            }
        }
    }

    fn add_up(&mut self, has_layout: bool, counters: Option<Counters>) {
        let figures = &mut self.figures;
        let mut account =
            Account::of(figures, self.moment.as_ref().filter(|_| has_layout), counters);
        account.driver_reserve = self.driver_reserve;
        account.share_out(figures, &self.listed);
        let reserved = account.reserved();
        if figures.allocated.is_none() && has_layout {
            let private = account.private_pools.unwrap_or_default();
            figures.allocated = Some(account.in_use() + private);
            figures.reserved = Some(reserved);
            figures.unallocated = Some(reserved - account.in_use() - private);
            figures.private_pools = Some(private).filter(|size| *size > Bytes::ZERO);
        }
        let room = figures.this_process.or(figures.capacity);
        if room.is_some_and(|room| reserved > room && !agree(reserved, room)) {
            self.note(
                "PyTorch counts more than is on the GPU, so the parts add up to too much: memory \
                 has spilled to the host, or was unmapped by another library",
            );
        }
        if let Some(pid) = account.own_pid {
            self.note(format!("process {pid} is taken to be the job itself, by its size"));
        }
        self.account = account;
    }

    /// The failed request, where a history has it.
    pub fn failure(&self) -> Option<FailedRequest> {
        self.moment.as_ref()?.failure
    }

    pub fn wording(&self) -> Wording {
        self.message.as_ref().map(|message| message.wording).unwrap_or_default()
    }

    /// The request less what was free. A full GPU refuses a little early, so it is never nothing.
    pub fn shortfall(&self) -> Option<Bytes> {
        Some(self.figures.requested?.saturating_sub(self.figures.free?).max(Bytes::mib(2)))
    }

    /// The rounded request. A message gives only its segment, and one of 20 MiB is most often for a
    /// tensor of under 10 (R8).
    pub fn tensor_size(&self) -> Option<Bytes> {
        let recorded = self.moment.as_ref().and_then(|m| Some(m.sizes(m.failure?.size).0));
        let at_most = |segment| if segment == Bytes::mib(20) { Bytes::mib(10) } else { segment };
        recorded.or(self.figures.requested.map(at_most))
    }

    /// How far the request would have gone over the limit, if at all.
    pub fn over_limit(&self) -> Option<Bytes> {
        let (needed, limit) =
            (self.account.reserved() + self.figures.requested?, self.figures.allowed?);
        let is_over = needed > limit || self.message.is_some() && agree(needed, limit);
        is_over.then(|| needed.saturating_sub(limit).max(Bytes::mib(2)))
    }
}

/// Whether nothing in a message contradicts a moment.
fn matches(message: &Message, moment: &Moment) -> bool {
    let request = moment.failure.map(|failure| moment.sizes(failure.size).1);
    let figures = message.figures;
    let pairs = [figures.held().zip(Some(moment.reserved())), figures.requested.zip(request)];
    pairs.into_iter().flatten().all(|(printed, recorded)| agree(printed, recorded))
}
