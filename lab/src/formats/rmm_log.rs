//! The log of RMM's `logging_resource_adaptor`. It does not say which resource was under it, so its
//! pointers only pair frees with allocations.

use allocheck_model::{AllocId, Bytes, Op, StreamId, Trace};
use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::ReadError;
use super::table::{Row, Table};
use crate::input::Input;

pub(super) const COLUMNS: &[&[&str]] = &[&["action"], &["pointer"], &["size"]];

fn hexadecimal(row: &Row, column: usize) -> Result<u64, String> {
    match row.text(column) {
        "(nil)" => Ok(0),
        text => u64::from_str_radix(text.trim_start_matches("0x").trim_start_matches("0X"), 16)
            .map_err(|_| row.is_not(column, "hexadecimal")),
    }
}

pub(super) fn read(table: &Table, text: Input) -> Result<Trace, ReadError> {
    let [action, pointer, size] =
        [0, 1, 2].map(|n| table.column(COLUMNS[n]).expect("it was found"));
    let stream = table.column(&["stream"]);
    let mut trace = Trace::default();
    let mut streams: IndexSet<u64, FxBuildHasher> = [0].into_iter().collect();
    let mut live: FxHashMap<u64, (AllocId, StreamId)> = FxHashMap::default();
    let (mut older, mut ids, mut crosses) = (Vec::new(), (0..).map(AllocId), false);
    table.for_each_row(text, |row| {
        let handle = stream.map_or(Ok(0), |column| hexadecimal(row, column))?;
        let (size, pointer) = (Bytes(row.number(size)?), hexadecimal(row, pointer)?);
        let stream = StreamId(streams.insert_full(handle).0 as u32);
        if stream.0 == StreamId::LIMIT {
            return Err(format!("there are over {} streams", StreamId::LIMIT));
        }
        let mut new_id = || ids.next().expect("a file has fewer rows than there are ids");
        let is = |name: &str| row.text(action).eq_ignore_ascii_case(name);
        if is("allocate") || is("allocate failure") {
            let id = new_id();
            trace.push(Op::alloc(id, size, stream), row.line);
            // A request that failed is never freed, and must not stay if it fits here.
            match is("allocate") {
                true => _ = live.insert(pointer, (id, stream)),
                false => trace.push(Op::Free(id), row.line),
            }
        } else if !is("free") {
            return Err(row.is_not(action, "allocate, free or allocate failure"));
        } else if let Some((id, own)) = live.remove(&pointer) {
            crosses |= own != stream;
            trace.push(Op::Free(id), row.line);
        } else if pointer != 0 {
            let id = new_id();
            older.push(Op::alloc(id, size, stream));
            trace.push(Op::Free(id), row.line);
        }
        Ok(())
    })?;
    if crosses {
        trace.inferred.push("a block that is freed on another stream returns to its own".into());
    }
    super::start_with(&mut trace, older, "blocks older than the log are its first requests");
    trace.setup.device.idle_streams = !trace.ops.is_empty();
    Ok(trace)
}
