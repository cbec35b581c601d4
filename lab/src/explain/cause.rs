//! From the figures to a cause: each holder of memory is weighed against the shortfall.

use allocheck_model::{Bytes, GIB};
use serde::Serialize;
use strum::Display;

use super::case::Case;
use super::read::Wording;
use super::workspace::Sign;

/// Why a request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, Serialize)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Cause {
    /// The allocator has the bytes, in holes.
    Fragmentation,
    /// Another process has them.
    OtherProcess,
    /// A library in this process has them, such as NCCL.
    NonTorchMemory,
    /// CUDA graphs or `MemPool`s keep them.
    PrivatePools,
    /// The request is a convolution's scratch space.
    Workspace,
    /// The request fits the GPU only on paper, before the driver and the context are paid.
    DriverReserve,
    /// The process may not reserve more.
    Limit,
    /// The request would not fit on the empty GPU.
    TooLargeRequest,
    /// Tensors fill the GPU.
    CardFull,
    /// The figures cannot decide.
    Undetermined,
}

use Cause::*;

/// A cause, with the figures that show it and those that remain plausible.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    /// The cause.
    pub cause: Cause,
    /// Why.
    pub reason: String,
    /// The others, the likeliest first. With the cause they are at most three.
    pub also_plausible: Vec<Cause>,
}

impl Verdict {
    fn new(
        cause: Cause,
        reason: impl Into<String>,
        also: impl IntoIterator<Item = Cause>,
    ) -> Verdict {
        let mut also_plausible = Vec::new();
        for other in also.into_iter().filter(|other| *other != cause) {
            if !also_plausible.contains(&other) {
                also_plausible.push(other);
            }
        }
        also_plausible.truncate(if cause == Undetermined { 3 } else { 2 });
        Verdict { cause, reason: reason.into(), also_plausible }
    }

    /// The cause and the others.
    pub fn causes(&self) -> impl Iterator<Item = Cause> {
        [self.cause].into_iter().chain(self.also_plausible.iter().copied())
    }
}

/// Memory that is not tensors and that somebody could give up.
struct Holder {
    /// `Undetermined` where it is not known whose the memory is.
    cause: Cause,
    /// How much of it could be given up.
    spare: Bytes,
    fact: String,
}

impl Holder {
    fn suspects(&self) -> Vec<Cause> {
        if self.cause == Undetermined {
            vec![OtherProcess, NonTorchMemory]
        } else {
            vec![self.cause]
        }
    }
}

fn show(size: Bytes) -> String {
    size.approximate()
}

/// The holders that have anything to spare, the largest first.
fn holders(case: &Case) -> Vec<Holder> {
    let account = &case.account;
    let [holes, pools, outside, others, unknown] = [
        account.holes,
        account.private_pools,
        account.outside_pytorch,
        account.other_processes,
        account.unattributed,
    ]
    .map(Option::unwrap_or_default);
    let holes = holes + account.idle.unwrap_or_default();
    let largest = match account.others.first() {
        Some(process) => {
            format!("the most, {}, process {}", show(process.used), process.pid.unwrap_or(0))
        }
        None => "they are not listed, as from inside a container".into(),
    };
    // A few MiB always lie outside every listed process.
    let noise = if account.others.is_empty() { Bytes::mib(256) } else { Bytes::ZERO };
    let holder = |cause, spare, fact| Holder { cause, spare, fact };
    let mut holders = vec![
        holder(
            Fragmentation,
            holes,
            format!(
                "{} is reserved but unallocated, in pieces that cannot serve the request",
                show(holes)
            ),
        ),
        holder(
            PrivatePools,
            pools,
            format!(
                "{} lies free in the private pools of CUDA graphs or MemPools, where nothing \
                 else can use it",
                show(pools)
            ),
        ),
        holder(
            OtherProcess,
            others.saturating_sub(noise),
            format!("other processes hold {} ({largest})", show(others)),
        ),
        holder(
            NonTorchMemory,
            outside.saturating_sub(case.context),
            format!(
                "this process holds {} outside PyTorch, where a context takes up to {}; NCCL's \
                 communicators are the usual suspect, then other GPU libraries",
                show(outside),
                show(case.context)
            ),
        ),
        holder(
            Undetermined,
            unknown.saturating_sub(case.context),
            format!(
                "{} is in use outside PyTorch's tensors, and nothing here says by whom",
                show(unknown)
            ),
        ),
    ];
    holders.retain(|holder| holder.spare > Bytes::ZERO);
    holders.sort_by_key(|holder| std::cmp::Reverse(holder.spare));
    holders
}

