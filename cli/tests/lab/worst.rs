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

#[test]
fn the_command_to_repeat_can_be_pasted() {
    let (shell, folder) = (Shell::new(), "-a name with spaces".repeat(8));
    let text = shell.run(&["worst", "--climbs", "1", &format!("--out={folder}")]).stdout;
    let words = shlex::split(text.lines().last().unwrap()).unwrap();
    assert_eq!(words[..3], ["repeat", "allocheck", "replay"]);
    assert_eq!(shell.json(0, &["replay", &words[3]])["ooms"], 1);
}

#[test]
fn a_place_that_cannot_be_written_is_refused_before_the_search() {
    let shell = Shell::new();
    shell.write("file", "");
    std::fs::create_dir(shell.path("folder.trace")).unwrap();
    for (out, cause) in [("file", "is no folder"), ("folder.trace", "is a folder")] {
        shell.refuses(&["worst", "--climbs", "1000000", "--out", out], cause);
    }
}

#[test]
#[cfg(unix)]
fn an_interrupted_search_does_not_say_that_there_is_nothing() {
    use std::process::{Command, Stdio};
    let shell = Shell::new();
    let interrupt_after = |millis| {
        let mut command = shell.command(&["worst", "--against", "pytorch", "--climbs", "1000000"]);
        let child = command.stderr(Stdio::piped()).spawn().unwrap();
        std::thread::sleep(std::time::Duration::from_millis(millis));
        Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]).status().unwrap();
        // A signal that comes before the search has begun ends the process.
        Some(child.wait_with_output().unwrap()).filter(|output| output.status.code().is_some())
    };
    let output = [200, 2_000, 20_000].into_iter().find_map(interrupt_after).unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8(output.stderr).unwrap().contains("interrupted after"));
}
