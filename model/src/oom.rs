//! The out-of-memory message of each policy (R40).

use std::fmt;

use crate::policy::Family;
use crate::{Bytes, MIB, MemoryInfo};

/// What an allocator says when it runs out of memory.
#[derive(Clone, Debug, PartialEq)]
pub enum Oom {
    /// Nothing.
    Unexplained,
    /// The figures of a policy's message.
    Figures(Box<OomFigures>),
    /// A message in its own words.
    Message(String),
}

/// Everything that an out-of-memory message is made from.
#[derive(Clone, Debug, PartialEq)]
pub struct OomFigures {
    /// Whose wording to use.
    pub family: Family,
    /// Whether `expandable_segments` is on.
    pub expandable: bool,
    /// The size of the segment that could not be had, not of the request.
    pub want: Bytes,
    /// The `expandable_segments_reserve` that is set, if only that is too small for `want`.
    pub exceeded_reserve: Option<Bytes>,
    /// The driver's figures.
    pub card: MemoryInfo,
    /// The process's limit.
    pub limit: Option<Bytes>,
    /// Bytes in live blocks.
    pub allocated: Bytes,
    /// Bytes obtained from the driver.
    pub reserved: Bytes,
    /// Bytes in the free blocks of private pools.
    pub private_free: Bytes,
    /// The largest free block in the request's own pool and stream.
    pub largest_free: Bytes,
}

impl Oom {
    /// Whether two messages agree, apart from the driver's free and per-process figures.
    /// One that says nothing agrees with any.
    pub fn agrees_with(&self, other: &Oom) -> bool {
        match (self, other) {
            (Oom::Unexplained, _) | (_, Oom::Unexplained) => true,
            _ if self == other => true,
            _ => comparable(&self.to_string()) == comparable(&other.to_string()),
        }
    }
}

/// The text on either side of the figures that depend on the rest of the machine.
fn comparable(message: &str) -> (&str, &str) {
    let Some((head, rest)) = message.split_once(" of which ") else { return (message, "") };
    let tail = rest.rsplit_once(" memory in use. ").or(rest.split_once(" is free. "));
    (head, tail.map_or(rest, |(_, tail)| tail))
}

impl fmt::Display for Oom {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Oom::Unexplained => f.write_str("out of memory"),
            Oom::Message(message) => f.write_str(message),
            Oom::Figures(figures) if figures.family == Family::Documented => figures.documented(f),
            Oom::Figures(figures) => figures.pytorch(f),
        }
    }
}

impl OomFigures {
    fn documented(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let show = |size: Bytes| match size.0 % MIB {
            0 => format!("{} MiB", size.0 / MIB),
            _ => size.approximate(),
        };
        write!(
            f,
            "CUDA out of memory. Tried to allocate {} (device {}; {} reserved; \
             {} is reserved but unallocated; largest free block {})",
            show(self.want),
            show(self.card.total),
            show(self.reserved),
            show(self.reserved - self.allocated),
            show(self.largest_free),
        )
    }

    fn pytorch(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "CUDA out of memory. Tried to allocate {}. \
             GPU {} has a total capacity of {} of which {} is free. ",
            self.want.approximate(),
            self.card.gpu,
            self.card.total.approximate(),
            self.card.free.approximate(),
        )?;
        for process in &self.card.processes {
            match process.pid {
                None => write!(f, "Including non-PyTorch memory, this process")?,
                Some(pid) => write!(f, "Process {pid}")?,
            }
            write!(f, " has {} memory in use. ", process.used.approximate())?;
        }
        if let Some(limit) = self.limit {
            write!(f, "{} allowed; ", limit.approximate())?;
        }
        let allocated = self.allocated + self.private_free;
        write!(f, "Of the allocated memory {} is allocated by PyTorch, ", allocated.approximate())?;
        if self.private_free > Bytes::ZERO {
            let private = self.private_free.approximate();
            write!(f, "with {private} allocated in private pools (e.g., CUDA Graphs), ")?;
        }
        let unallocated = (self.reserved - allocated).approximate();
        write!(f, "and {unallocated} is reserved by PyTorch but unallocated.")?;
        let Some(reserve) = self.exceeded_reserve else {
            return f.write_str(self.family.rules().oom_advice[usize::from(self.expandable)]);
        };
        write!(
            f,
            " This allocation exceeds the expandable-segment reserve of {} for this stream, and a \
             single allocation cannot span expandable segments. Raise PYTORCH_CUDA_ALLOC_CONF \
             expandable_segments_reserve or expandable_segments_reserve_by_class (or unset it) so \
             that a segment is at least {}.",
            reserve.approximate(),
            self.want.approximate(),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(free: &str, processes: &str, allocated: &str) -> Oom {
        Oom::Message(format!(
            "Tried to allocate 2.00 MiB. GPU 0 has a total capacity of 4.00 MiB of which {free} \
             is free. {processes}Of the allocated memory {allocated} is allocated by PyTorch"
        ))
    }

    #[test]
    fn only_the_machines_figures_are_left_open() {
        let alone = message("0 bytes", "", "3.00 MiB");
        let shared = message("1.00 MiB", "Process 7 has 1.00 MiB memory in use. ", "3.00 MiB");
        assert!(alone.agrees_with(&shared));
        assert!(!alone.agrees_with(&message("0 bytes", "", "3.01 MiB")));
    }
}
