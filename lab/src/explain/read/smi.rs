//! The CSV of `nvidia-smi --query-gpu` and `--query-compute-apps`, alone or inside a log.

use allocheck_model::sim::DeviceSpec;
use allocheck_model::{Bytes, ProcessUse};

use crate::formats::ReadError;
use crate::formats::table::{self, Row, Table};

const TOTAL: &[&str] = &["memory.total [mib]", "memory.total"];
const RESERVED: &[&str] = &["memory.reserved [mib]", "memory.reserved"];
const USED: &[&str] = &["memory.used [mib]", "memory.used"];
const FREE: &[&str] = &["memory.free [mib]", "memory.free"];
const PID: &[&str] = &["pid"];
const PROCESS_MEMORY: &[&str] =
    &["used_gpu_memory [mib]", "used_gpu_memory", "used_memory [mib]", "used_memory"];

/// One row of `--query-gpu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Card {
    pub index: u32,
    pub total: Bytes,
    /// The driver's reserve.
    pub reserve: Option<Bytes>,
    pub free: Option<Bytes>,
}

/// What `nvidia-smi` showed.
#[derive(Clone, Debug, Default)]
pub struct Smi {
    pub cards: Vec<Card>,
    pub processes: Option<Vec<ProcessUse>>,
}

impl Smi {
    /// Takes in the tables of a text, and says whether it has any. A later one replaces an earlier.
    pub fn read(&mut self, text: &str) -> Result<bool, ReadError> {
        let lines: Vec<_> = text.lines().collect();
        let mut found = false;
        for (at, header) in lines.iter().enumerate().filter(|(_, line)| is_header(line)) {
            let rows = lines[at + 1..].iter().take_while(|line| is_row_under(header, line));
            let csv = rows.fold(format!("{header}\n"), |csv, row| csv + row + "\n");
            if let Some(table) = table::find(header, &[TOTAL]) {
                self.cards = cards(&table, &csv)?;
                found |= !self.cards.is_empty();
            } else if let Some(table) = table::find(header, &[PID, PROCESS_MEMORY]) {
                (self.processes, found) = (Some(processes(&table, &csv)?), true);
            }
        }
        Ok(found)
    }
}

fn is_header(line: &str) -> bool {
    let line = line.to_ascii_lowercase();
    let names = ["memory.total", "used_gpu_memory", "used_memory"];
    names.iter().any(|name| line.contains(name)) && !line.contains("--query")
}

/// A table ends where the log goes on.
fn is_row_under(header: &str, line: &str) -> bool {
    let separator = ['\t', ';'].into_iter().find(|c| header.contains(*c)).unwrap_or(',');
    let is_filler = line.trim().is_empty() || line.starts_with('#');
    let has_cells = line.matches(separator).count() >= header.matches(separator).count();
    is_filler || line == header || has_cells && !is_header(line)
}

/// A size, which is in MiB if `nounits` left it bare, or nothing for `[N/A]`.
fn size(table: &Table, row: &Row, names: &[&str]) -> Result<Option<Bytes>, String> {
    let Some(column) = table.column(names) else { return Ok(None) };
    let text = row.text(column);
    if text.is_empty() || text.starts_with('[') || text.eq_ignore_ascii_case("n/a") {
        return Ok(None);
    }
    let size = match text.ends_with(char::is_alphabetic) {
        true => text.parse().ok(),
        false => Some(Bytes::mib(row.number::<u32>(column)?.into())),
    };
    let size = size.filter(|size| *size <= DeviceSpec::LARGEST);
    size.map(Some).ok_or_else(|| row.is_not(column, "a size such as 512 MiB"))
}

fn cards(table: &Table, csv: &str) -> Result<Vec<Card>, ReadError> {
    let mut cards = Vec::new();
    table.for_each_row(&mut csv.as_bytes(), |row| {
        let [total, reserve, used, free] =
            [TOTAL, RESERVED, USED, FREE].map(|c| size(table, row, c));
        let (Some(total), reserve, used, free) = (total?, reserve?, used?, free?) else {
            return Ok(());
        };
        let index = table.column(&["index"]).map(|column| row.number(column)).transpose()?;
        let rest = |part: Option<Bytes>| Some(total.saturating_sub(used? + part?));
        let (reserve, free) = (reserve.or(rest(free)), free.or(rest(reserve)));
        cards.push(Card { index: index.unwrap_or(cards.len() as u32), total, reserve, free });
        Ok(())
    })?;
    Ok(cards)
}

fn processes(table: &Table, csv: &str) -> Result<Vec<ProcessUse>, ReadError> {
    let (mut processes, pid) = (Vec::new(), table.column(PID).expect("the header has it"));
    table.for_each_row(&mut csv.as_bytes(), |row| {
        let pid = Some(row.number(pid)?);
        processes.extend(size(table, row, PROCESS_MEMORY)?.map(|used| ProcessUse { pid, used }));
        Ok(())
    })?;
    Ok(processes)
}
