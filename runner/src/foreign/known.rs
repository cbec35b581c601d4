//! The listed faults of real allocators. `docs/findings.md` describes each.

use crate::subjects::Known;

pub(super) fn of_torch(_version: &str) -> Box<Known> {
    Box::new(|_, _| None)
}

pub(super) fn of_rmm() -> Box<Known> {
    Box::new(|_, _| None)
}
