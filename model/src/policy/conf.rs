//! Cuts a `PYTORCH_CUDA_ALLOC_CONF` string into keys and values, as laxly as PyTorch (R44, R47).

use strum::VariantNames;

use super::{Family, Key, PolicyError};
use crate::suggest;

const PUNCTUATION: [char; 4] = [',', ':', '[', ']'];

/// Words and single marks, with all whitespace gone.
fn tokens(text: &str) -> impl Iterator<Item = &str> {
    text.split_inclusive(PUNCTUATION)
        .flat_map(|piece| {
            let word = piece.strip_suffix(PUNCTUATION).unwrap_or(piece);
            [word, &piece[word.len()..]]
        })
        .filter(|token| !token.is_empty())
}

/// Each key with the text of its value, in order.
pub(super) fn items(family: Family, conf: &str) -> Result<Vec<(Key, String)>, PolicyError> {
    let compact: String = conf.split_whitespace().collect();
    let malformed = || PolicyError::Malformed(conf.trim().to_owned());
    let separates = |token: &str, mark: &str| token == mark || !family.rules().old_parser;
    let mut tokens = tokens(&compact);
    let mut items = Vec::new();
    while let Some(name) = tokens.next() {
        let key: Key = name.parse().map_err(|_| PolicyError::UnknownKey {
            key: name.to_owned(),
            hint: match name.split_once('=') {
                Some((key, value)) if Key::VARIANTS.contains(&key) => {
                    format!("did you mean `{key}:{value}`?")
                }
                _ => suggest(name, Key::VARIANTS),
            },
        })?;
        tokens.next().filter(|token| separates(token, ":")).ok_or_else(malformed)?;
        let mut value = tokens.next().ok_or_else(malformed)?.to_owned();
        while value.starts_with('[') && !value.ends_with(']') {
            value += tokens.next().ok_or_else(malformed)?;
        }
        items.push((key, value));
        if tokens.next().is_some_and(|token| !separates(token, ",")) {
            return Err(malformed());
        }
    }
    Ok(items)
}
