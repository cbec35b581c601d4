//! Other tools' files, as people save them and as they break.

use allocheck_lab::formats::compressed_as;
use allocheck_lab::pickle::Writer;
use serde_json::{Value, json};

use crate::recording;
use crate::shell::Shell;

fn replay(contents: impl AsRef<[u8]>, options: &[&str]) -> Value {
    let shell = Shell::new();
    shell.write("t", contents);
    shell.json(0, &[&["replay", "t"], options].concat())
}

#[test]
fn lifetimes_read_the_same_however_they_were_saved() {
    for table in [
        "id,lower,upper,size\na,0,3,4\nb,3,9,40\nc,0,9,400",
        "id,lower,upper,size\ra,0,3,4\rb,3,9,40\rc,0,9,400\r",
        "\u{feff}Buffers\r\n\r\nSize; ID ;Upper;Lower\r\n4;a;3;0\r\n;;;\r\n40,0;b;9;3\r\n400;\"c;\";9;0\r\n",
        "# inclusive ends\nbuffer\tbegin\tend\tsize\na\t0\t2\t4\nb\t3\t8\t40.0\n# more\nc\t0\t8\t400\n",
    ] {
        let replay = replay(table, &[]);
        assert_eq!([&replay["ops"], &replay["peak"]["requested"]], [6, 440], "{table}");
    }
    assert_eq!(replay("id,lower,end,size\na,0,3,4\nb,3,9,40", &[])["peak"]["requested"], 44);
}

#[test]
fn an_rmm_log_pairs_its_pointers() {
    let log = "Thread,Time,Action,Pointer,Size,Stream
1,09:15:02.000417,allocate,0x7f3a40000000,1000,0
1,09:15:02:000418,free,0x7f3a40000000,1000,0x55aa
1,09:15:02.000419,allocate,0x7f3a40000000,3000,0x55aa
2,09:15:02.000420,allocate failure,(nil),50000,0
2,09:15:02.000421,free,0x7f3b00000000,200,0
2,09:15:02.000422,free,(nil),0,0
";
    let replay = replay(log, &["--policy", "rmm"]);
    assert_eq!([&replay["peak"]["requested"], &replay["final"]["requested"]], [53_200, 3000]);
    assert_eq!(replay["inferred"].as_array().unwrap().len(), 2);
}

#[test]
fn a_profile_that_starts_warm_is_approximate() {
    let event = |time: u32, gpu: u32, address: u64, bytes: i64, allocated: u64| {
        let args = json!({"Device Type": 1, "Device Id": gpu, "Addr": address, "Bytes": bytes,
            "Total Allocated": allocated, "Total Reserved": 4 << 20});
        json!({"name": "[memory]", "ts": time, "args": args})
    };
    let events = [
        event(2, 1, 1 << 21, -512, 5120),
        event(1, 1, 1 << 22, 1024, 5632),
        event(1, 0, 1 << 21, 512, 512),
    ];
    let profile = json!({"traceEvents": events}).to_string();
    let busiest = replay(&profile, &[]);
    assert_eq!(busiest["verdict"], "approximate");
    assert_eq!([&busiest["peak"]["allocated"], &busiest["final"]["allocated"]], [5632, 5120]);
    assert_eq!(replay(&profile, &["--gpu", "0"])["peak"]["allocated"], 512);
}

/// A snapshot in the layout of PyTorch 2.0, in which gpu `n` has made `n` requests in one segment.
fn early_snapshot() -> Vec<u8> {
    const BASE: u64 = 0x7f00_0000_0000;
    let entry = |out: &mut Writer, action, address: u64, size: u32| {
        out.dict(|out| {
            _ = out
                .text("action")
                .text(action)
                .text("addr")
                .number(address)
                .text("size")
                .number(size)
        });
    };
    let segment = |out: &mut Writer, gpu: u32| {
        out.text("device")
            .number(gpu)
            .text("address")
            .number(BASE)
            .text("total_size")
            .number(2 << 20);
        out.text("segment_type").text("small").text("blocks").list(|out| {
            let live = (0..gpu).map(|_| (512, "active_allocated"));
            for (size, state) in live.chain([((2 << 20) - 512 * gpu, "inactive")]) {
                out.dict(|out| _ = out.text("size").number(size).text("state").text(state));
            }
        });
    };
    Writer::pickle(|out| {
        out.dict(|out| {
            out.text("segments")
                .list(|out| (1..3).for_each(|gpu| _ = out.dict(|out| segment(out, gpu))));
            out.text("device_traces").list(|out| {
                out.list(|_| {});
                for offsets in [&[0][..], &[0, 512]] {
                    out.list(|out| {
                        entry(out, "segment_alloc", BASE, 2 << 20);
                        entry(out, "snapshot", 0, 0);
                        offsets.iter().for_each(|offset| entry(out, "alloc", BASE + offset, 100));
                    });
                }
            });
        });
    })
}

