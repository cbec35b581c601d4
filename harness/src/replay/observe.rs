//! What is true of a session, in the form of a trace's expectations.

use allocheck_model::trace::Expect;
use allocheck_model::{AllocError, BlockState, Oom, Segment};

use crate::Session;
use crate::guard::guarded;

/// Of a long claim, only the first part that differs is worth reading.
pub(super) fn differing_parts(expected: &Expect, got: &Expect) -> [Expect; 2] {
    match (expected, got) {
        (Expect::Counters(expected), Expect::Counters(got)) => {
            let (counter, a, b) = expected.difference(got).expect("the two differ");
            [a, b].map(|value| Expect::Counters(Box::new([(counter, value)].into_iter().collect())))
        }
        (Expect::Layout(expected), Expect::Layout(got)) => {
            let same = expected.iter().zip(got).take_while(|(a, b)| a == b).count();
            [expected, got]
                .map(|layout| Expect::Layout(layout.iter().skip(same).take(1).cloned().collect()))
        }
        _ => [expected.clone(), got.clone()],
    }
}

/// What is true now, in the form of `claim`; nothing if the subject gives no means to tell.
pub(super) fn observe(session: &Session, claim: &Expect) -> Option<Expect> {
    let layout = || session.layout().ok().flatten();
    let free_blocks = || {
        let blocks = layout()?.into_iter().flat_map(|segment| segment.blocks);
        Some(blocks.filter(|block| block.state == BlockState::Free).map(|block| block.span.size))
    };
    Some(match claim {
        Expect::Driver(_) => {
            let calls =
                session.device().seen().calls.iter().filter(|call| call.action.is_recorded());
            Expect::Driver(calls.copied().collect())
        }
        Expect::Counters(claimed) => {
            let told =
                |(counter, value)| (counter, session.counters().get(counter).unwrap_or(value));
            claimed.iter().find(|(counter, _)| session.counters().get(*counter).is_some())?;
            Expect::Counters(Box::new(claimed.iter().map(told).collect()))
        }
        Expect::Free(_) => Expect::Free(free_blocks()?.sum()),
        Expect::LargestFree(_) => Expect::LargestFree(free_blocks()?.max().unwrap_or_default()),
        Expect::ProcessMemory(pid, _) => {
            let processes = session.device().ledger().memory_info().processes;
            let used = processes.iter().find(|process| process.pid == *pid).map(|p| p.used);
            Expect::ProcessMemory(*pid, used.unwrap_or_default())
        }
        Expect::Blocks(_) => {
            let blocks = |s: Segment| s.blocks.iter().map(|b| (b.span.size, b.state)).collect();
            Expect::Blocks(layout()?.into_iter().map(blocks).collect())
        }
        Expect::Layout(claimed) => {
            // A recording does not say which segments are expandable.
            let told_apart = claimed.iter().any(|segment| segment.expandable);
            let plain = |s: Segment| Segment { expandable: s.expandable && told_apart, ..s };
            Expect::Layout(layout()?.into_iter().map(plain).collect())
        }
        Expect::Stat(key, _) => {
            let stats = guarded(|| session.subject().memory_stats()).ok()??;
            Expect::Stat(key.clone(), *stats.by_key().get(&**key)?)
        }
        _ => return observe_answer(session, claim),
    })
}

fn observe_answer(session: &Session, claim: &Expect) -> Option<Expect> {
    let Some((_, answer)) = session.last_answer() else {
        return Some(Expect::Oom(Some("(nothing was requested yet)".into())));
    };
    Some(match (claim, answer) {
        (Expect::Oom(Some(claimed)), Err(error)) => {
            let agrees = match error {
                AllocError::OutOfMemory(oom) => oom.agrees_with(&Oom::Message(claimed.to_string())),
                AllocError::TooLarge => error.to_string() == **claimed,
            };
            Expect::Oom(Some(if agrees { claimed.clone() } else { error.to_string().into() }))
        }
        (_, Err(_)) => Expect::Oom(None),
        (Expect::Address(_), Ok(block)) => Expect::Address(block.address),
        (Expect::Size(_), Ok(block)) => Expect::Size(block.size?),
        (Expect::Offset(_), Ok(block)) => {
            Expect::Offset(block.address - session.device().region_at(block.address)?.span.address)
        }
        (Expect::Kind(_), Ok(block)) => {
            let layout = session.layout().ok()??;
            Expect::Kind(layout.iter().rfind(|s| s.span.address <= block.address)?.home.kind)
        }
        (_, Ok(_)) => Expect::Ok,
    })
}
