//! minimalloc's CSV: each buffer lives from `lower` up to, but not at, `upper`. Sizes count as bytes.

use std::fmt::Write;

use allocheck_model::{AllocId, Bytes, Op, PoolId, Request, Trace};

use super::ReadError;
use super::table::Table;
use crate::input::Input;
use crate::lifetimes::lifetimes;

const LOWER: &[&str] = &["lower", "begin", "start"];
const UPPER: &[&str] = &["upper", "end"];

pub(super) const COLUMNS: &[&[&str]] = &[LOWER, UPPER, &["size"]];

pub(super) fn read(table: &Table, text: Input) -> Result<Trace, ReadError> {
    let [lower, upper, size] = [0, 1, 2].map(|n| table.column(COLUMNS[n]).expect("it was found"));
    // `end` is the last moment of a buffer's life.
    let past_end = i128::from(table.column(&["upper"]).is_none());
    let (alignment, gaps) = (table.column(&["alignment"]), table.column(&["gaps"]));
    let name = table.column(&["id", "buffer", "buffer_id"]);
    let (mut events, mut has_gaps) = (Vec::new(), false);
    table.for_each_row(text, |row| {
        if name.is_some_and(|column| row.text(column).eq_ignore_ascii_case("total")) {
            return Err("this looks like a row of totals; remove it, or rename the buffer".into());
        }
        let born = i128::from(row.number::<i64>(lower)?);
        let dies = i128::from(row.number::<i64>(upper)?) + past_end;
        if dies < born {
            return Err(row.is_not(upper, "no earlier than the buffer's start"));
        }
        let mut request = Request { size: Bytes(row.number(size)?), ..Request::default() };
        if let Some(column) = alignment.filter(|column| !row.text(*column).is_empty()) {
            let alignment: u32 = row.number(column)?;
            request.alignment = if alignment.is_power_of_two() { alignment } else { 0 };
        }
        has_gaps |= gaps.is_some_and(|column| !row.text(column).is_empty());
        let id = AllocId(events.len() as u32 / 2);
        if born < dies {
            events.push(((born, true), row.line, Op::Alloc { id, request, pool: PoolId::DEFAULT }));
            events.push(((dies, false), row.line, Op::Free(id)));
        }
        Ok(())
    })?;
    events.sort_by_key(|(moment, ..)| *moment);
    let mut trace = Trace::default();
    events.into_iter().for_each(|(_, line, op)| trace.push(op, line));
    trace.inferred.extend(has_gaps.then(|| "a buffer is taken to be live in its gaps".to_owned()));
    Ok(trace)
}

/// Time is counted in ops. Ids are the row numbers, so no cell is the user's text.
pub(super) fn write(trace: &Trace) -> String {
    let mut text = "id,lower,upper,size\n".to_owned();
    for (id, (life, size)) in lifetimes(trace).into_iter().enumerate() {
        writeln!(text, "{id},{},{},{}", life.start, life.end, size.0).expect("a string takes all");
    }
    text
}
