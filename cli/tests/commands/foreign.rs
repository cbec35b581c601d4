//! `lib:` and `exec:` subjects. Those named `tools_` need a C++ compiler or Python.

use std::process::Command;
use std::time::Duration;

use serde_json::Value;

use crate::shell::{Shell, example};

pub fn repository(path: &str) -> String {
    example(&format!("../{path}"))
}

impl Shell {
    pub fn tool(&self, command: &mut Command) {
        assert!(command.current_dir(self.path("")).status().unwrap().success(), "{command:?}");
    }

    /// Builds one of the tests' Rust libraries with a fault in it.
    pub fn build(&self, source: &str, fault: &str, output: &str) {
        let source = repository(&format!("cli/tests/subjects/{source}.rs"));
        let flags = ["--edition=2024", "--crate-type=cdylib", "-O", "-o", output, &source];
        self.tool(Command::new("rustc").args(flags).env("FAULT", fault));
    }

    /// A shell with `direct.so` in it.
    pub fn with_direct(fault: &str) -> Shell {
        let shell = Shell::new();
        shell.build("direct", fault, "direct.so");
        shell
    }

    /// A shell with the caching library in it, as `lib.so`.
    pub fn with_caching(fault: &str) -> Shell {
        let shell = Shell::new();
        shell.build("caching", fault, "lib.so");
        shell
    }

    pub fn compile(&self, output: &str, arguments: &[&str]) {
        let headers = repository("impls/foreign/bridges/include");
        self.tool(
            Command::new("c++")
                .args(["-std=c++17", "-shared", "-fPIC", "-O2", "-I", &headers, "-o", output])
                .args(arguments),
        );
    }

    pub fn check(&self, status: i32, subject: &str, more: &[&str]) -> Value {
        self.json(status, &[&["check", subject, "--seed", "1", "--cases", "200"], more].concat())
    }

    /// The processes that were started in this shell's folder.
    fn processes(&self) -> usize {
        let folder = self.path("").canonicalize().unwrap();
        let folders = std::fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| entry.ok()?.path().join("cwd").read_link().ok());
        folders.filter(|cwd| *cwd == folder).count()
    }
}

#[test]
fn a_right_library_passes_whatever_it_prints_and_says_what_was_skipped() {
    for fault in ["none", "chatter", "closes-stdio"] {
        let report = Shell::with_direct(fault).check(0, "lib:direct.so", &[]);
        let skipped = report["skipped"].as_array().unwrap();
        assert!(
            skipped.contains(&"leak".into())
                && skipped.contains(&"placement".into())
                && !skipped.contains(&"overlap".into())
        );
    }
}

#[test]
fn a_crash_or_a_hang_is_a_shrunk_failure() {
    for (fault, check, evidence) in [
        ("segfault", "crash", "SIGSEGV"),
        ("abort", "crash", "the books are wrong"),
        ("exit", "crash", "exited with status 0"),
        ("loop", "hang", "made no progress"),
        ("driver-loop", "hang", ""),
    ] {
        let shell = Shell::with_direct(fault);
        let failure = shell.check(1, "lib:direct.so", &["--timeout", "2s", "--shrink-time", "10m"])
            ["failures"][0]
            .take();
        assert_eq!((&failure["check"], &failure["ops"]), (&check.into(), &2.into()), "{failure}");
        assert!(failure["evidence"].as_str().unwrap().contains(evidence), "{failure}");
        let replay = [
            "replay",
            failure["trace"].as_str().unwrap(),
            "--subject",
            "lib:direct.so",
            "--timeout",
            "1s",
        ];
        assert_eq!(shell.json(1, &replay)["failures"][0]["check"], check);
        assert_eq!(shell.processes(), 0);
    }
}

#[test]
fn in_process_a_crash_is_the_processs_own() {
    let shell = Shell::with_direct("segfault");
    shell.write("t", "alloc 1\nalloc 3MiB");
    let status = shell
        .command(&["replay", "t", "--subject", "lib:direct.so", "--in-process"])
        .status()
        .unwrap();
    assert_eq!(std::os::unix::process::ExitStatusExt::signal(&status), Some(11));
}

#[test]
fn no_worker_outlives_a_run_that_is_killed() {
    let shell = Shell::with_direct("loop");
    let mut run = shell
        .command(&["check", "lib:direct.so", "--timeout", "1h", "--jobs", "1"])
        .spawn()
        .unwrap();
    let wait_for =
        |done: &dyn Fn(usize) -> bool| {
            assert!((0..6000).any(|_| done(shell.processes())
                || (std::thread::sleep(Duration::from_millis(10)), false).1));
        };
    wait_for(&|count| count >= 3);
    run.kill().and_then(|()| run.wait()).unwrap();
    wait_for(&|count| count == 0);
}

#[test]
fn a_race_shows_only_from_several_threads() {
    let shell = Shell::with_direct("race");
    shell.check(0, "lib:direct.so", &[]);
    let report =
        shell.json(1, &["check", "lib:direct.so", "--threads", "4", "--shrink-time", "2s"]);
    assert_eq!(report["failures"][0]["check"], "overlap");
    Shell::new().check(0, "fast-locked", &["--threads", "3"]);
    Shell::new()
        .refuses(&["check", "fast", "--threads", "2"], "cannot be called from several threads");
}

