//! The pickle machine, cut down to data and made for files of millions of small dicts.
//!
//! Python fills a container right after making it, and only then puts it into another. So a container
//! is stored by its contents, and a file that changes one later, as only a cycle would, is refused.

use std::io::{self, Read};

use super::op::*;
use super::{Heap, PickleError, Tag, Value};
use crate::input::Input;
use crate::limits::Allowance;

/// The most marks that may be open. A snapshot has 7 levels.
const DEEPEST: usize = 256;

/// The most objects that may wait to be put into their containers.
const MOST_WAITING: usize = 1 << 25;

/// This many objects take the memory of one item of an [`Allowance`].
const OBJECTS_PER_ITEM: u64 = 4;

/// How many opcodes run between two looks at the allowance.
const STRIDE: u64 = 1 << 12;

/// The longest text, in bytes.
const LONGEST_TEXT: u64 = 64 << 20;

/// Python adds this many items to a container at a time.
const BATCH: usize = 1000;

/// Takes the dicts that it knows as they are read, so that they need not be kept as dicts.
pub trait Records {
    /// Gives a number to a dict, or leaves it alone.
    fn take(&mut self, items: &[[Value; 2]]) -> Result<Option<usize>, String>;
}

/// Reads one pickle into `heap`. The result is its outermost object and the bytes that it had.
pub fn load(
    input: &mut Input,
    heap: &mut Heap,
    records: &mut impl Records,
) -> Result<(Value, u64), PickleError> {
    let allowance = input.allowance.clone();
    let mut bytes = Window { input, buffer: vec![0; 1 << 18], at: 0, end: 0, passed: 0 };
    let (stack, marks, memo, unfilled) = Default::default();
    match (Machine { heap, records, stack, marks, memo, unfilled, stored: 0 })
        .run(&mut bytes, &allowance)
    {
        Ok(value) => Ok((value, bytes.offset())),
        Err(fault) => Err(match *fault {
            Fault::Io(error) => error.into(),
            Fault::Wrong(cause) => PickleError::At(bytes.offset(), cause),
        }),
    }
}

enum Fault {
    Io(io::Error),
    Wrong(String),
}

type Step<T = ()> = Result<T, Box<Fault>>;

#[cold]
fn wrong(cause: impl Into<String>) -> Box<Fault> {
    Box::new(Fault::Wrong(cause.into()))
}

#[cold]
fn corrupt() -> Box<Fault> {
    wrong("the pickle is corrupt")
}

/// The part of the input that is in memory.
struct Window<'a> {
    input: &'a mut dyn Read,
    buffer: Vec<u8>,
    at: usize,
    end: usize,
    passed: u64,
}

impl Window<'_> {
    fn offset(&self) -> u64 {
        self.passed + self.at as u64
    }

    #[inline(always)]
    fn take(&mut self, count: usize) -> Step<&[u8]> {
        if self.end - self.at < count {
            self.refill(count)?;
        }
        self.at += count;
        Ok(&self.buffer[self.at - count..self.at])
    }

    #[cold]
    fn refill(&mut self, count: usize) -> Step {
        self.buffer.copy_within(self.at..self.end, 0);
        (self.passed, self.end, self.at) = (self.offset(), self.end - self.at, 0);
        self.buffer.resize(self.buffer.len().max(count), 0);
        while self.end < count {
            match self.input.read(&mut self.buffer[self.end..]) {
                Ok(0) => return Err(wrong("the pickle is cut short")),
                Ok(read) => self.end += read,
                Err(error) => return Err(Box::new(Fault::Io(error))),
            }
        }
        Ok(())
    }

    /// A little-endian number of `N` bytes.
    #[inline(always)]
    fn number<const N: usize>(&mut self) -> Step<u64> {
        let mut bytes = [0; 8];
        bytes[..N].copy_from_slice(self.take(N)?);
        Ok(u64::from_le_bytes(bytes))
    }

    /// Bytes that follow their count, which has `N` bytes.
    #[inline(always)]
    fn counted<const N: usize>(&mut self) -> Step<&[u8]> {
        match self.number::<N>()? {
            count @ ..=LONGEST_TEXT => self.take(count as usize),
            _ => Err(wrong(format!("a text is longer than {} MiB", LONGEST_TEXT >> 20))),
        }
    }
}

/// A container that was made empty and may still be filled.
struct Unfilled {
    /// Its place on the stack.
    position: usize,
    memo: Option<usize>,
}

