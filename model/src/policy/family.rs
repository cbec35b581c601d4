//! The policies, and the table of how PyTorch's versions differ (V1-V9).

use std::fmt;
use std::str::FromStr;

use super::{Key, PolicyError};
use crate::peers::{self, Peer};
use crate::suggest;

/// A policy without its settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Family {
    /// The caching allocator as it is commonly explained.
    Documented,
    /// PyTorch 2.5.
    Pytorch2_5,
    /// PyTorch 2.11, which plain `pytorch` means.
    Pytorch2_11,
    /// PyTorch 2.16.
    Pytorch2_16,
    /// Another allocator's.
    Peer(&'static Peer),
}

/// The points on which families differ by a switch.
#[derive(Debug)]
pub struct Rules {
    /// The name, as typed.
    pub name: &'static str,
    /// Equal sizes are ordered by the age of their segment before their address (V1).
    pub oldest_segment_first: bool,
    /// The settings that it has, besides those that leave placement alone (V2, V6).
    pub keys: &'static [Key],
    /// The older parser (V3-V5): `M` must exceed 20, `>:d` also overwrites the slot last set, and
    /// separators are checked.
    pub old_parser: bool,
    /// The oldest accepting routing wins, not the newest (V8).
    pub oldest_routing_wins: bool,
    /// Pools may have `no_split` and `use_on_oom`, one may be swept alone, and `empty_cache()` may be
    /// called while a routing is open (V8).
    pub pool_options: bool,
    /// Only a graph capture suspends events and retries, not every routing (V8).
    pub only_captures_suspend: bool,
    /// Garbage and oversize segments are released even while a graph is captured (V8).
    pub releases_in_capture: bool,
    /// A fraction's limit is rounded to the nearest byte, not down (V7).
    pub rounds_limit: bool,
    /// A new reservation that cannot hold its request is given back at once (V6).
    pub checks_reservation: bool,
    /// An expandable segment is a reservation of one pool and stream, which a flush trims (R29-R33).
    pub has_reservations: bool,
    /// The end of the out-of-memory message, with expandable segments off and on (V9).
    pub oom_advice: [&'static str; 2],
}

macro_rules! advice {
    ($anchor:literal) => {
        concat!(
            " If reserved but unallocated memory is large try setting ",
            "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid fragmentation.  ",
            "See documentation for Memory Management  (",
            $anchor,
            ")"
        )
    };
}

const ADVICE: &str = advice!(
    "https://docs.pytorch.org/docs/stable/notes/cuda.html#optimizing-memory-usage-with-pytorch-cuda-alloc-conf"
);

const PYTORCH_2_11: Rules = Rules {
    name: "pytorch@2.11",
    oldest_segment_first: false,
    keys: &[
        Key::ExpandableSegments,
        Key::LargeSegmentSizeMb,
        Key::MaxSplitSizeMb,
        Key::MaxNonSplitRoundingMb,
        Key::GarbageCollectionThreshold,
        Key::RoundupPower2Divisions,
        Key::PerProcessMemoryFraction,
    ],
    old_parser: false,
    oldest_routing_wins: false,
    pool_options: true,
    only_captures_suspend: false,
    releases_in_capture: true,
    rounds_limit: false,
    checks_reservation: false,
    has_reservations: true,
    oom_advice: [ADVICE; 2],
};

const PYTORCH_2_5: Rules = Rules {
    name: "pytorch@2.5",
    keys: &[
        Key::ExpandableSegments,
        Key::MaxSplitSizeMb,
        Key::GarbageCollectionThreshold,
        Key::RoundupPower2Divisions,
    ],
    old_parser: true,
    oldest_routing_wins: true,
    pool_options: false,
    oom_advice: [advice!("https://pytorch.org/docs/stable/notes/cuda.html#environment-variables");
        2],
    ..PYTORCH_2_11
};

const PYTORCH_2_16: Rules = Rules {
    name: "pytorch@2.16",
    oldest_segment_first: true,
    keys: &[
        Key::ExpandableSegments,
        Key::LargeSegmentSizeMb,
        Key::MaxSplitSizeMb,
        Key::MaxNonSplitRoundingMb,
        Key::GarbageCollectionThreshold,
        Key::RoundupPower2Divisions,
        Key::PerProcessMemoryFraction,
        Key::ExpandableSegmentsReserve,
        Key::ThrowOnCudamallocOom,
    ],
    only_captures_suspend: true,
    releases_in_capture: false,
    rounds_limit: true,
    checks_reservation: true,
    oom_advice: [
        ADVICE,
        " expandable_segments is enabled. If instead the process is running out of virtual \
         address space (VSZ), expandable segments may be over-reserving VA (each segment reserves \
         ~9/8 of device memory, times the number of streams); reduce it via \
         PYTORCH_CUDA_ALLOC_CONF expandable_segments_reserve / \
         expandable_segments_reserve_by_class.",
    ],
    ..PYTORCH_2_11
};

const DOCUMENTED: Rules = Rules {
    name: "documented",
    oldest_segment_first: true,
    keys: &[Key::ExpandableSegments, Key::PerProcessMemoryFraction],
    has_reservations: false,
    oom_advice: [""; 2],
    ..PYTORCH_2_11
};

/// None of the switches means anything to a peer.
const PEER: Rules = Rules { name: "peer", keys: &[], ..DOCUMENTED };

impl Family {
    /// Every family but the peers.
    pub const ALL: [Family; 4] =
        [Family::Documented, Family::Pytorch2_5, Family::Pytorch2_11, Family::Pytorch2_16];

