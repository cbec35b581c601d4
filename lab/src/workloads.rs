//! Made-up jobs, for those who have no trace. Each is the same on every run.

use allocheck_model::sim::StreamOp;
use allocheck_model::{AllocId, Bytes, GIB, MIB, Op, Setup, StreamId, Trace, suggest};
use fastrand::Rng;

/// A name, what it is, and what makes it.
type Workload = (&'static str, &'static str, fn(&mut Program));

const WORKLOADS: [Workload; 8] = [
    ("training", "Steady training of a 12-layer transformer with Adam", training),
    ("variable-batch", "The same, with sequences of 64 to 1,024 tokens", variable_batch),
    ("kv-cache", "Generation whose keys and values grow by concatenation", kv_cache),
    ("experts", "Training in which each layer routes uneven shares to 8 experts", experts),
    ("holes", "Blocks of two sizes in turn, the smaller ones freed, then a larger request", holes),
    ("streams", "Blocks that come and go on four streams, some also used on another", streams),
    ("many-blocks", "70,000 small live blocks, of which some are replaced at random", many_blocks),
    ("phases", "Phases that each fill 48 GiB, with larger blocks than the one before", phases),
];

/// Each workload's name, with what it is.
pub fn catalogue() -> impl Iterator<Item = (&'static str, &'static str)> {
    WORKLOADS.into_iter().map(|(name, meaning, _)| (name, meaning))
}

/// The trace of a workload, or why there is none of that name.
pub fn named(name: &str) -> Result<Trace, String> {
    let Some((.., write)) = WORKLOADS.into_iter().find(|(known, ..)| *known == name) else {
        let hint = suggest(name, catalogue().map(|(name, _)| name));
        return Err(format!("unknown workload `{name}`; {hint}"));
    };
    let mut program = Program { ops: Vec::new(), made: 0, dice: Rng::with_seed(7) };
    write(&mut program);
    Ok(Trace::new(Setup::default(), program.ops))
}

const LAYERS: usize = 12;
const WIDTH: u64 = 1024;
const VOCABULARY: u64 = 32_000;
const BATCH: u64 = 8;
/// The bytes of one number.
const NUMBER: u64 = 2;

struct Program {
    ops: Vec<Op>,
    made: u32,
    dice: Rng,
}

impl Program {
    fn bytes(&mut self, size: u64) -> AllocId {
        self.bytes_on(size, StreamId(0))
    }

    /// A size below 2 to this power, with every doubling as likely.
    fn any_size(&mut self, bits: u32) -> u64 {
        let floor = 1 << self.dice.u32(6..bits);
        floor + self.dice.u64(..floor)
    }

    fn bytes_on(&mut self, size: u64, stream: StreamId) -> AllocId {
        self.ops.push(Op::alloc(AllocId(self.made), Bytes(size), stream));
        self.made += 1;
        AllocId(self.made - 1)
    }

    fn tensor(&mut self, numbers: u64) -> AllocId {
        self.bytes(numbers * NUMBER)
    }

    fn free(&mut self, blocks: impl IntoIterator<Item = AllocId>) {
        self.ops.extend(blocks.into_iter().map(Op::Free));
    }

    fn scratch(&mut self, numbers: u64) {
        let block = self.tensor(numbers);
        self.free([block]);
    }

    /// Allocates the weights, and returns their sizes in one layer.
    fn model(&mut self) -> [u64; 6] {
        let layer = [3 * WIDTH, WIDTH, 4 * WIDTH, 4 * WIDTH, 4, 2].map(|rows| rows * WIDTH);
        self.tensor(VOCABULARY * WIDTH);
        layer.iter().cycle().take(layer.len() * LAYERS).for_each(|size| _ = self.tensor(*size));
        layer
    }

