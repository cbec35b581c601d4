//! What a shared library's file says of it, before any of its code runs.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use object::{Object, ObjectKind, ObjectSymbol};
use serde::{Deserialize, Serialize};

use crate::LoadError;

/// A shared library with PyTorch's pluggable-allocator ABI.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LibraryFile {
    /// Where it is.
    pub path: PathBuf,
    /// The names of its two functions.
    pub(super) functions: [String; 2],
    exports: BTreeSet<String>,
    /// The CUDA functions that it may ask the loader for.
    pub cuda_names: BTreeSet<String>,
    /// Whether it needs the C++ runtime.
    pub(super) is_cpp: bool,
}

/// Whether a symbol belongs to the CUDA runtime, the driver or NVML.
fn is_cuda(name: &str) -> bool {
    let rest = ["__cuda", "cuda", "cu", "nvml"].iter().find_map(|prefix| name.strip_prefix(prefix));
    rest.is_some_and(|rest| rest.starts_with(char::is_uppercase))
}

/// Whether a file is a whole shared library. The section headers come last, so a cut one is not.
pub(super) fn is_whole_library(path: &Path) -> bool {
    std::fs::read(path).is_ok_and(|bytes| object::File::parse(&*bytes).is_ok())
}

impl LibraryFile {
    /// Reads the file. Without `functions`, the library must export one obvious pair.
    pub fn read(path: &Path, functions: Option<[String; 2]>) -> Result<LibraryFile, LoadError> {
        let about = || LoadError::about::<String>(path.display());
        let bytes = std::fs::read(path).map_err(LoadError::about(path.display()))?;
        let file =
            object::File::parse(&*bytes).ok().filter(|file| file.kind() == ObjectKind::Dynamic);
        let file = file.ok_or_else(|| about()("it is not a shared library".into()))?;
        let names = |defined: bool| -> BTreeSet<String> {
            let symbols = file.dynamic_symbols().filter(|symbol| symbol.is_undefined() != defined);
            symbols.filter_map(|symbol| Some(symbol.name().ok()?.to_owned())).collect()
        };
        let (mut exports, imports) = (names(true), names(false));
        exports.retain(|name| !name.starts_with('_'));

        let defines_malloc =
            |symbol: object::Symbol| symbol.is_definition() && symbol.name() == Ok("cudaMalloc");
        let has_its_messages =
            memchr::memmem::find(&bytes, b"CUDA driver version is insufficient").is_some();
        if file.symbols().chain(file.dynamic_symbols()).any(defines_malloc)
            || has_its_messages && !imports.contains("cudaMalloc")
        {
            return Err(about()(
                "it has the CUDA runtime linked statically, where no stand-in can replace it. Relink it with \
                 `nvcc -cudart shared`, with -lcudart in place of -lcudart_static, or with CMake's \
                 CUDA_RUNTIME_LIBRARY set to Shared"
                    .into(),
            ));
        }
        Ok(LibraryFile {
            path: std::path::absolute(path).map_err(LoadError::about(path.display()))?,
            functions: choose_functions(&exports, functions).map_err(about())?,
            exports,
            is_cpp: imports.iter().any(|name| name.starts_with("_Z")),
            cuda_names: imports.into_iter().filter(|name| is_cuda(name)).collect(),
        })
    }

    /// Adds the CUDA names that stand as strings in another file, which may look them up at run time.
    pub fn with_names_in(mut self, other: &Path) -> Result<LibraryFile, LoadError> {
        let bytes = std::fs::read(other).map_err(LoadError::about(other.display()))?;
        let is_name =
            |text: &&str| is_cuda(text) && text.chars().all(|c| c.is_alphanumeric() || c == '_');
        let strings = bytes.split(|byte| *byte == 0).filter_map(|text| str::from_utf8(text).ok());
        self.cuda_names.extend(strings.filter(is_name).map(str::to_owned));
        Ok(self)
    }

    /// The library's name for one of the optional symbols of `allocheck.h`, if it has it.
    pub fn optional(&self, name: &str) -> Option<String> {
        let malloc = &self.functions[0];
        let prefix =
            ["malloc", "alloc"].iter().find_map(|word| Some(&malloc[..malloc.rfind(word)?]));
        let names =
            prefix.into_iter().chain(["allocheck_"]).map(|prefix| format!("{prefix}{name}"));
        names.into_iter().find(|name| self.exports.contains(name))
    }
}

fn choose_functions(
    exports: &BTreeSet<String>,
    named: Option<[String; 2]>,
) -> Result<[String; 2], String> {
    let listed = || exports.iter().take(20).cloned().collect::<Vec<_>>().join(", ");
    if let Some(named) = named {
        return match named.iter().find(|name| !exports.contains(*name)) {
            None => Ok(named),
            Some(missing) => {
                Err(format!("it exports no `{missing}` (is it extern \"C\"?), only: {}", listed()))
            }
        };
    }
    let twins = [
        ("malloc", "free"),
        ("alloc", "free"),
        ("allocate", "deallocate"),
        ("allocate", "free"),
        ("alloc", "dealloc"),
    ];
    let pairs = exports.iter().filter_map(|name| {
        let free = twins.iter().find_map(|(alloc, free)| {
            let (before, after) = name.rsplit_once(alloc)?;
            exports.get(&format!("{before}{free}{after}"))
        });
        Some([name.clone(), free?.clone()])
    });
    match <[_; 1]>::try_from(pairs.collect::<Vec<_>>()) {
        Ok([only]) => Ok(only),
        Err(_) => Err(format!(
            "name its two functions, as in lib:PATH:MALLOC,FREE. It exports: {}",
            listed()
        )),
    }
}
