//! What a subject is asked for, where that is less than PyTorch may ask.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Bytes, Features, suggest};

const TERMS: [&str; 4] = ["max-size", "max-total", "one-stream", "size-multiple"];

/// Terms that narrow a subject's [`Features`], spelt as in `max-total:256MiB,one-stream`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contract {
    /// See [`Features::max_size`].
    pub max_size: Option<Bytes>,
    /// See [`Features::size_multiple`].
    pub size_multiple: Option<Bytes>,
    /// See [`Features::max_total`].
    pub max_total: Option<Bytes>,
    /// The subject is used on one stream.
    pub one_stream: bool,
}

impl Contract {
    /// This one, or `other` if this has no terms.
    #[must_use]
    pub fn or(self, other: Contract) -> Contract {
        if self == Contract::default() { other } else { self }
    }

    /// The features with these terms in place of the subject's own.
    pub fn narrow(self, features: Features) -> Features {
        Features {
            max_size: self.max_size.or(features.max_size),
            size_multiple: self.size_multiple.or(features.size_multiple),
            max_total: self.max_total.or(features.max_total),
            streams: features.streams && !self.one_stream,
            record_stream: features.record_stream && !self.one_stream,
            ..features
        }
    }
}

impl FromStr for Contract {
    type Err = String;

    fn from_str(text: &str) -> Result<Contract, String> {
        let mut contract = Contract::default();
        for term in text.split(',').map(str::trim).filter(|term| !term.is_empty()) {
            let (name, value) = term.split_once(':').unwrap_or((term, ""));
            let size = || match value.trim().parse() {
                Ok(Bytes::ZERO) => Err(format!("`{name}` must be more than 0")),
                Ok(size) => Ok(Some(size)),
                Err(_) if value.is_empty() => Err(format!("write it as `{name}:SIZE`")),
                Err(error) => Err(format!("{error}")),
            };
            match name.trim().to_ascii_lowercase().as_str() {
                "max-size" => contract.max_size = size()?,
                "size-multiple" => contract.size_multiple = size()?,
                "max-total" => contract.max_total = size()?,
                "one-stream" if value.is_empty() => contract.one_stream = true,
                _ => return Err(format!("unknown term `{term}`; {}", suggest(name, TERMS))),
            }
        }
        match contract.max_size.zip(contract.size_multiple) {
            Some((most, step)) if most < step => {
                Err(format!("no request of at most {most} is a multiple of {step}"))
            }
            _ => Ok(contract),
        }
    }
}

impl fmt::Display for Contract {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let terms = [
            self.max_size.map(|size| format!("max-size:{size}")),
            self.size_multiple.map(|size| format!("size-multiple:{size}")),
            self.max_total.map(|size| format!("max-total:{size}")),
            self.one_stream.then(|| "one-stream".to_owned()),
        ];
        f.write_str(&terms.into_iter().flatten().collect::<Vec<_>>().join(","))
    }
}
