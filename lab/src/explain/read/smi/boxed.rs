//! The boxed table of plain `nvidia-smi`. People paste any part of it, with any spacing, so each row
//! is known by its own shape.

use std::sync::LazyLock;

use allocheck_model::{Bytes, ProcessUse};
use regex_lite::Regex;

use super::{Card, Process, Smi};
use crate::explain::read::squeeze::pattern;

/// A GPU's first row: its index, its name, and then its bus id.
static NAME: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"\|\s*(\d+)\s+[^|]+\|\s*[[:xdigit:]]+:[[:xdigit:]]{2}:"));

/// Its second. The power's `/` tells it from the row of a MIG instance.
static MEMORY: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"/[^|]*\|\s*(\d+)\s*MiB\s*/\s*(\d+)\s*MiB\s*\|"));

/// The GPU, the two ids of a MIG instance where the driver has them, the pid, the type and the name.
static PROCESS: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"\|\s*(\d+)\s+(?:(?:N/A|\d+)\s+){0,2}(\d+)\s+[CGMO](?:\+[CGMO])*\s.*\s(\d+)\s*MiB\s*\|",
    )
});

/// The tables of a text, in order. Some may be empty.
pub fn tables(text: &str) -> impl Iterator<Item = Smi> {
    text.split("NVIDIA-SMI").map(table)
}

fn numbers<const N: usize>(row: &Regex, line: &str) -> Option<[u32; N]> {
    let (_, texts) = row.captures(line)?.extract::<N>();
    texts.iter().map(|text| text.parse().ok()).collect::<Option<Vec<_>>>()?.try_into().ok()
}

fn table(text: &str) -> Smi {
    let (mut smi, mut named) = (Smi::default(), None);
    let mib = |count: u32| Bytes::mib(count.into());
    for line in text.lines().filter(|line| line.contains('|')) {
        if let Some([used, total]) = numbers(&MEMORY, line) {
            let index = named.take().unwrap_or(smi.cards.len() as u32);
            let (total, used) = (mib(total), Some(mib(used)));
            smi.cards.push(Card { index, total, used, reserve: None, free: None });
        } else if let Some([index]) = numbers(&NAME, line) {
            named = Some(index);
        } else if let Some([gpu, pid, used]) = numbers(&PROCESS, line) {
            let holds = ProcessUse { pid: Some(pid), used: mib(used) };
            smi.processes.get_or_insert_default().push(Process { gpu: Some(gpu), holds });
        } else if line.contains("No running processes found") {
            smi.processes = Some(Vec::new());
        }
    }
    smi
}
