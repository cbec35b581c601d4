//! Opens a file of any format: compressed or not, and as text whatever its byte-order mark.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use lzma_rust2::XzReader;

/// The longest line of a text file, in bytes.
pub const LONGEST_LINE: u64 = 64 << 20;

/// How many times its own size a compressed file may hold. Real ones hold 10 to 100 times.
pub const GREATEST_RATIO: u64 = 500;

/// What any compressed file may hold on top of that.
const ANY_RATIO_UP_TO: u64 = 64 << 20;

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
        [0x1f, 0x8b, ..] => unpacked(input, MultiGzDecoder::new),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => unpacked(input, |xz| XzReader::new(xz, true)),
        _ => input,
    })
}

/// A stream that shows each read to a function, which may change it or stop the stream.
struct Watched<R, F>(R, F);

impl<R: Read, F: FnMut(&mut [u8]) -> io::Result<()>> Read for Watched<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1(&mut buffer[..count]).map(|()| count)
    }
}

fn unpacked<R: Read + Send + 'static>(packed: Input, decoder: impl FnOnce(Input) -> R) -> Input {
    let allowed = Arc::new(AtomicU64::new(ANY_RATIO_UP_TO));
    let (allowance, mut total) = (Arc::clone(&allowed), 0);
    let packed = Watched(packed, move |bytes: &mut [u8]| {
        allowance.fetch_add(bytes.len() as u64 * GREATEST_RATIO, Relaxed);
        Ok(())
    });
    buffered(Watched(decoder(buffered(packed)), move |bytes: &mut [u8]| {
        total += bytes.len() as u64;
        match total <= allowed.load(Relaxed) {
            true => Ok(()),
            false => Err(io::Error::other(format!(
                "it unpacks to over {GREATEST_RATIO} times its size; if it is sound, unpack it first"
            ))),
        }
    }))
}

/// The first few KiB of a stream, to tell its format by, and the whole stream again.
pub fn peek(mut input: Input) -> io::Result<(Vec<u8>, Input)> {
    let mut start = Vec::new();
    input.by_ref().take(1 << 14).read_to_end(&mut start)?;
    Ok((start.clone(), Box::new(io::Cursor::new(start).chain(input))))
}

/// The same bytes as UTF-8 with no byte-order mark.
pub fn as_text(input: Input) -> Input {
    buffered(DecodeReaderBytesBuilder::new().strip_bom(true).utf8_passthru(true).build(input))
}

/// The same text with line feeds, if its lines end in bare carriage returns, as a Mac's spreadsheet saves them.
pub fn with_line_feeds(text: Input) -> io::Result<Input> {
    let (start, text) = peek(text)?;
    if start.contains(&b'\n') || !start.contains(&b'\r') {
        return Ok(text);
    }
    Ok(buffered(Watched(text, |bytes: &mut [u8]| {
        bytes.iter_mut().filter(|byte| **byte == b'\r').for_each(|byte| *byte = b'\n');
        Ok(())
    })))
}

pub(crate) fn too_long(line: u32) -> io::Error {
    io::Error::other(format!("line {line} is longer than {} MiB", LONGEST_LINE >> 20))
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
            LONGEST_LINE => return Err(too_long(number).into()),
            _ => each(number, &String::from_utf8_lossy(&line))?,
        }
    }
    Err(io::Error::other("it has more than 2^32 lines").into())
}
