//! Messages in each wording, and as logs mangle them. They were written for these tests.

use allocheck_lab::explain::Cause::{self, *};
use allocheck_lab::explain::{Evidence, Explanation, Figures};
use allocheck_lab::input::Input;
use allocheck_model::{Bytes, GIB, MIB};

fn explain(texts: &[&str]) -> Option<Explanation> {
    let (mut evidence, mut found) = (Evidence::default(), false);
    for text in texts {
        let input = Input::new(std::io::Cursor::new(text.to_string()));
        found |= evidence.read(input, None).unwrap().is_of_use;
    }
    found.then(|| Explanation::of(evidence, None).unwrap())
}

const FULL: &str = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.50 GiB. GPU 3 \
    has a total capacity of 40.00 GiB of which 256.00 MiB is free. Process 77 has 20.00 GiB memory \
    in use. Including non-PyTorch memory, this process has 19.75 GiB memory in use. 38.00 GiB \
    allowed; Of the allocated memory 18.01 GiB is allocated by PyTorch, with 12.50 MiB allocated \
    in private pools (e.g., CUDA Graphs), and 512 bytes is reserved by PyTorch but unallocated. If \
    reserved but unallocated memory is large try setting something.";

const FIGURES: Figures = Figures {
    requested: Some(Bytes(3 * GIB / 2)),
    capacity: Some(Bytes(40 * GIB)),
    free: Some(Bytes(256 * MIB)),
    allocated: Some(Bytes(19_338_090_250)),
    reserved: None,
    unallocated: Some(Bytes(512)),
    private_pools: Some(Bytes(25 * MIB / 2)),
    allowed: Some(Bytes(38 * GIB)),
    this_process: Some(Bytes(79 * GIB / 4)),
};

#[track_caller]
fn assert_reads_as_full(text: &str) {
    let explanation = explain(&[text]).unwrap_or_else(|| panic!("no message in {text}"));
    let message = explanation.message.unwrap();
    assert_eq!(explanation.figures, FIGURES, "{text}");
    assert_eq!((message.gpu, message.processes.len()), (Some(3), 1), "{text}");
    assert_eq!(explanation.verdict.cause, OtherProcess, "{text}");
}

#[test]
fn a_message_may_be_cut_into_lines_of_any_width_behind_any_prefix() {
    let prefixes: [fn(usize) -> String; 7] = [
        |_| String::new(),
        |_| "[rank12]: ".into(),
        |line| format!("2031-05-06T07:08:{:02}.5Z ", line + 8),
        |line| format!("ERROR 05-06 07:08:09 [core.py:{}] ", line + 98),
        |_| "\x1b[36m(Worker pid=41, ip=10.0.0.2)\x1b[0m ".into(),
        |_| "trainer-1  | 3: ".into(),
        |_| "E       ".into(),
    ];
    let filler = "a line of the log\n".repeat(1000);
    for (index, prefix) in prefixes.iter().enumerate() {
        for width in (30 + index..130).step_by(prefixes.len()) {
            let lines = FULL.as_bytes().chunks(width).map(|line| str::from_utf8(line).unwrap());
            let lines = lines.enumerate().map(|(n, line)| format!("{}{line}\r\n", prefix(n)));
            let above = if index == 0 { filler.as_str() } else { "" };
            assert_reads_as_full(&(above.to_owned() + &lines.collect::<String>()));
        }
    }
}

#[test]
fn colours_boxes_and_escapes_change_nothing() {
    let colour = |word: &str| format!("\x1b[1;36m{word}\x1b[0m");
    let coloured = FULL.split(' ').map(colour).collect::<Vec<_>>().join(" ");
    let wrapped = coloured.replace(' ', "\n");
    let json = |text: &str| serde_json::json!({ "level": "error", "text": text }).to_string();
    for text in [
        json(&wrapped),
        json(&json(&wrapped)),
        serde_json::to_string_pretty(&wrapped.split_inclusive('\n').collect::<Vec<_>>()).unwrap(),
        format!("{wrapped:?}").replace("\\u{1b}", "\\x1b"),
        coloured.replace('\x1b', "#033"),
        coloured.replace('\x1b', ""),
        FULL.replace(" of ", " │\n│ of "),
        FULL.replace(" GiB", "&nbsp;GiB").replace(". ", ".<br>"),
        FULL.replace(" GiB", "\u{a0}GiB"),
        FULL.replace("18.01", "18,01"),
        FULL.to_uppercase(),
        format!("\u{feff} 12%|█▏ | 3/25 [00:01<00:09]\r{FULL}"),
        coloured,
        wrapped,
    ] {
        assert_reads_as_full(&text);
    }
}

#[test]
fn of_several_messages_the_last_whole_one_is_explained() {
    let earlier = FULL.replace("1.50 GiB", "90.00 GiB");
    let log = format!(
        "{earlier}\n{earlier}{FULL}\nFAILED - {}...\nRuntimeError: CUDA error: out of memory\n",
        &earlier[..130]
    );
    assert_reads_as_full(&log);
    assert_reads_as_full(&format!("pid, used_memory\nloading, please wait\n{log}"));
    assert_reads_as_full(&(log + &"the worker is out of memory\n".repeat(5000)));
}