    /// Training steps. `shape` gives a step's length, and `split` the tokens of each feed-forward net.
    fn train(
        &mut self,
        steps: usize,
        shape: fn(&mut Rng) -> u64,
        split: fn(&mut Rng, u64) -> Vec<u64>,
    ) {
        let weights = self.model();
        for step in 0..steps {
            let length = shape(&mut self.dice);
            let tokens = BATCH * length;
            let mut saved = Vec::new();
            for _ in 0..LAYERS {
                let mut sizes =
                    vec![tokens * WIDTH, tokens * 2, 3 * tokens * WIDTH, 16 * tokens * length];
                sizes.extend(
                    split(&mut self.dice, tokens).iter().flat_map(|n| [n * WIDTH, 4 * n * WIDTH]),
                );
                let mut keep = |size: u64| {
                    let input = self.tensor(size);
                    let output = self.tensor(size);
                    self.free([input]);
                    (output, size)
                };
                saved.push(sizes.into_iter().map(&mut keep).collect::<Vec<_>>());
            }
            let logits = [0, 1].map(|_| self.tensor(tokens * VOCABULARY));
            // The loss is kept for a log.
            self.bytes(4);
            self.free(logits);
            let mut gradients = Vec::new();
            for layer in saved.into_iter().rev() {
                for (activation, size) in layer.into_iter().rev() {
                    self.scratch(size);
                    self.free([activation]);
                }
                gradients.extend(weights.map(|size| self.tensor(size)));
            }
            for &size in weights.iter().cycle().take(gradients.len()) {
                // Adam's two moments are made at the first step, in 32 bits.
                (0..2).filter(|_| step == 0).for_each(|_| _ = self.tensor(2 * size));
                self.scratch(2 * size);
            }
            self.free(gradients);
        }
    }
}

fn training(program: &mut Program) {
    program.train(10, |_| 512, |_, tokens| vec![tokens]);
}

fn variable_batch(program: &mut Program) {
    program.train(30, |dice| dice.u64(64..=1024), |_, tokens| vec![tokens]);
}

fn experts(program: &mut Program) {
    program.train(
        15,
        |_| 512,
        |dice, tokens| {
            let shares = [(); 8].map(|()| dice.u64(1..=10).pow(2));
            let total: u64 = shares.iter().sum();
            // Each token goes to two experts.
            shares.iter().map(|share| (2 * tokens * share).div_ceil(total)).collect()
        },
    );
}

fn kv_cache(program: &mut Program) {
    program.model();
    for _ in 0..3 {
        let prompt = program.dice.u64(100..=900);
        let mut cache = [(); 2 * LAYERS].map(|()| program.tensor(BATCH * prompt * WIDTH));
        for length in prompt + 1..=prompt + 100 {
            for old in &mut cache {
                let longer = program.tensor(BATCH * length * WIDTH);
                program.free([std::mem::replace(old, longer)]);
                program.scratch(BATCH * 16 * length);
            }
            program.scratch(BATCH * VOCABULARY);
        }
        program.free(cache);
    }
}

fn holes(program: &mut Program) {
    let pairs = [(); 4].map(|()| [3, 5].map(|mibs| program.bytes(mibs * MIB + 1)));
    program.free(pairs.map(|[smaller, _]| smaller));
    program.bytes(8 * MIB);
}

fn streams(program: &mut Program) {
    let stream_of = |slot: usize| StreamId(slot as u32 % 4);
    let mut live = [None; 400];
    for step in 0..5_000 {
        let (slot, size) = (program.dice.usize(..live.len()), program.any_size(25));
        if let Some(old) = live[slot] {
            if program.dice.u8(..8) == 0 {
                program.ops.push(Op::Use(old, stream_of(slot + 1)));
            }
            program.free([old]);
        }
        live[slot] = Some(program.bytes_on(size, stream_of(slot)));
        if step % 25 == 0 {
            program.ops.push(Op::Stream(StreamOp::Done, stream_of(step)));
        }
    }
}

fn many_blocks(program: &mut Program) {
    let block = |program: &mut Program| {
        let size = program.any_size(18);
        program.bytes(size)
    };
    let mut live: Vec<_> = (0..70_000).map(|_| block(program)).collect();
    for _ in 0..15_000 {
        let slot = program.dice.usize(..live.len());
        program.free([live[slot]]);
        live[slot] = block(program);
    }
}

/// No two phases fit on the default GPU, so a cache has to give memory back or to use it again.
fn phases(program: &mut Program) {
    for size in [GIB / 4, GIB / 2, GIB, 2 * GIB, 4 * GIB] {
        let blocks: Vec<_> = (0..48 * GIB / size).map(|_| program.bytes(size)).collect();
        program.free(blocks);
    }
}