/// The least that a holder must have to be blamed. On a GPU full of tensors the last request misses
/// by little, and any scrap would cover that.
fn material(case: &Case) -> Bytes {
    Bytes((case.figures.capacity.unwrap_or(case.account.total()).0 / 32).min(2 * GIB))
}

pub(super) fn verdict(case: &Case) -> Verdict {
    let figures = &case.figures;
    match case.wording() {
        _ if !case.failed => {
            return Verdict::new(Undetermined, "no request failed in what was given", []);
        }
        Wording::Exabyte => {
            let reason =
                "the request is for over an exabyte, so its size was computed from bad data";
            return Verdict::new(TooLargeRequest, reason, []);
        }
        Wording::Rejected => {
            return Verdict::new(Limit, "the allocator rejected the request as over its limit", []);
        }
        Wording::Bare if figures.requested.is_none() => {
            let reason =
                "the error gives no figures, as when the driver refuses a context or a library";
            let usual = [OtherProcess, NonTorchMemory, CardFull];
            return Verdict::new(Undetermined, reason, large_holders(case).chain(usual));
        }
        _ => {}
    }
    let Some(request) = figures.requested else {
        let reason = "a request failed, but nothing here gives its size";
        return Verdict::new(Undetermined, reason, large_holders(case).chain([CardFull]));
    };
    if let Some(capacity) = figures.capacity.filter(|capacity| request > *capacity) {
        return beyond_the_gpu(case, request, capacity);
    }
    if let Some(over) = case.over_limit().filter(|over| limit_binds(case, request, *over)) {
        return at_the_limit(case, request, over);
    }
    let (Some(free), Some(shortfall)) = (figures.free, case.shortfall()) else {
        let reason = format!("{} was refused, but nothing here says what was free", show(request));
        return Verdict::new(Undetermined, reason, large_holders(case).chain([CardFull]));
    };
    // Rounded figures, whole pages and the driver's own margin explain a little.
    if free > request + Bytes(request.0 / 16).max(Bytes::mib(64)).min(material(case)) {
        let reason = format!(
            "{} was refused with {} free, and no limit that is shown explains it. There may be one \
             all the same, or another process may have let go of memory just then",
            show(request),
            show(free)
        );
        return Verdict::new(Undetermined, reason, [Limit, OtherProcess]);
    }
    weigh(case, request, shortfall)
}

fn large_holders(case: &Case) -> impl Iterator<Item = Cause> {
    let large = holders(case).into_iter().filter(|holder| holder.spare >= material(case));
    // Whole segments that a failure's flush has left are most likely a private pool's (R27).
    let is_kept = case.moment.is_none() && case.account.idle >= Some(material(case));
    is_kept.then_some(PrivatePools).into_iter().chain(large.flat_map(|holder| holder.suspects()))
}

fn beyond_the_gpu(case: &Case, request: Bytes, capacity: Bytes) -> Verdict {
    let reason =
        format!("the request, {}, exceeds the GPU's capacity of {}", show(request), show(capacity));
    match case.account.driver_reserve {
        Some(reserve) if request + case.account.in_use() <= capacity + reserve => {
            let reason = format!("{reason}, which is what the driver's {} leaves", show(reserve));
            Verdict::new(DriverReserve, reason, [TooLargeRequest])
        }
        None if request <= capacity + material(case) => {
            Verdict::new(TooLargeRequest, reason, [DriverReserve])
        }
        _ => Verdict::new(TooLargeRequest, reason, []),
    }
}

/// Whether the limit is tighter than the GPU.
fn limit_binds(case: &Case, request: Bytes, over: Bytes) -> bool {
    case.figures.free.is_none_or(|free| request.saturating_sub(free) < over)
}

fn at_the_limit(case: &Case, request: Bytes, over: Bytes) -> Verdict {
    let reason = format!(
        "{} held and {} more would exceed the {} that this process is allowed",
        show(case.account.reserved()),
        show(request),
        show(case.figures.allowed.unwrap_or_default())
    );
    let inside = holders(case).into_iter().filter(|holder| holder.spare >= over);
    let inside =
        inside.map(|holder| holder.cause).filter(|c| matches!(c, Fragmentation | PrivatePools));
    let also_full = case.figures.free.is_some_and(|free| free < request).then_some(CardFull);
    Verdict::new(Limit, reason, inside.chain(also_full))
}

