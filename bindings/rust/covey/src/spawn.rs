//! Ranks as threads of this process.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Mutex, OnceLock};
use std::thread;

use crate::guard::{lock, panic_message};
use crate::{Communicator, Config, Error, ErrorKind, Result};

/// Runs `work` on `size` ranks, each a thread, and returns their results in rank order.
///
/// A rank that panics or returns an error counts as lost, so the others' calls fail. Once all threads have ended, the
/// first panic is passed on, or else the first error is returned.
pub fn spawn<R: Send>(size: usize, work: impl Fn(&Communicator) -> Result<R> + Sync) -> Result<Vec<R>> {
    Config::new().spawn(size, work)
}

impl Config {
    /// As [`spawn`].
    pub fn spawn<R: Send>(&self, size: usize, work: impl Fn(&Communicator) -> Result<R> + Sync) -> Result<Vec<R>> {
        let (comms, first_error, first_panic) = (self.create_all(size)?, OnceLock::new(), Mutex::new(None));
        let fail = |error: Error| _ = first_error.set(error);
        // A cause is noted before the peers learn of it, so that it comes before its effects.
        let run = |comm: Communicator| {
            let reason = match catch_unwind(AssertUnwindSafe(|| work(&comm))) {
                Ok(Ok(result)) => return comm.close().map(|()| result).map_err(fail).ok(),
                Ok(Err(error)) => {
                    fail(error.clone());
                    format!("its work failed: {error}")
                }
                Err(payload) => {
                    let reason = format!("its thread panicked: {}", panic_message(&*payload));
                    lock(&first_panic).get_or_insert(payload);
                    reason
                }
            };
            comm.handle().abandon(&reason);
            None
        };
        let results = thread::scope(|scope| {
            let start = |comm: Communicator| {
                let thread = thread::Builder::new().name(format!("rank {}", comm.rank()));
                let started = thread.spawn_scoped(scope, || run(comm));
                started.map_err(|error| fail(Error::new(ErrorKind::System, format!("spawn: no thread: {error}"))))
            };
            let threads: Vec<_> = comms.into_iter().flat_map(start).collect();
            threads
                .into_iter()
                .filter_map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)))
                .collect()
        });
        if let Some(payload) = lock(&first_panic).take() {
            resume_unwind(payload);
        }
        first_error.into_inner().map_or(Ok(results), Err)
    }
}
