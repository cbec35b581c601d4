//! PyTorch's allocator, which is all in `libc10.so` and `libc10_cuda.so`.

use std::path::{Path, PathBuf};

use super::bridge::Build;
use super::{Bridge, Source, major_minor, python};
use crate::LoadError;

const LIBRARIES: [&str; 2] = ["torch/lib/libc10.so", "torch/lib/libc10_cuda.so"];

/// The x of version 2.x.
fn bridgeable_minor(version: &str) -> Result<u32, LoadError> {
    let minor = version.strip_prefix("2.").and_then(|minor| minor.parse().ok());
    minor.filter(|minor| *minor >= 5).ok_or_else(|| {
        LoadError(format!("PyTorch {version} cannot be bridged; name a release from 2.5 on"))
    })
}

/// Gets PyTorch's allocator ready to load.
pub fn torch(source: &Source) -> Result<Bridge, LoadError> {
    let folder = match source {
        Source::Folder(folder) => {
            std::path::absolute(folder).map_err(LoadError::about(folder.display()))?
        }
        Source::Installed => python::installed("torch")?.ok_or_else(|| {
            LoadError("this Python has no torch; name a release to fetch, as in torch@2.11".into())
        })?,
        Source::Release(version) => {
            let requirement = python::requirement("torch", version)?;
            bridgeable_minor(&major_minor(version))?;
            python::fetched(&format!("torch-{version}"), &[requirement], is_needed, &LIBRARIES)?
        }
    };
    let (peer, includes, version) = find_parts(&folder)?;
    let minor = bridgeable_minor(&version)?;
    // A library of the old C++ ABI has no such name, and links cleanly with a bridge of the wrong one.
    let bytes = std::fs::read(&peer).map_err(LoadError::about(peer.display()))?;
    let new_abi = memchr::memmem::find(&bytes, b"__cxx11").is_some();
    let build = Build {
        name: "torch",
        source: include_str!("../../bridges/torch.cpp"),
        includes,
        flags: vec![
            format!("-DTORCH_MINOR={minor}"),
            format!("-D_GLIBCXX_USE_CXX11_ABI={}", u8::from(new_abi)),
        ],
        libraries: vec![peer.clone(), peer.with_file_name("libc10.so")],
    };
    Ok(Bridge { path: build.library()?, peer, version })
}

fn is_needed(member: &str) -> bool {
    let parts = ["torch/version.py", "torch/include/c10/", "torch/include/torch/headeronly/"];
    parts.iter().chain(&LIBRARIES).any(|part| member.starts_with(part))
}

/// The CUDA library, the folders of headers and the version, in a package or a source tree.
fn find_parts(folder: &Path) -> Result<(PathBuf, Vec<PathBuf>, String), LoadError> {
    let first =
        |places: &[&str]| places.iter().map(|place| folder.join(place)).find(|path| path.exists());
    let missing = |what: &str| {
        LoadError(format!("{} has no {what}, so it is no CUDA build of PyTorch", folder.display()))
    };
    let library =
        first(&["build/lib/libc10_cuda.so", "lib/libc10_cuda.so", "torch/lib/libc10_cuda.so"]);
    let library = library.ok_or_else(|| missing("lib/libc10_cuda.so"))?;
    // A source tree has its headers in place, and the generated ones in its build folder.
    let includes = [".", "build", "..", "include", "torch/include"].map(|place| folder.join(place));
    let includes: Vec<_> =
        includes.into_iter().filter(|place| place.join("c10").is_dir()).collect();
    if includes.is_empty() {
        return Err(missing("include/c10"));
    }
    let file = first(&[
        "version.py",
        "torch/version.py",
        "version.txt",
        "../version.txt",
        "build-version",
    ]);
    let file = file.ok_or_else(|| missing("version.py"))?;
    let text = std::fs::read_to_string(&file).map_err(LoadError::about(file.display()))?;
    let version =
        text.split(['\'', '"', '\n']).find(|word| word.starts_with(|c: char| c.is_ascii_digit()));
    Ok((library, includes, major_minor(version.ok_or_else(|| missing("version"))?)))
}
