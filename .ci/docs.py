"""Runs the commands of the README, the manual and --help, and follows the manual's links.

Usage: docs.py BINARY. Long runs are cut short, and files that the reader brings are stood in for.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]

READERS_FILES = """
ln -s "$ROOT/examples" "$ROOT/impls" .
mkdir -p old new traces .local/share/bash-completion/completions
c++ -shared -fPIC -O2 -I impls/foreign/bridges/include examples/cpp-allocator/allocator.cpp \
    -o liballoc.so
cp liballoc.so old/ && cp liballoc.so new/
xz -dc examples/recordings/gpt2-fixed.default.pickle.xz | tee traces/job.pickle > snapshot.pickle
cp examples/oom/fragmentation/error.txt train.log
echo 'import sys; sys.exit(open("train.log").read())' > train.py
cp examples/chapter/fragmentation.trace crash.trace
"""

SHORTENINGS = [
    (r"--time \w+", "--time 1m --cases 1000"),
    (r"^(allocheck (check|gate)\b(?!.*--time).*)", r"\1 --cases 100 --seed 1"),
    (r"^(allocheck gate .*)", r"\1 --max-slowdown inf"),
    (r"^(allocheck bench.*)", r"\1 --rounds 1 --slice 5ms"),
    (r"^python ", "python3 "),
    # One release is download enough.
    (r"torch@2\.16", "torch@2.11"),
]


@dataclass
class Example:
    source: str
    command: str
    shown: list[str] = field(default_factory=list)

    def expected_status(self) -> int:
        fails = "planted:" in self.command or "findings/use-forgotten" in self.command
        return int(fails)


def is_ours(line: str) -> bool:
    return re.match(r"allocheck |c\+\+ |python .*\| allocheck ", line) is not None


def examples_in(page: Path) -> Iterator[Example]:
    text = page.read_text()
    for block in re.findall(r"^```\w*\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        for session in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
            command, *shown = session.splitlines()
            yield Example(page.name, command, [line for line in shown if line.strip(" .")])
        for line in block.splitlines():
            if is_ours(line):
                yield Example(page.name, re.sub(r" +# .*", "", line))
    if page.name == "README.md":
        for command in re.findall(r"`(allocheck [^`A-Z]+)`", text):
            yield Example(page.name, command)


def examples_in_help(binary: Path) -> Iterator[Example]:
    def help_of(*words: str) -> str:
        return subprocess.check_output([binary, *words, "--help"], text=True)

    listed = help_of().partition("Commands:")[2].partition("Options:")[0]
    for name in re.findall(r"^  (?!help )(\w+) ", listed, re.MULTILINE):
        lines = [line.strip() for line in help_of(name).partition("Example")[2].splitlines()]
        commands = [line for line in lines if is_ours(line)]
        if not commands:
            sys.exit(f"{name} --help has no example")
        yield from (Example(f"{name} --help", command) for command in commands)


def fault_of(example: Example, folder: str, environment: dict[str, str]) -> str | None:
    command = example.command
    for pattern, replacement in SHORTENINGS:
        command = re.sub(pattern, replacement, command)
    script = f"rm -rf allocheck-failures; {command}"
    done = subprocess.run(
        ["bash", "-c", script],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode != example.expected_status():
        return f"exit status {done.returncode}\n{done.stdout}{done.stderr}"
    printed = iter(done.stdout.splitlines())
    for line in example.shown:
        # Dots stand for what the page leaves out.
        pattern = ".*".join(re.escape(part.strip()) for part in line.split("..."))
        if not any(re.fullmatch(pattern, each.strip()) for each in printed):
            return f"it does not print\n{line}\nbut\n{done.stdout}"
    return None


def broken_links(page: Path) -> Iterator[str]:
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
        if not target.exists() or (anchor and anchor not in anchors):
            yield f"{page.name}: {name}#{anchor} leads nowhere"


def main(binary: Path) -> int:
    examples = [each for page in PAGES for each in examples_in(page)]
    examples += examples_in_help(binary)
    faults = [fault for page in PAGES for fault in broken_links(page)]
    with tempfile.TemporaryDirectory() as folder:
        environment = {
            **os.environ,
            "PATH": f"{binary.parent}:{os.environ['PATH']}",
            "ROOT": str(ROOT),
            "HOME": folder,
            "ALLOCHECK_STAND_IN_CARD": "1",
            "SLURM_ARRAY_TASK_ID": "3",
        }
        subprocess.run(["bash", "-ec", READERS_FILES], cwd=folder, env=environment, check=True)
        for example in examples:
            print(f"{example.source}: {example.command}", flush=True)
            if fault := fault_of(example, folder, environment):
                faults.append(f"{example.source}: {example.command}: {fault}")
    print(*faults, f"{len(examples)} commands, {len(faults)} faults", sep="\n")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve()))
