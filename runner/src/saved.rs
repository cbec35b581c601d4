//! The folder of saved failures.

use std::fmt::Display;
use std::hash::BuildHasher;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use allocheck_harness::Failure;
use allocheck_model::Trace;
use rustc_hash::FxBuildHasher;

/// Writes a whole file or nothing, making its folder if need be. A link is followed, and a pipe or a
/// device is written to.
pub fn write_atomically(path: &Path, contents: &[u8]) -> io::Result<()> {
    let existing = path.metadata().ok();
    let path = &match &existing {
        Some(other) if !other.is_file() => return std::fs::write(path, contents),
        None if path.is_symlink() => return std::fs::write(path, contents),
        Some(_) => path.canonicalize()?,
        None => path.to_owned(),
    };
    let folder = path.parent().filter(|folder| *folder != "").unwrap_or(Path::new("."));
    std::fs::create_dir_all(folder)?;
    // Made as any other file, so that its permissions are the user's usual ones.
    let mut file =
        tempfile::Builder::new().make_in(folder, |path| std::fs::File::create_new(path))?;
    existing.map_or(Ok(()), |old| file.as_file().set_permissions(old.permissions()))?;
    file.write_all(contents)?;
    file.persist(path).map(drop).map_err(|refused| refused.error)
}

/// A place in `folder` that depends only on `label` and the trace.
pub fn path_for(folder: &Path, label: impl Display, trace: &Trace) -> PathBuf {
    let hash = FxBuildHasher.hash_one(trace.to_string()) as u32;
    folder.join(format!("{label}-{hash:08x}.trace"))
}

/// Saves a failure in `folder`, under a name that depends only on its check and its trace.
/// `command` gives the command that repeats the file at a path.
pub fn save(
    folder: &Path,
    failure: &Failure,
    command: impl Fn(&Path) -> String,
) -> io::Result<PathBuf> {
    let (check, trace) = (failure.violation.check, &failure.trace);
    let path = path_for(folder, check, trace);
    let notes = [check.rule(), &failure.violation.evidence, &command(&path)];
    let comment: String =
        notes.iter().flat_map(|note| note.lines()).map(|l| format!("# {l}\n")).collect();
    write_atomically(&path, format!("{comment}{trace}").as_bytes()).map(|()| path)
}

/// The traces that lie directly in `folder`, by name. What is no folder has none.
pub fn list(folder: &Path) -> io::Result<Vec<PathBuf>> {
    if !folder.is_dir() {
        return Ok(Vec::new());
    }
    let mut paths =
        folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.retain(|path| {
        path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("trace"))
    });
    paths.sort();
    Ok(paths)
}
