//! Policies by name: `NAME[@VERSION][,key:value...]`.
//!
//! This module holds facts that the model and the fast allocator share: which rules apply, and with
//! what settings. It decides nothing about placement.

mod conf;
mod family;
mod options;
mod settings;

use std::fmt;
use std::str::FromStr;

pub use family::{Family, Rules};
pub use options::{Options, Value};
pub use settings::{Key, Reservation, Settings};

use crate::{Bytes, Kind};

/// A set of rules with its settings.
#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    family: Family,
    named: Vec<(Key, String)>,
    settings: Settings,
    options: Options,
}

/// Why a text is not a policy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PolicyError {
    /// No policy has that name and version.
    #[error("unknown policy `{name}`; {hint}")]
    UnknownPolicy {
        /// As typed.
        name: String,
        /// What was probably meant.
        hint: String,
    },
    /// No policy has that setting.
    #[error("unknown setting `{key}`; {hint}")]
    UnknownKey {
        /// As typed.
        key: String,
        /// What was probably meant.
        hint: String,
    },
    /// Another policy has that setting.
    #[error("the policy `{family}` has no setting `{key}`")]
    ForeignKey {
        /// The policy.
        family: Family,
        /// The setting.
        key: Key,
    },
    /// The value is missing or out of range.
    #[error("`{key}` must be {expected}, not `{value}`")]
    BadValue {
        /// The setting.
        key: Key,
        /// What it takes.
        expected: String,
        /// As typed.
        value: String,
    },
    /// The same, for a peer's setting.
    #[error("`{key}` must be {expected}, not `{value}`")]
    BadOption {
        /// The setting.
        key: &'static str,
        /// What it takes.
        expected: &'static str,
        /// As typed.
        value: String,
    },
    /// The punctuation is wrong.
    #[error("settings have the form key:value,key:value, but `{0}` does not")]
    Malformed(String),
}

impl Policy {
    /// The [`Policy::mapping_page`] of all but PyTorch's large pool.
    pub const SMALL_PAGE: Bytes = Bytes::mib(2);

    /// The family with its default settings.
    pub fn plain(family: Family) -> Policy {
        let values = if let Family::Peer(peer) = family { peer.defaults } else { &[] };
        let options = Options { values: values.to_vec(), conf: String::new() };
        Policy { family, named: Vec::new(), settings: Settings::default(), options }
    }

    /// The family with a `PYTORCH_CUDA_ALLOC_CONF` string, or a peer with its own settings.
    pub fn new(family: Family, conf: &str) -> Result<Policy, PolicyError> {
        let plain = Policy::plain(family);
        match family {
            Family::Peer(peer) => Ok(Policy { options: Options::new(peer, conf)?, ..plain }),
            _ => plain.reconfigured(conf),
        }
    }

    fn naming(&self, named: Vec<(Key, String)>, before: &Settings) -> Result<Policy, PolicyError> {
        let (family, options) = (self.family, self.options.clone());
        Ok(Policy { family, settings: before.reconfigured(family, &named)?, named, options })
    }

    /// What applying `conf` at run time makes of this policy (R48).
    pub fn reconfigured(&self, conf: &str) -> Result<Policy, PolicyError> {
        self.naming(conf::items(self.family, conf)?, &self.settings)
    }

    /// This policy with one more setting.
    pub fn with(&self, key: Key, value: &str) -> Result<Policy, PolicyError> {
        let named = self.named.iter().cloned().chain([(key, value.to_owned())]).collect();
        self.naming(named, &Settings::default())
    }

    /// This policy with one setting left at its default.
    pub fn without(&self, key: Key) -> Result<Policy, PolicyError> {
        let named = self.named.iter().filter(|(named, _)| *named != key).cloned().collect();
        self.naming(named, &Settings::default())
    }

    /// Whose rules these are.
    pub fn family(&self) -> Family {
        self.family
    }

    /// The settings, named or not.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The page in which an expandable segment of this kind is mapped, for those who report on a
    /// layout. The model and the fast allocator each work it out for themselves.
    pub fn mapping_page(&self, kind: Kind) -> Bytes {
        match kind {
            Kind::Large if self.family.is_pytorch() => self.settings.large_segment,
            _ => Policy::SMALL_PAGE,
        }
    }

    /// A peer's own settings.
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// The keys that were spelt out.
    pub fn named(&self) -> impl Iterator<Item = Key> {
        self.named.iter().map(|(key, _)| *key)
    }

    /// The settings as a `PYTORCH_CUDA_ALLOC_CONF` string.
    pub fn conf(&self) -> String {
        if self.family.is_peer() {
            return self.options.conf.clone();
        }
        let items: Vec<_> = self.named.iter().map(|(key, text)| format!("{key}:{text}")).collect();
        items.join(",")
    }

    /// Whether the two behave alike, however they are spelt.
    pub fn is_equivalent(&self, other: &Policy) -> bool {
        self.family == other.family
            && self.settings == other.settings
            && self.options == other.options
    }
}

impl Default for Policy {
    fn default() -> Policy {
        Policy::plain(Family::Pytorch2_11)
    }
}

impl FromStr for Policy {
    type Err = PolicyError;

    fn from_str(text: &str) -> Result<Policy, PolicyError> {
        let (name, conf) = text.split_once(',').unwrap_or((text, ""));
        Policy::new(name.trim().parse()?, conf)
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.conf().as_str() {
            "" => write!(f, "{}", self.family),
            conf => write!(f, "{},{conf}", self.family),
        }
    }
}

impl serde::Serialize for Policy {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> serde::Deserialize<'de> for Policy {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Policy, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
