//! The same suite, and so the same driver calls, on the shim.
#![cfg(target_os = "linux")]

mod suite;

use allocheck_foreign::shim;
use allocheck_model::sim::{DeviceSpec, SimDevice};

#[test]
fn the_shim_answers_as_recorded_and_shows_corruption() {
    shim::keep(Box::new(SimDevice::new(&DeviceSpec::default())));
    shim::install(&Default::default()).unwrap();
    suite::run();
}