#[test]
fn a_snapshot_of_several_devices_gives_the_busiest() {
    let (busiest, other) =
        (replay(early_snapshot(), &[]), replay(early_snapshot(), &["--gpu", "1"]));
    assert_eq!([&busiest["recorded"]["matched"], &other["recorded"]["matched"]], [2, 1]);
    assert_eq!(busiest["notes"][0], "this is gpu 2 of gpu 1, 2; --gpu picks another");
    let shell = Shell::new();
    shell.write("t", early_snapshot());
    shell.refuses(&["replay", "t", "--gpu", "0"], "nothing of gpu 0, only of gpu 1, 2");
}

#[test]
fn a_cold_snapshot_with_a_wrong_segment_fails() {
    let mut snapshot = early_snapshot();
    let segment = |bytes: &[u8]| bytes == (2u32 << 20).to_le_bytes();
    let last = snapshot.windows(4).rposition(segment).unwrap();
    snapshot[last + 2] = 0x40;
    let shell = Shell::new();
    shell.write("t", snapshot);
    assert_eq!(shell.json(1, &["replay", "t"])["verdict"], "fail");
}

#[test]
fn a_broken_file_is_refused_with_its_cause() {
    let shell = Shell::new();
    let packed = std::fs::read(recording("gpt2-fixed.default.pickle.xz")).unwrap();
    let deep = [&b"\x80\x04"[..], &b"](".repeat(1000)].concat();
    let line = [&vec![b' '; 1 << 20][..], b"\n"].concat();
    let bomb = compressed_as("t.gz".as_ref(), line).unwrap().repeat(1000);
    for (contents, cause) in [
        (&b"\x80\x04cos\nsystem\n(S'touch ran'\ntR."[..], "nothing was run"),
        (b"\x80\x04\x8c\x02os\x8c\x06system\x93.", "nothing was run"),
        (b"\x80\x04}.", "no `segments`"),
        (b"\x80\x04}\x8c\x08segments]s.", "_record_memory_history"),
        (b"\x80\x04]\x94h\x00K\x01a.", "changes a finished object"),
        (b"\x80\x04\x8d\xff\xff\xff\xff\xff\xff\xff\x7f", "longer than 64 MiB"),
        (b"\x80\x04Nr\xff\xff\xff\x7f.", "corrupt"),
        (&early_snapshot()[..200], "cut short"),
        (&packed[..packed.len() - 40], "t: "),
        (&deep, "nested over 256 deep"),
        (&bomb, "unpacks to over 500 times"),
        (b"id,lower,upper,size\na,0,3,\"1,024\"", "line 2: `size` must be a whole number"),
        (b"Title\nid,lower,upper,size\n\na,5,3,1", "line 4: `upper` must be no earlier"),
        (b"id,lower,upper,size\na,0,3,1,024", "line 2: the row has more cells"),
        (b"id,lower,upper,size\na,0,3,1\nTotal,0,3,1", "line 3: this looks like a row of totals"),
        (b"id,lower,size\na,0,3", "needs the columns lower, upper and size"),
        (b"Action,Pointer,Size\nrealloc,0x1,1", "line 2: `action` must be"),
        (b"{\"traceEvents\": []}", "profile_memory=True"),
        (
            b"[{\"name\": \"[memory]\", \"args\": {\"Device Type\": 1, \"Bytes\": 512}}]",
            "lack addresses",
        ),
        (b"{\n\"conf\": \"\"}", "neither a recording nor a profiler trace"),
    ] {
        shell.write("t", contents);
        shell.refuses(&["replay", "t"], cause);
    }
    assert!(!shell.path("ran").exists());
}
