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

fn gzip(contents: &[u8]) -> Vec<u8> {
    compressed_as("t.gz".as_ref(), contents.to_vec()).unwrap()
}

#[test]
fn lifetimes_read_the_same_however_they_were_saved() {
    for table in [
        "id,lower,upper,size\na,0,3,4\nb,3,9,40\nc,0,9,400",
        "id,lower,upper,size\ra,0,3,4\rb,3,9,40\rc,0,9,400\r",
        "\u{feff}Buffers\r\n\r\nSize; ID ;Upper;Lower\r\n4;a;3;0\r\n;;;\r\n40,0;b;9;3\r\n400;\"c;\";9;0\r\n",
        "id,lower,upper,size\n#1,0,3,4\n# a, comment, with, commas\n#2,3,9,40\nc,0,9,400",
        "lower,upper,size,note\n0,3,4,\"two\nlines\"\n3,9,40,\n0,9,400,5\" disk",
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
fn a_profile_that_starts_warm_is_approximate_if_its_peak_holds() {
    let event = |time: u32, gpu: u32, address: u64, bytes: i64, allocated: u64| {
        let args = json!({"Device Type": 1, "Device Id": gpu, "Addr": address, "Bytes": bytes,
            "Total Allocated": allocated, "Total Reserved": 2 << 20});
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

    let shell = Shell::new();
    shell.write("t", profile.replace(r#"Reserved":2097152"#, r#"Reserved":4194304"#));
    shell.doubts(&["replay", "t"], "2.00 MiB where 4.00 MiB was recorded");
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
    for (contents, cause) in [
        (&b"\x80\x04cos\nsystem\n(S'touch ran'\ntR."[..], "nothing was run"),
        (b"\x80\x04\x8c\x02os\x8c\x06system\x93.", "nothing was run"),
        (b"\x80\x04}.", "no `segments`"),
        (b"\x80\x04}\x8c\x08segments]s.", "_record_memory_history"),
        (b"\x80\x04]\x94h\x00K\x01a.", "changes a finished object"),
        (b"\x80\x04\x8d\xff\xff\xff\xff\xff\xff\xff\x7f", "longer than 64 MiB"),
        (b"\x80\x04Nr\xff\xff\xff\x7f.", "corrupt"),
        (&early_snapshot()[..200], "cut short"),
        (&packed[..packed.len() - 40], "t: the xz data is cut short"),
        (&packed[..100], "t: the xz data is cut short"),
        (&[&packed[..100], &[0xff; 100], &packed[200..]].concat(), "t: the xz data is corrupt"),
        (&gzip(b"alloc 1\nalloc 22")[..20], "t: the gzip data is cut short"),
        (&[&gzip(b"alloc 1")[..10], &[0xff; 20]].concat(), "t: the gzip data is corrupt"),
        (b"RuntimeError: CUDA out of memory.", "`allocheck explain` reads it"),
        (b"[rank0]: Traceback (most recent call last):", "`allocheck explain` reads it"),
        (b"# out of memory\nalloc 1\nalloc 2\naloc 3", "line 4: unknown keyword"),
        (b"lower,upper,size,id\n0,3,4,\"a\n1,4,8,b\n", "line 2: a quote is opened"),
        (b"lower,upper,size,id\n\n0,3,4,a\n1,4,8,\"b", "line 4: a quote is opened"),
        (b"lower,upper,size,id\n0,3,4,\"\n1,4,8,b\"\n2,4,8,c", "line 2: a quote is opened"),
        (b"lower,upper,size\n# a,\"b\n0,3,4\n", "line 2: a quote is opened"),
        (&deep, "nested over 256 deep"),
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

#[test]
fn a_format_that_is_not_read_is_named() {
    let shell = Shell::new();
    for (contents, cause) in [
        (&b"PK\x03\x04"[..], "a zip archive; unpack it first"),
        (b"\x28\xb5\x2f\xfd\x04\x00", "compressed with zstd; unpack it first"),
        (b"BZh91AY&SY", "compressed with bzip2; unpack it first"),
        (b"(dp0\nVsegments\np1\n(lp2\ns.", "protocol 0 or 1"),
        (b"}q\x00X\x08\x00\x00\x00segmentsq\x01]q\x02s.", "protocol 0 or 1"),
        (b"{\n \"segments\": [], \"device_traces\": []}", "snapshot saved as JSON"),
        (b"[{\"total_size\": 512, \"segment_type\": \"small\"}]", "snapshot saved as JSON"),
    ] {
        shell.write("t", contents);
        ["replay", "explain"].iter().for_each(|command| shell.refuses(&[command, "t"], cause));
    }
}

#[test]
fn a_small_file_cannot_ask_for_much_memory() {
    let shell = Shell::new();
    let long_line = [&[b' '; 1 << 16][..], b"\n"].concat();
    let entry = b"\x80\x04}(\x8c\x08segments]\x8c\x0ddevice_traces]](}\x94(\x8c\x06action\x8c\x03oom\x8c\x04sizeK\x01u";
    for (head, unit, mibs, tail, cause) in [
        (&b""[..], &long_line[..], 1000, &b""[..], "over 500 times its size"),
        (b"", b"alloc 1\n", 200, b"", "over 8 lines for each of its bytes"),
        (b"lower,upper,size\n", b"0,1,1\n", 60, b"", "over 8 lines for each of its bytes"),
        (b"lower,upper,size\n", b",", 60, b"", "line 2: the row is longer than 1 MiB"),
        (b"\x80\x04", b"]", 60, b"", "over 32 objects for each of its bytes"),
        (b"\x80\x04N", b"\x94", 60, b"", "over 32 objects for each of its bytes"),
        (b"\x80\x04]", b"Na", 60, b"", "over 32 objects for each of its bytes"),
        (entry, b"h\x00", 6, b"eau.", "over 8 entries for each of its bytes"),
    ] {
        let mib = gzip(&unit.repeat((1 << 20) / unit.len()));
        shell.write("t", [gzip(head), mib.repeat(mibs), gzip(tail)].concat());
        shell.refuses(&["replay", "t"], cause);
    }
}
