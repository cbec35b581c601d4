//! RMM's pool, which needs its logger and the real CUDA headers beside it.

use super::bridge::Build;
use super::{Bridge, Source, major_minor, python};
use crate::LoadError;

/// The last release whose pool is all in headers, and so calls the shim on every stream. Later ones
/// have part of it in `librmm.so`, with a CUDA runtime linked in.
const USUAL_RELEASE: &str = "25.12";

const LIBRARIES: [&str; 2] = ["librmm/lib64/librmm.so", "rapids_logger/lib64/librapids_logger.so"];

fn check_bridgeable(version: &str) -> Result<(), LoadError> {
    if version == USUAL_RELEASE {
        return Ok(());
    }
    Err(LoadError(format!(
        "RMM {version} cannot be bridged: later releases have the CUDA runtime linked into their pool. \
         Use rmm@{USUAL_RELEASE}"
    )))
}

/// Gets RMM's pool ready to load. With none installed, the usual release is fetched.
pub fn rmm(source: &Source) -> Result<Bridge, LoadError> {
    let fetch = |version: &str| {
        let requirements =
            [python::requirement("librmm-cu12", version)?, "rapids-logger==0.2.*".into()];
        check_bridgeable(&major_minor(version))?;
        let wanted = |member: &str| member.contains("/include/") || member.ends_with(".so");
        python::fetched(&format!("rmm-{version}"), &requirements, wanted, &LIBRARIES)
    };
    let packages = match source {
        Source::Folder(folder) => {
            std::path::absolute(folder).map_err(LoadError::about(folder.display()))?
        }
        Source::Release(version) => fetch(version)?,
        Source::Installed => match python::installed("librmm")? {
            Some(package) => package.join(".."),
            None => fetch(USUAL_RELEASE)?,
        },
    };
    // Packages side by side, as pip leaves them, or one prefix that both were installed into.
    let roots = ["librmm", "rapids_logger", "."].map(|root| packages.join(root));
    let find = |places: [&str; 2]| {
        let found = roots
            .iter()
            .flat_map(|root| places.map(|place| root.join(place)))
            .find(|path| path.exists());
        found.ok_or_else(|| LoadError(format!("{} has no {}", packages.display(), places[0])))
    };
    let peer = find(["lib/librmm.so", "lib64/librmm.so"])?;
    let logger = find(["lib/librapids_logger.so", "lib64/librapids_logger.so"])?;
    let header = find(["include/rmm/version_config.hpp"; 2])?;
    let text = std::fs::read_to_string(&header).map_err(LoadError::about(header.display()))?;
    let numbers = text
        .lines()
        .filter_map(|line| line.strip_prefix("#define RMM_VERSION_")?.split_whitespace().nth(1));
    let version = major_minor(&numbers.collect::<Vec<_>>().join("."));
    check_bridgeable(&version)?;

    let requirements =
        ["nvidia-cuda-runtime-cu12==12.9.*".into(), "nvidia-cuda-nvcc-cu12==12.9.*".into()];
    let cuda = python::fetched(
        "cuda-headers-12.9",
        &requirements,
        |member| member.contains("/include/"),
        &[],
    )?;
    let own = roots.iter().flat_map(|root| [root.join("include"), root.join("include/rapids")]);
    let build = Build {
        name: "rmm",
        source: include_str!("../../bridges/rmm.cpp"),
        includes: own
            .chain(
                ["cuda_runtime", "cuda_nvcc"].map(|p| cuda.join("nvidia").join(p).join("include")),
            )
            .collect(),
        flags: vec!["-DLIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE".into()],
        libraries: vec![peer.clone(), logger],
    };
    Ok(Bridge { path: build.library()?, peer, version })
}