    /// Its row of the table.
    pub fn rules(self) -> &'static Rules {
        match self {
            Family::Documented => &DOCUMENTED,
            Family::Pytorch2_5 => &PYTORCH_2_5,
            Family::Pytorch2_11 => &PYTORCH_2_11,
            Family::Pytorch2_16 => &PYTORCH_2_16,
            Family::Peer(_) => &PEER,
        }
    }

    /// The name, as typed.
    pub fn name(self) -> &'static str {
        match self {
            Family::Peer(peer) => peer.name,
            _ => self.rules().name,
        }
    }

    /// Whether it is a peer, which only the model follows.
    pub fn is_peer(self) -> bool {
        matches!(self, Family::Peer(_))
    }

    /// Whether it is a version of PyTorch.
    pub fn is_pytorch(self) -> bool {
        !self.is_peer() && self != Family::Documented
    }
}

impl FromStr for Family {
    type Err = PolicyError;

    /// A version may be as long as PyTorch prints it: `pytorch@2.11.0+cu130`.
    fn from_str(text: &str) -> Result<Family, PolicyError> {
        let typed = text.to_ascii_lowercase();
        let names = |family: &Family| {
            let rest = typed.strip_prefix(family.name());
            rest.is_some_and(|rest| rest.is_empty() || typed.contains('@') && rest.starts_with('.'))
        };
        let all = || Family::ALL.into_iter().chain(peers::all().into_iter().map(Family::Peer));
        match all().find(names) {
            Some(family) => Ok(family),
            None if typed == "pytorch" => Ok(Family::Pytorch2_11),
            None => {
                let known = Family::ALL.map(|family| family.rules().name);
                let hint = match typed.split_once(':') {
                    Some((name, _)) if name.parse::<Family>().is_ok() => {
                        format!(
                            "a comma comes before the settings, as in `{}`",
                            text.replacen(':', ",", 1)
                        )
                    }
                    Some(_) => format!("the policy's name comes first, as in `pytorch,{text}`"),
                    None if typed.starts_with("pytorch@") => {
                        format!("the modelled versions are {}", known[1..].join(", "))
                    }
                    None => suggest(text, all().map(Family::name).chain(["pytorch"])),
                };
                Err(PolicyError::UnknownPolicy { name: text.to_owned(), hint })
            }
        }
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}
