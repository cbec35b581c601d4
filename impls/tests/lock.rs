//! The lock of `fast-locked` and of the pluggable library.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use std::time::Duration;

use allocheck_impls::{Lock, Poisoned};

#[test]
fn no_update_is_lost_whether_the_others_spin_or_sleep() {
    let count = Lock::new(0);
    let add_one = |step: u32| {
        let mut count = count.lock().unwrap();
        let before = *count;
        if step.is_multiple_of(1_000) {
            thread::sleep(Duration::from_millis(1));
        }
        *count = before + 1;
    };
    thread::scope(|scope| (0..8).for_each(|_| _ = scope.spawn(|| (0..10_000).for_each(add_one))));
    assert_eq!(*count.lock().unwrap(), 80_000);
}

#[test]
fn a_panic_with_the_lock_in_hand_poisons_it_for_good() {
    let lock = Lock::new(());
    let panics = || {
        let _held = lock.lock();
        panic!("midway");
    };
    assert!(catch_unwind(AssertUnwindSafe(panics)).is_err());
    assert_eq!([lock.lock().err(), lock.lock().err()], [Some(Poisoned); 2]);
}

#[test]
fn a_destructor_may_take_it_while_another_panic_unwinds() {
    struct Frees<'a>(&'a Lock<u32>);
    impl Drop for Frees<'_> {
        fn drop(&mut self) {
            *self.0.lock().unwrap() += 1;
        }
    }

    let frees = Lock::new(0);
    let panics = || {
        let _block = Frees(&frees);
        panic!("elsewhere");
    };
    assert!(catch_unwind(AssertUnwindSafe(panics)).is_err());
    assert_eq!(*frees.lock().unwrap(), 1);
}
