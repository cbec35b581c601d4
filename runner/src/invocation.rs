//! The command that repeats a failure. It is saved with the trace, and read back to replay it the same way.

use std::path::Path;
use std::time::Duration;

use crate::{DeviceName, Options};

const START: &str = "allocheck replay ";

/// All that a replay needs besides its trace.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Invocation {
    /// The subject as it was typed.
    pub subject: String,
    /// How it is run.
    pub options: Options,
    /// The timeout, if one was given.
    pub timeout: Option<Duration>,
    /// Whether an efficiency finding is a failure.
    pub deny_efficiency: bool,
}

impl Invocation {
    /// The command that replays the trace at `path` this way.
    pub fn command(&self, path: &Path) -> String {
        let Options { threads, device, share, .. } = self.options;
        let flags = [
            self.deny_efficiency.then(|| "--deny=efficiency".to_owned()),
            (threads > 1).then(|| format!("--threads={threads}")),
            (device != DeviceName::Sim).then(|| format!("--device={device}")),
            share.map(|share| format!("--share={share}")),
            self.timeout.map(|time| format!("--timeout={}", humantime::format_duration(time))),
        ];
        let path = argument(path);
        let words = [&path, "--subject", &self.subject];
        format!("{START}{}", command(words.into_iter().chain(flags.iter().flatten().map(|f| &**f))))
    }

    /// The last such command in the comments at the top of a saved trace, if they have one.
    pub fn find_in(comments: &[String]) -> Option<Result<Invocation, String>> {
        let first = comments.iter().rposition(|line| line.starts_with(START))?;
        // A quoted word may go over several lines.
        let words = (first..comments.len())
            .find_map(|last| shlex::split(&comments[first..=last].join("\n")));
        Some(words.ok_or("a quote is left open".into()).and_then(Invocation::parse))
    }

    fn parse(words: Vec<String>) -> Result<Invocation, String> {
        let (mut invocation, mut words) = (Invocation::default(), words.into_iter());
        while let Some(word) = words.next() {
            let (flag, value) = match word.split_once('=') {
                _ if !word.starts_with("--") => continue,
                Some((flag, value)) => (flag, value.to_owned()),
                None => (word.as_str(), words.next().unwrap_or_default()),
            };
            let bad = || format!("`{flag} {value}` cannot be read");
            let options = &mut invocation.options;
            match flag {
                "--subject" => invocation.subject.clone_from(&value),
                "--deny" => invocation.deny_efficiency = true,
                "--threads" => {
                    options.threads =
                        value.parse::<std::num::NonZero<u8>>().map_err(|_| bad())?.get().into();
                }
                "--device" => options.device = value.parse().map_err(|_| bad())?,
                "--share" => options.share = Some(value.parse().map_err(|_| bad())?),
                "--timeout" => {
                    invocation.timeout =
                        Some(humantime::parse_duration(&value).map_err(|_| bad())?);
                }
                _ => return Err(bad()),
            }
        }
        Ok(invocation)
    }
}

/// A command line that a shell reads back as these words.
pub fn command<'a>(words: impl IntoIterator<Item = &'a str>) -> String {
    let is_plain = |word: &str| {
        !word.is_empty()
            && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:@,=+".contains(c))
    };
    let quoted = |word| match is_plain(word) {
        true => word.to_owned(),
        false => shlex::try_quote(word).expect("an argument has no NUL").into_owned(),
    };
    words.into_iter().map(quoted).collect::<Vec<_>>().join(" ")
}

/// A path as an argument, which no command takes for an option.
pub fn argument(path: &Path) -> String {
    let text = path.to_string_lossy();
    if text.starts_with('-') { format!("./{text}") } else { text.into_owned() }
}

#[cfg(test)]
mod tests {
    use allocheck_model::Bytes;

    use super::*;

    fn found_in(text: &str) -> Option<Result<Invocation, String>> {
        Invocation::find_in(&text.lines().map(str::to_owned).collect::<Vec<_>>())
    }

    #[test]
    fn a_command_reads_back() {
        let invocation = Invocation {
            subject: "exec:sh -c 'a\nb' --threads=9".into(),
            options: Options {
                threads: 4,
                device: DeviceName::Cuda(1),
                share: Some(Bytes::mib(3)),
                in_process: false,
            },
            timeout: Some(Duration::from_millis(1_500)),
            deny_efficiency: true,
        };
        let command = invocation.command(Path::new("--my dir/a.trace"));
        let text = format!("{START}in the evidence --threads=2\n{command}\nit's a remark");
        assert_eq!(found_in(&text), Some(Ok(invocation)));
    }

    #[test]
    fn a_flag_may_stand_apart_from_its_value() {
        let found = found_in("allocheck replay t --subject fast --deny efficiency --threads=2");
        let found = found.unwrap().unwrap();
        assert_eq!((found.deny_efficiency, found.options.threads), (true, 2));
        assert!(found_in("allocheck replay t --threads=0").unwrap().is_err());
        assert_eq!(found_in("a remark"), None);
    }
}
