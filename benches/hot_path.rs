//! The standard workloads on the fast allocator, beside the offset-allocator crate.

use allocheck_runner::timing::{self, SharedDevice, Workload};
use criterion::{Criterion, SamplingMode, Throughput};

fn main() {
    let mut criterion = Criterion::default().sample_size(30).configure_from_args();
    for workload in Workload::STANDARD.into_iter().filter_map(Workload::named) {
        let mut group = criterion.benchmark_group(&workload.name);
        group.throughput(Throughput::Elements(workload.steps.len() as u64));
        group.sampling_mode(SamplingMode::Flat);
        let setup = workload.setup(None);
        for (name, mut hot_path) in [
            ("fast", timing::fast(&setup, SharedDevice::new(&setup))),
            ("fast-locked", timing::fast_locked(&setup, SharedDevice::new(&setup))),
            ("offset-allocator", timing::offset_allocator(&setup, SharedDevice::new(&setup))),
        ] {
            hot_path.prepare(&workload);
            hot_path.run(&workload.fill);
            group.bench_function(name, |bencher| bencher.iter(|| hot_path.run(&workload.steps)));
        }
        group.finish();
    }
    criterion.final_summary();
}