/// The rest of a message on a GPU of 24 GiB, and the causes that it should get.
#[test]
fn holders_are_weighed_against_the_shortfall() {
    let new = |request, free, processes, allocated, unallocated| {
        format!(
            "{request}. GPU 0 has a total capacity of 24.00 GiB of which {free} is free. \
             {processes} Of the allocated memory {allocated} is allocated by PyTorch, and \
             {unallocated} is reserved by PyTorch but unallocated."
        )
    };
    let old = |request, allocated, free, last| {
        format!(
            "{request} (GPU 0; 24.00 GiB total capacity; {allocated} already allocated; {free} free; {last})"
        )
    };
    let own = "Including non-PyTorch memory, this process has 9.00 GiB memory in use.";
    let unknown =
        "Including non-PyTorch memory, this process has 17179869184.00 GiB memory in use.";
    let one = "Process 5 has 23.90 GiB memory in use.";
    let two = "Process 5 has 14.90 GiB memory in use. Process 6 has 9.00 GiB memory in use.";
    let neighbour = "Process 5 has 14.90 GiB memory in use.";
    let table: [(String, &[Cause]); 15] = [
        (new("20.00 MiB", "4.00 MiB", "", "23.30 GiB", "90.00 MiB"), &[CardFull, Fragmentation]),
        (new("2.00 GiB", "100.00 MiB", one, "18.00 GiB", "5.40 GiB"), &[Fragmentation]),
        (new("9.00 GiB", "100.00 MiB", one, "18.00 GiB", "5.40 GiB"), &[CardFull, Fragmentation]),
        (new("1.00 GiB", "100.00 MiB", one, "23.40 GiB", "0 bytes"), &[CardFull]),
        (new("1.00 GiB", "100.00 MiB", unknown, "23.40 GiB", "0 bytes"), &[CardFull]),
        (new("1.00 GiB", "100.00 MiB", one, "16.00 GiB", "0 bytes"), &[NonTorchMemory]),
        (
            new("1.00 GiB", "100.00 MiB", one, "2.00 GiB", "0 bytes"),
            &[NonTorchMemory, OtherProcess],
        ),
        (new("1.00 GiB", "100.00 MiB", own, "8.50 GiB", "0 bytes"), &[OtherProcess]),
        (new("1.00 GiB", "100.00 MiB", two, "8.50 GiB", "0 bytes"), &[OtherProcess]),
        (new("1.00 GiB", "100.00 MiB", neighbour, "8.50 GiB", "0 bytes"), &[OtherProcess]),
        (new("1.00 GiB", "15.00 GiB", own, "8.50 GiB", "0 bytes"), &[Undetermined, Limit]),
        (old("1.00 GiB", "4.00 GiB", "0 bytes", "9.00 MiB cached"), &[Undetermined, OtherProcess]),
        (
            old(
                "3.00 GiB",
                "4.00 GiB",
                "19.00 GiB",
                "6.00 GiB allowed; 4.00 GiB reserved in total",
            ),
            &[Limit],
        ),
        (
            "20 MiB (device 40 MiB; 40 MiB reserved; 16 MiB is reserved but unallocated;".into(),
            &[Fragmentation],
        ),
        ("20.00 MiB. GPU ".into(), &[Undetermined]),
    ];
    for (rest, expected) in table {
        let text = format!("CUDA out of memory. Tried to allocate {rest}");
        let causes: Vec<_> = explain(&[&text]).unwrap().verdict.causes().collect();
        assert!(causes.starts_with(expected), "{causes:?}: {text}");
    }
}

const ASYNC: &str = "Allocation on device 0 would exceed allowed memory. (out of memory)
Currently allocated     : 3.00 GiB
Requested               : 512.00 MiB
Device limit            : 16.00 GiB
Free (according to CUDA): 0 bytes
PyTorch limit (set by user-supplied memory fraction)
                        : 17179869184.00 GiB";

/// The job's device 0 is GPU 1 here.
const BOXED: &str = "\
+-----------------------------------------------------------------------------------------+
| NVIDIA-SMI 580.65.06              Driver Version: 580.65.06      CUDA Version: 13.0     |
|-----------------------------------------+------------------------+----------------------+
| GPU  Name                 Persistence-M | Bus-Id          Disp.A | Volatile Uncorr. ECC |
| Fan  Temp   Perf          Pwr:Usage/Cap |           Memory-Usage | GPU-Util  Compute M. |
|=========================================+========================+======================|
|   0  Tesla T4                       On  |   00000000:19:00.0 Off |                    0 |
| N/A   31C    P0             30W /   70W |    9004MiB /  16800MiB |      0%      Default |
|                                         |                        |                  N/A |
|   1  Tesla T4                       On  |   00000000:3B:00.0 Off |                    0 |
| 30%   64C    P2              N/A /  N/A |   16384MiB /  16800MiB |    100%      Default |
+-----------------------------------------------------------------------------------------+
| MIG devices:                                                                            |
|  2    3   0   0  |           16384MiB / 16384MiB    | 28      0 |  2   0    1    0    0 |
+-----------------------------------------------------------------------------------------+
| Processes:                                                                              |
|  GPU   GI   CI              PID   Type   Process name                        GPU Memory |
|=========================================================================================|
|    0   N/A  N/A              10      C   python3                                9000MiB |
|    1   N/A  N/A               7      G   /usr/lib/xorg/Xorg                       N/A   |
|    1   N/A  N/A               8      C   python3                                3500MiB |
|    1   N/A  N/A               9      C   python3 serve.py 2                    12880MiB |
+-----------------------------------------------------------------------------------------+
";

