//! The standard workloads on the fast allocator, beside the offset-allocator crate.

use allocheck_runner::bench::{self, SharedDevice, Workload};
use criterion::{Criterion, SamplingMode, Throughput};

fn main() {
    let mut criterion = Criterion::default().sample_size(30).configure_from_args();
    for workload in Workload::STANDARD.into_iter().filter_map(Workload::named) {
        let mut group = criterion.benchmark_group(&workload.name);
        group.throughput(Throughput::Elements(workload.steps.len() as u64));
        group.sampling_mode(SamplingMode::Flat);
        let setup = bench::setup(None);
        for (name, mut contender) in [
            ("fast", bench::fast(&setup, SharedDevice::new(&setup))),
            ("fast-locked", bench::fast_locked(&setup, SharedDevice::new(&setup))),
            ("offset-allocator", bench::offset_allocator(&setup, SharedDevice::new(&setup))),
        ] {
            contender.fill(&workload);
            group.bench_function(name, |bencher| bencher.iter(|| contender.run(&workload.steps)));
        }
        group.finish();
    }
    criterion.final_summary();
}
