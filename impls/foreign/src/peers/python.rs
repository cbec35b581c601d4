//! Packages, by way of the user's own Python and pip.

use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::LoadError;
use crate::inspect::is_whole_library;

/// Where fetched packages and built bridges are kept.
pub(super) fn cache() -> Result<PathBuf, LoadError> {
    let usual = || Some(dirs::cache_dir()?.join("allocheck"));
    let folder = std::env::var_os("ALLOCHECK_CACHE").map(PathBuf::from).or_else(usual);
    let folder =
        folder.ok_or_else(|| LoadError("there is no cache folder; set ALLOCHECK_CACHE".into()))?;
    let made = std::fs::create_dir_all(&folder).and_then(|()| std::path::absolute(&folder));
    made.map_err(LoadError::about(folder.display()))
}

/// The tool that an environment variable names, or the usual one.
pub(super) fn tool(variable: &str, usual: &str) -> Command {
    Command::new(std::env::var_os(variable).unwrap_or_else(|| OsString::from(usual)))
}

/// Runs a tool, and returns what it printed.
pub(super) fn output_of(command: &mut Command, purpose: &str) -> Result<String, LoadError> {
    let name = command.get_program().display().to_string();
    let output =
        command.output().map_err(LoadError::about(format!("cannot run {name} to {purpose}")))?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned());
    }
    let complaints = String::from_utf8_lossy(&output.stderr);
    let errors: Vec<_> =
        complaints.lines().filter(|line| line.to_lowercase().contains("error")).take(5).collect();
    let shown = if errors.is_empty() { complaints.trim().to_owned() } else { errors.join("\n") };
    Err(LoadError(format!("{name} failed to {purpose}:\n{shown}")))
}

/// The folder of an installed package, which is not imported.
pub(super) fn installed(package: &str) -> Result<Option<PathBuf>, LoadError> {
    let script = "import importlib.util as u, sys; s = u.find_spec(sys.argv[1]); print(s and s.origin or '')";
    let origin = output_of(
        tool("PYTHON", "python3").args(["-c", script, package]),
        &format!("find {package}"),
    )?;
    Ok(Path::new(&origin).parent().map(Path::to_owned))
}

/// `package==version`, for a version of any length.
pub(super) fn requirement(package: &str, version: &str) -> Result<String, LoadError> {
    let is_number = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    match version.split('.').all(is_number) {
        true => Ok(format!("{package}=={version}.*")),
        false => Err(LoadError(format!("`{version}` is not a version, such as 2.11"))),
    }
}

/// The cache's folder `name`, which is first made of those members of the wheels that are `wanted`.
/// It is made again if one of the `libraries` in it is missing or damaged.
pub(super) fn fetched(
    name: &str,
    requirements: &[String],
    wanted: fn(&str) -> bool,
    libraries: &[&str],
) -> Result<PathBuf, LoadError> {
    let (cache, about) = (cache()?, || LoadError::about(format!("cannot unpack {name}")));
    let folder = cache.join(name);
    let was_there = folder.exists();
    if was_there && libraries.iter().all(|library| is_whole_library(&folder.join(library))) {
        return Ok(folder);
    }
    eprintln!("fetching {} into {}, once", requirements.join(" "), cache.display());
    let scratch = tempfile::tempdir_in(&cache).map_err(about())?;
    let (wheels, members) = (scratch.path().join("wheels"), scratch.path().join("members"));
    let mut pip = tool("PYTHON", "python3");
    // No Python code of the wheel is used, so the version that every release has will do.
    pip.args([
        "-m",
        "pip",
        "download",
        "--no-deps",
        "--only-binary=:all:",
        "--python-version",
        "3.11",
        "--dest",
    ]);
    output_of(pip.arg(&wheels).args(requirements), &format!("fetch {name}"))?;
    let unpacked = wheels
        .read_dir()
        .and_then(|mut all| all.try_for_each(|wheel| unpack(&wheel?.path(), &members, wanted)));
    unpacked.map_err(about())?;
    if was_there {
        // The scratch folder takes the damaged one with it.
        let _ = std::fs::rename(&folder, scratch.path().join("damaged"));
    }
    // Another run may have got there first.
    std::fs::rename(members, &folder)
        .or_else(|error| if folder.exists() { Ok(()) } else { Err(about()(error)) })?;
    Ok(folder)
}

fn unpack(wheel: &Path, folder: &Path, wanted: fn(&str) -> bool) -> std::io::Result<()> {
    let mut archive = zip::ZipArchive::new(std::io::BufReader::new(File::open(wheel)?))?;
    for index in 0..archive.len() {
        let mut member = archive.by_index(index)?;
        let name = member
            .enclosed_name()
            .filter(|name| member.is_file() && wanted(&name.to_string_lossy()));
        if let Some(path) = name.map(|name| folder.join(name)) {
            std::fs::create_dir_all(path.parent().unwrap_or(folder))?;
            std::io::copy(&mut member, &mut File::create(path)?)?;
        }
    }
    Ok(())
}
