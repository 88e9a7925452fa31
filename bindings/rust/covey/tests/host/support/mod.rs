//! What the tests share. Each begins with [`watchdog`], or with a helper that has one.

mod allocator;
mod processes;

use std::fmt::Debug;
use std::io::Write;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{io, process, thread};

use covey::{Communicator, Config, Error, ErrorKind, Result};

pub use {allocator::*, processes::*};

/// Far more than any call takes on a busy machine, and less than the watchdog gives a test.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Ends the process, naming the test, unless the result is dropped in time.
#[must_use]
pub fn watchdog() -> impl Sized {
    let (test, (running, ended)) = (test_name(), mpsc::channel::<()>());
    thread::spawn(move || {
        if ended.recv_timeout(3 * PATIENCE) == Err(mpsc::RecvTimeoutError::Timeout) {
            _ = writeln!(io::stderr(), "the test {test} hangs"); // `eprintln!` would be captured
            process::abort();
        }
    });
    running
}

/// The harness gives a test's thread its name.
fn test_name() -> String {
    thread::current().name().unwrap_or("with no name").to_owned()
}

/// Deadlines that turn a hang into an error.
pub fn config() -> Config {
    Config::new().timeout(PATIENCE).connect_timeout(PATIENCE)
}

/// Runs `work` on ranks that are threads, under a watchdog. None may fail.
#[track_caller]
pub fn threads<R: Send>(size: usize, work: impl Fn(&Communicator) -> Result<R> + Sync) -> Vec<R> {
    let _watchdog = watchdog();
    config().spawn(size, work).unwrap()
}

/// Bits that depend on all of these.
pub fn noise(rank: usize, position: usize, iteration: usize) -> u64 {
    let mix = |state: u64, word: usize| {
        let state = (state ^ word as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        state ^ (state >> 29)
    };
    [rank, position, iteration, 0].into_iter().fold(0x2545_f491_4f6c_dd1d, mix)
}

/// A rank's data: numbers below 100, whose sums are exact in `f32` and in the wider integers.
pub fn pattern<T: From<u8>>(rank: usize, len: usize, iteration: usize) -> Vec<T> {
    (0..len).map(|position| T::from((noise(rank, position, iteration) % 100) as u8)).collect()
}

/// The sum of the patterns of `size` ranks.
pub fn pattern_sum<T: From<u8> + std::iter::Sum>(size: usize, len: usize, iteration: usize) -> Vec<T> {
    let at = |position| (0..size).map(|rank| T::from((noise(rank, position, iteration) % 100) as u8)).sum();
    (0..len).map(at).collect()
}

/// The outcome's error, which must have this kind and these words.
#[track_caller]
pub fn expect_error<T: Debug>(outcome: Result<T, impl Into<Error>>, kind: ErrorKind, words: &str) -> Error {
    let error = outcome.map_err(Into::into).expect_err(words);
    assert!(error.kind() == kind && error.to_string().contains(words), "wanted {kind:?} with {words:?}: {error:?}");
    error
}

/// Waits until `condition` holds.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "waited in vain until {what}");
        thread::sleep(Duration::from_millis(2));
    }
}
