//! The ops that are timed.

use allocheck_model::MIB;

/// A request into a slot, or the free of what the slot holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    /// The request, or 0 for a free.
    pub size: u64,
    /// The slot.
    pub slot: u32,
    /// The stream of the request, or of the block that is freed.
    pub stream: u32,
}

/// Steps that can be run again and again, once `fill` has been.
#[derive(Clone, Debug)]
pub struct Workload {
    /// What it is called.
    pub name: String,
    /// How many slots it uses.
    pub slots: usize,
    /// What is live before a pass, and after it.
    pub fill: Vec<Step>,
    /// One pass.
    pub steps: Vec<Step>,
}

impl Workload {
    /// The names of the standard workloads.
    pub const STANDARD: [&str; 3] = ["same-size", "live-1k", "live-100k"];

    /// A standard workload by its name.
    pub fn named(name: &str) -> Option<Workload> {
        let (slots, sizes) = match name {
            "same-size" => (1, [4096, 4096]),
            "live-1k" => (1_000, [1, 64 * MIB]),
            "live-100k" => (100_000, [1, 4 * MIB]),
            _ => return None,
        };
        Some(Workload::churn(name, slots, sizes))
    }

    /// Fills the slots, then frees a random one and fills it again, with log-uniform sizes.
    fn churn(name: &str, slots: u32, [smallest, largest]: [u64; 2]) -> Workload {
        const REPLACEMENTS: usize = 500_000;
        let (mut sizes, mut victims) = (fastrand::Rng::with_seed(1), fastrand::Rng::with_seed(2));
        let mut request = |slot| {
            let size = smallest as f64 * (largest as f64 / smallest as f64).powf(sizes.f64());
            Step { size: size as u64, slot, stream: 0 }
        };
        let fill = (0..slots).map(&mut request).collect();
        let replacements =
            std::iter::repeat_with(|| request(victims.u32(..slots))).take(REPLACEMENTS);
        let steps = replacements.flat_map(|step| [Step { size: 0, ..step }, step]).collect();
        Workload { name: name.to_owned(), slots: slots as usize, fill, steps }
    }
}
