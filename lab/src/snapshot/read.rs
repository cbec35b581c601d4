//! From a pickle to a [`Snapshot`], in every layout that PyTorch has written (R49-R52, V11).

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use allocheck_model::policy::Family;
use allocheck_model::sim::DeviceSpec;
use allocheck_model::{
    Address, Block, BlockState, Bytes, Home, Kind, MIB, Policy, PoolId, Segment, Span, StreamId,
};
use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};
use strum::VariantArray;

use super::{Entry, Event, Snapshot, Source, StateName, Tensor, source};
use crate::error::ReadError;
use crate::gpus::choose_gpu;
use crate::input::Input;
use crate::job::{Frame, StackId, Stacks};
use crate::limits::Allowance;
use crate::pickle::{self, Heap, Records, Value};

/// The keys of an entry. In the heap they come first, and the names of the events next.
const KEYS: [&str; 7] = ["action", "addr", "device_free", "size", "stream", "pool_id", "frames"];

/// No GPU is larger, nor any range on one.
const LARGEST: u64 = DeviceSpec::LARGEST.0;

/// Numbers the distinct values of one sort from 0, as they come.
struct Numbering<T> {
    all: IndexSet<T, FxBuildHasher>,
    last: (T, u32),
}

impl<T: Copy + Eq + std::hash::Hash> Numbering<T> {
    fn from(first: T) -> Numbering<T> {
        Numbering { all: [first].into_iter().collect(), last: (first, 0) }
    }

    #[inline]
    fn number(&mut self, value: T) -> u32 {
        if value != self.last.0 {
            self.last = (value, self.all.insert_full(value).0 as u32);
        }
        self.last.1
    }
}

/// The entries of all devices, with streams, pools and stacks by their numbers here.
struct Entries {
    all: Vec<Entry>,
    streams: Numbering<u64>,
    pools: Numbering<Value>,
    stacks: Numbering<Value>,
}

impl Records for Entries {
    #[inline]
    fn take(&mut self, items: &[[Value; 2]]) -> Result<Option<usize>, String> {
        let mut fields = [Value::NONE; KEYS.len()];
        for [key, value] in items {
            if let Some(field) = key.text_index().and_then(|index| fields.get_mut(index)) {
                *field = *value;
            }
        }
        let [action, address, device_free, size, stream, pool, frames] = fields;
        let event = action.text_index().and_then(|index| index.checked_sub(KEYS.len()));
        let Some(&event) = event.and_then(|index| Event::VARIANTS.get(index)) else {
            return Ok(None);
        };
        let lacks = |key| format!("an entry `{}` has no sound `{key}`", <&str>::from(event));
        let is_oom = event == Event::Oom;
        let size = size.natural().filter(|size| is_oom || *size <= LARGEST);
        let address = match is_oom {
            true => device_free.natural().or(address.natural()).unwrap_or(0).min(LARGEST),
            false => address.natural().filter(|at| at >> 63 == 0).ok_or_else(|| lacks("addr"))?,
        };
        self.all.push(Entry {
            event,
            span: Span::new(Address(address), Bytes(size.ok_or_else(|| lacks("size"))?)),
            stream: StreamId(self.streams.number(stream.bits().unwrap_or(0))),
            pool: PoolId(self.pools.number(pool)),
            stack: StackId(self.stacks.number(frames)),
        });
        Ok(Some(self.all.len() - 1))
    }
}

impl Snapshot {
    /// Reads one device of a snapshot: `gpu`, or else the busiest.
    pub fn read(mut input: Input, gpu: Option<u32>) -> Result<Snapshot, ReadError> {
        let mut heap =
            Heap::knowing(KEYS.into_iter().chain(Event::VARIANTS.iter().map(Into::into)));
        let mut entries = Entries {
            all: Vec::new(),
            streams: Numbering::from(0),
            pools: Numbering::from(Value::NONE),
            stacks: Numbering::from(Value::NONE),
        };
        let (root, length) = pickle::load(&mut input, &mut heap, &mut entries)?;
        // A checksum comes last.
        io::copy(&mut input, &mut io::sink())?;
        let mut reader = Reader {
            heap: &heap,
            entries,
            pools: Numbering::from([0, 0]),
            stacks: Stacks::default(),
            stack_ids: FxHashMap::default(),
            frame_ids: FxHashMap::default(),
            texts: FxHashMap::default(),
            blocks: 0,
            length,
            allowance: input.allowance,
        };
        reader.snapshot(root, gpu).map_err(ReadError::Content)
    }
}

