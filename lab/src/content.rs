//! Tells a pickle from a text, and names the formats that are known but not read.

use crate::error::ReadError;
use crate::input::Input;
use crate::pickle;

/// How the files begin that must be unpacked first.
const PACKED: [(&[u8], &str); 5] = [
    (b"PK\x03\x04", "a zip archive"),
    (b"7z\xbc\xaf\x27\x1c", "a 7z archive"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd"),
    (b"\x04\x22\x4d\x18", "compressed with lz4"),
    (b"BZh", "compressed with bzip2"),
];

/// What a stream holds.
pub enum Content {
    Pickle(Input),
    /// UTF-8 with line feeds, and its first few KiB.
    Text {
        start: String,
        text: Input,
    },
}

impl Content {
    pub fn of(input: Input) -> Result<Content, ReadError> {
        let refused = |cause: &str| Err(ReadError::Content(cause.to_owned()));
        let (start, input) = input.peek()?;
        if pickle::is_pickle(&start) {
            return Ok(Content::Pickle(input));
        }
        if pickle::is_early_pickle(&start) {
            return refused(
                "it is a pickle of protocol 0 or 1; save it again with protocol 2 or later",
            );
        }
        if let Some((_, what)) = PACKED.iter().find(|(magic, _)| start.starts_with(magic)) {
            return refused(&format!("it is {what}; unpack it first"));
        }
        let (start, text) = input.into_text()?.peek()?;
        let start = String::from_utf8_lossy(&start).into_owned();
        if is_snapshot_as_json(&start) {
            return refused(
                "it is a memory snapshot saved as JSON; only the pickle that \
                 torch.cuda.memory._dump_snapshot() writes is read",
            );
        }
        Ok(Content::Text { start, text })
    }
}

fn is_snapshot_as_json(start: &str) -> bool {
    let start: String = start.split_whitespace().collect();
    let opens = |opening: &str| start.starts_with(opening);
    let has_segment = start.contains("\"total_size\":") && start.contains("\"segment_type\":");
    (opens("{\"") || opens("[{\"")) && (has_segment || start.contains("\"device_traces\":["))
}
