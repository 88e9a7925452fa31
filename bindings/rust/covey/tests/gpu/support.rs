//! Ways to run a test. Each skips without a GPU, runs while no other test does, and has a time limit.
//!
//! A test's body is one or more calls of [`alone`], [`threads`], [`processes`] or [`both`], which do not nest.

use std::cell::Cell;
use std::io::{self, Write};
use std::process::{self, Command, Stdio};
use std::sync::{Mutex, OnceLock, PoisonError, mpsc};
use std::time::{Duration, Instant};
use std::{env, ptr, thread};

use covey::{Buffer, Communicator, Config, Error, ErrorKind, Result, Stream, UniqueId};

/// It allows for compiling kernels on a busy machine.
const TIME_LIMIT: Duration = Duration::from_secs(120);

/// In a rank's process: which of the test's calls of `processes` it is for, and its rank.
const JOB: &str = "RUST_TEST_JOB";
const RANK: &str = "COVEY_RANK";
const FINISHED: &str = "this rank has finished";

fn test_name() -> String {
    thread::current().name().expect("a test's thread has its name").into()
}

/// Past the harness's capture of output.
pub fn say(text: &str) {
    _ = writeln!(io::stderr(), "{}: {text}", test_name());
}

fn watched(body: impl FnOnce() -> Result<()>) {
    let (_running, ended) = mpsc::channel::<()>();
    _ = thread::Builder::new().name(test_name()).spawn(move || {
        if ended.recv_timeout(TIME_LIMIT) == Err(mpsc::RecvTimeoutError::Timeout) {
            say("it hangs");
            process::abort();
        }
    });
    body().unwrap();
}

/// Waits for earlier tests' memory to be freed, which would stall threads' replays. Its streams keep the contexts from
/// being made anew for each test.
fn settle() {
    static STREAMS: OnceLock<[Stream; 2]> = OnceLock::new();
    for stream in STREAMS.get_or_init(|| [0, 1].map(|rank| Stream::new(device(rank)).unwrap())) {
        let (owner, freed) = mpsc::channel::<()>();
        // SAFETY: it has no elements.
        drop(unsafe { Buffer::<u8>::from_raw(stream, ptr::null_mut(), 0, owner) });
        _ = freed.recv();
        stream.synchronize().expect("an earlier test's kernel has faulted");
    }
}

/// Runs `body` in the test's own process.
pub fn alone(body: impl FnOnce() -> Result<()>) {
    static TURN: Mutex<()> = Mutex::new(());
    if env::var_os(JOB).is_some() {
        return;
    }
    let why = match covey::gpu_count() {
        Ok(0) => "there is no GPU".into(),
        Err(error) => error.to_string(),
        Ok(_) => {
            let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
            return watched(|| {
                settle();
                body()
            });
        }
    };
    assert!(env::var_os("RUST_TESTS_NEED_GPU").is_none(), "RUST_TESTS_NEED_GPU is set, but {why}");
    say(&format!("skipped: {why}"));
}

/// The GPU of a rank.
pub fn device(rank: usize) -> usize {
    rank % covey::gpu_count().unwrap()
}

/// Its calls fail before the test's time is up, with an error that says more.
pub fn config() -> Config {
    Config::new().timeout(TIME_LIMIT / 4).connect_timeout(TIME_LIMIT / 2)
}

/// Runs `work` on ranks that are threads, each with a stream of its own. On one GPU they share a context.
pub fn threads(size: usize, work: impl Fn(&Communicator, &Stream) -> Result<()> + Sync) {
    alone(|| {
        let run = |comm: &Communicator| work(comm, &Stream::new(device(comm.rank()))?);
        config().devices((0..size).map(device)).spawn(size, run).map(drop)
    });
}

/// Runs `work` on ranks that are processes, each this test run again. They must all exit well.
pub fn processes(size: usize, work: impl FnOnce(Communicator, &Stream) -> Result<()>) {
    processes_with(size, &[], work);
}

/// As [`processes`], with these variables in the ranks' environment.
pub fn processes_with(size: usize, settings: &[(&str, &str)], work: impl FnOnce(Communicator, &Stream) -> Result<()>) {
    thread_local!(static JOBS: Cell<usize> = const { Cell::new(0) });
    let job = JOBS.replace(JOBS.get() + 1).to_string();
    if env::var(JOB).is_ok_and(|wanted| wanted == job) {
        let device = device(env::var(RANK).unwrap().parse().unwrap());
        watched(|| work(config().device(device).init()?, &Stream::new(device)?));
        return println!("{FINISHED}");
    }
    alone(|| {
        let id = UniqueId::local()?;
        let start = |rank| {
            let mut command = Command::new(env::current_exe().unwrap());
            command.args([&test_name(), "--exact", "--nocapture", "--include-ignored"]).env(JOB, &job);
            command.envs(settings.iter().copied());
            id.configure(&mut command, rank, size).stdout(Stdio::piped()).spawn().unwrap()
        };
        let ranks: Vec<_> = (0..size).map(start).collect();
        let outputs: Vec<_> = ranks.into_iter().map(|rank| rank.wait_with_output().unwrap()).collect();
        for (rank, output) in outputs.iter().enumerate() {
            let printed = String::from_utf8_lossy(&output.stdout);
            assert!(output.status.success() && printed.contains(FINISHED), "rank {rank}: {}\n{printed}", output.status);
        }
        Ok(())
    });
}

/// Runs `work` on threads, and then on processes. Starting those takes a real GPU about a second.
pub fn both(size: usize, work: impl Fn(&Communicator, &Stream) -> Result<()> + Sync) {
    threads(size, &work);
    processes(size, |comm, stream| work(&comm, stream).and_then(|()| comm.close()));
}

/// Whole numbers below 61 that depend on the rank, the position and the iteration. Small sums of them are exact.
pub fn pattern<T: From<u8>>(rank: usize, iteration: usize, len: usize) -> Vec<T> {
    (0..len).map(|index| T::from(((index * (rank + 1) + index / 61 + 7 * rank + 13 * iteration) % 61) as u8)).collect()
}

/// The sum of all ranks' patterns.
pub fn total<T: From<u8> + std::ops::Add<Output = T>>(size: usize, iteration: usize, len: usize) -> Vec<T> {
    let add = |sum: Vec<T>, next: Vec<T>| sum.into_iter().zip(next).map(|(sum, next)| sum + next).collect();
    (0..size).map(|rank| pattern(rank, iteration, len)).reduce(add).unwrap()
}

/// The outcome's error, which must have this kind and these words.
#[track_caller]
pub fn expect_error<T>(outcome: Result<T, impl Into<Error>>, kind: ErrorKind, words: &str) -> Error {
    let error = outcome.map(drop).map_err(Into::into).expect_err(words);
    assert!(error.kind() == kind && error.to_string().contains(words), "wanted {kind:?} with {words:?}: {error:?}");
    error
}

/// Waits until `condition` holds.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIME_LIMIT / 4;
    while !condition() {
        assert!(Instant::now() < deadline, "waited in vain until {what}");
        thread::sleep(Duration::from_millis(2));
    }
}
