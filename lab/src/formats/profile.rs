//! The `[memory]` events in a trace of PyTorch's profiler. They give each block's size and address
//! and two totals, but no request, stream or segment.

use std::collections::BTreeMap;
use std::fmt;
use std::io::BufReader;

use allocheck_model::sim::DeviceSpec;
use allocheck_model::trace::Expect;
use allocheck_model::{Address, AllocId, Bytes, Counter, Op, Policy, StreamId, Trace};
use rustc_hash::FxHashMap;
use serde::Deserialize;
use serde::de::{Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use super::ReadError;
use crate::gpus::{choose_gpu, gpu_note};
use crate::input::Input;
use crate::job::Job;
use crate::limits::Allowance;

/// Whether JSON with this first line is a profile, rather than a recording with a header on that line.
pub(super) fn begins(line: &str) -> bool {
    let has = |key: &str| line.contains(&format!("\"{key}\""));
    line.starts_with('[') || line.len() == 1 || line.len() > 8000 || KEYS.into_iter().any(has)
}

/// The keys that a profiler's file may open with.
pub(super) const KEYS: [&str; 3] = ["traceEvents", "schemaVersion", "deviceProperties"];

/// Other events use the same keys for other things, so none has a fixed type.
#[derive(Default, Deserialize)]
#[serde(default)]
struct RawEvent {
    name: Scalar,
    ts: Scalar,
    args: Option<Args>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Args {
    #[serde(rename = "Device Type")]
    device_type: Scalar,
    #[serde(rename = "Device Id")]
    device: Scalar,
    #[serde(rename = "Addr")]
    address: Scalar,
    #[serde(rename = "Bytes")]
    bytes: Scalar,
    #[serde(rename = "Total Allocated")]
    allocated: Scalar,
    #[serde(rename = "Total Reserved")]
    reserved: Scalar,
}

/// A number or a text. Anything else is skipped, since as a `Value` it takes many times its bytes.
#[derive(Default)]
struct Scalar(Value);

impl<'de> Deserialize<'de> for Scalar {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Scalar, D::Error> {
        deserializer.deserialize_any(Scalar::default()).map(Scalar)
    }
}

macro_rules! keep {
    ($($method:ident: $type:ty),*) => {$(
        fn $method<E>(self, value: $type) -> Result<Value, E> {
            Ok(value.into())
        }
    )*};
}

impl<'de> Visitor<'de> for Scalar {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any value")
    }

    keep!(visit_bool: bool, visit_u64: u64, visit_i64: i64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Value, A::Error> {
        IgnoredAny.visit_seq(items).map(|_| Value::Null)
    }

    fn visit_map<A: MapAccess<'de>>(self, items: A) -> Result<Value, A::Error> {
        IgnoredAny.visit_map(items).map(|_| Value::Null)
    }
}

struct Event {
    time: f64,
    /// Nothing, for a request that failed.
    address: Option<Address>,
    /// Negative for a free.
    bytes: i64,
    allocated: u64,
    reserved: u64,
}

#[derive(Deserialize)]
struct Card {
    id: u32,
    #[serde(rename = "totalGlobalMem")]
    total: Option<Bytes>,
}

/// Collects the memory events of each GPU as the file goes by.
#[derive(Default)]
struct Profile {
    events: BTreeMap<u32, Vec<Event>>,
    cards: Vec<Card>,
    has_event_list: bool,
    lacks_addresses: bool,
    count: u64,
    allowance: Allowance,
}

impl Profile {
    fn add(&mut self, RawEvent { name, ts, args }: RawEvent) -> Option<()> {
        let failed = name.0 == "[OutOfMemory]";
        let args =
            args.filter(|args| (failed || name.0 == "[memory]") && args.device_type.0 == 1)?;
        let total = |value: &Scalar| value.0.as_u64().filter(|n| *n <= DeviceSpec::LARGEST.0 / 2);
        let event = || {
            Some(Event {
                time: ts.0.as_f64().or_else(|| ts.0.as_str()?.parse().ok())?,
                address: if failed { None } else { Some(Address(args.address.0.as_u64()?)) },
                bytes: args.bytes.0.as_i64()?,
                allocated: total(&args.allocated)?,
                reserved: total(&args.reserved)?,
            })
        };
        let event = event();
        self.count += 1;
        self.lacks_addresses |= event.is_none();
        self.events.entry(args.device.0.as_u64().unwrap_or(0) as u32).or_default().push(event?);
        Some(())
    }
}

/// A trace is an object with `traceEvents`, or that list alone.
impl<'de> Visitor<'de> for &mut Profile {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of trace events")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut events: A) -> Result<(), A::Error> {
        self.has_event_list = true;
        while let Some(event) = events.next_element()? {
            self.add(event);
            self.allowance.admit(self.count, "memory events").map_err(A::Error::custom)?;
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            match key.as_str() {
                "traceEvents" => map.next_value_seed(&mut *self)?,
                "deviceProperties" => self.cards = map.next_value()?,
                _ => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        Ok(())
    }
}

impl<'de> serde::de::DeserializeSeed<'de> for &mut Profile {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_seq(self)
    }
}

pub(super) fn read(text: Input, gpu: Option<u32>) -> Result<Job, ReadError> {
    let mut profile = Profile { allowance: text.allowance.clone(), ..Profile::default() };
    // The parser reads byte by byte, which is only fast from a `BufReader` that it can see.
    let mut parser = serde_json::Deserializer::from_reader(BufReader::new(text));
    let parsed = parser.deserialize_any(&mut profile).and_then(|()| parser.end());
    parsed.map_err(|error| ReadError::Content(format!("as a profiler trace: {error}")))?;
    let fault = match () {
        _ if !profile.has_event_list => {
            Some("it is JSON, but neither a recording nor a profiler trace")
        }
        _ if profile.lacks_addresses => Some(
            "its memory events lack addresses or totals, as before PyTorch 1.10, so it cannot be replayed",
        ),
        _ if profile.events.is_empty() => {
            Some("the profile has no memory events of a GPU; record it with profile_memory=True")
        }
        _ => None,
    };
    fault.map_or(Ok(()), |fault| Err(ReadError::Content(fault.into())))?;
    let weights: BTreeMap<_, _> =
        profile.events.iter().map(|(gpu, all)| (*gpu, all.len())).collect();
    let gpu = choose_gpu(&weights, gpu).map_err(ReadError::Content)?;
    let mut events = profile.events.remove(&gpu).expect("it was chosen among them");
    events.sort_by(|a, b| a.time.total_cmp(&b.time));

    let mut trace = trace_of(&events);
    let peak = Bytes(events.iter().map(|event| event.reserved).max().unwrap_or(0));
    let card = profile.cards.iter().find(|card| card.id == gpu).and_then(|card| card.total);
    let device = &mut trace.setup.device;
    device.capacity = card.unwrap_or(device.capacity).clamp(peak, DeviceSpec::LARGEST);
    (device.gpu, device.idle_streams) = (gpu, true);
    trace.setup.policy = Some(Policy::default());
    if events.iter().any(|event| event.address.is_none()) {
        trace.setup.limit = Some(peak);
        trace.inferred.push("the job ran out of memory, so its peak is taken for its limit".into());
    }
    let notes = gpu_note(gpu, &weights.into_keys().collect::<Vec<_>>());
    Ok(Job { notes: notes.into_iter().collect(), ..trace.into() })
}

/// The line of an op is the number of its event, from 1.
fn trace_of(events: &[Event]) -> Trace {
    let mut trace = Trace::default();
    trace.inferred.push(
        "a profile has block sizes for requests, and no streams or settings, so a what-if with finer \
         rounding is an estimate"
            .into(),
    );
    let (mut live, mut older) = (FxHashMap::default(), Vec::new());
    let mut ids = (0..).map(AllocId);
    let mut new_id = || ids.next().expect("a file has fewer events than there are ids");
    let (mut reserved, mut freed_older) = (0, 0u64);
    for (line, event) in (1..).zip(events) {
        let size = Bytes(event.bytes.unsigned_abs());
        // Segments went, or a new one is smaller than its block, so some went before it came.
        let growth = i128::from(event.reserved) - i128::from(reserved);
        if event.address.is_some() && (growth < 0 || 0 < growth && growth < event.bytes.into()) {
            trace.push(Op::EmptyCache(None), line);
        }
        reserved = event.reserved;
        match event.address {
            Some(address) if event.bytes < 0 => {
                let id = live.remove(&address).unwrap_or_else(|| {
                    let id = new_id();
                    older.push(Op::alloc(id, size, StreamId(0)));
                    freed_older = freed_older.saturating_add(size.0);
                    id
                });
                trace.push(Op::Free(id), line);
            }
            address => {
                let id = new_id();
                trace.push(Op::alloc(id, size, StreamId(0)), line);
                trace.expect(address.map_or(Expect::Oom(None), Expect::Address), line);
                match address {
                    Some(address) => _ = live.insert(address, id),
                    None => trace.push(Op::Free(id), line),
                }
            }
        }
        let totals = [(Counter::Allocated, event.allocated), (Counter::Reserved, event.reserved)];
        trace.expect(Expect::Counters(Box::new(totals.into_iter().collect())), line);
    }
    let first = &events[0];
    let before = i128::from(first.allocated) - i128::from(first.address.map_or(0, |_| first.bytes));
    if let Ok(unseen @ 1..) = u64::try_from(before - i128::from(freed_older)) {
        older.insert(0, Op::alloc(new_id(), Bytes(unseen), StreamId(0)));
    }
    let why = "blocks older than the profile are its first requests, those never freed as one";
    super::start_with(&mut trace, older, why);
    trace
}
