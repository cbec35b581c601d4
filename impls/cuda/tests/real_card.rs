//! The suite on a real GPU. It fails if there is none.
#![cfg(target_os = "linux")]

mod suite;

#[test]
#[ignore = "needs a GPU that nothing else is using"]
fn card_answers_as_recorded_and_shows_corruption() {
    suite::run();
}
