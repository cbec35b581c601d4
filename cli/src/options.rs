//! Arguments that several commands share.

use std::num::NonZero;
use std::str::FromStr;

use allocheck_model::Bytes;
use allocheck_model::sim::DeviceSpec;
use allocheck_runner::{DeviceName, Options, Purpose};

/// A value with the text that it was typed as, which the output echoes.
#[derive(Clone, Debug)]
pub struct Typed<T> {
    pub text: String,
    pub value: T,
}

impl<T: FromStr> FromStr for Typed<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Typed<T>, T::Err> {
        Ok(Typed { text: text.to_owned(), value: text.parse()? })
    }
}

/// A class of checks that fails a run only on request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Deny {
    /// Needless out-of-memory errors and needless growth
    Efficiency,
}

/// Where a subject runs, and how it is called.
#[derive(clap::Args)]
pub struct Place {
    /// What is underneath: sim, or a real card as cuda[:N]
    #[arg(long, default_value = "sim")]
    device: Typed<DeviceName>,
    /// The most to hold of a real card [default: a quarter of what is free, up to 8GiB]
    #[arg(long, value_name = "SIZE")]
    share: Option<Bytes>,
    /// Call a thread-safe subject from this many threads at once; only safety is then judged
    #[arg(long, value_name = "N", default_value = "1")]
    threads: NonZero<u8>,
    /// How long one op of a foreign subject may take before it counts as a hang
    #[arg(long, value_name = "TIME", default_value_t = Options::USUAL_TIMEOUT.into())]
    timeout: humantime::Duration,
}

impl Place {
    pub fn threads(&self) -> usize {
        self.threads.get().into()
    }

    pub fn options(&self, purpose: Purpose) -> Options {
        Options {
            threads: self.threads(),
            timeout: *self.timeout,
            device: self.device.value,
            share: self.share,
            ..purpose.into()
        }
    }

    /// Those of its arguments that a failure needs in order to be repeated.
    pub fn arguments(&self) -> Vec<String> {
        let threads = (self.threads() > 1).then(|| format!("--threads={}", self.threads));
        let device = (self.device.value != DeviceName::Sim)
            .then(|| format!("--device={}", self.device.text));
        let share = self.share.map(|share| format!("--share={share}"));
        let timeout = (*self.timeout != Options::USUAL_TIMEOUT)
            .then(|| format!("--timeout={}", self.timeout));
        [threads, device, share, timeout].into_iter().flatten().collect()
    }
}

pub fn capacity(text: &str) -> anyhow::Result<Bytes> {
    let size = text.parse()?;
    anyhow::ensure!(size <= DeviceSpec::LARGEST, "the largest device has {}", DeviceSpec::LARGEST);
    Ok(size)
}
