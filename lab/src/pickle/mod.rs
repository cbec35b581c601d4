//! Python's pickle format, protocols 2 to 5, for data only: nothing in a file is ever run or imported.

mod op;
mod read;
mod write;

use std::io;

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;

pub(crate) use read::{Records, load};
pub use write::Writer;

/// Whether a file begins as a pickle does.
pub fn is_pickle(start: &[u8]) -> bool {
    matches!(start, [op::PROTO, 2..=5, ..])
}

/// Whether it begins as a dict or a list does in protocols 0 and 1, which have no header.
pub(crate) fn is_early_pickle(start: &[u8]) -> bool {
    matches!(
        start,
        [op::MARK, b'd' | b'l', b'p', b'0' | b'1', b'\n', ..]
            | [op::EMPTY_DICT | op::EMPTY_LIST, op::BINPUT, 0 | 1, ..]
    )
}

/// Why a file is not a pickle of plain data.
#[derive(Debug, thiserror::Error)]
pub enum PickleError {
    /// It cannot be read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// It is wrong at this offset.
    #[error("byte {0}: {1}")]
    At(u64, String),
}

/// What a [`Value`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
enum Tag {
    None,
    Bool,
    /// The word is the number, or its two's complement.
    Natural,
    Negative,
    Float,
    Text,
    /// A list, tuple or set among the distinct short sequences.
    List,
    /// Keys and values in turn, among the same.
    Dict,
    /// The same two, once they have been added to and have a vector of their own.
    LongList,
    LongDict,
    Record,
}

/// A Python object. A container's contents are in the [`Heap`], where equal short ones are shared,
/// so two values that are equal stand for equal objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value {
    tag: Tag,
    word: u64,
}

impl Value {
    /// Python's `None`, which also stands for what is missing.
    pub const NONE: Value = Value { tag: Tag::None, word: 0 };

    /// The number, if it is an integer and not negative.
    pub fn natural(self) -> Option<u64> {
        (self.tag == Tag::Natural).then_some(self.word)
    }

    /// The low 64 bits of an integer: a pointer may have been written as a signed number.
    pub fn bits(self) -> Option<u64> {
        matches!(self.tag, Tag::Natural | Tag::Negative).then_some(self.word)
    }

    /// The number, if it is a float.
    pub fn float(self) -> Option<f64> {
        (self.tag == Tag::Float).then(|| f64::from_bits(self.word))
    }

    /// Whether it is `True`.
    pub fn is_true(self) -> bool {
        self == Value { tag: Tag::Bool, word: 1 }
    }

    /// Its number, if it is a dict that was taken as a record.
    pub fn record(self) -> Option<usize> {
        (self.tag == Tag::Record).then_some(self.word as usize)
    }

    /// Its index among the texts that [`Heap::knowing`] was given, if it is one of them; any other
    /// text has a higher one.
    pub fn text_index(self) -> Option<usize> {
        (self.tag == Tag::Text).then_some(self.word as usize)
    }
}

/// The contents of every text and container.
#[derive(Debug, Default)]
pub struct Heap {
    texts: IndexSet<Box<[u8]>, FxBuildHasher>,
    short: IndexSet<Box<[Value]>, FxBuildHasher>,
    long: Vec<Vec<Value>>,
}

impl Heap {
    /// An empty heap in which these texts have the first indices.
    pub fn knowing<'a>(texts: impl IntoIterator<Item = &'a str>) -> Heap {
        let texts = texts.into_iter().map(|text| text.as_bytes().into()).collect();
        Heap { texts, ..Heap::default() }
    }

    /// A text. One that is not UTF-8 counts as none.
    pub fn text(&self, value: Value) -> Option<&str> {
        str::from_utf8(&self.texts[value.text_index()?]).ok()
    }

    /// The items of a list, tuple or set.
    pub fn list(&self, value: Value) -> Option<&[Value]> {
        matches!(value.tag, Tag::List | Tag::LongList).then(|| self.contents(value))
    }

    /// The keys and values of a dict.
    pub fn dict(&self, value: Value) -> Option<&[[Value; 2]]> {
        matches!(value.tag, Tag::Dict | Tag::LongDict).then(|| self.contents(value).as_chunks().0)
    }

    /// What a dict has under `key`, or `None`. Only its first 64 keys count, so that the work on a
    /// dict does not depend on how often a file refers to it.
    pub fn get(&self, dict: Value, key: &str) -> Value {
        let is_key = |k: Value| k.text_index().is_some_and(|i| *self.texts[i] == *key.as_bytes());
        let mut items = self.dict(dict).unwrap_or_default().iter().take(64);
        items.find(|[k, _]| is_key(*k)).map_or(Value::NONE, |[_, value]| *value)
    }

    fn contents(&self, value: Value) -> &[Value] {
        match (value.tag, value.word as usize) {
            (Tag::LongList | Tag::LongDict, index) => &self.long[index],
            (_, 0) => &[],
            (_, number) => &self.short[number - 1],
        }
    }
}