#[test]
fn what_cannot_be_checked_is_refused_with_the_reason() {
    let shell = Shell::with_direct("unknown-call");
    shell.write("notes.so", "text");
    shell.refuses(&["check", "lib:direct.so"], "called cudaMallocManaged");
    shell.refuses(&["check", "lib:direct.so:take,give"], "exports no `take`");
    shell.refuses(&["check", "lib:notes.so"], "not a shared library");
    shell.refuses(&["check", "lib:missing.so"], "No such file");
    shell.refuses(&["check", "exec:no-such-program"], "not found");
    shell.refuses(&["check", "torch:."], "no CUDA build of PyTorch");
}

#[test]
fn a_program_is_checked_through_its_chatter() {
    let shell = Shell::new();
    let program = |reply: &str| {
        format!(
            "exec:read op; echo '{{\"reply\":\"ok\"}}'; while read op; do echo hello; {reply}; done"
        )
    };
    let serves_nothing = program(r#"echo '{"loss":1}'; echo '{"reply":"oom"}'"#);
    assert_eq!(shell.check(2, &serves_nothing, &[])["findings"][0]["check"], "unserved-request");
    let invented = shell.check(1, &program(r#"echo '{"reply":"ok","address":4096}'"#), &[]);
    assert_eq!(
        (&invented["failures"][0]["check"], &invented["failures"][0]["ops"]),
        (&"containment".into(), &1.into())
    );
    assert_eq!(Shell::new().check(1, &program("exit 3"), &[])["failures"][0]["check"], "crash");
    Shell::new()
        .refuses(&["check", &program(r#"echo '{"call":"mallok"}'"#)], "breaks the protocol");
}

#[test]
#[ignore = "needs Python"]
fn tools_the_python_example_passes() {
    let program = format!("exec:python3 '{}'", example("python-allocator/allocator.py"));
    assert!(
        !Shell::new().json(0, &["check", &program, "--seed", "1", "--cases", "40"])["skipped"]
            .as_array()
            .unwrap()
            .contains(&"leak".into())
    );
}

#[test]
#[ignore = "needs a C++ compiler"]
fn tools_the_cpp_example_passes_and_its_fault_is_caught() {
    let (shell, source) = (Shell::new(), example("cpp-allocator/allocator.cpp"));
    shell.compile("right.so", &[&source]);
    shell.compile("wrong.so", &[&source, "-DSHARE_ACROSS_STREAMS"]);
    let report = shell.json(0, &["check", "lib:right.so", "--seed", "1"]);
    assert!(
        report["reached"]["most_live"].as_u64() > Some(100_000)
            && report["reached"]["huge_blocks"].as_u64() > Some(0)
    );
    shell.check(0, "lib:right.so", &["--threads", "2"]);
    let failure = shell.check(1, "lib:wrong.so", &[])["failures"][0].take();
    assert_eq!((&failure["check"], &failure["ops"]), (&"stream-order".into(), &3.into()));
    assert_eq!(
        shell.json(1, &["gate", "lib:right.so", "lib:wrong.so", "--cases", "200"])["verdict"],
        "fail"
    );
}

#[test]
#[ignore = "needs a C++ compiler"]
fn tools_a_library_may_link_any_cuda_library_but_a_static_one() {
    let source = repository("cli/tests/subjects/linked.cpp");
    let stubs = "extern \"C\" { void cudaMalloc() {} void cudaFree() {} void cuMemAlloc_v2() {} void cuMemFree_v2() {} }";
    for (soname, define) in [
        ("libcudart.so.12", "-DRUNTIME"),
        ("libcudart.so.13", "-DRUNTIME"),
        ("libcuda.so.1", "-DDRIVER"),
    ] {
        let shell = Shell::new();
        shell.write("stubs.cpp", stubs);
        shell.write(
            "versions",
            if define == "-DDRIVER" {
                "{ global: *; };".into()
            } else {
                format!("{soname} {{ global: *; }};")
            },
        );
        shell.compile(
            "stubs.so",
            &["stubs.cpp", &format!("-Wl,-soname,{soname},--version-script=versions")],
        );
        shell.compile("linked.so", &[&source, define, "stubs.so", "-Wl,-z,now"]);
        assert!(
            shell.check(0, "lib:linked.so:take,give", &[])["reached"]["ooms"].as_u64() > Some(0)
        );

        shell.compile("static.so", &[&source, "stubs.cpp"]);
        shell.refuses(&["check", "lib:static.so:take,give"], "-cudart shared");
    }
}

#[test]
#[ignore = "needs a C++ compiler"]
fn tools_an_exception_with_no_cause_is_a_crash() {
    let shell = Shell::new();
    shell.compile("throws.so", &[&repository("cli/tests/subjects/linked.cpp"), "-DTHROWS"]);
    let failure = shell.check(1, "lib:throws.so:take,give", &[])["failures"][0].take();
    assert!(
        failure["ops"] == 1
            && failure["evidence"].as_str().unwrap().contains("exactly one mebibyte"),
        "{failure}"
    );
}

#[test]
fn a_gate_passes_the_change_that_mends_a_crash() {
    let (old, new) = (Shell::with_direct("segfault"), Shell::with_direct("none"));
    let old = format!("lib:{}", old.path("direct.so").display());
    let gate = ["gate", &old, "lib:direct.so", "--cases", "50", "--max-slowdown", "inf"];
    assert_eq!(new.json(0, &gate)["untimed"][0], "live-1k");
}
