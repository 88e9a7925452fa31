//! Starts the ranks, for a server that runs under no launcher. This process becomes rank 0, and the workers' parent.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::{env, thread};

use covey::UniqueId;

use crate::Result;
use crate::options::Options;

/// Carries the job's id over rank 0's restart.
const ID: &str = "INFERENCE_SERVER_ID";
const THREADS: &str = "RAYON_NUM_THREADS";

/// Afterwards every rank has the environment that a launcher would have given it.
pub fn start_ranks(options: &Options, size: usize) -> Result<()> {
    let Ok(id) = env::var(ID) else { return restart_as_rank_0(size) };
    let id = id.parse()?;
    (1..size).try_for_each(|rank| start_worker(options, &id, rank, size))
}

/// Covey's `init` and Candle's thread pools read the environment, which safe Rust cannot change in a running program.
/// So this starts the program afresh, in the same process.
fn restart_as_rank_0(size: usize) -> Result<()> {
    let id = UniqueId::local()?;
    let mut command = Command::new(env::current_exe()?);
    id.configure(&mut command, 0, size).env(ID, id.to_string()).args(env::args_os().skip(1));
    if env::var_os(THREADS).is_none() {
        command.env(THREADS, (thread::available_parallelism()?.get() / size).max(1).to_string());
    }
    Err(format!("cannot start rank 0: {}", command.exec()).into())
}

fn start_worker(options: &Options, id: &UniqueId, rank: usize, size: usize) -> Result<()> {
    let mut command = Command::new(env::current_exe()?);
    command.arg(&options.folder).arg("--timeout").arg(options.timeout.as_secs_f64().to_string()).stdin(Stdio::null());
    let started = id.configure(&mut command, rank, size).spawn();
    let mut worker = started.map_err(|error| format!("cannot start rank {rank}: {error}"))?;
    // Covey tells that a rank has gone. Only its parent learns how, and must collect it.
    thread::spawn(move || {
        if let Ok(status) = worker.wait() {
            crate::say(format_args!("rank {rank} has ended ({status})"));
        }
    });
    Ok(())
}
