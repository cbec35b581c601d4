//! Compiles a bridge against a peer's headers, once for each build of the peer.

use std::ffi::OsString;
use std::hash::BuildHasher;
use std::path::PathBuf;

use rustc_hash::FxBuildHasher;

use super::python::{cache, output_of, tool};
use crate::LoadError;
use crate::inspect::is_whole_library;

const HEADERS: [(&str, &str); 4] = [
    ("allocheck.h", include_str!("../../bridges/include/allocheck.h")),
    ("cuda_runtime_api.h", include_str!("../../bridges/include/cuda_runtime_api.h")),
    ("cuda_runtime.h", "#include <cuda_runtime_api.h>\n"),
    ("cuda.h", "#include <cuda_runtime_api.h>\n"),
];

#[derive(Hash)]
pub(super) struct Build {
    pub name: &'static str,
    pub source: &'static str,
    /// Our few CUDA headers are searched last, so a peer that needs the real ones gets them.
    pub includes: Vec<PathBuf>,
    pub flags: Vec<String>,
    pub libraries: Vec<PathBuf>,
}

impl Build {
    /// The path of the bridge, which is built if the cache lacks it or has it damaged.
    pub fn library(&self) -> Result<PathBuf, LoadError> {
        let changed: Vec<_> = self
            .libraries
            .iter()
            .map(|path| path.metadata().and_then(|m| m.modified()).ok())
            .collect();
        let cache = cache()?;
        let path = cache.join(format!(
            "{}-bridge-{:016x}.so",
            self.name,
            FxBuildHasher.hash_one((self, HEADERS, changed))
        ));
        if is_whole_library(&path) {
            return Ok(path);
        }
        eprintln!("building the bridge to {}, once", self.name);
        let about = || LoadError::about(cache.display());
        let scratch = tempfile::tempdir_in(&cache).map_err(about())?;
        let at = |name: &str| scratch.path().join(name);
        let mut files = HEADERS.into_iter().chain([("bridge.cpp", self.source)]);
        files.try_for_each(|(name, text)| std::fs::write(at(name), text)).map_err(about())?;

        let mut compiler = tool("CXX", "c++");
        compiler
            .args(["-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-w"])
            .args(&self.flags);
        for folder in self.includes.iter().chain([&at("")]) {
            compiler.arg("-I").arg(folder);
        }
        compiler
            .arg(at("bridge.cpp"))
            .arg("-o")
            .arg(at("bridge.so"))
            .args(["-Wl,--no-as-needed,--allow-shlib-undefined"]);
        for library in &self.libraries {
            let mut search = OsString::from("-rpath=");
            search.push(library.parent().unwrap_or(library));
            compiler.arg(library).arg("-Xlinker").arg(search);
        }
        output_of(&mut compiler, &format!("build the bridge to {}", self.name))?;
        std::fs::rename(at("bridge.so"), &path).map_err(about())?;
        Ok(path)
    }
}
