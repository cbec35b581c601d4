//! PyTorch's `memory_summary()` table (R42, R43).

use super::{Gauge, MemoryStats};

/// Formats a value in the unit that suits the top row of its group.
type Cell = fn(value: i64, top: i64) -> String;

fn in_unit(value: i64, top: i64, units: &[&'static str], step: i64) -> (i64, &'static str) {
    let fits = |rank: &usize| top / step.pow(*rank as u32) < step * step * 3 / 4;
    let rank = (0..units.len()).find(fits).unwrap_or(units.len() - 1);
    (value / step.pow(rank as u32), units[rank])
}

fn bytes(value: i64, top: i64) -> String {
    let (value, unit) = in_unit(value, top, &["B", "KiB", "MiB", "GiB", "TiB", "PiB"], 1024);
    format!("{value:6} {unit:3}")
}

fn count(value: i64, top: i64) -> String {
    let (value, unit) = in_unit(value, top, &[" ", "K", "M"], 1000);
    format!("{value:7} {unit} ")
}

fn row(label: &str, gauge: Gauge, top: Gauge, cell: Cell) -> String {
    format!(
        " {label:21} | {} | {} | {} | {} ",
        cell(gauge.current, top.current),
        cell(gauge.peak, top.peak),
        cell(gauge.allocated, top.allocated),
        cell(gauge.freed, top.freed),
    )
}

impl MemoryStats {
    /// The table that `torch.cuda.memory_summary(gpu, abbreviated)` returns.
    pub fn summary(&self, gpu: u32, abbreviated: bool) -> String {
        let (thick, thin) = ("=".repeat(75), "-".repeat(75));
        let (ooms, retries) = (self.num_ooms, self.num_alloc_retries);
        let mut lines = vec![
            thick.clone(),
            format!("{:18}PyTorch CUDA memory summary, device ID {gpu:<17} ", ""),
            thin.clone(),
            format!("{:12}CUDA OOMs: {ooms:<12} |        cudaMalloc retries: {retries:<8}  ", ""),
            thick.clone(),
            "        Metric         | Cur Usage  | Peak Usage | Tot Alloc  | Tot Freed  ".into(),
        ];
        for (label, gauge, cell) in [
            ("Allocated memory", self.allocated_bytes, bytes as Cell),
            ("Active memory", self.active_bytes, bytes),
            ("Requested memory", self.requested_bytes, bytes),
            ("GPU reserved memory", self.reserved_bytes, bytes),
            ("Non-releasable memory", self.inactive_split_bytes, bytes),
            ("Allocations", self.allocation, count),
            ("Active allocs", self.active, count),
            ("GPU reserved segments", self.segment, count),
            ("Non-releasable allocs", self.inactive_split, count),
        ] {
            lines.extend([thin.clone(), row(label, gauge.all, gauge.all, cell)]);
            if !abbreviated {
                lines.push(row("      from large pool", gauge.large, gauge.all, cell));
                lines.push(row("      from small pool", gauge.small, gauge.all, cell));
            }
        }
        for (label, gauge) in [
            ("Oversize allocations", self.oversize_allocations),
            ("Oversize GPU segments", self.oversize_segments),
        ] {
            lines.extend([thin.clone(), row(label, gauge, gauge, count)]);
        }
        lines.push(thick);
        lines.iter().map(|line| format!("|{line}|\n")).collect()
    }
}
