//! PyTorch's out-of-memory message, in every wording since 1.0 (R40).

use std::sync::LazyLock;

use allocheck_model::{Bytes, ProcessUse, Request};
use regex_lite::Regex;
use serde::Serialize;

use super::squeeze::{pattern, squeeze};

/// The sizes that a message prints, to the nearest byte. Nothing is derived.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Figures {
    /// The segment that could not be had, which may be larger than the tensor.
    pub requested: Option<Bytes>,
    /// The GPU, less the driver's reserve.
    pub capacity: Option<Bytes>,
    /// What nobody held.
    pub free: Option<Bytes>,
    /// Live blocks, and the free blocks of private pools.
    pub allocated: Option<Bytes>,
    /// All that the allocator held.
    pub reserved: Option<Bytes>,
    /// Free blocks outside private pools.
    pub unallocated: Option<Bytes>,
    /// Free blocks in private pools.
    pub private_pools: Option<Bytes>,
    /// The process's limit.
    pub allowed: Option<Bytes>,
    /// The process, with what it holds outside PyTorch.
    pub this_process: Option<Bytes>,
}

impl Figures {
    /// All that the allocator held, in whichever way that is told.
    pub fn held(&self) -> Option<Bytes> {
        self.reserved.or_else(|| Some(self.allocated? + self.unallocated?))
    }
}

/// What sort of failure a message reports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Wording {
    /// The caching allocator's.
    #[default]
    Native,
    /// That of `backend:cudaMallocAsync`.
    Async,
    /// A request of 2^60 bytes or more (R4).
    Exabyte,
    /// A request that `throw_on_cudamalloc_oom` rejected (V7).
    Rejected,
    /// An error with no figures, such as the driver's own.
    Bare,
}

/// One out-of-memory message.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Message {
    /// What sort it is.
    pub wording: Wording,
    /// Whether it is of an AMD GPU.
    pub is_hip: bool,
    /// The device.
    pub gpu: Option<u32>,
    /// Its sizes.
    pub figures: Figures,
    /// The processes that it lists by their ids.
    pub processes: Vec<ProcessUse>,
    /// Whether it says that expandable segments are on.
    pub is_expandable: bool,
    /// Whether the traceback above it ends in a convolution, if there is one.
    pub in_convolution: Option<bool>,
}

const SIZE: &str = r"(\d+(?:\.\d+)?)(bytes?|[kmgtpe]i?b|b)";

fn sized(text: &str) -> Regex {
    pattern(&text.replace('#', SIZE))
}

static START: LazyLock<Regex> = LazyLock::new(|| {
    sized(concat!(
        r"(?:error)?(?:cuda|hip)?outofmemory\.?(?:triedtoallocate|allocationwaspreemptively)",
        r"|triedtoallocate#\.?[gn]pu\d",
        r"|allocationondevice\d*wouldexceed|outofmemoryerrorallocationondevice",
        r"|(?:cuda|hip)(?:runtime)?error\d*outofmemory|error(?:cuda|hip)outofmemory"
    ))
});

type Field = fn(&mut Figures) -> &mut Option<Bytes>;

static CLAUSES: LazyLock<[(Field, Regex); 9]> = LazyLock::new(|| {
    let clauses: [(Field, &str); 9] = [
        (|f| &mut f.requested, "triedtoallocate#|requested#"),
        (|f| &mut f.capacity, "totalcapaci?tyof#|#totalcapacity|devicelimit#|device#;"),
        (|f| &mut f.free, "ofwhich#|#free;|freeaccordingto[a-z]+#"),
        (|f| &mut f.allocated, "#alreadyallocated|allocatedmemory#|currentlyallocated#"),
        (|f| &mut f.reserved, "#reserved(?:intotal|;)"),
        (|f| &mut f.unallocated, "#isreserved|;#cached"),
        (|f| &mut f.private_pools, "#allocatedinprivate"),
        (|f| &mut f.allowed, "#allowed|memoryfraction#"),
        (|f| &mut f.this_process, "thisprocesshas#"),
    ];
    clauses.map(|(field, clause)| (field, sized(clause)))
});

