//! The checks by name, and the evidence that one has failed.

use allocheck_model::Span;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumMessage, EnumString, FromRepr, VariantArray};

/// How much a check matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, Serialize, Deserialize)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum Class {
    /// A program's data could be lost. Judged from addresses and driver calls alone.
    Safety,
    /// The allocator's own books are wrong.
    Accounting,
    /// It departs from the policy that it claims.
    Conformance,
    /// It wastes memory. This fails a run only if asked to.
    Efficiency,
}

/// One rule. Its doc comment is the sentence that a failure prints.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Display,
    EnumMessage,
    EnumString,
    VariantArray,
    Serialize,
    Deserialize,
)]
#[strum(serialize_all = "kebab-case")]
#[serde(rename_all = "kebab-case")]
pub enum Check {
    /// No byte belongs to two live blocks.
    Overlap,
    /// A block is at least as long as its request.
    Size,
    /// A block is aligned as promised.
    Alignment,
    /// A block lies in mapped memory, inside one segment.
    Containment,
    /// Memory under a live block never goes back to the driver.
    LiveRelease,
    /// Bytes are not reused or unmapped while another stream may still touch them.
    StreamOrder,
    /// Every driver call is legal.
    DriverContract,
    /// No op crashes.
    Crash,
    /// Every op ends.
    Hang,

    /// Reserved >= active >= allocated >= live requested.
    CounterOrder,
    /// Counters equal a recount.
    Recount,
    /// Blocks tile their segments, and these are the driver's.
    Tiling,
    /// Free neighbours are merged.
    Merging,
    /// A request is served from its own pool and stream.
    PoolMixing,
    /// Emptying the cache releases all that it may.
    EmptyCache,
    /// Once all is freed and the cache is emptied, the driver has everything back.
    Leak,
    /// Once all is freed, memory that served a request and is still held serves it again.
    Reuse,

    /// A request gets the model's block, or fails as it does.
    Placement,
    /// The driver calls are the model's.
    DriverCalls,
    /// The counters and statistics are the model's.
    Statistics,
    /// The segments and blocks are the model's.
    Layout,
    /// The out-of-memory message is the model's.
    OomMessage,
    /// What a saved trace expects holds.
    Expectation,

    /// No request fails that an immediate retry would serve.
    NeedlessOom,
    /// No memory is obtained while a usable block is cached.
    NeedlessGrowth,
    /// No request fails while the GPU has ample room for it.
    UnservedRequest,
}

impl Check {
    /// Every check, by class.
    pub const ALL: &[Check] = Check::VARIANTS;

    /// Its class.
    pub fn class(self) -> Class {
        match self {
            _ if self < Check::CounterOrder => Class::Safety,
            _ if self < Check::Placement => Class::Accounting,
            _ if self < Check::NeedlessOom => Class::Conformance,
            _ => Class::Efficiency,
        }
    }

    /// What must hold, as a sentence.
    pub fn rule(self) -> &'static str {
        self.get_documentation().expect("every check has a doc comment")
    }

    /// A violation of this check.
    #[cold]
    pub fn broken(self, evidence: impl Into<String>) -> Box<Violation> {
        let (step, answers, focus, picture) = Default::default();
        Box::new(Violation {
            check: self,
            evidence: evidence.into(),
            step,
            stage: Stage::Op,
            may_be_load: false,
            answers,
            focus,
            picture,
        })
    }
}

/// What a case is doing. Each doc comment is what a failure prints of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumMessage, FromRepr, Serialize, Deserialize)]
pub enum Stage {
    /// before the first op, the allocator starts
    Start,
    /// an op of the trace runs
    Op,
    /// after the last op, everything is recounted
    Recount,
    /// at the end, the request that failed is made again
    Retry,
    /// at the end, everything is freed
    Free,
    /// at the end, everything is freed and the last request that was served is made again
    Reuse,
    /// at the end, everything is freed and the cache is emptied
    Flush,
}

/// A broken rule, with its evidence.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[error("{check}: {evidence}")]
pub struct Violation {
    /// The rule.
    pub check: Check,
    /// What was seen.
    pub evidence: String,
    /// The index of the op, or the number of ops if it came after the last.
    pub step: usize,
    /// What the case was doing.
    pub stage: Stage,
    /// Whether an overloaded machine could be the cause, as of a timeout or a `SIGKILL`.
    pub may_be_load: bool,
    /// The subject's answer and the model's, for a divergence.
    pub answers: Option<[String; 2]>,
    /// The bytes that it concerns.
    pub focus: Option<Span>,
    /// A drawing of the segments around those bytes.
    pub picture: Option<String>,
}

impl Violation {
    pub(crate) fn at(mut self: Box<Self>, span: Span) -> Box<Violation> {
        self.focus = Some(span);
        self
    }

    pub(crate) fn answers(mut self: Box<Self>, subject: String, model: String) -> Box<Violation> {
        self.answers = Some([subject, model]);
        self
    }
}

/// What a check returns. The violation is boxed to keep the passing path small.
pub(crate) type Checked = Result<(), Box<Violation>>;
