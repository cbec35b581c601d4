#!/usr/bin/env python3
"""Mutation testing with one build: runs the tests against every mutant that cargo-mutants lists.

Exits 1 if any survives. Results are kept in target/mutants until a mutated file changes, so a second
run tries only the survivors. Needs Linux, Python 3.11 and cargo-mutants.
"""

import argparse
import hashlib
import json
import os
import re
import resource
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import tomllib
from switched import SWITCH, Listed, number_at, switched

ROOT = Path(__file__).resolve().parents[2]
WORK = ROOT / "target/mutants"
TREE = WORK / "tree"
ENV = os.environ | {
    "CARGO_TARGET_DIR": str(WORK / "target"),
    "CARGO_PROFILE_DEV_DEBUG": "false",
    "RUSTFLAGS": "--cap-lints allow",
    "RUST_BACKTRACE": "0",
    "PROPTEST_MAX_SHRINK_ITERS": "0",
}

# A test program, and the folder to run it in.
Program = tuple[str, Path]
# CPU seconds, program, folder, name, and the functions that it reaches.
Test = tuple[float, str, Path, str, set[int]]


def output(*command: str) -> str:
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def list_mutants() -> tuple[list[Listed], list[str]]:
    """All are built in, and those that the configuration excludes are not run."""
    config = tomllib.loads((ROOT / ".cargo/mutants.toml").read_text())
    files = [f"--file={glob}" for glob in config["examine_globs"]]
    mutants = json.loads(
        output("cargo", "mutants", "--workspace", "--no-config", "--list", "--json", *files)
    )
    sites: dict[tuple[str, str], int] = {}
    for number, mutant in enumerate(mutants, 1):
        mutant["number"] = number
        mutant["site"] = sites.setdefault((mutant["file"], str(mutant["function"])), len(sites))
        mutant["explained"] = any(
            re.search(p, mutant["name"]) for p in config.get("exclude_re", [])
        )
    return mutants, config["test_package"]


def copy_tree(mutants: list[Listed]) -> None:
    for name in output(
        "git", "ls-files", "--cached", "--others", "--exclude-standard"
    ).splitlines():
        content, copy = (ROOT / name).read_bytes(), TREE / name
        if own := [mutant for mutant in mutants if mutant["file"] == name]:
            content = switched(name, content.decode(), own).encode()
        if name == "model/src/lib.rs":
            content += SWITCH.encode()
        if not copy.exists() or copy.read_bytes() != content:
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)


def build(mutants: list[Listed], packages: list[str], results: dict[str, str]) -> list[Program]:
    """Drops the mutants that do not compile until the rest do. Returns the test programs."""
    command = [
        "cargo",
        "test",
        "--no-run",
        "--tests",
        "--message-format=json",
        *(f"-p{p}" for p in packages),
    ]
    while True:
        copy_tree([m for m in mutants if m["function"] and results.get(m["name"]) != "unviable"])
        built = subprocess.run(
            command, cwd=TREE, env=ENV, stdout=subprocess.PIPE, text=True, check=False
        )
        messages = [json.loads(line) for line in built.stdout.splitlines()]
        if built.returncode == 0:
            return [
                (m["executable"], Path(m["manifest_path"]).parent)
                for m in messages
                if m.get("executable")
            ]
        errors = [m["message"] for m in messages if m.get("message", {}).get("level") == "error"]
        spans = [span for error in errors for span in error["spans"] if span["is_primary"]]
        sources = [(TREE / span["file_name"], span["line_start"]) for span in spans]
        numbers = {number_at(path.read_text(), line) for path, line in sources if path.exists()} - {
            0
        }
        if not numbers:
            sys.exit("".join(error["rendered"] for error in errors) or "the build failed")
        results.update({mutants[number - 1]["name"]: "unviable" for number in numbers})


def run_test(
    program: str, folder: Path, name: str, mutant: int, seconds: int
) -> tuple[int, float, str]:
    """Its exit status, the CPU time that it took, and its standard error."""

    def limit() -> None:
        # On one core a campaign has one thread. A mutant may loop, or eat memory.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        # One that waits for ever uses no CPU time.
        signal.alarm(30 * seconds)

    before = sum(os.times()[2:4])
    env = ENV | {"MUTANT": str(mutant)}
    done = subprocess.run(
        [program, "--exact", name],
        cwd=folder,
        env=env,
        preexec_fn=limit,
        capture_output=True,
        check=False,
    )
    return done.returncode, sum(os.times()[2:4]) - before, done.stderr.decode(errors="replace")


def measure_tests(programs: list[Program], longest: int, wanted: str) -> list[Test]:
    """Each test with its cost and the functions that it reaches, cheapest first."""
    tests = []
    for program, folder in programs:
        for name in re.findall(r"^(.*): test$", output(program, "--list"), re.MULTILINE):
            if not re.search(wanted, name):
                continue
            status, cost, errors = run_test(program, folder, name, 0, longest)
            if status > 0:
                sys.exit(f"{name} fails with no mutant")
            if status < 0:
                print(f"left out, as it did not end in {longest} s: {name}")
                continue
            tests.append(
                (cost, program, folder, name, {int(n) for n in re.findall(r"<(\d+)>", errors)})
            )
    return sorted(tests, key=lambda test: test[0])


def judge(mutant: Listed, tests: list[Test]) -> str:
    for cost, program, folder, name, reached in tests:
        if mutant["site"] in reached:
            status, *_ = run_test(program, folder, name, mutant["number"], int(3 * cost + 2))
            if status != 0:
                return "caught" if status > 0 else "killed by a signal"
    return "survived"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a pattern for the mutants to try")
    parser.add_argument("--tests", default="", help="a pattern for the tests to use")
    parser.add_argument(
        "--longest", type=int, default=60, help="leave out tests of more CPU seconds"
    )
    args = parser.parse_args()

    mutants, packages = list_mutants()
    sources = b"".join((ROOT / name).read_bytes() for name in sorted({m["file"] for m in mutants}))
    saved = WORK / f"results-{hashlib.sha256(sources).hexdigest()[:12]}.json"
    results = json.loads(saved.read_text()) if saved.exists() else {}
    programs = build(mutants, packages, results)
    saved.write_text(json.dumps(results))
    tests = measure_tests(programs, args.longest, args.tests)
    for mutant in mutants:
        name = mutant["name"]
        is_open = results.get(name, "survived") == "survived" and not mutant["explained"]
        if is_open and mutant["function"] and re.search(args.only, name):
            results[name] = judge(mutant, tests)
            saved.write_text(json.dumps(results))
            if results[name] == "survived":
                print("survived:", name, flush=True)

    tally: Counter[tuple[str, str]] = Counter()
    for mutant in mutants:
        result = results.get(
            mutant["name"], "not run" if mutant["function"] else "in a constant, not run"
        )
        is_explained = mutant["explained"] and result in ("survived", "not run")
        tally[str(Path(mutant["file"]).parent), "explained" if is_explained else result] += 1
    for (folder, result), count in sorted(tally.items()):
        print(f"{folder:22} {count:5} {result}")
    sys.exit(any(result == "survived" for _, result in tally))


if __name__ == "__main__":
    main()
