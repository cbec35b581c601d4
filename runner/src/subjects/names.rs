//! The subjects, as they are spelt on the command line.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use allocheck_harness::CannotRun;
use allocheck_model::suggest;
use allocheck_planted::Bug;

/// What can be checked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SubjectName {
    /// The fast allocator.
    Fast,
    /// The same behind a lock, freed by address.
    FastLocked,
    /// The reference model.
    Model,
    /// A deliberately broken allocator.
    Planted(Bug),
    /// The offset-allocator crate.
    OffsetAllocator,
    /// The CUDA driver's own pool, which is only on a GPU.
    CudaAsync,
    /// A shared library, with the names of its two functions if they were given.
    Library(PathBuf, Option<[String; 2]>),
    /// A shell command.
    Program(String),
    /// PyTorch's own allocator.
    Torch(Peer),
    /// RMM's own pool.
    Rmm(Peer),
}

impl SubjectName {
    /// Whether it is other people's code, which runs in a worker.
    pub(crate) fn is_foreign(&self) -> bool {
        use SubjectName::{Library, Program, Rmm, Torch};
        matches!(self, Library(..) | Program(_) | Torch(_) | Rmm(_))
    }

    /// The file that holds its code, if the user named one.
    pub fn file(&self) -> Option<&Path> {
        if let SubjectName::Library(path, _) = self { Some(path) } else { None }
    }
}

/// Which copy of a real allocator is meant.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Peer {
    /// The one that the user's Python has.
    Installed,
    /// A release.
    Release(String),
    /// A package's folder, or a developer's build.
    Folder(PathBuf),
}

/// Every spelling, with what it means.
pub fn catalogue() -> Vec<(String, &'static str)> {
    let fixed = [
        ("fast", "The optimized allocator, freed by handle."),
        ("fast-locked", "The same behind a lock, freed by address, with all statistics."),
        ("model", "The reference model."),
        ("lib:PATH[:MALLOC,FREE]", "A shared library with PyTorch's pluggable-allocator ABI."),
        ("exec:COMMAND", "A program that speaks the JSON-lines protocol."),
        ("torch", "PyTorch's own allocator: the installed one, torch@VERSION or torch:DIR."),
        ("rmm", "RMM's own pool: the installed one or 25.12, rmm@VERSION or rmm:DIR."),
        ("cuda-async", "The CUDA driver's own pool; needs a GPU."),
        ("offset-allocator", "The Rust crate, over one range."),
    ];
    let planted = Bug::ALL.iter().map(|bug| (format!("planted:{bug}"), bug.description()));
    fixed.into_iter().map(|(name, meaning)| (name.to_owned(), meaning)).chain(planted).collect()
}

impl FromStr for SubjectName {
    type Err = CannotRun;

    fn from_str(text: &str) -> Result<SubjectName, CannotRun> {
        let unknown = || {
            let hint = match Path::new(text).is_file() {
                true => format!("did you mean `lib:{text}` or `exec:{text}`?"),
                false => suggest(text, catalogue().iter().map(|(name, _)| name)),
            };
            CannotRun(format!("unknown subject `{text}`; {hint}"))
        };
        let (name, rest) = text.split_at(text.find([':', '@']).unwrap_or(text.len()));
        let peer = || match rest.split_at_checked(1) {
            None => Peer::Installed,
            Some(("@", version)) => Peer::Release(version.to_owned()),
            Some((_, folder)) => Peer::Folder(folder.into()),
        };
        Ok(match (name, rest.strip_prefix(':').filter(|rest| !rest.is_empty())) {
            ("fast", _) if rest.is_empty() => SubjectName::Fast,
            ("fast-locked", _) if rest.is_empty() => SubjectName::FastLocked,
            ("model", _) if rest.is_empty() => SubjectName::Model,
            ("offset-allocator", _) if rest.is_empty() => SubjectName::OffsetAllocator,
            ("cuda-async", _) if rest.is_empty() => SubjectName::CudaAsync,
            ("planted", Some(bug)) => SubjectName::Planted(bug.parse().map_err(|_| unknown())?),
            ("lib", Some(rest)) => library(rest),
            ("exec", Some(command)) => SubjectName::Program(command.to_owned()),
            ("torch", _) => SubjectName::Torch(peer()),
            ("rmm", _) => SubjectName::Rmm(peer()),
            _ => return Err(unknown()),
        })
    }
}

/// A path may have colons and commas of its own.
fn library(text: &str) -> SubjectName {
    let named =
        text.rsplit_once(':').and_then(|(path, names)| Some((path, names.split_once(',')?)));
    match named.filter(|_| !Path::new(text).is_file()) {
        Some((path, (malloc, free))) => {
            SubjectName::Library(path.into(), Some([malloc, free].map(|n| n.trim().to_owned())))
        }
        None => SubjectName::Library(text.into(), None),
    }
}
