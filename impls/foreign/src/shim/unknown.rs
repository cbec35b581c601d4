//! Stubs for the functions that a subject may import and the shim does not have.
//!
//! Most are never called, so importing one is no error. A stub that is called says its name.

use std::sync::Mutex;

use super::exit;

static NAMES: Mutex<Vec<String>> = Mutex::new(Vec::new());

extern "C" fn called<const ROW: usize, const COLUMN: usize>() -> ! {
    let name = NAMES.lock().expect("naming does not panic")[ROW * 16 + COLUMN].clone();
    exit::cannot_run(format!("the subject called {name}, which the CUDA shim does not have"))
}

macro_rules! grid {
    ($($number:literal)*) => { grid!(@rows [$($number)*] $($number)*) };
    (@rows $columns:tt $($row:literal)*) => { [$(grid!(@row $row $columns)),*] };
    (@row $row:literal [$($column:literal)*]) => { [$(called::<$row, $column>),*] };
}

const STUBS: [[extern "C" fn() -> !; 16]; 16] = grid!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);

/// The address of a stub for `name`, while there are any left.
pub(super) fn stub(name: &str) -> Option<usize> {
    let mut names = NAMES.lock().expect("naming does not panic");
    let index = names.iter().position(|known| known == name).unwrap_or(names.len());
    let stub = *STUBS.as_flattened().get(index)?;
    if index == names.len() {
        names.push(name.to_owned());
    }
    Some(stub as usize)
}
