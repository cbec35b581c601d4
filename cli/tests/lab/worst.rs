//! `allocheck worst`.

use allocheck_model::{Op, Trace};
use serde_json::Value;

use crate::bytes;
use crate::shell::Shell;

const CARD: u64 = 1 << 30;

fn worst(shell: &Shell, options: &[&str]) -> (Value, String) {
    let found = shell.json(0, &[&["worst"], options].concat());
    let path = found["trace"].as_str().unwrap().to_owned();
    (found, path)
}

#[test]
fn pytorch_fails_with_the_card_nearly_unallocated() {
    let shell = Shell::new();
    let (_, path) = worst(&shell, &["--policy", "pytorch"]);
    let trace: Trace = std::fs::read_to_string(shell.path(&path)).unwrap().parse().unwrap();
    let Some(Op::Alloc { request, .. }) = trace.ops.last() else { panic!("{trace}") };
    let replay = shell.json(0, &["replay", &path, "--subject", "model"]);
    let unallocated = bytes(&replay["final"]["reserved"]) - bytes(&replay["final"]["allocated"]);
    assert!(trace.ops.len() <= 8 && replay["ooms"] == 1, "{trace}");
    assert!(request.size.0 < unallocated && unallocated * 10 >= CARD * 9, "{trace}");
    // Free bytes are all in split segments exactly if each segment has a live block.
    assert_eq!(replay["memory_stats"]["inactive_split_bytes.all.current"], unallocated);
}

#[test]
fn the_other_goals_score_what_a_replay_shows() {
    let shell = Shell::new();
    let peak =
        |path: &str, policy| shell.json(0, &["replay", path, "--policy", policy])["peak"].clone();
    let (found, path) = worst(&shell, &["--policy", "cupy", "--goal", "waste", "--climbs", "4"]);
    let own = peak(&path, "cupy");
    assert_eq!(found["score"], bytes(&own["reserved"]) - bytes(&own["requested"]));
    assert!(bytes(&found["score"]) > CARD / 2);

    let (found, path) =
        worst(&shell, &["--policy", "pytorch", "--against", "bfc", "--climbs", "4"]);
    let own = if found["ooms"] == 0 { bytes(&peak(&path, "pytorch")["reserved"]) } else { CARD };
    assert_eq!(found["score"], own - bytes(&peak(&path, "bfc")["reserved"]));
    assert!(bytes(&found["score"]) > CARD / 4);
}

#[test]
fn a_policy_loses_nothing_to_itself() {
    let found = Shell::new().json(0, &["worst", "--against", "pytorch@2.11", "--climbs", "1"]);
    assert_eq!(found["trace"], Value::Null);
}
