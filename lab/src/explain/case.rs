//! Brings the sources together. They may have been taken at different times, or of different jobs.

use allocheck_model::{Bytes, ProcessUse};

use super::ExplainError;
use super::account::{Account, ORDINARY_CONTEXT, agree};
use super::moment::Moment;
use super::read::{Evidence, Figures, Message, Wording};
use super::workspace::Sign;
use crate::job::Job;

/// One failure, or one state with none.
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
}

impl Case {
    pub fn of(evidence: Evidence, limit: Option<Bytes>) -> Result<Case, ExplainError> {
        let Evidence { messages, message_count, counters, smi, record } = evidence;
        let (mut moment, history) = record.map(Moment::of).transpose()?.unzip();
        let mut history = history.flatten();
        let mut notes = Vec::new();

        let is_of_moment = |message: &Message| moment.as_ref().is_some_and(|m| matches(message, m));
        let message = messages.into_iter().max_by_key(|m| (m.completeness(), is_of_moment(m)));
        if message_count > 1 {
            notes.push(match message.as_ref().is_some_and(is_of_moment) {
                true => {
                    format!("of {message_count} messages, this is the last that fits the layout")
                }
                false => format!("of {message_count} messages, this is the last of the fullest"),
            });
        }
        if moment.is_some() && message.as_ref().is_some_and(|message| !is_of_moment(message)) {
            notes.push("the snapshot or trace is not of this failure, and is left out".into());
            (moment, history) = (None, None);
        }
        notes.extend(moment.iter().flat_map(|moment| moment.notes.clone()));
        let message = message.or_else(|| moment.as_ref()?.message.clone());
        let failure = moment.as_ref().and_then(|moment| moment.failure);
        let failed = message.is_some() || failure.is_some() || counters.is_some_and(|c| c.ooms > 0);

        let mut figures = message.as_ref().map(|message| message.figures).unwrap_or_default();
        let mut listed = message.as_ref().map(|m| m.processes.clone()).unwrap_or_default();
        if let (None, Some(reserved), Some(cached)) =
            (figures.allocated, figures.reserved, figures.unallocated)
        {
            // The `documented` policy's wording, whose device has no other users.
            figures.allocated = Some(reserved.saturating_sub(cached));
            figures.free = figures.capacity.map(|device| device.saturating_sub(reserved));
        }
        let (mut context, mut reserve) = (ORDINARY_CONTEXT, None);
        let setup = history.as_ref().map(|job| &job.trace.setup);
        figures.allowed = limit.or(figures.allowed).or(setup.and_then(|s| s.effective_limit()));
        // A snapshot with no history may have been taken once the failing call's tensors had died.
        let at_failure = moment.as_ref().filter(|moment| {
            let allocated =
                Account::of(&figures, Some(moment), None).in_use() + moment.private_free();
            failure.is_some() || figures.allocated.is_none_or(|printed| agree(printed, allocated))
        });
        if moment.is_some() && at_failure.is_none() {
            notes.push("the snapshot was taken after the failure, with other blocks live".into());
        }
        if let Some(moment) = at_failure {
            figures.requested = figures.requested.or(failure.map(|f| moment.sizes(f.size).1));
            figures.free = figures.free.or(failure.and_then(|failure| failure.free));
            // A recording's real message says more of the card than its simulation does.
            if let (Some(card), Some(setup), None) = (&moment.card, setup, &moment.message) {
                (figures.capacity, figures.free) =
                    (Some(card.total - card.reserved), Some(card.free));
                (context, reserve) = (setup.device.context, Some(card.reserved));
                let (own, others): (Vec<ProcessUse>, _) =
                    card.processes.iter().cloned().partition(|process| process.pid.is_none());
                figures.this_process = own.first().map(|own| own.used);
                listed = if setup.device.mps { Vec::new() } else { others };
            }
        }
        let counters = counters.filter(|counters| {
            let in_use = figures
                .allocated
                .map(|a| a.saturating_sub(figures.private_pools.unwrap_or_default()));
            at_failure.is_none() && in_use.is_none_or(|size| agree(size, counters.allocated))
        });
        if let Some(counters) = counters.filter(|_| figures.allocated.is_none()) {
            (figures.allocated, figures.reserved) =
                (Some(counters.allocated), Some(counters.reserved));
        }
        let gpu = message.as_ref().and_then(|m| m.gpu).or(setup.map(|setup| setup.device.gpu));
        reserve = reserve.or(smi.complete(&mut figures, gpu.unwrap_or(0)));
        if listed.is_empty() && figures.this_process.is_none() && smi.processes.is_some() {
            match smi.processes_within(&figures) {
                Some(processes) => listed = processes.to_vec(),
                None => notes.push("nvidia-smi lists more than was in use on this card, so its processes are left out".into()),
            }
        }

        let mut account = Account::of(&figures, at_failure, counters);
        account.driver_reserve = reserve;
        account.share_out(&figures, &listed);
        let room = figures.this_process.or(figures.capacity);
        if room.is_some_and(|room| account.reserved() > room && !agree(account.reserved(), room)) {
            notes.push("PyTorch counts more than is on the card, so the parts add up to too much: memory has spilled to the host, or was unmapped by another library".into());
        }
        if let Some(pid) = account.own_pid {
            notes.push(format!("process {pid} is taken to be the job itself, by its size"));
        }
        if figures.allocated.is_none() && account.tensors.is_some() {
            let private = account.private_pools.unwrap_or_default();
            figures.allocated = Some(account.in_use() + private);
            figures.reserved = Some(account.reserved());
            figures.unallocated = Some(account.reserved() - account.in_use() - private);
            figures.private_pools = Some(private).filter(|size| *size > Bytes::ZERO);
        }
        let traceback = message.as_ref().and_then(|message| message.in_convolution);
        let workspace =
            match history.as_ref().zip(failure).map(|(job, f)| Sign::of_history(job, &f)) {
                None | Some(Sign::Unknown) => Sign::of_traceback(traceback, figures.requested),
                Some(sign) => sign,
            };
        Ok(Case { failed, message, figures, account, context, workspace, moment, history, notes })
    }

    pub fn wording(&self) -> Wording {
        self.message.as_ref().map(|message| message.wording).unwrap_or_default()
    }

    /// The request less what was free. A full card refuses a little early, so it is never nothing.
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
