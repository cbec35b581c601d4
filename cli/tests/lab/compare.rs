//! `allocheck compare`.

use serde_json::{Value, json};

use crate::shell::{Shell, example};
use crate::{bytes, recording};

const MIB: u64 = 1 << 20;

fn rows(comparison: &Value) -> &[Value] {
    comparison["rows"].as_array().unwrap()
}

#[test]
fn the_alternating_holes_come_out_as_worked_by_hand() {
    let trace = example("chapter/fragmentation.trace");
    let comparison =
        Shell::new().json(0, &["compare", &trace, "--policy", "documented", "--policy", "CuPy"]);
    let [documented, cupy] = rows(&comparison) else { panic!("{comparison}") };
    for (row, key, expected) in [
        (documented, "peak_reserved", 40 * MIB),
        (documented, "ooms", 1),
        (documented, "roomy_peak_reserved", 60 * MIB),
        (documented, "min_capacity", 60 * MIB),
        (documented, "rounding", 8 * MIB - 8),
        (cupy, "ooms", 0),
    ] {
        assert_eq!(row[key], expected, "{key} of {row}");
    }
    assert_eq!((&cupy["policy"], &cupy["trace"]), (&json!("CuPy"), &json!(trace)));
}

#[test]
fn every_row_agrees_with_a_checked_replay() {
    let (shell, trace) = (Shell::new(), recording("default.busy-0.jsonl.gz"));
    let pools = recording("default.pools-0.jsonl.gz");
    let policies =
        ["pytorch", "pytorch,expandable_segments:True", "documented", "bfc", "cupy", "rmm", "tlsf"];
    let options = policies.iter().flat_map(|policy| ["--policy", policy]);
    let comparison =
        shell.json(0, &["compare", &trace, &pools].into_iter().chain(options).collect::<Vec<_>>());
    assert_eq!(rows(&comparison).len(), 14);
    for row in rows(&comparison) {
        let [trace, policy] = ["trace", "policy"].map(|key| row[key].as_str().unwrap());
        let replay =
            |more: &[&str]| shell.json(0, &[&["replay", trace, "--policy", policy], more].concat());
        let own = replay(&[]);
        assert_eq!(
            (&own["peak"]["reserved"], &own["ooms"]),
            (&row["peak_reserved"], &row["ooms"]),
            "{row}"
        );
        assert_eq!(own["peak"]["requested"], row["peak_requested"], "{row}");
        let parts = ["requested_at_peak", "rounding", "holes", "idle"].map(|key| bytes(&row[key]));
        assert_eq!(parts.iter().sum::<u64>(), row["peak_reserved"], "{row}");
        let card = bytes(&row["min_capacity"]);
        assert!(card >= bytes(&row["lower_bound"]));
        assert_eq!(replay(&["--capacity", &card.to_string()])["ooms"], 0, "{row}");
        assert_ne!(replay(&["--capacity", &(card - 2 * MIB).to_string()])["ooms"], 0, "{row}");
    }
}

#[test]
fn a_smaller_card_is_found_below_one_that_fails() {
    let shell = Shell::new();
    // From 112 MiB on, the first segment stays, and `c` pins it.
    shell.write(
        "t",
        "a = alloc 100MiB\nfree a\nb = alloc 12MiB @s1\nfree b\nc = alloc 30MiB\nd = alloc 76MiB",
    );
    let ooms = |card| shell.json(0, &["replay", "t", "--capacity", card])["ooms"].clone();
    assert_eq!([ooms("106MiB"), ooms("140MiB"), ooms("176MiB")], [0, 1, 0]);
    let row = &shell.json(0, &["compare", "t", "--policy", "pytorch"])["rows"][0];
    assert_eq!(
        (bytes(&row["min_capacity"]), &row["every_capacity_tried"]),
        (106 * MIB, &json!(true))
    );
}

#[test]
fn the_range_over_addresses_is_given() {
    let shell = Shell::new();
    // `c` takes the hole of the lower segment, and only one of the two can become whole again.
    let ops = "a = alloc 12MiB\nfree a\na = alloc 4MiB\nx = alloc 8MiB\nb = alloc 12MiB\nfree b\n\
        b = alloc 4MiB\nfree x\nc = alloc 8MiB\nfree a\nd = alloc 12MiB";
    shell.write("t", ops);
    let row = &shell.json(0, &["compare", "t", "--policy", "pytorch"])["rows"][0];
    assert_eq!(
        [&row["peak_reserved_least"], &row["peak_reserved_most"]].map(bytes),
        [24 * MIB, 36 * MIB]
    );
}