static PROCESS: LazyLock<Regex> = LazyLock::new(|| sized(r"process(\d+)has#"));
static GPU: LazyLock<Regex> = LazyLock::new(|| pattern(r"[gn]pu(\d+)(?:has|;)|ondevice(\d+)"));

/// The last figure of each wording, after which a log goes on with other things.
static END: LazyLock<Regex> =
    LazyLock::new(|| sized("butunallocated|reservedintotal|;#cached|memoryfraction#|traceback"));

/// How far a message with no end is taken to go, so that it gets no figures from the log below it.
const LONGEST_CUT: usize = 400;

/// A figure of 2^60 or more is a driver's way of saying "none" or "unknown".
pub(super) fn size(number: &str, unit: &str) -> Option<Bytes> {
    let scale = format!("1{unit}").parse::<Bytes>().ok()?;
    let bytes = (number.parse::<f64>().ok()? * scale.0 as f64).round();
    Some(Bytes(bytes as u64)).filter(|size| *size < Request::TOO_LARGE)
}

impl Message {
    /// The messages in a squeezed text, in order.
    pub(super) fn all_in(squeezed: &str) -> Vec<Message> {
        let text = squeezed.replace('|', "");
        let starts = START.find_iter(&text).map(|start| start.start());
        let edges: Vec<_> = [0].into_iter().chain(starts).chain([text.len()]).collect();
        let read = |at: &[usize]| Message::read(&text[at[0]..at[1]], &text[at[1]..at[2]]);
        edges.windows(3).map(read).collect()
    }

    fn read(above: &str, rest: &str) -> Message {
        let end = END.find(rest).map_or(rest.len().min(LONGEST_CUT), |end| end.end());
        let text = &rest[..end];
        let opening = &text[..text.len().min(64)];
        let wordings = [
            ("morethan1eb", Wording::Exabyte),
            ("triedtoallocate", Wording::Native),
            ("preemptively", Wording::Rejected),
            ("allocationondevice", Wording::Async),
        ];
        let wording = wordings.iter().find(|(phrase, _)| opening.contains(phrase));
        let last_frame = above.rsplit_once(".pyline").map(|(_, frame)| frame);
        let mut message = Message {
            wording: wording.map_or(Wording::Bare, |(_, wording)| *wording),
            is_hip: opening.contains("hipoutofmemory") || opening.starts_with("hip"),
            is_expandable: rest[text.len()..].starts_with(".expandablesegmentsisenabled"),
            in_convolution: last_frame.and_then(in_convolution),
            ..Message::default()
        };
        if matches!(message.wording, Wording::Exabyte | Wording::Bare) {
            return message;
        }
        for (field, clause) in CLAUSES.iter() {
            *field(&mut message.figures) = clause.captures(text).and_then(|found| {
                let mut parts = found.iter().skip(1).flatten();
                size(parts.next()?.as_str(), parts.next()?.as_str())
            });
        }
        let gpu = GPU.captures(text).and_then(|found| found.get(1).or(found.get(2)));
        message.gpu = gpu.and_then(|number| number.as_str().parse().ok());
        let processes = PROCESS.captures_iter(text).filter_map(|found| {
            Some(ProcessUse { pid: found[1].parse().ok(), used: size(&found[2], &found[3])? })
        });
        message.processes = processes.collect();
        message
    }

    /// How much it tells. Logs repeat a message in short, and follow it with the driver's errors.
    pub(crate) fn completeness(&self) -> u8 {
        match self.wording {
            Wording::Exabyte | Wording::Rejected => 4,
            _ => {
                let Figures { requested, capacity, allocated, .. } = self.figures;
                [requested, capacity, allocated, self.figures.held()].iter().flatten().count() as u8
            }
        }
    }
}

/// What the names of PyTorch's convolutions contain.
pub const CONVOLUTIONS: [&str; 6] =
    ["_conv_forward", "conv1d", "conv2d", "conv3d", "conv_transpose", "convolution"];

/// The backward pass shows no frame of the operator that failed.
fn in_convolution(frame: &str) -> Option<bool> {
    let is_blind = ["runbackward", "inbackward"].iter().any(|name| frame.contains(name));
    (!is_blind).then(|| CONVOLUTIONS.iter().any(|name| frame.contains(&squeeze(name))))
}
