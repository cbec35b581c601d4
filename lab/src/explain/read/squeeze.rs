//! Undoes what terminals, loggers and serializers do to a text.
//!
//! A line may be wrapped anywhere, even inside a number. So no spacing can be trusted, and all of it
//! is dropped: what is left is lower-case letters, digits and a little punctuation.

use std::sync::LazyLock;

use regex_lite::Regex;

pub fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}

/// A colour code, whose escape character may be real, spelled out or lost.
static COLOUR: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"(?:\x1b|\\+(?:u001[bB]|x1[bB]|033|e)|#033|\^\[)\[[0-9;?]*[A-Za-z]|\[[0-9;]+m")
});

/// A line break in JSON, in a Python `repr`, in syslog or in HTML.
static BREAK: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"(?:\\+[rn])+|#012|<br ?/?>|&#10;|\r\n?"));

/// Other escapes, and the tags that launchers put even in the middle of a line.
static NOISE: LazyLock<Regex> = LazyLock::new(|| {
    pattern(concat!(
        r"\\+(?:t|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2})|&#?\w{2,6};|</?(?:span|font|b|code)\b[^<>]*>",
        r"|\[(?:rank|default) ?\d+\]:?|\([\w .]+ pid=\d+[^()]*\)"
    ))
});

static DECIMAL_COMMA: LazyLock<Regex> = LazyLock::new(|| pattern(r"(\d),(\d\d? ?[KMGkmg]i?[Bb])"));

pub fn squeeze(text: &str) -> String {
    let text = COLOUR.replace_all(text, "");
    let text = BREAK.replace_all(&text, "\n");
    let text = NOISE.replace_all(&text, " ");
    let text = DECIMAL_COMMA.replace_all(&text, "$1.$2");
    let (mut squeezed, mut above) = (String::new(), Vec::new());
    for line in text.lines().filter(|line| !line.trim().is_empty()) {
        let words: Vec<_> = line.split_whitespace().collect();
        let own = words[prefix_length(&above, &words)..].iter().flat_map(|word| word.chars());
        let kept = own.filter(|c| c.is_ascii_alphanumeric() || ".;|".contains(*c));
        squeezed.extend(kept.map(|c| c.to_ascii_lowercase()));
        above = words;
    }
    squeezed
}

/// How many words a logger has put before a line: those that the line above has too, but for their
/// digits, as far as the last that is punctuated like a time or a tag.
fn prefix_length(above: &[&str], words: &[&str]) -> usize {
    fn shape(word: &str) -> impl Iterator<Item = char> {
        word.chars().filter(|c| !c.is_ascii_digit())
    }
    let is_content = |word: &str| {
        let word = word.to_ascii_lowercase();
        ["out", "tried", "gib", "mib"].contains(&word.as_str()) || word.contains("bytes")
    };
    let shared = words.iter().zip(above);
    let shared =
        shared.take_while(|(word, other)| shape(word).eq(shape(other)) && !is_content(word));
    let is_tag = |word: &&str| word.contains([':', ']', '|', '>']) || ["E", "-"].contains(word);
    words[..shared.count()].iter().rposition(is_tag).map_or(0, |last| last + 1)
}
