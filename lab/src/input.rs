//! Opens a file of any format: compressed or not, and as text whatever its byte-order mark.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use lzma_rust2::XzReader;

use crate::limits::{Allowance, LONGEST_LINE};

type Stream = Box<dyn BufRead + Send>;

/// A stream of bytes, which knows how much its file may yield.
pub struct Input {
    bytes: Stream,
    pub(crate) allowance: Allowance,
}

fn buffered(reader: impl Read + Send + 'static) -> Stream {
    Box::new(BufReader::with_capacity(1 << 16, reader))
}

/// The contents of a file, or of standard input for `-`, with gzip or xz undone.
pub fn open(path: &Path) -> io::Result<Input> {
    let input = if path == "-" { Input::new(io::stdin()) } else { Input::new(File::open(path)?) };
    let (start, input) = input.peek()?;
    Ok(match start[..] {
        [0x1f, 0x8b, ..] => input.unpacked("gzip", MultiGzDecoder::new),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => input.unpacked("xz", |xz| XzReader::new(xz, true)),
        _ => input,
    })
}

/// Whether an error is that of a compressed file that ends early. All before it is sound.
pub(crate) fn is_cut(error: &io::Error) -> bool {
    error.kind() == ErrorKind::UnexpectedEof
}

impl Input {
    /// Bytes that are not compressed.
    pub fn new(reader: impl Read + Send + 'static) -> Input {
        Input { bytes: buffered(reader), allowance: Allowance::default() }
    }

    fn unpacked<R: Read + Send + 'static>(
        self,
        format: &'static str,
        decoder: impl FnOnce(Stream) -> R,
    ) -> Input {
        let allowance = Allowance::of_compressed_file();
        let earned = allowance.clone();
        let packed = Watched(self.bytes, move |bytes: &mut [u8]| earned.earn(bytes.len()));
        let decoder = decoder(buffered(packed));
        let bytes =
            Unpacker { decoder, format, allowance: allowance.clone(), total: 0, is_cut: false };
        Input { bytes: buffered(bytes), allowance }
    }

    /// The first few KiB, to tell the format by, and the whole stream again.
    pub(crate) fn peek(mut self) -> io::Result<(Vec<u8>, Input)> {
        let mut start = Vec::new();
        match self.by_ref().take(1 << 14).read_to_end(&mut start) {
            // Whoever reads as far as a cut gets its error again.
            Err(error) if !is_cut(&error) => return Err(error),
            _ => {}
        }
        let bytes = Box::new(io::Cursor::new(start.clone()).chain(self.bytes));
        Ok((start, Input { bytes, ..self }))
    }

    /// The same as UTF-8 with no byte-order mark. If its lines end in bare carriage returns, as a
    /// Mac's spreadsheet saves them, they get line feeds.
    pub fn into_text(self) -> io::Result<Input> {
        let decoded =
            DecodeReaderBytesBuilder::new().strip_bom(true).utf8_passthru(true).build(self.bytes);
        let (start, text) = Input { bytes: buffered(decoded), ..self }.peek()?;
        if start.contains(&b'\n') || !start.contains(&b'\r') {
            return Ok(text);
        }
        let bytes = buffered(Watched(text.bytes, |bytes: &mut [u8]| {
            bytes.iter_mut().filter(|byte| **byte == b'\r').for_each(|byte| *byte = b'\n');
        }));
        Ok(Input { bytes, ..text })
    }

    /// Hands each line to `each`, with its number from 1.
    pub(crate) fn for_each_line<E: From<io::Error>>(
        mut self,
        mut each: impl FnMut(u32, &str) -> Result<(), E>,
    ) -> Result<(), E> {
        let (mut line, mut number) = (Vec::new(), 0);
        while self.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line)? > 0 {
            number += 1;
            self.allowance.admit(number.into(), "lines")?;
            if line.len() as u64 == LONGEST_LINE {
                let cause = format!("line {number} is longer than {} MiB", LONGEST_LINE >> 20);
                return Err(io::Error::other(cause).into());
            }
            each(number, &String::from_utf8_lossy(&line))?;
            line.clear();
        }
        Ok(())
    }
}

impl Read for Input {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.bytes.read(buffer)
    }
}

impl BufRead for Input {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.bytes.fill_buf()
    }

    fn consume(&mut self, count: usize) {
        self.bytes.consume(count);
    }
}

/// A stream that shows each read to a function, which may change it.
struct Watched<R, F>(R, F);

impl<R: Read, F: FnMut(&mut [u8])> Read for Watched<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|count| self.1(&mut buffer[..*count]))
    }
}

/// A decoder that keeps to its allowance, and whose errors say what is wrong with the file.
struct Unpacker<R> {
    decoder: R,
    format: &'static str,
    allowance: Allowance,
    total: u64,
    is_cut: bool,
}

impl<R: Read> Read for Unpacker<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let format = self.format;
        let read = if self.is_cut {
            Err(ErrorKind::UnexpectedEof.into())
        } else {
            self.decoder.read(buffer)
        };
        let count = read.map_err(|error| {
            self.is_cut = is_cut(&error);
            let cause = match error.raw_os_error() {
                Some(_) => return error,
                None if self.is_cut => format!("the {format} data is cut short"),
                None => format!("the {format} data is corrupt ({error})"),
            };
            io::Error::new(error.kind(), cause)
        })?;
        self.total += count as u64;
        self.allowance.admit_bytes(self.total).map(|()| count)
    }
}
