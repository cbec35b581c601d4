//! The settings of a [`Peer`], which declares its own.

use super::PolicyError;
use crate::peers::Peer;
use crate::{Bytes, suggest};

/// The value of a peer's setting.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value {
    /// `True` or `False`.
    Flag(bool),
    /// A size, as in `4GiB`.
    Size(Bytes),
    /// A whole number.
    Count(u64),
    /// A number from 0 to 1.
    Fraction(f64),
}

impl Value {
    /// A value of the same sort as this one, or what that sort takes.
    fn like(self, text: &str) -> Result<Value, &'static str> {
        match self {
            Value::Flag(_) => {
                text.to_ascii_lowercase().parse().map(Value::Flag).map_err(|_| "True or False")
            }
            Value::Size(_) => text.parse().map(Value::Size).map_err(|_| "a size such as 4GiB"),
            Value::Count(_) => text.parse().map(Value::Count).map_err(|_| "a whole number"),
            Value::Fraction(_) => {
                let fraction = text.parse().ok().filter(|x| (0.0..=1.0).contains(x));
                fraction.map(Value::Fraction).ok_or("from 0 to 1")
            }
        }
    }
}

/// The value of each setting that a peer has.
///
/// To ask for one that it does not declare, or as another sort, is a bug in the peer and panics.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub(super) values: Vec<(&'static str, Value)>,
    /// Those that were spelt out, as they were.
    pub(super) conf: String,
}

impl PartialEq for Options {
    fn eq(&self, other: &Options) -> bool {
        self.values == other.values
    }
}

macro_rules! getter {
    ($name:ident, $variant:ident, $type:ty) => {
        #[doc = concat!("A setting that is a [`Value::", stringify!($variant), "`].")]
        pub fn $name(&self, key: &str) -> $type {
            match self.values.iter().find(|(name, _)| *name == key) {
                Some((_, Value::$variant(value))) => *value,
                _ => panic!("the peer declares no {} `{key}`", stringify!($name)),
            }
        }
    };
}

impl Options {
    pub(super) fn new(peer: &Peer, conf: &str) -> Result<Options, PolicyError> {
        let conf: String = conf.split_whitespace().collect();
        let mut values = peer.defaults.to_vec();
        for item in conf.split_terminator(',') {
            let (key, text) = item.split_once(':').ok_or(PolicyError::Malformed(conf.clone()))?;
            let Some((key, value)) = values.iter_mut().find(|(name, _)| *name == key) else {
                let hint = match peer.defaults {
                    [] => format!("the policy `{}` has none", peer.name),
                    known => suggest(key, known.iter().map(|(name, _)| name)),
                };
                return Err(PolicyError::UnknownKey { key: key.to_owned(), hint });
            };
            *value = value.like(text).map_err(|expected| PolicyError::BadOption {
                key,
                expected,
                value: text.to_owned(),
            })?;
        }
        Ok(Options { values, conf: conf.trim_end_matches(',').to_owned() })
    }

    getter!(flag, Flag, bool);
    getter!(size, Size, Bytes);
    getter!(count, Count, u64);
    getter!(fraction, Fraction, f64);
}
