//! A fuzzer's bytes as a tape.

use arbitrary::{Arbitrary, Unstructured};

use crate::{Campaign, CannotRun, Check, Failure, Plan, Subject};

/// The words of one case, eight bytes each. A `fuzz_target!` can take it as its argument.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tape(pub Vec<u64>);

impl Tape {
    /// The tape in a fuzzer's file. Bytes short of a last word are dropped.
    pub fn from_bytes(bytes: &[u8]) -> Tape {
        // Draws come off the top of a word, so its first byte decides the most.
        Tape(bytes.as_chunks().0.iter().copied().map(u64::from_be_bytes).collect())
    }

    /// Runs its case, and returns what fails, shrunk.
    pub fn failure(
        &self,
        subject: &dyn Subject,
        plan: &Plan,
    ) -> Result<Option<Failure>, CannotRun> {
        // Making a campaign asks the system for its cores, which costs more than most cases.
        let run = subject.explore(plan, &self.0)?;
        if run.violation.is_none() && run.violation_of(Check::UnservedRequest).is_none() {
            return Ok(None);
        }
        Campaign { plan: Some(plan), ..Campaign::default() }.run_tape(subject, &self.0)
    }

    /// Runs its case. This is the whole body of a fuzz target:
    ///
    /// ```
    /// use allocheck_harness::model::reference::model_of;
    /// use allocheck_harness::{InProcess, Plan, generate::Tape};
    ///
    /// let subject = InProcess::boxed(|setup, _| model_of(setup));
    /// Tape::from_bytes(&[0x5a; 400]).assert_passes(&subject, &Plan::every_policy());
    /// ```
    ///
    /// # Panics
    /// With the shrunk trace, if a check fails or a request fails while the GPU has ample room.
    #[track_caller]
    pub fn assert_passes(&self, subject: &dyn Subject, plan: &Plan) {
        match self.failure(subject, plan) {
            Ok(None) => {}
            Ok(Some(failure)) => panic!("\n{failure}"),
            Err(error) => panic!("{error}"),
        }
    }
}

impl<'a> Arbitrary<'a> for Tape {
    fn arbitrary(bytes: &mut Unstructured<'a>) -> arbitrary::Result<Tape> {
        <&[u8]>::arbitrary(bytes).map(Tape::from_bytes)
    }

    fn arbitrary_take_rest(bytes: Unstructured<'a>) -> arbitrary::Result<Tape> {
        Ok(Tape::from_bytes(bytes.take_rest()))
    }
}