#[test]
fn the_boxed_table_gives_the_card_that_fits_the_message() {
    let filler = "step\n".repeat(10_000);
    let earlier = BOXED.replace("12880MiB", "100MiB");
    let log = [&filler, &earlier, BOXED, &filler, ASYNC].concat();
    let Explanation { account, notes, .. } = explain(&[&log]).unwrap();
    let sizes = [account.driver_reserve, account.other_processes];
    assert_eq!(sizes, [416, 12884].map(|size| Some(Bytes::mib(size))));
    assert!(notes.concat().contains("nvidia-smi's GPU 1"), "{notes:?}");
    assert_eq!(explain(&[BOXED]).unwrap().account.free, Some(Bytes::mib(16800 - 9004)));
}

#[test]
fn a_row_that_is_cut_anywhere_gives_no_wrong_size() {
    let (whole, last) = ("pid, name, used_memory [MiB]\n8, a, 3500 MiB\n", "9, b, 12880 MiB");
    for length in 2..last.len() {
        let mut evidence = Evidence::default();
        let csv = std::io::Cursor::new([whole, &last[..length]].concat());
        let notes = evidence.read(Input::new(csv), None).unwrap().notes;
        assert!(notes.concat().contains("cut short"), "{length}");
        let account = Explanation::of(evidence, None).unwrap().account;
        assert_eq!(account.unattributed, Some(Bytes::mib(3500)), "{length}");
    }
}

#[test]
fn nvidia_smi_decides_what_a_message_cannot() {
    let alone = explain(&[ASYNC]).unwrap();
    assert_eq!((alone.verdict.cause, alone.figures.allowed), (Undetermined, None));
    assert!(alone.next_command.unwrap().contains("--query-compute-apps"));
    for csv in [
        "pid, process_name, used_gpu_memory [MiB]\n8, a, 3500 MiB\n9, b, 12880 MiB\n",
        "pid, process_name, used_gpu_memory [MiB]\n8, a, 3500 MiB\n9, ray::W(a, b), 12880 MiB\n",
        BOXED,
        "| 0 8 C python 3500MiB |\n| 0 9 C+G ...a b.exe 12880MiB |",
        "$ nvidia-smi\r\nUsed_GPU_Memory [MiB];PID\r\n\r\n12880;9\r\n3500;8\r\n[N/A];10\r\nbye",
    ] {
        let account = explain(&[csv, ASYNC]).unwrap().account;
        assert_eq!((account.own_pid, account.others[0].pid), (Some(8), Some(9)));
        assert_eq!(explain(&[&format!("{ASYNC}\n{csv}")]).unwrap().verdict.cause, OtherProcess);
    }
    let two_cards = "pid, used_memory\n8, 3500 MiB\n9, 12880 MiB\n10, 9000 MiB\n";
    assert_eq!(explain(&[ASYNC, two_cards]).unwrap().verdict.cause, Undetermined);
}

#[test]
fn statistics_are_read_flat_nested_or_as_python_prints_them() {
    for text in [
        r#"{"allocated_bytes.all.current": 600, "reserved_bytes.all.current": 2048, "num_ooms": 1}"#,
        "OrderedDict([('allocated_bytes.all.current', 600), ('num_ooms', 1), ('reserved_bytes.all.current', 2048)])",
        r#"{"num_ooms": 1, "allocated_bytes": {"all": {"peak": 900, "current": 600}}, "reserved_bytes": {"all": {"current": 2048}}}"#,
    ] {
        let Explanation { account, failed, verdict, .. } = explain(&[text]).unwrap();
        assert_eq!((account.tensors, account.holes), (Some(Bytes(600)), Some(Bytes(1448))));
        assert_eq!((failed, verdict.cause), (true, Undetermined));
    }
}

#[test]
fn only_a_gpus_failure_counts() {
    for text in [
        "",
        "free memory is low\nepoch 1\nepoch 2\n",
        "Out of memory: Killed process 12 (python)",
        "DefaultCPUAllocator: not enough memory: you tried to allocate 4096 bytes.",
        "tip: if CUDA runs out of memory, lower the batch size",
    ] {
        assert!(explain(&[text]).is_none(), "{text}");
    }
    for text in ["RuntimeError: CUDA error: out of memory", "OutOfMemoryError: CUDA out of memory."]
    {
        let explanation = explain(&[text]).unwrap();
        assert_eq!((explanation.failed, explanation.verdict.cause), (true, Undetermined));
    }
}
