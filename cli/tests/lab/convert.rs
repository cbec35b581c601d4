//! `allocheck convert`.

use crate::recording;
use crate::shell::Shell;

#[test]
fn a_converted_recording_replays_as_it_did() {
    for (name, outputs) in [
        ("gpt2-ring-buffer.default.pickle.xz", &["t.trace", "t.pickle.gz"][..]),
        ("gpt2-oom.expandable.pickle.xz", &["t.trace.gz", "t.pickle"]),
        ("vit-prefetch-stream.default.pickle.xz", &["t.trace", "t.pickle"]),
        ("encoder-profile.trace.json.gz", &["t.trace.xz", "t.pkl"]),
        ("peers/cupy.mixed-700.jsonl.gz", &["t.trace"]),
        // These have flushes among pending blocks, collection, and private pools.
        ("expandable.streams-700.jsonl.gz", &["t.pickle"]),
        ("default.busy-0.jsonl.gz", &["t.pickle"]),
        ("default.card-full.jsonl.gz", &["t.pickle"]),
        ("default.edges-600.jsonl.gz", &["t.pickle"]),
        ("non-split-rounding.edges-700.jsonl.gz", &["t.pickle"]),
        ("default.pools-0.jsonl.gz", &["t.pickle"]),
    ] {
        let shell = Shell::new();
        let before = shell.json(0, &["replay", &recording(name)]);
        for output in outputs {
            shell.json(0, &["convert", &recording(name), output]);
            let after = shell.json(0, &["replay", output]);
            for key in ["verdict", "recorded", "peak", "final", "ooms"] {
                assert_eq!(after[key], before[key], "{key} of {name} as {output}");
            }
        }
    }
}

#[test]
fn a_pending_block_lives_until_its_streams_finish() {
    let shell = Shell::new();
    let ops =
        "a = alloc 10\nuse a @s1\nfree a\nb = alloc 20\ndone s1\nc = alloc 5\nfree b\nd = alloc 0";
    shell.write("t", ops);
    shell.json(0, &["convert", "t", "t.csv"]);
    let table = std::fs::read_to_string(shell.path("t.csv")).unwrap();
    assert_eq!(table, "id,lower,upper,size\n0,0,4,10\n1,2,6,20\n2,5,8,5\n");
    for options in [&["t.csv"][..], &["t"], &["t", "--policy", "bfc"]] {
        assert_eq!(shell.json(0, &[&["replay"], options].concat())["peak"]["requested"], 30);
    }
}

#[test]
fn a_refusal_writes_nothing() {
    let shell = Shell::new();
    shell.write("good.trace", "a = alloc 1");
    shell.write("bad.trace", "a = alloc");
    shell.refuses(&["convert", "good.trace", "./good.trace"], "never overwritten");
    shell.refuses(&["convert", "good.trace", "t.xlsx"], "give --to");
    shell.refuses(&["convert", "good.trace", "t", "--to", "foo"], "trace, csv, pickle");
    for (policy, hint) in [
        ("expandable_segments:True", "`pytorch,expandable_segments:True`"),
        ("pytorch@2.5:max_split_size_mb:64", "`pytorch@2.5,max_split_size_mb:64`"),
    ] {
        shell.refuses(&["convert", "good.trace", "t", "--policy", policy], hint);
    }
    shell.refuses(&["convert", "bad.trace", "t.csv"], "line 1");
    assert_eq!(shell.path("").read_dir().unwrap().count(), 2);
    assert_eq!(std::fs::read(shell.path("good.trace")).unwrap(), b"a = alloc 1");
}