/// The GPU refused. Who could have made up the shortfall?
fn weigh(case: &Case, request: Bytes, shortfall: Bytes) -> Verdict {
    let (account, holders) = (&case.account, holders(case));
    let missing = format!("The request for {} fell {} short", show(request), show(shortfall));
    // A hole would have had to hold only the tensor, not its whole segment.
    let slack = request.saturating_sub(case.tensor_size().unwrap_or(request));
    let worth = |h: &Holder| if h.cause == Fragmentation { h.spare + slack } else { h.spare };
    let is_large = |holder: &&Holder| holder.spare >= material(case);
    let limit = case.over_limit().map(|_| Limit);
    let hinted = case.workspace.is_given().then_some(Workspace);
    let unhinted = (case.workspace == Sign::Unknown).then_some(Workspace);
    let in_use = account.in_use();

    if holders.iter().filter(is_large).map(worth).sum::<Bytes>() >= shortfall {
        let first = &holders[0];
        let is_enough = worth(first) >= shortfall;
        let rivals = holders.iter().filter(|h| is_large(h) || h.spare * 2 >= first.spare);
        let rivals = rivals.filter(|h| worth(h) >= shortfall || !is_enough);
        // Under MPS one server is charged for all its clients.
        let may_be_server = first.cause == NonTorchMemory
            && account.own_pid.is_some()
            && (first.spare > account.reserved() || !account.others.is_empty());
        let unseen = (may_be_server || case.figures.capacity.is_none()).then_some(OtherProcess);
        let mut also: Vec<_> = rivals.flat_map(Holder::suspects).collect();
        also.extend([unseen, limit, hinted].into_iter().flatten());
        if !is_enough || first.spare.0 < in_use.0 / 8 {
            also.extend([CardFull].into_iter().chain(unhinted));
        }
        return Verdict::new(first.cause, format!("{}. {missing}", first.fact), also);
    }
    let Some(capacity) = case.figures.capacity.filter(|_| account.tensors.is_some()) else {
        let reason = format!("{missing}, and nothing here shows who holds the rest of the GPU");
        let mut also = match account.tensors.is_some() && in_use < shortfall {
            true => vec![DriverReserve, TooLargeRequest],
            false => vec![CardFull],
        };
        also.extend(hinted.into_iter().chain([OtherProcess, NonTorchMemory]));
        return Verdict::new(Undetermined, reason, also);
    };
    if in_use + holders.iter().map(worth).sum() < shortfall {
        return behind_the_context(case, request, capacity);
    }

    let mut also: Vec<_> = hinted.into_iter().chain(limit).collect();
    also.extend((request.0 > capacity.0 / 2).then_some(TooLargeRequest));
    also.extend(
        holders.iter().filter(|h| is_large(h) || worth(h) >= shortfall).flat_map(Holder::suspects),
    );
    // Many contexts take less than is allowed for them, and then the rest is a library's.
    let lean = case.context.min(Bytes(GIB));
    also.extend((account.outside_pytorch >= Some(lean + shortfall)).then_some(NonTorchMemory));
    // No figure can rule a workspace out, so it keeps a place.
    let second = also.len().min(1);
    also.splice(second..second, unhinted);
    also.extend((in_use + request <= capacity).then_some(DriverReserve));
    let full = format!("tensors hold {} of {}. {missing}", show(in_use), show(capacity));
    match &case.workspace {
        Sign::Shown(sign) => {
            Verdict::new(Workspace, format!("{sign}; {full}"), [CardFull].into_iter().chain(also))
        }
        Sign::Possible(sign) => Verdict::new(CardFull, format!("{full}; {sign}"), also),
        Sign::Absent | Sign::Unknown => Verdict::new(CardFull, full, also),
    }
}

/// The request would fail even if every tensor and every other holder were gone.
fn behind_the_context(case: &Case, request: Bytes, capacity: Bytes) -> Verdict {
    let context = case.account.outside_pytorch.or(case.account.unattributed).unwrap_or_default();
    let reason = format!(
        "the request, {}, is below the capacity of {}, but the process's context takes {} of that \
         before any tensor",
        show(request),
        show(capacity),
        show(context)
    );
    match case.account.in_use() < material(case) {
        true => Verdict::new(DriverReserve, reason, [TooLargeRequest]),
        false => Verdict::new(TooLargeRequest, reason, [CardFull, DriverReserve]),
    }
}
