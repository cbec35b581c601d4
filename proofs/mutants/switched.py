"""Rewrites a source file so that it holds all its mutants at once, and a number picks one at run time.

Each function begins with a match on that number, with a copy of its body for each of its mutants.
"""

import re
from collections import defaultdict
from typing import Any

# An object of cargo-mutants' JSON: a mutant, or the function or span in one.
Listed = dict[str, Any]

# Added to the model's crate, which every other one can call. With no mutant on, it names each
# function that a test reaches.
SWITCH = """
pub fn mutant(function: usize) -> usize {
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
    static ON: std::sync::LazyLock<usize> =
        std::sync::LazyLock::new(|| std::env::var("MUTANT").map_or(0, |n| n.parse().unwrap()));
    static SEEN: [AtomicBool; 1 << 14] = [const { AtomicBool::new(false) }; 1 << 14];
    if *ON == 0 && !SEEN[function].load(Relaxed) {
        SEEN[function].store(true, Relaxed);
        let _ = std::io::Write::write_all(&mut std::io::stderr(), format!("<{function}>").as_bytes());
    }
    *ON
}
"""


def offsets(source: str, span: Listed) -> list[int]:
    lines = source.split("\n")
    return [
        sum(len(line) + 1 for line in lines[: at["line"] - 1]) + at["column"] - 1
        for at in (span["start"], span["end"])
    ]


def body_of(source: str, function: Listed) -> tuple[int, int]:
    """The offsets just inside a function's braces. This relies on rustfmt's layout."""
    start, end = offsets(source, function["span"])
    signature = re.compile(r"^ *(pub\S* )?(const )?fn .*?\{$", re.MULTILINE | re.DOTALL).search(
        source, source.rfind("\n", 0, start) + 1
    )
    if not signature:
        raise ValueError(f"no signature found for {function['function_name']}")
    return signature.end(), end - 1


def switched(path: str, source: str, mutants: list[Listed]) -> str:
    """The new source. Each mutant's copy lies between comments that give its number."""
    switch = "crate::mutant" if path.startswith("model/") else "allocheck_model::mutant"
    by_body = defaultdict(list)
    for mutant in mutants:
        by_body[body_of(source, mutant["function"])].append(mutant)
    insertions = []
    for (start, end), own in by_body.items():
        # Copies of an iterator have different types, so they meet in a box.
        opaque = re.fullmatch(r"-> impl (.*?)( ?\+ ?use.*)?", own[0]["function"]["return_type"])
        arms = ""
        for mutant in own:
            first, last = offsets(source, mutant["span"])
            body = "{" + source[start:first] + f" {mutant['replacement']} " + source[last:end] + "}"
            value = f"Box::new({body})" if opaque else f"return {body}"
            arms += f"\n// mutant {mutant['number']}\n{mutant['number']} => {value},\n// mutant 0\n"
        match = f"match {switch}({own[0]['site']}) {{{arms}"
        if opaque:
            insertions += [
                (start, f"let boxed: Box<dyn {opaque[1]} + '_> = {match} _ => Box::new({{"),
                (end, "}) }; boxed"),
            ]
        else:
            insertions.append((start, match + "_ => {} }"))
    for at, text in sorted(insertions, reverse=True):
        source = source[:at] + text + source[at:]
    # Inlining all those copies would take most of the build's time.
    return re.sub(r"#\[inline(\(always\))?\]", "", source)


def number_at(source: str, line: int) -> int:
    """The mutant whose copy holds a line of the new source, or 0."""
    marks = re.findall(r"^// mutant (\d+)$", "\n".join(source.split("\n")[:line]), re.MULTILINE)
    return int(marks[-1]) if marks else 0