struct Reader<'a> {
    heap: &'a Heap,
    entries: Entries,
    pools: Numbering<[u64; 2]>,
    stacks: Stacks,
    stack_ids: FxHashMap<Value, StackId>,
    frame_ids: FxHashMap<Value, u32>,
    texts: FxHashMap<Value, Arc<str>>,
    /// How many segments and blocks have been read.
    blocks: u64,
    /// The pickle's bytes.
    length: u64,
    allowance: Allowance,
}

impl<'a> Reader<'a> {
    fn list(&self, dict: Value, key: &str) -> &'a [Value] {
        self.heap.list(self.heap.get(dict, key)).unwrap_or_default()
    }

    fn admit(&self, total: u64, items: &str) -> Result<(), String> {
        self.allowance.admit(total, items).map_err(|error| error.to_string())
    }

    fn snapshot(&mut self, root: Value, gpu: Option<u32>) -> Result<Snapshot, String> {
        let heap = self.heap;
        // `memory_snapshot()` gives the segments alone.
        let segments = heap.list(heap.get(root, "segments")).or(heap.list(root));
        let segments = segments.ok_or("the pickle is no memory snapshot: it has no `segments`")?;
        let histories = self.list(root, "device_traces");
        let history = |gpu: u32| histories.get(gpu as usize).and_then(|list| heap.list(*list));
        let device = |segment: &Value| heap.get(*segment, "device").natural().unwrap_or(0) as u32;
        let has_entries = |gpu: &u32| {
            history(*gpu).is_some_and(|all| all.iter().take(1000).any(|e| e.record().is_some()))
        };
        let gpus: BTreeSet<u32> = (0..histories.len() as u32).filter(has_entries).collect();
        let gpus = gpus.into_iter().chain(segments.iter().map(device));
        let mut weights = std::collections::BTreeMap::new();
        for gpu in gpus {
            weights.entry(gpu).or_insert((history(gpu).map_or(0, <[_]>::len), 0)).1 += 1;
        }
        let gpu = choose_gpu(&weights, gpu)?;
        let mut snapshot =
            Snapshot { gpu, gpus: weights.into_keys().collect(), ..Snapshot::default() };
        for segment in segments.iter().filter(|segment| device(segment) == gpu) {
            self.segment(*segment, &mut snapshot)?;
        }
        snapshot.segments.sort_by_key(|segment| segment.span);
        snapshot.tensors.sort_by_key(|tensor| tensor.span);
        let history = history(gpu).unwrap_or_default();
        self.admit(history.len() as u64, "entries")?;
        snapshot.entries = self.history(history);
        self.renumber(&mut snapshot)?;
        self.settings(heap.get(root, "allocator_settings"), &mut snapshot)?;
        let source = heap.get(root, source::KEY);
        if source != Value::NONE {
            let source = Source::read(heap, source, self.length)?;
            snapshot.policy = source.trace().setup.policy.clone().unwrap_or_default();
            (snapshot.policy_note, snapshot.source) = (None, Some(source.into()));
        }
        snapshot.stacks = std::mem::take(&mut self.stacks);
        Ok(snapshot)
    }

    fn history(&mut self, list: &[Value]) -> Vec<Entry> {
        let mut all = std::mem::take(&mut self.entries.all);
        let numbers = list.iter().filter_map(|entry| entry.record());
        if !numbers.clone().is_sorted_by(|a, b| a < b) {
            return numbers.map(|number| all[number]).collect();
        }
        let kept = numbers.enumerate().map(|(index, number)| all[index] = all[number]).count();
        all.truncate(kept);
        all
    }

    /// Gives streams, pools and stacks their final numbers.
    fn renumber(&mut self, snapshot: &mut Snapshot) -> Result<(), String> {
        let handles = &self.entries.streams.all;
        let mut used = vec![false; handles.len()];
        let homes = snapshot.segments.iter().map(|segment| segment.home.stream);
        for stream in homes.chain(snapshot.entries.iter().map(|e| e.stream)).chain([StreamId(0)]) {
            used[stream.0 as usize] = true;
        }
        let sorted: BTreeSet<_> =
            (0..used.len()).filter(|n| used[*n]).map(|n| (handles[n], n)).collect();
        if sorted.len() > StreamId::LIMIT as usize / 2 {
            return Err(format!("it has over {} streams", StreamId::LIMIT / 2));
        }
        let mut streams = vec![StreamId(0); handles.len()];
        (0..).zip(sorted).for_each(|(rank, (_, number))| streams[number] = StreamId(rank));
        let pools = std::mem::take(&mut self.entries.pools.all);
        if pools.len() > 1 {
            snapshot.policy = Policy::plain(Family::Pytorch2_16);
        }
        let pools: Vec<_> = pools.into_iter().map(|id| self.pool(id)).collect();
        let stacks = std::mem::take(&mut self.entries.stacks.all);
        let stacks: Vec<_> = stacks.into_iter().map(|frames| self.stack(frames)).collect();
        for entry in &mut snapshot.entries {
            entry.stream = streams[entry.stream.0 as usize];
            entry.pool = pools[entry.pool.0 as usize];
            entry.stack = stacks[entry.stack.0 as usize];
        }
        for segment in &mut snapshot.segments {
            segment.home.stream = streams[segment.home.stream.0 as usize];
        }
        Ok(())
    }

    fn segment(&mut self, dict: Value, snapshot: &mut Snapshot) -> Result<(), String> {
        let heap = self.heap;
        let number = |dict, what, key, most| {
            let number = heap.get(dict, key).natural().filter(|number| *number <= most);
            number.ok_or_else(|| format!("{what} of the snapshot has no sound `{key}`"))
        };
        let address = Address(number(dict, "a segment", "address", u64::MAX >> 1)?);
        let span = Span::new(address, Bytes(number(dict, "a segment", "total_size", LARGEST)?));
        let small = heap.text(heap.get(dict, "segment_type")) == Some("small");
        let home = Home {
            owner: self.pool(heap.get(dict, "segment_pool_id")),
            kind: if small { Kind::Small } else { Kind::Large },
            stream: StreamId(
                self.entries.streams.number(heap.get(dict, "stream").bits().unwrap_or(0)),
            ),
        };
        // A file can refer to one list of blocks many times, but a real one has more bytes than blocks.
        self.blocks += 1 + self.list(dict, "blocks").len() as u64;
        if self.blocks > self.length {
            return Err("its segments repeat blocks".into());
        }
        self.admit(self.blocks, "blocks")?;
        let (mut blocks, mut reached) = (Vec::new(), address);
        for &block in self.list(dict, "blocks") {
            // Early snapshots give a block no address, and keep its request in a history.
            let early = self.list(block, "history").first().copied().unwrap_or(Value::NONE);
            let at = number(block, "a block", "address", u64::MAX >> 1).map_or(reached, Address);
            let span = Span::new(at, Bytes(number(block, "a block", "size", LARGEST)?));
            reached = span.end();
            let state = heap.text(heap.get(block, "state"));
            let state = state.ok_or("a block of the snapshot has no `state`")?;
            // A state that is new is taken to be neither usable nor the program's.
            let state = state.parse::<StateName>().map_or(BlockState::Pending, BlockState::from);
            blocks.push(Block { span, state });
            if state != BlockState::Free {
                let requested = [heap.get(block, "requested_size"), heap.get(early, "real_size")];
                let requested =
                    requested.into_iter().find_map(|size| size.natural().filter(|n| *n > 0));
                let frames = heap.get(if early == Value::NONE { block } else { early }, "frames");
                snapshot.tensors.push(Tensor {
                    span,
                    requested: requested.map_or(span.size, Bytes).min(span.size),
                    stack: self.stack(frames),
                });
            }
        }
        let expandable = heap.get(dict, "is_expandable").is_true();
        snapshot.segments.push(Segment { span, home, expandable, blocks });
        Ok(())
    }

    fn pool(&mut self, pair: Value) -> PoolId {
        let part = |index: usize| self.heap.list(pair).and_then(|pair| pair.get(index)?.natural());
        let pair = [0, 1].map(|index| part(index).unwrap_or(0));
        PoolId(self.pools.number(pair))
    }

    fn stack(&mut self, frames: Value) -> StackId {
        let list = self.heap.list(frames).unwrap_or_default();
        if list.is_empty() {
            return StackId::default();
        }
        self.stack_ids.get(&frames).copied().unwrap_or_else(|| {
            let numbers = list.iter().map(|frame| self.frame(*frame)).collect();
            let id = self.stacks.add_stack(numbers);
            *self.stack_ids.entry(frames).or_insert(id)
        })
    }

    fn frame(&mut self, dict: Value) -> u32 {
        *self.frame_ids.entry(dict).or_insert_with(|| {
            let [name, filename] = ["name", "filename"].map(|key| {
                let value = self.heap.get(dict, key);
                let text = || self.heap.text(value).unwrap_or("?").into();
                Arc::clone(self.texts.entry(value).or_insert_with(text))
            });
            let line = self.heap.get(dict, "line").natural().unwrap_or(0) as u32;
            self.stacks.add_frame(Frame { name, filename, line })
        })
    }

    /// The string is the one last applied, which need not name all that is in force (R48).
    fn settings(&self, dict: Value, snapshot: &mut Snapshot) -> Result<(), String> {
        let get = |key| self.heap.get(dict, key);
        let family = snapshot.policy.family();
        let conf = ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"].map(get);
        let conf = conf.into_iter().find_map(|conf| self.heap.text(conf)).unwrap_or_default();
        let mut stated = Vec::new();
        if let Some(size) = get("max_split_size").natural().filter(|size| *size <= LARGEST) {
            stated.push(format!("max_split_size_mb:{}", size / MIB));
        }
        if let Some(share) = get("garbage_collection_threshold").float().filter(|x| *x > 0.0) {
            stated.push(format!("garbage_collection_threshold:{share}"));
        }
        let table = self.heap.dict(get("roundup_power2_divisions")).unwrap_or_default();
        let slot = |[bound, count]: &[Value; 2]| Some((self.heap.text(*bound)?, count.natural()?));
        let table: Vec<_> = table.iter().take(16).filter_map(slot).collect();
        if table.iter().any(|(_, count)| *count > 1) {
            let items: Vec<_> =
                table.iter().map(|(bound, count)| format!("{bound}:{count}")).collect();
            stated.push(format!("roundup_power2_divisions:[{}]", items.join(",")));
        }
        let as_typed =
            Policy::new(family, conf).or_else(|_| Policy::new(Family::Pytorch2_16, conf));
        snapshot.policy = as_typed.or_else(|error| {
            snapshot.policy_note = Some(format!("not all of its settings are modelled: {error}"));
            Policy::new(family, &stated.join(",")).map_err(|error| format!("its settings: {error}"))
        })?;
        let maps = snapshot.entries.iter().any(|entry| entry.event == Event::SegmentMap);
        let is_silent =
            dict == Value::NONE && (maps || snapshot.segments.iter().any(|s| s.expandable));
        if (get("expandable_segments").is_true() || is_silent)
            && !snapshot.policy.settings().expandable
        {
            let key = allocheck_model::policy::Key::ExpandableSegments;
            let policy = snapshot.policy.with(key, "True");
            snapshot.policy = policy.map_err(|error| format!("its settings: {error}"))?;
        }
        Ok(())
    }
}
