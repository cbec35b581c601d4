//! Opens a file of any format: compressed or not, and as text whatever its byte-order mark.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use lzma_rust2::XzReader;

/// The longest line of a text file, in bytes.
pub const LONGEST_LINE: u64 = 64 << 20;

/// A stream of bytes.
pub type Input = Box<dyn BufRead + Send>;

fn buffered(reader: impl Read + Send + 'static) -> Input {
    Box::new(BufReader::with_capacity(1 << 16, reader))
}

/// The contents of a file, or of standard input for `-`, with gzip or xz undone.
pub fn open(path: &Path) -> io::Result<Input> {
    let input = if path == "-" { buffered(io::stdin()) } else { buffered(File::open(path)?) };
    let (start, input) = peek(input)?;
    Ok(match start[..] {
        [0x1f, 0x8b, ..] => buffered(MultiGzDecoder::new(input)),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => buffered(XzReader::new(input, true)),
        _ => input,
    })
}

/// The first few KiB of a stream, to tell its format by, and the whole stream again.
pub fn peek(mut input: Input) -> io::Result<(Vec<u8>, Input)> {
    let mut start = Vec::new();
    input.by_ref().take(4096).read_to_end(&mut start)?;
    Ok((start.clone(), Box::new(io::Cursor::new(start).chain(input))))
}

/// The same bytes as UTF-8 with no byte-order mark.
pub fn as_text(input: Input) -> Input {
    buffered(DecodeReaderBytesBuilder::new().strip_bom(true).utf8_passthru(true).build(input))
}

/// Hands each line to `each`, with its number from 1.
pub fn for_each_line<E: From<io::Error>>(
    text: &mut dyn BufRead,
    mut each: impl FnMut(u32, &str) -> Result<(), E>,
) -> Result<(), E> {
    let mut line = Vec::new();
    for number in 1..=u32::MAX {
        line.clear();
        match text.take(LONGEST_LINE).read_until(b'\n', &mut line)? as u64 {
            0 => return Ok(()),
            LONGEST_LINE => {
                let cause = format!("line {number} is longer than {} MiB", LONGEST_LINE >> 20);
                return Err(io::Error::other(cause).into());
            }
            _ => each(number, &String::from_utf8_lossy(&line))?,
        }
    }
    Err(io::Error::other("it has more than 2^32 lines").into())
}
