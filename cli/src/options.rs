//! Arguments that several commands share.

use std::num::NonZero;
use std::str::FromStr;
use std::time::Duration;

use allocheck_harness::Limits;
use allocheck_model::sim::DeviceSpec;
use allocheck_model::{Bytes, Contract};
use allocheck_runner::invocation::Invocation;
use allocheck_runner::{DeviceName, Options};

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
    /// Needless out-of-memory errors, needless growth and unserved requests
    Efficiency,
}

/// Where a subject runs, and how it is called.
#[derive(clap::Args)]
pub struct Place {
    /// What is underneath: sim, or a real GPU as cuda[:N]
    #[arg(long, default_value = "sim")]
    device: DeviceName,
    /// The most to hold of a real GPU [default: a quarter of what is free, up to 8GiB]
    #[arg(long, value_name = "SIZE")]
    share: Option<Bytes>,
    /// Also run each case from this many threads at once, to find races in a thread-safe subject
    #[arg(long, value_name = "N", default_value = "1")]
    threads: NonZero<u8>,
    /// What the subject is spared: max-total:SIZE, max-size:SIZE, size-multiple:SIZE, one-stream
    #[arg(long, value_name = "TERM,...")]
    contract: Option<Contract>,
    /// How long one op of a foreign subject may go without progress before it is a hang. It also
    /// scales how long a generated case may take [default: 5s]
    #[arg(long, value_name = "TIME", value_parser = timeout)]
    timeout: Option<Duration>,
}

impl Place {
    pub fn options(&self) -> Options {
        let (threads, device) = (self.threads.get().into(), self.device);
        Options { threads, device, share: self.share, in_process: false }
    }

    pub fn contract(&self) -> Contract {
        self.contract.unwrap_or_default()
    }

    pub fn timeout(&self) -> Duration {
        self.timeout.unwrap_or(Limits::USUAL_TIMEOUT)
    }

    /// How a failure of `subject` is to be replayed.
    pub fn invocation(&self, subject: &str, deny: Option<Deny>) -> Invocation {
        let (options, timeout) = (self.options(), self.timeout);
        Invocation {
            subject: subject.to_owned(),
            options,
            timeout,
            deny_efficiency: deny.is_some(),
        }
    }
}

pub fn timeout(text: &str) -> anyhow::Result<Duration> {
    let time = humantime::parse_duration(text)?;
    anyhow::ensure!(time > Duration::ZERO, "it must be more than 0");
    Ok(time)
}

pub fn capacity(text: &str) -> anyhow::Result<Bytes> {
    let size = text.parse()?;
    anyhow::ensure!(size <= DeviceSpec::LARGEST, "the largest device has {}", DeviceSpec::LARGEST);
    Ok(size)
}
