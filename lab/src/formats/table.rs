//! CSV as people save it: any of three separators, columns in any order, and lines above the header.

use std::io::{BufRead, Read};

use allocheck_model::trace::TraceError;
use csv::{ByteRecord, ReaderBuilder, Terminator};

use super::ReadError;
use crate::input::Input;

const SEPARATORS: [u8; 3] = *b",;\t";

/// The longest row, in bytes. The parser keeps 8 more for each cell.
const LONGEST_ROW: u64 = 1 << 20;

/// Whether a line has the three cells that any table of buffers needs.
fn could_be_row(line: &[u8], separator: u8) -> bool {
    line.iter().filter(|byte| **byte == separator).count() >= 2
}

/// A table whose header has been found.
pub(crate) struct Table {
    separator: u8,
    /// The lines up to and including the header.
    head_lines: u32,
    names: Vec<String>,
    /// The column whose text may hold separators though it is not quoted.
    unquoted: Option<usize>,
}

fn reader<R: Read>(separator: u8, text: R) -> csv::Reader<R> {
    let mut builder = ReaderBuilder::new();
    builder.terminator(Terminator::Any(b'\n'));
    builder.delimiter(separator).has_headers(false).flexible(true).from_reader(text)
}

/// Looks in the start of a file for a header that has one name of each of these groups.
pub(crate) fn find(start: &str, needed: &[&[&str]]) -> Option<Table> {
    let lines = (1..).zip(start.split_terminator('\n')).take(30);
    let mut tries = lines.flat_map(|line| SEPARATORS.map(|separator| (line, separator)));
    tries.find_map(|((head_lines, line), separator)| {
        let line = Some(line).filter(|line| line.as_bytes().contains(&separator))?;
        let header = reader(separator, line.as_bytes()).into_records().next()?.ok()?;
        let names = header.iter().map(|name| name.trim().to_lowercase()).collect();
        let table = Table { separator, head_lines, names, unquoted: None };
        needed.iter().all(|names| table.column(names).is_some()).then_some(table)
    })
}

/// A first line that is no statement may be the header of a table that lacks a column.
pub(super) fn explain(mut error: TraceError, line: &str) -> ReadError {
    let is_row = |separator: &u8| could_be_row(line.as_bytes(), *separator);
    if error.cause.starts_with("unknown keyword") && SEPARATORS.iter().any(is_row) {
        error.cause = "a CSV needs the columns lower, upper and size (minimalloc), \
            or Action, Pointer and Size (an RMM log)"
            .to_owned();
    }
    ReadError::Line(error)
}

/// One row below the header.
pub(crate) struct Row<'a> {
    cells: &'a ByteRecord,
    table: &'a Table,
    /// How many cells it has beyond the header's, not counting empty ones at its end.
    surplus: usize,
    pub line: u32,
}

impl Row<'_> {
    pub fn text(&self, column: usize) -> &str {
        let is_moved = self.table.unquoted.is_some_and(|unquoted| unquoted < column);
        let cell = self.cells.get(if is_moved { column + self.surplus } else { column });
        str::from_utf8(cell.unwrap_or_default().trim_ascii()).unwrap_or("\u{fffd}")
    }

    /// A spreadsheet may have added `.0`. Anything else could be a rounded or a grouped number.
    pub fn number<T: std::str::FromStr>(&self, column: usize) -> Result<T, String> {
        let text = self.text(column);
        let whole = [".0", ",0", ".00", ",00"].iter().find_map(|zeros| text.strip_suffix(zeros));
        whole
            .unwrap_or(text)
            .parse()
            .map_err(|_| self.is_not(column, "a whole number in plain digits"))
    }

    pub fn is_not(&self, column: usize, what: &str) -> String {
        format!("`{}` must be {what}, not `{}`", self.table.names[column], self.text(column))
    }
}

impl Table {
    /// The column of the first of these names that the header has.
    pub fn column(&self, names: &[&str]) -> Option<usize> {
        names.iter().find_map(|name| self.names.iter().position(|have| have == name))
    }

    /// The same table, in which surplus cells belong to the column of one of these names.
    pub fn with_unquoted(self, names: &[&str]) -> Table {
        Table { unquoted: self.column(names), ..self }
    }

    /// The columns' separator.
    pub fn separator(&self) -> char {
        self.separator.into()
    }

    /// How many columns the header has.
    pub fn width(&self) -> usize {
        self.names.len()
    }

    /// Hands over each row that is not empty, a comment or the header again. `text` is the whole file.
    pub fn for_each_row(
        &self,
        mut text: Input,
        mut each: impl FnMut(&Row) -> Result<(), String>,
    ) -> Result<(), ReadError> {
        for _ in 1..self.head_lines {
            text.skip_until(b'\n')?;
        }
        let allowance = text.allowance.clone();
        let mut rows = reader(self.separator, text.chain(&b"\n"[..]).take(LONGEST_ROW));
        let mut cells = ByteRecord::new();
        while rows.read_byte_record(&mut cells).map_err(std::io::Error::from)? {
            let is_too_long = rows.get_ref().limit() == 0;
            rows.get_mut().set_limit(LONGEST_ROW);
            let breaks = memchr::memchr_iter(b'\n', cells.as_slice()).count() as u64;
            let (_, added_break) = rows.get_ref().get_ref().get_ref();
            let is_open =
                is_too_long || added_break.is_empty() && cells.as_slice().ends_with(b"\n");
            // The parser's own start of a row is before the empty lines above it.
            let line = rows.position().line() - breaks - u64::from(!is_open)
                + u64::from(self.head_lines)
                - 1;
            allowance.admit(line, "lines")?;
            let line = line as u32;
            let read = if breaks > 0 && (is_open || self.swallows_rows(&cells)) {
                Err("a quote is opened and not closed in this row".to_owned())
            } else if is_too_long {
                Err(format!("the row is longer than {} MiB", LONGEST_ROW >> 20))
            } else {
                self.hand_over(&cells, line, &mut each)
            };
            read.map_err(|cause| TraceError::new(line, &cause))?;
        }
        Ok(())
    }

    /// A quoted cell may have several lines, but two stray quotes must not hide the rows between them.
    fn swallows_rows(&self, cells: &ByteRecord) -> bool {
        let mut later_lines = cells.iter().flat_map(|cell| cell.split(|b| *b == b'\n').skip(1));
        later_lines.any(|line| could_be_row(line, self.separator))
    }

    fn hand_over(
        &self,
        cells: &ByteRecord,
        line: u32,
        each: &mut impl FnMut(&Row) -> Result<(), String>,
    ) -> Result<(), String> {
        let texts = || cells.iter().map(<[u8]>::trim_ascii);
        let is_header = texts().zip(&self.names).all(|(c, n)| c.eq_ignore_ascii_case(n.as_bytes()));
        let Some(first) = texts().find(|text| !text.is_empty()).filter(|_| !is_header) else {
            return Ok(());
        };
        let filled = cells.len() - texts().rev().take_while(|text| text.is_empty()).count();
        let row = Row { cells, table: self, surplus: filled.saturating_sub(self.width()), line };
        let fits = row.surplus == 0 || self.unquoted.is_some();
        if first.starts_with(b"#") {
            // A name may begin with `#` too, so it is a comment only if it does not read as a row.
            _ = (fits && cells.len() >= self.width()).then(|| each(&row));
            return Ok(());
        }
        if fits { each(&row) } else { Err("the row has more cells than the header".to_owned()) }
    }
}
