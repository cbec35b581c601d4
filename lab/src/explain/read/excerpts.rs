//! Streams a log of any length, and keeps only the text around a few phrases.

use std::collections::VecDeque;
use std::io::{self, Read};

use memchr::memmem::Finder;

use crate::input::is_cut;

/// What is kept before a phrase, which holds the end of a traceback, and after it.
const BEFORE: usize = 4 << 10;
const AFTER: usize = 16 << 10;
/// How many bytes are searched at a time. They stay in the processor's cache for every phrase.
const CHUNK: usize = 256 << 10;
/// How many of each phrase's last occurrences are kept.
const KEPT: usize = 16;

/// What is left of a text.
pub struct Excerpts {
    /// Its start, and the stretches around the phrases, in order. Those that touch are joined.
    pub passages: Vec<String>,
    /// How often each phrase occurs in the whole text.
    pub counts: Vec<u64>,
    /// The error that ended a compressed text early, as when its job was killed.
    pub cut: Option<io::Error>,
}

impl Excerpts {
    pub fn of(text: &mut dyn Read, phrases: &[&str]) -> io::Result<Excerpts> {
        let finders: Vec<_> = phrases.iter().map(Finder::new).collect();
        let mut kept = vec![VecDeque::new(); phrases.len()];
        let mut counts = vec![0; phrases.len()];
        let (mut start, mut cut) = (None, None);
        // `window` begins at `base` in the text, and has been searched up to `from`.
        let (mut window, mut base, mut from) = (Vec::with_capacity(2 * CHUNK), 0, 0);
        loop {
            let is_last = match text.take(CHUNK as u64).read_to_end(&mut window) {
                Err(error) if is_cut(&error) => {
                    cut = Some(error);
                    true
                }
                read => read? < CHUNK,
            };
            let to = if is_last { window.len() } else { window.len() - AFTER };
            let around = |at: usize| at.saturating_sub(BEFORE)..window.len().min(at + AFTER);
            start.get_or_insert_with(|| (0, window[around(0)].to_vec()));
            for ((finder, kept), count) in finders.iter().zip(&mut kept).zip(&mut counts) {
                let hits = finder.find_iter(&window[from..]).map(|at| from + at);
                let hits: Vec<_> = hits.take_while(|at| *at < to).collect();
                *count += hits.len() as u64;
                for range in hits[hits.len().saturating_sub(KEPT)..].iter().map(|at| around(*at)) {
                    kept.push_back((base + range.start as u64, window[range].to_vec()));
                }
                kept.drain(..kept.len().saturating_sub(KEPT));
            }
            if is_last {
                break;
            }
            window.drain(..to - BEFORE);
            (base, from) = (base + (to - BEFORE) as u64, BEFORE);
        }
        let all = start.into_iter().chain(kept.into_iter().flatten());
        Ok(Excerpts { passages: joined(all.collect()), counts, cut })
    }
}

fn joined(mut stretches: Vec<(u64, Vec<u8>)>) -> Vec<String> {
    stretches.sort_unstable_by_key(|(start, _)| *start);
    let (mut passages, mut end) = (Vec::<Vec<u8>>::new(), 0);
    for (start, bytes) in stretches {
        let coverage = start + bytes.len() as u64;
        match passages.last_mut().filter(|_| start <= end) {
            Some(last) => last.extend(bytes.iter().skip((end - start) as usize)),
            None => passages.push(bytes),
        }
        end = end.max(coverage);
    }
    passages.iter().map(|bytes| String::from_utf8_lossy(bytes).into_owned()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_phrase_is_found_once_wherever_the_chunks_end() {
        for edge in [CHUNK - AFTER, CHUNK, 2 * CHUNK - AFTER, 2 * CHUNK] {
            for at in edge - 8..edge + 2 {
                let text = format!("{}<needle>{}", "a".repeat(at), "z".repeat(at % 2 * CHUNK));
                let found = Excerpts::of(&mut text.as_bytes(), &["needle"]).unwrap();
                assert_eq!(found.counts, [1], "{at}");
                assert!(found.passages[1].contains("aaa<needle>"), "{at}");
            }
        }
    }

    #[test]
    fn what_is_kept_does_not_grow_with_the_text() {
        let text = format!("needle{}", " ".repeat(30_000)).repeat(200);
        let found = Excerpts::of(&mut text.as_bytes(), &["needle"]).unwrap();
        assert_eq!((found.counts[0], found.passages.len()), (200, KEPT + 1));
    }
}
