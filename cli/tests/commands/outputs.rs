//! What no command may do to a file that is there.

use std::fs::{self, File};

use crate::shell::Shell;

const TRACE: &str = "a = alloc 1MiB\nfree a\n";

fn with_traces() -> Shell {
    let shell = Shell::new();
    ["a.trace", "b.trace"].into_iter().for_each(|name| shell.write(name, TRACE));
    shell
}

#[test]
fn a_report_never_replaces_a_trace_or_another_report() {
    let shell = with_traces();
    shell.refuses(&["compare", "--csv", "a.trace", "b.trace"], "a.trace is a trace");
    shell.refuses(&["explain", "--html", "a.trace", "b.trace"], "a.trace is a trace");
    shell.refuses(&["compare", "a.trace", "--csv", "r", "--html", "./r"], "both named");
    assert_eq!(fs::read_to_string(shell.path("a.trace")).unwrap(), TRACE);
}

#[test]
fn the_file_on_standard_input_is_an_input() {
    let shell = with_traces();
    let mut convert = shell.command(&["convert", "-", "a.trace", "--policy", "bfc"]);
    let output = convert.stdin(File::open(shell.path("a.trace")).unwrap()).output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert_eq!(fs::read_to_string(shell.path("a.trace")).unwrap(), TRACE);
}

#[test]
fn a_library_and_a_saved_failure_are_inputs() {
    let shell = with_traces();
    shell.refuses(&["check", "lib:a.trace", "--record", "a.trace"], "is an input");
    shell.refuses(&["check", "--out", ".", "--record", "b.trace"], "is an input");
}

#[cfg(target_os = "linux")]
#[test]
fn a_link_is_written_through_and_a_file_keeps_its_permissions() {
    use std::os::unix::fs::{PermissionsExt, symlink};

    let shell = with_traces();
    fs::set_permissions(shell.path("b.trace"), fs::Permissions::from_mode(0o600)).unwrap();
    symlink("b.trace", shell.path("link.trace")).unwrap();
    shell.json(0, &["convert", "a.trace", "link.trace", "--policy", "bfc"]);
    assert!(fs::read_to_string(shell.path("b.trace")).unwrap().contains("policy bfc"));
    assert_eq!(shell.path("b.trace").metadata().unwrap().permissions().mode() & 0o777, 0o600);

    symlink("/proc/self/fd/1", shell.path("pipe.trace")).unwrap();
    assert!(shell.run(&["convert", "a.trace", "pipe.trace"]).stdout.contains("a = alloc 1MiB"));
    assert!(shell.path("pipe.trace").is_symlink());
}

#[cfg(target_os = "linux")]
#[test]
fn a_log_that_standard_output_is_appended_to_keeps_its_start() {
    let shell = with_traces();
    shell.write("log", "earlier\n");
    std::os::unix::fs::symlink("/proc/self/fd/1", shell.path("out.trace")).unwrap();
    let log = File::options().append(true).open(shell.path("log")).unwrap();
    let mut convert = shell.command(&["convert", "a.trace", "out.trace"]);
    assert!(convert.stdout(log).status().unwrap().success());
    let log = fs::read_to_string(shell.path("log")).unwrap();
    assert!(log.starts_with("earlier\n") && log.contains("a = alloc 1MiB"), "{log}");
}
