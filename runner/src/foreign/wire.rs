//! Messages between a process and its worker: a length, and then the value.

use std::io::{self, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

pub(super) fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("every message has a wire form")
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    postcard::from_bytes(bytes).map_err(io::Error::other)
}

pub(super) fn send(mut to: impl Write, message: &[u8]) -> io::Result<()> {
    to.write_all(&[&message.len().to_ne_bytes(), message].concat())
}

pub(super) fn receive(mut from: impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; _];
    from.read_exact(&mut length)?;
    let mut message = vec![0; usize::from_ne_bytes(length)];
    from.read_exact(&mut message).map(|()| message)
}
