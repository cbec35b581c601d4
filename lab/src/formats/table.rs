//! CSV as people save it: any of three separators, columns in any order, and lines above the header.

use std::io::{BufRead, Read};

use allocheck_model::trace::TraceError;
use csv::{ByteRecord, ReaderBuilder, Terminator, Trim};

use super::ReadError;
use crate::input::{self, LONGEST_LINE};

const SEPARATORS: [u8; 3] = *b",;\t";

/// A table whose header has been found.
pub(crate) struct Table {
    separator: u8,
    /// The lines up to and including the header.
    head_lines: u32,
    names: Vec<String>,
}

fn reader<R: Read>(separator: u8, text: R) -> csv::Reader<R> {
    let mut builder = ReaderBuilder::new();
    builder.terminator(Terminator::Any(b'\n'));
    builder.delimiter(separator).has_headers(false).flexible(true).trim(Trim::All).from_reader(text)
}

/// Looks in the start of a file for a header that has one name of each of these groups.
pub(crate) fn find(start: &str, needed: &[&[&str]]) -> Option<Table> {
    let lines = (1..).zip(start.split_terminator('\n')).take(30);
    let mut tries = lines.flat_map(|line| SEPARATORS.map(|separator| (line, separator)));
    tries.find_map(|((head_lines, line), separator)| {
        let line = Some(line).filter(|line| line.as_bytes().contains(&separator))?;
        let header = reader(separator, line.as_bytes()).into_records().next()?.ok()?;
        let table =
            Table { separator, head_lines, names: header.iter().map(str::to_lowercase).collect() };
        needed.iter().all(|names| table.column(names).is_some()).then_some(table)
    })
}

/// A first line that is no statement may be the header of a table that lacks a column.
pub(super) fn explain(mut error: TraceError, line: &str) -> ReadError {
    let is_row = |separator: &u8| line.bytes().filter(|byte| byte == separator).count() >= 2;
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
    names: &'a [String],
    pub line: u32,
}

impl Row<'_> {
    pub fn text(&self, column: usize) -> &str {
        str::from_utf8(self.cells.get(column).unwrap_or_default()).unwrap_or("\u{fffd}")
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
        format!("`{}` must be {what}, not `{}`", self.names[column], self.text(column))
    }
}

impl Table {
    /// The column of the first of these names that the header has.
    pub fn column(&self, names: &[&str]) -> Option<usize> {
        names.iter().find_map(|name| self.names.iter().position(|have| have == name))
    }

    /// Hands over each row that is not empty, a comment or the header again. `text` is the whole file.
    pub fn for_each_row(
        &self,
        text: &mut dyn BufRead,
        mut each: impl FnMut(&Row) -> Result<(), String>,
    ) -> Result<(), ReadError> {
        for _ in 1..self.head_lines {
            text.skip_until(b'\n')?;
        }
        let mut rows = reader(self.separator, text.chain(&b"\n"[..]).take(LONGEST_LINE));
        let mut cells = ByteRecord::new();
        while rows.read_byte_record(&mut cells).map_err(std::io::Error::from)? {
            let line = (rows.position().line() as u32).saturating_add(self.head_lines) - 2;
            if rows.get_ref().limit() == 0 {
                return Err(input::too_long(line).into());
            }
            rows.get_mut().set_limit(LONGEST_LINE);
            let is_header =
                cells.iter().zip(&self.names).all(|(c, n)| c.eq_ignore_ascii_case(n.as_bytes()));
            if is_header || cells.as_slice().is_empty() || cells.as_slice().starts_with(b"#") {
                continue;
            }
            let read = match cells.iter().skip(self.names.len()).all(<[u8]>::is_empty) {
                true => each(&Row { cells: &cells, names: &self.names, line }),
                false => Err("the row has more cells than the header".to_owned()),
            };
            read.map_err(|cause| TraceError::new(line, &cause))?;
        }
        Ok(())
    }
}
