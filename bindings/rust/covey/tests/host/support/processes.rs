//! Ranks as processes, each of which runs the calling test again.
//!
//! There the test's first call of one of these helpers does the rank's work and exits. So a test that makes several
//! calls must pass the same work to each, and vary only the settings.

use std::process::{self, Command, Output, Stdio};
use std::{env, thread};

use covey::{Communicator, Result, UniqueId};

use super::{config, test_name, watchdog};

const CHILD: &str = "TEST_CHILD_RANK";

/// The exit code of a rank that did its work. A harness that finds no test exits with 0.
pub const PASSED: i32 = 42;

/// Variables of the ranks' environment.
pub type Settings<'s> = &'s [(&'s str, &'s str)];

/// Runs `work` with each rank's number, in processes that can join with `init`, and returns how they ended.
pub fn launch(size: usize, settings: Settings<'_>, work: impl FnOnce(usize) -> Result<()>) -> Vec<Output> {
    let _watchdog = watchdog();
    if let Ok(rank) = env::var(CHILD) {
        work(rank.parse().unwrap()).unwrap();
        process::exit(PASSED);
    }
    let id = UniqueId::local().unwrap();
    let start = |rank: usize| {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args([&test_name(), "--exact", "--nocapture"]).env(CHILD, rank.to_string());
        command.env("COVEY_INTERFACE", "lo").env_remove("COVEY_LOG");
        id.configure(&mut command, rank, size).envs(settings.iter().copied());
        let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        thread::spawn(|| child.wait_with_output().unwrap())
    };
    (0..size).map(start).collect::<Vec<_>>().into_iter().map(|reader| reader.join().unwrap()).collect()
}

/// What a rank, which must have done its work, wrote to stderr.
#[track_caller]
pub fn expect_passed(rank: &Output) -> String {
    let stderr = String::from_utf8_lossy(&rank.stderr).into_owned();
    assert_eq!(rank.status.code(), Some(PASSED), "a rank ended with {}:\n{stderr}", rank.status);
    stderr
}

/// Runs `work` on ranks that are processes, none of which may fail, and returns their stderr.
pub fn processes(size: usize, settings: Settings<'_>, work: impl FnOnce(&Communicator) -> Result<()>) -> Vec<String> {
    let ranks = launch(size, settings, |_| {
        let comm = config().init()?;
        assert_eq!(comm.size(), size);
        work(&comm)?;
        comm.close()
    });
    ranks.iter().map(expect_passed).collect()
}

/// Runs `work` in a process of its own, for what is global or opens a port, and returns its stderr.
#[track_caller]
pub fn alone(settings: Settings<'_>, work: impl FnOnce() -> Result<()>) -> String {
    expect_passed(&launch(1, settings, |_| work())[0])
}
