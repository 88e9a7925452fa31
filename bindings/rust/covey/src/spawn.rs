//! Ranks as threads of this process.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Mutex;
use std::thread;

use crate::guard::{lock, panic_message};
use crate::{Communicator, Config, Error, ErrorKind, Result};

/// Runs `work` on `size` ranks, each a thread, and returns their results in rank order.
///
/// A rank that panics or returns an error counts as lost, so the others' calls fail. Once all threads have ended, the
/// first panic is passed on, or else the first error is returned. For errors of another type, see [`try_spawn`].
pub fn spawn<R: Send>(size: usize, work: impl Fn(&Communicator) -> Result<R> + Sync) -> Result<Vec<R>> {
    Config::new().spawn(size, work)
}

/// As [`spawn`], for work that has a type of error of its own, such as `anyhow::Error`.
///
/// ```
/// type AnyError = Box<dyn std::error::Error + Send + Sync>;
///
/// fn work(comm: &covey::Communicator) -> Result<u32, AnyError> {
///     let mut x = "21".parse()?;
///     comm.all_reduce(&mut x, covey::Op::Sum)?;
///     Ok(x)
/// }
///
/// assert_eq!(covey::try_spawn(2, work)?, [42; 2]);
/// # Ok::<(), AnyError>(())
/// ```
pub fn try_spawn<R: Send, E: From<Error> + Display + Send>(
    size: usize,
    work: impl Fn(&Communicator) -> Result<R, E> + Sync,
) -> Result<Vec<R>, E> {
    Config::new().try_spawn(size, work)
}

impl Config {
    /// As [`spawn`].
    pub fn spawn<R: Send>(&self, size: usize, work: impl Fn(&Communicator) -> Result<R> + Sync) -> Result<Vec<R>> {
        self.try_spawn(size, work)
    }

    /// As [`try_spawn`].
    pub fn try_spawn<R: Send, E: From<Error> + Display + Send>(
        &self,
        size: usize,
        work: impl Fn(&Communicator) -> Result<R, E> + Sync,
    ) -> Result<Vec<R>, E> {
        let (comms, first_error, first_panic) = (self.create_all(size)?, Mutex::new(None), Mutex::new(None));
        let fail = |error: Error| _ = lock(&first_error).get_or_insert(error.into());
        // A cause is noted before the peers learn of it, so that it comes before its effects.
        let run = |comm: Communicator| {
            let reason = match catch_unwind(AssertUnwindSafe(|| work(&comm))) {
                Ok(Ok(result)) => return comm.close().map(|()| result).map_err(fail).ok(),
                Ok(Err(error)) => {
                    let reason = format!("its work failed: {error:#}"); // the form that has an error's causes
                    lock(&first_error).get_or_insert(error);
                    reason
                }
                Err(payload) => {
                    let reason = format!("its thread panicked: {}", panic_message(&*payload));
                    lock(&first_panic).get_or_insert(payload);
                    reason
                }
            };
            comm.abandon(reason);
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
        lock(&first_error).take().map_or(Ok(results), Err)
    }
}
