//! The policy lab: other tools' files as traces, and what other policies would have made of them.
//!
//! ```
//! use allocheck_lab::compare::Row;
//! use allocheck_lab::what_if::{Contender, WhatIf};
//!
//! let trace = allocheck_lab::workloads::named("holes")?;
//! let what_if = WhatIf::new(trace, None, None);
//! let row = Row::of(&what_if, &Contender::Policy("cupy".parse()?))?;
//! assert!(row.peak.reserved >= what_if.lower_bound());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub mod compare;
mod content;
mod error;
pub mod explain;
pub mod formats;
mod gpus;
pub mod html;
pub mod input;
pub mod job;
mod lifetimes;
mod limits;
pub mod pickle;
pub mod snapshot;
pub mod waste;
pub mod what_if;
pub mod workloads;
pub mod worst;
