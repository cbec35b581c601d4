//! Reads the words of one line of a trace.

use std::str::FromStr;

use strum::VariantNames;

use crate::{Address, Bytes, PoolId, StreamId, suggest};

/// What is wrong with a line.
pub(super) type Fault = String;

/// Marks that are words of their own, spaced or not.
const MARKS: [char; 5] = ['=', ',', '|', ':', '@'];

/// Words that can follow a size. Anything else is taken for its unit, as in `3 MiB + 1`.
const AFTER_A_SIZE: [&str; 11] = [
    "in",
    "align",
    "at",
    "for",
    "small",
    "large",
    "live",
    "pending",
    "free",
    "unmapped",
    "expandable",
];

/// `text` as one quoted word on one line.
pub(super) fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('"', "'").replace(char::is_control, " "))
}

/// The unread part of a line.
#[derive(Clone, Copy)]
pub(super) struct Words<'a>(&'a str);

impl<'a> Words<'a> {
    /// The line up to its comment.
    pub fn new(line: &'a str) -> Words<'a> {
        let mut in_quotes = false;
        let comment = line.bytes().position(|byte| {
            in_quotes ^= byte == b'"';
            byte == b'#' && !in_quotes
        });
        Words(line[..comment.unwrap_or(line.len())].trim())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn peek(&self) -> &'a str {
        let end = self.0.find(|c: char| c.is_whitespace() || MARKS.contains(&c));
        match end {
            Some(0) => &self.0[..1],
            _ => &self.0[..end.unwrap_or(self.0.len())],
        }
    }

    fn skip(&mut self) -> &'a str {
        let word = self.peek();
        self.0 = self.0[word.len()..].trim_start();
        word
    }

    /// The next word, which is described as `what` if there is none.
    pub fn word(&mut self, what: &str) -> Result<&'a str, Fault> {
        match self.skip() {
            "" => Err(format!("{what} is missing")),
            mark if mark.starts_with(MARKS) => Err(format!("expected {what}, not `{mark}`")),
            word => Ok(word),
        }
    }

    /// Skips `keyword` if it comes next.
    pub fn eat(&mut self, keyword: &str) -> bool {
        let found = self.peek().eq_ignore_ascii_case(keyword);
        if found {
            self.skip();
        }
        found
    }

    pub fn require(&mut self, keyword: &str) -> Result<(), Fault> {
        if self.eat(keyword) { Ok(()) } else { Err(format!("expected `{keyword}`")) }
    }

    /// All that is left, without the quotes around it.
    pub fn rest(&mut self) -> &'a str {
        std::mem::take(&mut self.0).trim_matches('"')
    }

    pub fn end(&self) -> Result<(), Fault> {
        if self.is_empty() { Ok(()) } else { Err(format!("unexpected `{}`", self.0)) }
    }

    /// One of the names of an enum.
    pub fn choice<T: FromStr + VariantNames>(&mut self, what: &str) -> Result<T, Fault> {
        let word = self.word(what)?;
        word.parse().map_err(|_| format!("`{word}` is not {what}; {}", suggest(word, T::VARIANTS)))
    }

    pub fn size(&mut self) -> Result<Bytes, Fault> {
        let all = self.0;
        self.word("a size")?;
        let ends_size = |word: &str| {
            word.is_empty()
                || word.starts_with(MARKS)
                || AFTER_A_SIZE.iter().any(|keyword| keyword.eq_ignore_ascii_case(word))
        };
        while !ends_size(self.peek()) {
            self.skip();
        }
        all[..all.len() - self.0.len()].trim_end().parse().map_err(|error| format!("{error}"))
    }

    pub fn address(&mut self) -> Result<Address, Fault> {
        let word = self.word("an address")?;
        word.parse().map(|Bytes(n)| Address(n)).map_err(|_| format!("`{word}` is not an address"))
    }

    /// A number, with or without a `prefix` such as the `s` of `s1`.
    pub fn number<T: FromStr>(&mut self, prefix: &str, what: &str) -> Result<T, Fault> {
        let word = self.word(what)?;
        let prefixed = word.get(..prefix.len()).is_some_and(|p| p.eq_ignore_ascii_case(prefix));
        let digits = if prefixed { &word[prefix.len()..] } else { word };
        digits.parse().map_err(|_| format!("`{word}` is not {what}"))
    }

    pub fn stream(&mut self) -> Result<StreamId, Fault> {
        self.eat("@");
        match self.number("s", "a stream such as s1")? {
            number @ ..StreamId::LIMIT => Ok(StreamId(number)),
            _ => Err(format!("streams are numbered below {}", StreamId::LIMIT)),
        }
    }

    pub fn pool(&mut self) -> Result<PoolId, Fault> {
        match self.number("p", "a pool such as p1")? {
            0 => Err("private pools are numbered from p1".to_owned()),
            number => Ok(PoolId(number)),
        }
    }

    /// Items with `mark` between them, or the word `none`.
    pub fn list<T>(
        &mut self,
        mark: &str,
        mut item: impl FnMut(&mut Self) -> Result<T, Fault>,
    ) -> Result<Vec<T>, Fault> {
        let mut items = Vec::new();
        while if items.is_empty() { !self.eat("none") } else { self.eat(mark) } {
            items.push(item(self)?);
        }
        Ok(items)
    }
}
