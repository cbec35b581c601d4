//! What the readers know of a real machine's GPUs, and which one of several a file is read for.

use std::collections::BTreeMap;

use allocheck_model::Bytes;

/// The real driver refuses this much short of the free bytes that it reports (R16).
pub(crate) const DRIVER_MARGIN: Bytes = Bytes::mib(2);

/// The device that is `wanted`, or else the one with the greatest weight, the first on a tie.
pub(crate) fn choose_gpu<W: Ord>(
    weights: &BTreeMap<u32, W>,
    wanted: Option<u32>,
) -> Result<u32, String> {
    match wanted {
        Some(gpu) if weights.contains_key(&gpu) => Ok(gpu),
        Some(gpu) => {
            Err(format!("it has nothing of gpu {gpu}, only of {}", listed(weights.keys())))
        }
        None => {
            Ok(weights.iter().rev().max_by_key(|(_, weight)| *weight).map_or(0, |(gpu, _)| *gpu))
        }
    }
}

/// Says that there were other devices to choose.
pub(crate) fn gpu_note(gpu: u32, all: &[u32]) -> Option<String> {
    (all.len() > 1).then(|| format!("this is gpu {gpu} of {}; --gpu picks another", listed(all)))
}

fn listed<'a>(gpus: impl IntoIterator<Item = &'a u32>) -> String {
    match gpus.into_iter().take(64).map(u32::to_string).collect::<Vec<_>>().join(", ") {
        none if none.is_empty() => "no gpu".to_owned(),
        some => format!("gpu {some}"),
    }
}
