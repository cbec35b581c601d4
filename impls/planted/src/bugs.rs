//! The planted bugs. The doc comment of each is what `check --list` prints.

use strum::{Display, EnumMessage, EnumString, VariantArray, VariantNames};

/// One fault, of a kind that people really make.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Display, EnumMessage, EnumString, VariantArray, VariantNames,
)]
#[strum(serialize_all = "kebab-case")]
pub enum Bug {
    /// No bug: passes every check.
    None,
    /// Free blocks merge across segments that the driver placed back to back.
    CoalesceAcrossSegments,
    /// A freed block merges with the block above it, but not with the one below.
    NoMergeBelow,
    /// Rounding a size near 2^64 wraps, and a small block is handed out.
    RoundingWraps,
    /// A flush releases a segment whose first block is free, live neighbours and all.
    ReleasesSplitSegment,
    /// Releasing a segment does not lower the reserved counter.
    ReservedNotLowered,
    /// A block that another stream uses is cached at once when freed.
    IgnoresRecordedStreams,
    /// A large block is split when exactly 1 MiB is left over.
    SplitsAtThreshold,
}

impl Bug {
    /// Every bug, after `None`.
    pub const ALL: &[Bug] = <Bug as VariantArray>::VARIANTS;

    /// What is wrong, as a sentence.
    pub fn description(self) -> &'static str {
        self.get_documentation().expect("every bug has a doc comment")
    }
}
