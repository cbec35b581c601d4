//! The CSV of `nvidia-smi --query-gpu` and `--query-compute-apps`.

use std::io::Cursor;
use std::sync::LazyLock;

use allocheck_model::sim::DeviceSpec;
use allocheck_model::{Bytes, ProcessUse};
use regex_lite::Regex;

use super::{Card, Process, Smi};
use crate::error::ReadError;
use crate::explain::read::squeeze::pattern;
use crate::formats::table::{self, Row, Table};
use crate::input::Input;

const TOTAL: &[&str] = &["memory.total [mib]", "memory.total"];
const RESERVED: &[&str] = &["memory.reserved [mib]", "memory.reserved"];
const USED: &[&str] = &["memory.used [mib]", "memory.used"];
const FREE: &[&str] = &["memory.free [mib]", "memory.free"];
const PID: &[&str] = &["pid"];
const PROCESS_MEMORY: &[&str] =
    &["used_gpu_memory [mib]", "used_gpu_memory", "used_memory [mib]", "used_memory"];

/// `nvidia-smi` quotes nothing, and a process may call itself anything.
const NAME: &[&str] = &["process_name", "name"];

/// A row of `noheader`: a pid and then a bare size, or any cells with a size among them.
static BARE_ROW: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"^\d+, (?:.*, )?\d+$|, \d+ MiB(?:,|$)|^\d+ MiB, "));

/// Why a text that looks like such a CSV holds no table.
pub fn why_unusable(start: &str) -> Option<&'static str> {
    let first = start.lines().map(str::trim).find(|l| !l.is_empty() && !l.contains("--query"))?;
    if BARE_ROW.is_match(first) {
        Some(
            "it looks like nvidia-smi's CSV with no header, which alone says what the columns are; \
             run it again without `noheader`",
        )
    } else if first.contains("memory.") && !first.contains("memory.total") {
        Some("the CSV of nvidia-smi --query-gpu needs the column memory.total")
    } else {
        None
    }
}

/// The tables of a text, in order.
pub fn tables(text: &str, notes: &mut Vec<String>) -> Result<Vec<Smi>, ReadError> {
    let lines: Vec<_> = text.split_inclusive('\n').collect();
    let mut all = Vec::new();
    for (at, header) in lines.iter().enumerate().filter(|(_, line)| is_header(line)) {
        let found =
            table::find(header, &[TOTAL]).or_else(|| table::find(header, &[PID, PROCESS_MEMORY]));
        let Some(table) = found.map(|table| table.with_unquoted(NAME)) else { continue };
        let below = &lines[at + 1..];
        let mut rows = &below[..below.iter().take_while(|line| is_row(&table, line)).count()];
        if let Some(whole) = before_cut(&table, rows, below) {
            notes.push("the last row of nvidia-smi's CSV is cut short, and is left out".into());
            rows = whole;
        }
        let csv = Input::new(Cursor::new([header, rows.concat().as_str()].concat()));
        all.push(match table.column(TOTAL) {
            Some(_) => Smi { cards: cards(&table, csv)?, processes: None },
            None => Smi { cards: Vec::new(), processes: Some(processes(&table, csv)?) },
        });
    }
    Ok(all)
}

fn is_header(line: &str) -> bool {
    let line = line.to_ascii_lowercase();
    let names = ["memory.total", "used_gpu_memory", "used_memory"];
    names.iter().any(|name| line.contains(name)) && !line.contains("--query")
}

/// A table ends where the log goes on, or the next begins.
fn is_row(table: &Table, line: &str) -> bool {
    let is_filler = line.trim().is_empty() || line.starts_with('#');
    is_filler || line.split(table.separator()).count() >= table.width() && !is_header(line)
}

/// The whole rows, if the last of the lines `below` a header lacks cells, or a unit that others have.
fn before_cut<'a>(table: &Table, rows: &'a [&'a str], below: &[&str]) -> Option<&'a [&'a str]> {
    if let [rest] = below[rows.len()..]
        && !rest.ends_with('\n')
        && rest.contains(table.separator())
    {
        return Some(rows);
    }
    let whole = &rows[..rows.iter().rposition(|row| !row.trim().is_empty())?];
    let last_cell = rows[whole.len()].rsplit(table.separator()).next()?.trim();
    let sizes = [TOTAL, RESERVED, USED, FREE, PROCESS_MEMORY];
    let is_size = sizes.iter().any(|names| table.column(names) == Some(table.width() - 1));
    let has_units = rows.iter().any(|row| row.contains(" MiB"));
    let is_unfinished =
        last_cell.trim_end_matches([' ', 'M', 'i']).bytes().all(|b| b.is_ascii_digit());
    (is_size && has_units && is_unfinished).then_some(whole)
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

fn cards(table: &Table, csv: Input) -> Result<Vec<Card>, ReadError> {
    let mut cards = Vec::new();
    table.for_each_row(csv, |row| {
        let [total, reserve, used, free] =
            [TOTAL, RESERVED, USED, FREE].map(|c| size(table, row, c));
        let (Some(total), reserve, used, free) = (total?, reserve?, used?, free?) else {
            return Ok(());
        };
        let index = table.column(&["index"]).map(|column| row.number(column)).transpose()?;
        let rest = |part: Option<Bytes>| Some(total.saturating_sub(used? + part?));
        let (reserve, free) = (reserve.or(rest(free)), free.or(rest(reserve)));
        cards.push(Card { index: index.unwrap_or(cards.len() as u32), total, reserve, used, free });
        Ok(())
    })?;
    Ok(cards)
}

fn processes(table: &Table, csv: Input) -> Result<Vec<Process>, ReadError> {
    let (mut processes, pid) = (Vec::new(), table.column(PID).expect("the header has it"));
    table.for_each_row(csv, |row| {
        let pid = Some(row.number(pid)?);
        let holds = size(table, row, PROCESS_MEMORY)?.map(|used| ProcessUse { pid, used });
        processes.extend(holds.map(|holds| Process { gpu: None, holds }));
        Ok(())
    })?;
    Ok(processes)
}
