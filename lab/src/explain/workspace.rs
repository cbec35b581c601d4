//! Signs that a request was for a convolution's workspace, which no figure shows.

use allocheck_model::{Bytes, Op};

use super::moment::FailedRequest;
use super::read::CONVOLUTIONS;
use crate::job::{Job, StackId};

/// A smaller block is not worth calling a workspace.
const SMALLEST: Bytes = Bytes::mib(32);

/// How much speaks for a workspace, with the reason.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Sign {
    /// The failing call is known, and neither it nor the history points to one.
    Absent,
    /// Nothing shows who asked.
    #[default]
    Unknown,
    /// Convolutions are involved.
    Possible(String),
    /// The failed request itself behaves like one.
    Shown(String),
}

impl Sign {
    /// Whether anything speaks for a workspace.
    pub fn is_given(&self) -> bool {
        matches!(self, Sign::Possible(_) | Sign::Shown(_))
    }

    /// From a message's traceback.
    pub fn of_traceback(in_convolution: Option<bool>, request: Option<Bytes>) -> Sign {
        match in_convolution {
            _ if request.is_some_and(|size| size < SMALLEST) => Sign::Absent,
            Some(true) => Sign::Possible("the traceback ends in a convolution".into()),
            Some(false) => Sign::Absent,
            None => Sign::Unknown,
        }
    }

    /// From a history. A workspace is freed before anything else happens, and so is a request that
    /// failed and was survived.
    pub fn of_history(job: &Job, failure: &FailedRequest) -> Sign {
        let ops = &job.trace.ops;
        let in_convolution = |stack: StackId| {
            job.stacks.frames(stack).any(|frame| {
                frame.filename.ends_with("conv.py")
                    || CONVOLUTIONS.iter().any(|n| frame.name.contains(n))
            })
        };
        let short_lived = |at: usize| match ops[at..] {
            [Op::Alloc { id, request, .. }, Op::Free(freed), ..] if id == freed => {
                Some((request.size, job.origin(id))).filter(|_| request.size >= SMALLEST)
            }
            _ => None,
        };
        let earlier = (0..failure.op).filter_map(short_lived);
        let earlier: Vec<_> = earlier.filter(|(_, stack)| in_convolution(*stack)).collect();
        let is_convolution = failure.size >= SMALLEST && in_convolution(failure.stack);
        // A convolution allocates its output first.
        let follows_output = matches!(ops[..failure.op].last(),
            Some(Op::Alloc { id, .. }) if job.origin(*id) == failure.stack);

        if short_lived(failure.op).is_some() && (is_convolution || job.origins.is_empty()) {
            Sign::Shown("the request is given up at once, as scratch space is".into())
        } else if is_convolution && follows_output && earlier.iter().any(|e| e.1 == failure.stack) {
            Sign::Shown(
                "the request follows a convolution's output, where scratch space was taken before"
                    .into(),
            )
        } else if let Some(size) = earlier.iter().map(|(size, _)| *size).max() {
            let size = size.approximate();
            Sign::Possible(format!("a convolution asked for {size} of scratch space earlier"))
        } else if is_convolution {
            Sign::Possible("the request comes from a convolution".into())
        } else if failure.stack == StackId::default() && failure.size >= SMALLEST {
            Sign::Unknown
        } else {
            Sign::Absent
        }
    }
}
