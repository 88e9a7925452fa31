//! Ranks as threads of this process.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::OnceLock;
use std::thread;

use crate::guard::panic_message;
use crate::{Communicator, Config, Error, ErrorKind, Result};

/// Runs `work` on `size` ranks, each a thread, and returns their results in rank order.
///
/// A rank that panics or returns an error counts as lost, so the others' calls fail. The first such error is returned,
/// and a panic is passed on, once all threads have ended.
pub fn spawn<R: Send>(size: usize, work: impl Fn(&Communicator) -> Result<R> + Sync) -> Result<Vec<R>> {
    Config::new().spawn(size, work)
}

impl Config {
    /// As [`spawn`].
    pub fn spawn<R: Send>(&self, size: usize, work: impl Fn(&Communicator) -> Result<R> + Sync) -> Result<Vec<R>> {
        let (comms, first_error) = (self.create_all(size)?, OnceLock::new());
        let fail = |error: Error| first_error.get_or_init(|| error);
        let run = |comm: Communicator| {
            let outcome = catch_unwind(AssertUnwindSafe(|| work(&comm)));
            let reason = match outcome {
                Ok(Ok(result)) => return Ok(comm.close().map(|()| result).map_err(fail).ok()),
                Ok(Err(ref error)) => format!("its work failed: {}", fail(error.clone())),
                Err(ref payload) => format!("its thread panicked: {}", panic_message(&**payload)),
            };
            comm.handle().abandon(&reason);
            outcome.map(Result::ok)
        };
        let outcomes: Vec<_> = thread::scope(|scope| {
            let start = |comm: Communicator| {
                let thread = thread::Builder::new().name(format!("rank {}", comm.rank()));
                let started = thread.spawn_scoped(scope, || run(comm));
                started.map_err(|error| fail(Error::new(ErrorKind::System, format!("spawn: no thread: {error}"))))
            };
            let threads: Vec<_> = comms.into_iter().flat_map(start).collect();
            threads.into_iter().map(|thread| thread.join().and_then(|outcome| outcome)).collect()
        });
        let results = outcomes.into_iter().filter_map(|outcome| outcome.unwrap_or_else(|panic| resume_unwind(panic)));
        let results = results.collect();
        first_error.into_inner().map_or(Ok(results), Err)
    }
}
