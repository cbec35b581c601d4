//! Writes a pickle of protocol 4, in which texts and chosen objects are shared as PyTorch shares them.

use rustc_hash::FxHashMap;

use super::op::*;

/// A pickle in the making. Each call writes one object; a dict's keys and values come in turn.
#[derive(Debug)]
pub struct Writer {
    bytes: Vec<u8>,
    texts: FxHashMap<Box<str>, u32>,
    shared: FxHashMap<u64, u32>,
}

impl Writer {
    /// The pickle of the one object that `write` writes.
    pub fn pickle(write: impl FnOnce(&mut Writer)) -> Vec<u8> {
        let (texts, shared) = Default::default();
        let mut writer = Writer { bytes: vec![PROTO, 4], texts, shared };
        write(&mut writer);
        writer.bytes.push(STOP);
        writer.bytes
    }

    /// An integer.
    pub fn number(&mut self, number: impl Into<i128>) -> &mut Writer {
        let number = number.into();
        let (head, length): (&[u8], _) = match number {
            0..=0xff => (&[BININT1], 1),
            -0x8000_0000..0 | 0x100..=0x7fff_ffff => (&[BININT], 4),
            0x8000_0000..=0x7fff_ffff_ffff => (&[LONG1, 6], 6),
            _ => (&[LONG1, 9], 9),
        };
        self.bytes.extend(head.iter().chain(&number.to_le_bytes()[..length]));
        self
    }

    /// `True` or `False`.
    pub fn flag(&mut self, flag: bool) -> &mut Writer {
        self.bytes.push(if flag { NEWTRUE } else { NEWFALSE });
        self
    }

    /// A string.
    pub fn text(&mut self, text: &str) -> &mut Writer {
        if let Some(&slot) = self.texts.get(text) {
            return self.recall(slot);
        }
        self.bytes.push(BINUNICODE);
        self.bytes.extend((text.len() as u32).to_le_bytes().iter().chain(text.as_bytes()));
        let slot = self.remember();
        self.texts.insert(text.into(), slot);
        self
    }

    /// A list of what `items` writes.
    pub fn list(&mut self, items: impl FnOnce(&mut Writer)) -> &mut Writer {
        self.between(&[EMPTY_LIST, MARK], items, APPENDS)
    }

    /// A tuple of what `items` writes.
    pub fn tuple(&mut self, items: impl FnOnce(&mut Writer)) -> &mut Writer {
        self.between(&[MARK], items, TUPLE)
    }

    /// A dict of what `items` writes.
    pub fn dict(&mut self, items: impl FnOnce(&mut Writer)) -> &mut Writer {
        self.between(&[EMPTY_DICT, MARK], items, SETITEMS)
    }

    /// The object that `write` writes, or wrote the first time that `key` was given.
    pub fn shared(&mut self, key: u64, write: impl FnOnce(&mut Writer)) -> &mut Writer {
        if let Some(&slot) = self.shared.get(&key) {
            return self.recall(slot);
        }
        write(self);
        let slot = self.remember();
        self.shared.insert(key, slot);
        self
    }

    fn between(&mut self, head: &[u8], items: impl FnOnce(&mut Writer), end: u8) -> &mut Writer {
        self.bytes.extend(head);
        items(self);
        self.bytes.push(end);
        self
    }

    fn remember(&mut self) -> u32 {
        self.bytes.push(MEMOIZE);
        (self.texts.len() + self.shared.len()) as u32
    }

    fn recall(&mut self, slot: u32) -> &mut Writer {
        match u8::try_from(slot) {
            Ok(slot) => self.bytes.extend([BINGET, slot]),
            Err(_) => self.bytes.extend([LONG_BINGET].iter().chain(&slot.to_le_bytes())),
        }
        self
    }
}
