//! The same suite, and so the same driver calls, on the stand-in.
#![cfg(target_os = "linux")]

mod suite;

use allocheck_foreign::stand_in;
use allocheck_model::sim::{DeviceSpec, SimDevice};

#[test]
fn the_stand_in_answers_as_recorded_and_shows_corruption() {
    stand_in::keep(Box::new(SimDevice::new(&DeviceSpec::default())));
    stand_in::install(&Default::default()).unwrap();
    suite::run();
}
