//! A trace, with where in the program each of its blocks was allocated.

use std::fmt;
use std::sync::Arc;

use allocheck_model::{AllocId, Trace};

/// A trace as it was read.
#[derive(Clone, Debug, Default)]
pub struct Job {
    /// Its ops and recorded answers.
    pub trace: Trace,
    /// Its call stacks.
    pub stacks: Stacks,
    /// The stack of each allocation by id, or nothing if they have none.
    pub origins: Vec<StackId>,
    /// What the reader chose for the user, such as one device of several.
    pub notes: Vec<String>,
}

impl Job {
    /// The stack of an allocation.
    pub fn origin(&self, id: AllocId) -> StackId {
        self.origins.get(id.0 as usize).copied().unwrap_or_default()
    }
}

impl From<Trace> for Job {
    fn from(trace: Trace) -> Job {
        Job { trace, ..Job::default() }
    }
}

/// A call stack. Equal stacks have one id, and the default is the empty one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StackId(pub u32);

/// One call. Its texts are the file's, so they may hold anything.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    /// The function.
    pub name: Arc<str>,
    /// Its file.
    pub filename: Arc<str>,
    /// The line, or 0.
    pub line: u32,
}

impl Frame {
    /// Whether it is of Python code, not of C++.
    pub fn is_python(&self) -> bool {
        self.filename.ends_with(".py") || self.filename.starts_with('<')
    }

    /// Whether it is of Python code outside PyTorch.
    pub fn is_users(&self) -> bool {
        self.is_python() && !self.filename.split(['/', '\\']).any(|folder| folder == "torch")
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{} in {}", self.filename, self.line, self.name)
    }
}

/// The distinct call stacks of a job.
#[derive(Clone, Debug, Default)]
pub struct Stacks {
    frames: Vec<Frame>,
    stacks: Vec<Box<[u32]>>,
}

impl Stacks {
    /// A stack's frames, innermost first.
    pub fn frames(&self, id: StackId) -> impl Iterator<Item = &Frame> + Clone {
        let stack = id.0.checked_sub(1).and_then(|index| self.stacks.get(index as usize));
        stack.into_iter().flatten().map(|frame| &self.frames[*frame as usize])
    }

    /// The frame that says most of where a block comes from: the innermost of the user's own code,
    /// or else of any Python, or else of any code.
    pub fn source_line(&self, id: StackId) -> Option<&Frame> {
        let first = |wanted: fn(&Frame) -> bool| self.frames(id).find(|frame| wanted(frame));
        first(Frame::is_users).or_else(|| first(Frame::is_python)).or_else(|| first(|_| true))
    }

    pub(crate) fn add_frame(&mut self, frame: Frame) -> u32 {
        self.frames.push(frame);
        self.frames.len() as u32 - 1
    }

    pub(crate) fn add_stack(&mut self, frames: Box<[u32]>) -> StackId {
        self.stacks.push(frames);
        StackId(self.stacks.len() as u32)
    }
}
