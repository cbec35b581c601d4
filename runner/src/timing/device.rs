//! The device under a benchmark.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use allocheck_model::sim::SimDevice;
use allocheck_model::{Action, Device, DeviceWrapper, Setup};

/// A simulated device that threads can share, and that can time itself. A clone is the same device.
#[derive(Clone)]
pub struct SharedDevice(Arc<Mutex<Inner>>);

struct Inner {
    device: SimDevice,
    meter: Option<Meter>,
}

/// What the driver did since it was last asked.
#[derive(Clone, Copy, Default)]
pub(super) struct Meter {
    pub calls: u32,
    pub time: Duration,
    /// Whether memory was obtained, returned or refused.
    pub moved_memory: bool,
    pub refused: bool,
}

impl SharedDevice {
    /// The setup's device.
    pub fn new(setup: &Setup) -> SharedDevice {
        SharedDevice(Arc::new(Mutex::new(Inner {
            device: SimDevice::new(&setup.device),
            meter: None,
        })))
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.0.lock().expect("the simulated device does not panic")
    }

    /// Lends the device itself for one op.
    pub(super) fn lend<T>(&self, op: impl FnOnce(&mut SimDevice) -> T) -> T {
        let Inner { device, meter } = &mut *self.lock();
        device.begin_op();
        let result = op(device);
        if let Some(meter) = meter.as_mut().filter(|_| !device.seen().calls.is_empty()) {
            meter.calls += 1;
            meter.moved_memory = true;
        }
        result
    }

    /// Reads the meter and starts it again. It does not run before the first reading.
    pub(super) fn read_meter(&self) -> Meter {
        self.lock().meter.replace(Meter::default()).unwrap_or_default()
    }
}

impl DeviceWrapper for SharedDevice {
    fn around<T>(&mut self, call: impl FnOnce(&mut dyn Device) -> T) -> T {
        let Inner { device, meter } = &mut *self.lock();
        device.begin_op();
        let Some(meter) = meter else { return call(device) };
        let started = Instant::now();
        let result = call(device);
        meter.time += started.elapsed();
        meter.calls += 1;
        meter.moved_memory |= !device.seen().calls.is_empty();
        meter.refused |= device.seen().calls.iter().any(|call| call.action == Action::Refused);
        result
    }
}