struct Machine<'a, R> {
    heap: &'a mut Heap,
    records: &'a mut R,
    stack: Vec<Value>,
    marks: Vec<usize>,
    /// Python remembers no numbers, so half a word holds the rest.
    memo: Vec<(Tag, u32)>,
    unfilled: Vec<Unfilled>,
    /// How many texts, containers and items of containers the heap has.
    stored: usize,
}

fn signed(number: i64) -> Value {
    Value { tag: if number < 0 { Tag::Negative } else { Tag::Natural }, word: number as u64 }
}

/// An integer of any length. One beyond 64 bits means nothing in a snapshot.
#[inline]
fn long(bytes: &[u8]) -> Value {
    let word = |start: u64| bytes.iter().rfold(start, |word, byte| word << 8 | u64::from(*byte));
    match bytes {
        [.., 0x80..=0xff] if bytes.len() <= 8 => Value { tag: Tag::Negative, word: word(u64::MAX) },
        _ if bytes.len() <= 8 || bytes[8..] == [0] => Value { tag: Tag::Natural, word: word(0) },
        _ => Value::NONE,
    }
}

impl<R: Records> Machine<'_, R> {
    fn run(&mut self, bytes: &mut Window, allowance: &Allowance) -> Step<Value> {
        let mut opcodes = 0u64;
        loop {
            opcodes += 1;
            if opcodes.is_multiple_of(STRIDE) {
                self.admit(allowance)?;
            }
            let value = match bytes.number::<1>()? as u8 {
                BINGET => self.recall(bytes.number::<1>()?)?,
                LONG_BINGET => self.recall(bytes.number::<4>()?)?,
                BININT1 => signed(bytes.number::<1>()? as i64),
                BININT2 => signed(bytes.number::<2>()? as i64),
                BININT => signed((bytes.number::<4>()? as i32).into()),
                LONG1 => long(bytes.counted::<1>()?),
                LONG4 => long(bytes.counted::<4>()?),
                SHORT_BINUNICODE | SHORT_BINSTRING | SHORT_BINBYTES => {
                    self.text(bytes.counted::<1>()?)
                }
                BINUNICODE | BINSTRING | BINBYTES => self.text(bytes.counted::<4>()?),
                BINUNICODE8 | BINBYTES8 => self.text(bytes.counted::<8>()?),
                BINFLOAT => Value { tag: Tag::Float, word: bytes.number::<8>()?.swap_bytes() },
                NONE => Value::NONE,
                code @ (NEWTRUE | NEWFALSE) => {
                    Value { tag: Tag::Bool, word: (code == NEWTRUE).into() }
                }
                EMPTY_DICT => self.empty(Tag::Dict),
                EMPTY_LIST | EMPTY_SET => self.empty(Tag::List),
                EMPTY_TUPLE => Value { tag: Tag::List, word: 0 },
                code @ TUPLE1..=TUPLE3 => self.tuple(self.last(usize::from(code - TUPLE1) + 1)?),
                TUPLE | FROZENSET => self.marked().map(|start| self.tuple(start))?,
                STOP => return self.stack.pop().ok_or_else(corrupt),
                code => {
                    self.act(code, bytes)?;
                    continue;
                }
            };
            if self.stack.len() == MOST_WAITING {
                return Err(wrong(format!("over {MOST_WAITING} objects are in no container")));
            }
            self.stack.push(value);
        }
    }

    #[cold]
    fn admit(&self, allowance: &Allowance) -> Step {
        let held = self.stack.len() + self.unfilled.len() + self.memo.len() + self.stored;
        let admitted = allowance.admit_parts(held as u64, OBJECTS_PER_ITEM, "objects");
        admitted.map_err(|error| Box::new(Fault::Io(error)))
    }

    /// Runs an opcode that makes no object.
    #[inline(always)]
    fn act(&mut self, code: u8, bytes: &mut Window) -> Step {
        match code {
            MEMOIZE => self.remember(self.memo.len() as u64),
            BINPUT => self.remember(bytes.number::<1>()?),
            LONG_BINPUT => self.remember(bytes.number::<4>()?),
            MARK if self.marks.len() == DEEPEST => {
                Err(wrong(format!("it is nested over {DEEPEST} deep")))
            }
            MARK => {
                self.marks.push(self.stack.len());
                Ok(())
            }
            SETITEMS => self.marked().and_then(|start| self.fill(start, true)),
            APPENDS | ADDITEMS => self.marked().and_then(|start| self.fill(start, false)),
            SETITEM => self.fill(self.last(2)?, true),
            APPEND => self.fill(self.last(1)?, false),
            PROTO => bytes.take(1).map(drop),
            FRAME => bytes.take(8).map(drop),
            GLOBAL
            | INST
            | OBJ
            | REDUCE
            | BUILD
            | PERSID
            | BINPERSID
            | NEWOBJ
            | EXT1..=EXT4
            | NEWOBJ_EX
            | STACK_GLOBAL => Err(wrong(
                "the pickle names a class or a function, as no memory snapshot does; nothing was run",
            )),
            _ => {
                Err(wrong(format!("the pickle is corrupt: no snapshot has the opcode {code:#04x}")))
            }
        }
    }

    #[inline(always)]
    fn recall(&self, slot: u64) -> Step<Value> {
        let &(tag, word) = self.memo.get(slot as usize).ok_or_else(corrupt)?;
        Ok(Value { tag, word: word.into() })
    }

    #[inline(always)]
    fn remember(&mut self, slot: u64) -> Step {
        let (slot, top) = (slot as usize, *self.stack.last().ok_or_else(corrupt)?);
        let entry = (top.tag, u32::try_from(top.word).map_err(|_| corrupt())?);
        // Some writers number from 1.
        if slot > self.memo.len() + 1 {
            return Err(corrupt());
        }
        self.memo.resize(self.memo.len().max(slot + 1), entry);
        self.memo[slot] = entry;
        if let Some(last) = self.unfilled.last_mut().filter(|u| u.position + 1 == self.stack.len())
        {
            last.memo = Some(slot);
        }
        Ok(())
    }

    #[inline]
    fn text(&mut self, bytes: &[u8]) -> Value {
        let texts = &mut self.heap.texts;
        let index = texts.get_index_of(bytes).unwrap_or_else(|| {
            self.stored += 1;
            texts.insert_full(bytes.into()).0
        });
        Value { tag: Tag::Text, word: index as u64 }
    }

    #[inline]
    fn empty(&mut self, tag: Tag) -> Value {
        self.unfilled.push(Unfilled { position: self.stack.len(), memo: None });
        Value { tag, word: 0 }
    }

    /// Where the last `count` objects begin.
    fn last(&self, count: usize) -> Step<usize> {
        self.stack.len().checked_sub(count).ok_or_else(corrupt)
    }

    /// Where the objects since the last mark begin.
    #[inline]
    fn marked(&mut self) -> Step<usize> {
        self.marks.pop().filter(|start| *start <= self.stack.len()).ok_or_else(corrupt)
    }

    #[inline]
    fn drop_from(&mut self, start: usize) {
        self.stack.truncate(start);
        while self.unfilled.pop_if(|last| last.position >= start).is_some() {}
    }

    fn shared(&mut self, tag: Tag, start: usize) -> Value {
        let (short, items) = (&mut self.heap.short, &self.stack[start..]);
        let index = short.get_index_of(items).unwrap_or_else(|| {
            self.stored += 1 + items.len();
            short.insert_full(items.into()).0
        });
        Value { tag, word: index as u64 + 1 }
    }

    fn tuple(&mut self, start: usize) -> Value {
        let tuple = self.shared(Tag::List, start);
        self.drop_from(start);
        tuple
    }

    /// Adds the objects from `start` on to the container below them.
    fn fill(&mut self, start: usize, is_dict: bool) -> Step {
        let old = self.stack[start.checked_sub(1).ok_or_else(corrupt)?];
        let items = &self.stack[start..];
        let (short, long) =
            if is_dict { (Tag::Dict, Tag::LongDict) } else { (Tag::List, Tag::LongList) };
        if old.tag != short && old.tag != long || is_dict && items.len() % 2 == 1 {
            return Err(corrupt());
        }
        let new = if old.tag == long {
            self.stored += items.len();
            self.heap.long[old.word as usize].extend_from_slice(items);
            old
        } else if old.word != 0 || items.len() >= BATCH {
            self.stored += 1 + self.heap.contents(old).len() + items.len();
            self.heap.long.push([self.heap.contents(old), items].concat());
            Value { tag: long, word: self.heap.long.len() as u64 - 1 }
        } else if is_dict
            && let Some(number) = self.records.take(items.as_chunks().0).map_err(wrong)?
        {
            self.stored += 1;
            Value { tag: Tag::Record, word: number as u64 }
        } else {
            self.shared(short, start)
        };
        self.drop_from(start);
        let unfilled = self.unfilled.last().filter(|last| last.position + 1 == start);
        let unfilled = unfilled.ok_or_else(|| wrong("the pickle changes a finished object"))?;
        if let Some(slot) = unfilled.memo {
            self.memo[slot] = (new.tag, u32::try_from(new.word).map_err(|_| corrupt())?);
        }
        self.stack[start - 1] = new;
        Ok(())
    }
}