#[test]
fn a_sweep_ends_with_a_line_to_paste() {
    let output =
        Shell::new().run(&["compare", &recording("gpt2-oom.default.pickle.xz"), "--limit", "5GiB"]);
    assert!(
        output.stdout.ends_with("\nPYTORCH_CUDA_ALLOC_CONF=expandable_segments:True\n"),
        "{}",
        output.stdout
    );
    for said in [
        "ends in an out-of-memory error",
        "12242 of 12242",
        "bisection",
        "tlsf",
        "garbage_collection",
    ] {
        assert!(output.stdout.contains(said), "{said}");
    }
}

#[test]
fn the_page_advises_exactly_when_the_terminal_does() {
    let shell = Shell::new();
    for (options, advises) in [
        (&[][..], true),
        (&["--policy=pytorch", "--policy=pytorch,expandable_segments:True"], false),
        (&["--policy=pytorch", "--subject=model"], false),
    ] {
        let text =
            shell.run(&[&["compare", "workload:holes", "--html=page"], options].concat()).stdout;
        let page = std::fs::read_to_string(shell.path("page")).unwrap();
        let said = [
            text.contains("\nPYTORCH_CUDA_ALLOC_CONF="),
            page.contains("<code>PYTORCH_CUDA_ALLOC_CONF="),
        ];
        assert_eq!(said, [advises; 2], "{options:?}");
    }
}

#[test]
fn a_subject_gets_the_figures_of_its_policy() {
    let comparison = Shell::new()
        .json(0, &["compare", "workload:holes", "--policy", "pytorch", "--subject", "model"]);
    let mut subject = comparison["rows"][1].clone();
    assert_eq!(std::mem::replace(&mut subject["policy"], json!("pytorch")), "model");
    assert_eq!(subject, comparison["rows"][0]);
}

#[test]
fn each_workload_frees_only_what_it_holds() {
    for (name, _) in allocheck_lab::workloads::catalogue() {
        let replay = Shell::new().json(0, &["replay", &format!("workload:{name}")]);
        assert_eq!([&replay["skipped_ops"], &replay["ooms"]], [0, 0], "{name}");
    }
    Shell::new().refuses(&["compare", "workload:trainig"], "did you mean `training`");
}

#[test]
fn a_name_stays_text_in_the_csv_and_the_page() {
    let (shell, name) = (Shell::new(), "=1+1,<b>");
    shell.write(name, "a = alloc 1");
    let output = shell.run(&["compare", name, "--policy", "bfc", "--html", "page.html", "--csv"]);
    assert!(output.stdout.lines().nth(1).unwrap().starts_with("\"'=1+1,<b>\",bfc,1,256,2097152,"));
    let page = std::fs::read_to_string(shell.path("page.html")).unwrap();
    assert!(page.contains("=1+1,&lt;b&gt;") && !page.contains("<b>"));
    shell.refuses(&["compare", name, "--html", &format!("./{name}")], "never overwritten");
}

#[test]
fn a_request_that_no_card_holds_has_no_smallest_card() {
    let shell = Shell::new();
    shell.write("t", "a = alloc 2^64-1\nb = alloc 2^64-1\nc = alloc 2^59\nd = alloc 0");
    let report = shell.json(0, &["compare", "t", "--html", "page.html"]);
    let notes = report["traces"][0]["notes"].to_string();
    assert!(notes.contains("no minimum capacity") && !notes.contains("GPU fits"), "{notes}");
    for row in rows(&report) {
        assert_eq!((&row["min_capacity"], &row["ooms"]), (&Value::Null, &json!(3)), "{row}");
    }
}

#[test]
fn a_cache_that_starves_a_library_does_not_fit() {
    let shell = Shell::new();
    shell.write("t", "a = alloc 100MiB\nfree a\nlibrary 50MiB");
    let arguments = ["compare", "t", "--policy", "pytorch", "--capacity", "120MiB"];
    let report = shell.json(0, &arguments);
    let row = &rows(&report)[0];
    assert_eq!([&row["min_capacity"], &row["ooms"], &row["refused_claims"]], [150 << 20, 0, 1]);
}

#[test]
fn ops_that_do_not_apply_are_noted() {
    let shell = Shell::new();
    shell.write("t", "a = alloc 1MiB\nfree A\nfree a\nuse a @s1");
    let report = shell.json(0, &["compare", "t", "--policy", "bfc"]);
    let note = "ops that do not apply are ignored: 2, first `free A` on line 2";
    assert_eq!(report["traces"][0]["notes"][0], note);
}

#[test]
fn a_policy_gets_the_requests_that_a_contract_spares_a_subject() {
    let shell = Shell::new();
    shell.write("t", "contract max-size:10MiB\nalloc 1MiB\nalloc 50MiB");
    let report = shell.json(0, &["compare", "t", "--policy", "pytorch"]);
    assert_eq!(report["rows"][0]["peak_reserved"], 52 * MIB);
}
