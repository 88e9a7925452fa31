//! Starts the ranks, for a server that runs under no launcher. This process becomes rank 0, and the workers' parent.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use covey::{Communicator, Config, UniqueId};

use crate::Result;
use crate::options::Options;

/// Carries the job's id over rank 0's restart.
const ID: &str = "INFERENCE_SERVER_ID";
const THREADS: &str = "RAYON_NUM_THREADS";

/// Starts the workers with the environment that a launcher would have given them, and joins them as rank 0.
pub fn start_ranks(options: &Options, size: usize, config: Config) -> Result<Communicator> {
    let Ok(id) = env::var(ID) else { return restart_as_rank_0(size) };
    let id = id.parse()?;
    let mut workers = (1..size).map(|rank| start_worker(options, &id, rank, size)).collect::<Result<Vec<_>>>()?;
    let joined = join(config, &mut workers);
    for (rank, mut worker) in (1..).zip(workers) {
        if joined.is_err() {
            worker.kill().ok();
        }
        // Covey tells that a rank has gone. Only its parent learns how, and must collect it.
        thread::spawn(move || worker.wait().map(|status| crate::say(format_args!("rank {rank} has ended ({status})"))));
    }
    joined
}

/// To Covey a rank that dies before it joins is only slow, so its parent watches for that.
fn join(config: Config, workers: &mut [Child]) -> Result<Communicator> {
    let comm = config.blocking(false).init()?;
    while !comm.is_ready()? {
        for (rank, worker) in (1..).zip(&mut *workers) {
            if let Some(status) = worker.try_wait()? {
                return Err(format!("rank {rank} ended before all had joined ({status})").into());
            }
        }
        thread::sleep(Duration::from_millis(10));
    }
    Ok(comm)
}

/// Covey's `init` and Candle's thread pools read the environment, which safe Rust cannot change in a running program.
/// So this starts the program afresh, in the same process.
fn restart_as_rank_0(size: usize) -> Result<Communicator> {
    let id = UniqueId::local()?;
    let mut command = Command::new(env::current_exe()?);
    id.configure(&mut command, 0, size).env(ID, id.to_string()).args(env::args_os().skip(1));
    if env::var_os(THREADS).is_none() {
        command.env(THREADS, (thread::available_parallelism()?.get() / size).max(1).to_string());
    }
    Err(format!("cannot start rank 0: {}", command.exec()).into())
}

fn start_worker(options: &Options, id: &UniqueId, rank: usize, size: usize) -> Result<Child> {
    let mut command = Command::new(env::current_exe()?);
    command.arg(&options.folder).arg("--timeout").arg(options.timeout.as_secs_f64().to_string()).stdin(Stdio::null());
    let started = id.configure(&mut command, rank, size).spawn();
    started.map_err(|error| format!("cannot start rank {rank}: {error}").into())
}
