//! Foreign subjects, which run in worker processes so that a crash or a hang is a failure like any other.
//!
//! A worker is this binary again. It gets the subject ready once, and forks for each task, so every case
//! has fresh global state. The fork runs the whole case, device and checks included.

mod journal;
mod known;
mod own_time;
mod supervisor;
mod watchdog;
mod wire;
mod workers;

use std::time::Duration;

use allocheck_foreign::peers::{self, Bridge, Source};
use allocheck_foreign::{Library, LibraryFile, LoadError, Program, exit, shim};
use allocheck_harness::{Budget, CannotRun, InProcess, Limits, Plan};
use allocheck_model::policy::Family;
use allocheck_model::{Device, Policy, Setup};
use serde::{Deserialize, Serialize};

pub(crate) use supervisor::serve;

use crate::subjects::{Peer, card};
use crate::task::{Local, Task};
use crate::{Loaded, Options, SubjectName, timing};

/// What a worker is to run.
#[derive(Clone, Debug, Serialize, Deserialize)]
enum Foreign {
    /// Loaded anew for each case, since its initializers may already call the driver.
    Library(LibraryFile),
    /// One of our bridges, which can be loaded before the fork.
    Bridge(LibraryFile),
    Program(String),
}

/// A subject, and the GPU that it is on.
type Assignment = (Foreign, Option<u32>);

/// What a worker is told once it is ready.
#[derive(Serialize, Deserialize)]
#[allow(clippy::large_enum_variant, reason = "there is one at a time")]
enum Order<'a> {
    Run(Limits, Task<'a>),
    /// Ends the running case. An op that is under way is waited for, for up to `grace`.
    Stop {
        grace: Duration,
    },
}

/// What PyTorch may ask of a pluggable allocator, and no case does.
const NOT_COVERED: &[&str] = &["requests for a second GPU", "a free of the null pointer"];

fn cannot_run(error: LoadError) -> CannotRun {
    CannotRun(error.0)
}

impl From<&Peer> for Source {
    fn from(peer: &Peer) -> Source {
        match peer.clone() {
            Peer::Installed => Source::Installed,
            Peer::Release(version) => Source::Release(version),
            Peer::Folder(folder) => Source::Folder(folder),
        }
    }
}

pub(crate) fn load(
    name: &SubjectName,
    options: Options,
    gpu: Option<u32>,
) -> Result<Loaded, CannotRun> {
    let fixed = Plan::default().without_settings();
    let bridged = |bridge: &Bridge| {
        let file =
            LibraryFile::read(&bridge.path, None).and_then(|file| file.with_names_in(&bridge.peer));
        file.map(Foreign::Bridge).map_err(cannot_run)
    };
    let mut release = None;
    let (foreign, plan) = match name {
        SubjectName::Library(path, functions) => {
            let file = LibraryFile::read(path, functions.clone()).map_err(cannot_run)?;
            let reconfigure = file.optional("reconfigure").is_some();
            let configurable =
                file.optional("configure").map(|_| Plan { reconfigure, ..Plan::default() });
            (Foreign::Library(file), configurable.unwrap_or(fixed))
        }
        SubjectName::Program(command) => (Foreign::Program(command.clone()), fixed),
        SubjectName::Torch(peer) => {
            let bridge = peers::torch(&peer.into()).map_err(cannot_run)?;
            let family: Option<Family> = format!("pytorch@{}", bridge.version).parse().ok();
            release = Some(format!("torch@{}", bridge.version));
            (
                bridged(&bridge)?,
                Plan { reconfigure: true, ..Plan::claiming(family.map(Policy::plain)) },
            )
        }
        SubjectName::Rmm(peer) => {
            let bridge = peers::rmm(&peer.into()).map_err(cannot_run)?;
            release = Some(format!("rmm@{}", bridge.version));
            (bridged(&bridge)?, fixed)
        }
        _ => unreachable!("the other subjects run in this process"),
    };
    // Either number reaches the first case with a crowd of blocks.
    let budget = Budget::Cases(if matches!(foreign, Foreign::Program(_)) { 1_600 } else { 6_000 });
    let loaded = match options.in_process {
        true => Loaded::new(foreign.prepare(gpu)?, plan, options),
        false => Loaded::new(workers::Workers::start((foreign, gpu))?, plan, options),
    };
    let not_covered = if matches!(name, SubjectName::Library(..)) { NOT_COVERED } else { &[] };
    let known = release.map(|release| known::of(&release, loaded.subject.clone()));
    Ok(Loaded { budget, not_covered, known: known.unwrap_or(loaded.known), ..loaded })
}

impl Foreign {
    /// Does in this process what all cases share.
    fn prepare(self, gpu: Option<u32>) -> Result<Local, CannotRun> {
        match &self {
            _ if gpu.is_none() => {}
            Foreign::Library(file) | Foreign::Bridge(file) => card::load_driver(&file.cuda_names)?,
            Foreign::Program(_) => card::load_driver(&Default::default())?,
        }
        Ok(card::on_gpu(self.allocators()?, gpu))
    }

    #[allow(unsafe_code, reason = "running foreign code is the point")]
    fn allocators(self) -> Result<Local, CannotRun> {
        let (file, loaded) = match self {
            Foreign::Program(command) => {
                let allocators =
                    InProcess::new(move |setup, device| Program::start(&command, setup, device));
                return Ok(Local { allocators, hot_paths: None });
            }
            Foreign::Library(file) => {
                shim::install(&file.cuda_names).map_err(cannot_run)?;
                Library::preload_dependencies(&file);
                (file, None)
            }
            Foreign::Bridge(file) => {
                shim::install(&file.cuda_names).map_err(cannot_run)?;
                // SAFETY: this process is a worker, or the user has asked for it to be at risk.
                let library = unsafe { Library::open_for_forks(&file) }.map_err(cannot_run)?;
                (file, Some(library))
            }
        };
        let open = move |setup: &Setup, device: &mut dyn Device| {
            // SAFETY: as above.
            let open_now = || unsafe { Library::open(&file) };
            let library = loaded.map_or_else(|| shim::lend(device, open_now), Ok);
            library.unwrap_or_else(|error| exit::cannot_run(error)).configured(setup, device)
        };
        let open_for_timing = open.clone();
        let hot_paths = move |setup: &Setup, mut device: timing::SharedDevice| {
            shim::keep(Box::new(device.clone()));
            timing::hot_path(open_for_timing(setup, &mut device), setup, device)
        };
        Ok(Local { allocators: InProcess::new(open), hot_paths: Some(Box::new(hot_paths)) })
    }
}
