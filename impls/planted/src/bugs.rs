//! The planted bugs. The doc comment of each is what `check --list` prints.
//!
//! A reference in brackets is a public report of a like fault in a real allocator.

use strum::{Display, EnumMessage, EnumString, VariantArray, VariantNames};

/// One fault, of a kind that people really make.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Display, EnumMessage, EnumString, VariantArray, VariantNames,
)]
#[strum(serialize_all = "kebab-case")]
pub enum Bug {
    /// No bug: passes every check.
    None,

    /// Free blocks merge across segments that the driver placed back to back (rmm#397).
    CoalesceAcrossSegments,
    /// Rounding a size near 2^64 wraps, and a small block is handed out (xla#48533).
    RoundingWraps,
    /// A request's size passes through 32 bits.
    RequestTruncated,
    /// One division per power of two skips rounding altogether (pytorch#126830).
    OneDivisionSkipsRounding,
    /// A request's alignment is accepted and never used (xla#40979).
    IgnoresAlignment,
    /// Free blocks are filed under their size rounded up, and taken at that (OffsetAllocator#11).
    FiledSizeRoundedUp,
    /// A block that is reused whole keeps the length of its last request (cubecl#1309).
    StaleLength,
    /// A segment taken from another stream stays on that stream's list too (rmm#862).
    TakenSegmentStaysListed,
    /// A stream that takes another's segment waits for the wrong event (rmm#2489).
    TakerWaitsForWrongEvent,
    /// A flush releases a segment whose first block is free, live neighbours and all.
    ReleasesSplitSegment,
    /// A released segment's block stays in the cache.
    ReleasedSegmentStaysCached,
    /// A block that another stream uses is cached at once when freed.
    IgnoresRecordedStreams,
    /// A block remembers only the last stream that was recorded on it.
    RemembersOneStream,
    /// A block that waits for several streams is cached when the first has finished.
    FirstEventCompletes,
    /// A freed block takes in a pending neighbour.
    MergesWithPending,
    /// The search for a block runs on into the next stream's.
    SearchRunsIntoNextStream,
    /// Pages are unmapped without waiting for their stream.
    UnmapsWithoutWaiting,
    /// Trimming rounds a free block's end up, and unmaps a page that is partly live.
    TrimRoundsOutward,
    /// An oversize block of mapped pages goes to cudaFree (pytorch#123548).
    OversizeFreesMappedPages,
    /// Pages stay marked as mapped when the driver refuses them (pytorch#188008).
    FailedMapNotRolledBack,
    /// One physical page is mapped at every address of a range.
    OnePageMappedTwice,
    /// A deleted pool stays on the list of lenders (pytorch#169699).
    DeletedPoolStillLends,
    /// A refused size is cut by a tenth and rounded up, which stops making progress (xla#47082).
    BackoffNeverEnds,
    /// A request for no bytes goes to the driver.
    EmptyRequestReachesDriver,

    /// A freed block merges with the block above it, but not with the one below.
    NoMergeBelow,
    /// A freed block between two free ones merges with only one.
    MergesOneSideOnly,
    /// Releasing a segment does not lower the reserved counter (cupy#3008).
    ReservedNotLowered,
    /// A segment is counted as reserved before the driver has granted it.
    RefusalCountedAsReserved,
    /// The active counter rises by the rounded size, not by the block's.
    ActiveMissesUnsplitEnd,
    /// A block that was pending never leaves the requested counter.
    PendingStaysRequested,
    /// A split drops a rest of exactly 512 bytes.
    SplitDropsSliver,
    /// A request of exactly 1 MiB counts as large.
    SmallEndsEarly,
    /// A small request that misses takes a large block.
    SmallFallsBackToLarge,
    /// A graph capture takes the requests of every stream.
    CaptureTakesEveryStream,
    /// A segment that was ever split never counts as whole again (gpu-alloc#48).
    OnceSplitNeverReleased,
    /// A flush leaves out the small pool.
    FlushSkipsSmallPool,
    /// A stream that is recorded twice is counted twice, so its block stays pending for good.
    RepeatedUseNeverCompletes,

    /// A large block is split when exactly 1 MiB is left over.
    SplitsAtThreshold,
    /// A request of exactly 10 MiB opens a shared segment.
    SharedSegmentAtThreshold,
    /// Among equal blocks the highest address wins.
    TiesGoToHighest,
    /// Two divisions per power of two fall back to steps of 512 bytes (pytorch#161139).
    TwoDivisionsIgnored,
    /// A block of exactly the split limit is not treated as oversize.
    OversizeAtThreshold,
    /// The non-split rounding is always 20 MiB, whatever is set.
    NonSplitRoundingIgnored,
    /// A cached block of 1 GiB or more goes unsplit to any request (pytorch#95827).
    HugeBlockNotSplit,
    /// Free blocks of 4 GiB or more are filed in the wrong place (VulkanMemoryAllocator#231).
    FiledSizeTruncated,
    /// The table of blocks has 254 places, and requests fail once it is full (OffsetAllocator#3).
    BlockTableFills,
    /// Growth that would just reach the limit is refused.
    LimitExcludesItself,
    /// Reaching the limit fails at once, without emptying the cache (cupy#7678).
    LimitFailsAtOnce,
    /// Growth asks for as much as is reserved already, and gives up if refused (rmm#496).
    GrowthDoubles,
    /// With a collection threshold and no limit, every miss collects (pytorch#76648).
    CollectsWithoutLimit,
    /// Collection releases the youngest segments instead of the oldest.
    CollectsYoungest,
    /// Releasing oversize blocks reads each one's size once it is gone (pytorch#159567).
    OversizeMiscounted,
    /// Recovery leaves out the blocks that wait for another stream (pytorch#19222).
    RecoverySkipsPending,
    /// Recovery waits for pending frees last, and then asks only the driver (pytorch#189504).
    RecoveryIgnoresWhatReturns,
    /// Recovery does not give back the cached segments of private pools (pytorch#159674).
    RecoverySkipsPools,
    /// One queue holds every stream's events, so a slow stream holds up all (pytorch#71616).
    OneEventQueue,
    /// A flush sweeps a private pool that is still held.
    FlushSweepsHeldPool,
    /// A pool's no_split option is ignored.
    NoSplitIgnored,
    /// A retry is counted only if it fails.
    RetryCountedOnFailure,
    /// The out-of-memory message gives the size of the request, not of its segment.
    MessageShowsRequest,
    /// The layout shows every idle segment on the default stream.
    IdleSegmentLosesStream,
}

impl Bug {
    /// Every bug, after `None`.
    pub const ALL: &[Bug] = <Bug as VariantArray>::VARIANTS;

    /// What is wrong, as a sentence.
    pub fn description(self) -> &'static str {
        self.get_documentation().expect("every bug has a doc comment")
    }

    /// Whether it can lose a program's data, or stop it. These must be caught with no model.
    pub fn is_unsafe(self) -> bool {
        (Bug::CoalesceAcrossSegments as u8..Bug::NoMergeBelow as u8).contains(&(self as u8))
    }
}
