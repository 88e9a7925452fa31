//! A tensor-parallel inference server. Every rank holds a shard of a GPT-2 model, and rank 0 also answers HTTP requests.

#![forbid(unsafe_code)]

mod checkpoint;
mod generation;
mod http;
mod launch;
mod model;
mod options;
mod service;

use std::fmt::Display;
use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::process::{self, ExitCode};
use std::time::Duration;

use covey::{Communicator, Config};

use crate::checkpoint::Checkpoint;
use crate::model::Model;
use crate::options::{Options, USAGE};

type Error = Box<dyn std::error::Error + Send + Sync>;
type Result<T, E = Error> = std::result::Result<T, E>;

/// The ranks meet before they load anything, so this need only cover starting a process.
const JOIN_TIMEOUT: Duration = Duration::from_secs(30);
const LOAD_TIMEOUT: Duration = Duration::from_secs(600);

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    say(error);
    ExitCode::FAILURE
}

fn run() -> Result<()> {
    let Some(options) = Options::parse(std::env::args_os().skip(1))? else {
        return Ok(writeln!(io::stdout(), "{USAGE}")?);
    };
    let checkpoint = Checkpoint::open(&options.folder)?;
    let config = Config::new().timeout(options.timeout).connect_timeout(JOIN_TIMEOUT);
    let comm = match options.ranks {
        Some(size) => {
            checkpoint.dimensions.check_split(size)?;
            launch::start_ranks(&options, size, config)?
        }
        None => config.init()?,
    };
    serve(&comm, &options, &checkpoint).inspect_err(|error| comm.abandon(error))
}

/// A rank's life in the job.
fn serve(comm: &Communicator, options: &Options, checkpoint: &Checkpoint) -> Result<()> {
    let model = Model::load(checkpoint, comm.rank(), comm.size())?;
    if comm.rank() != 0 {
        wait_until_loaded(comm)?;
        return generation::follow(comm, &model);
    }

    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, options.port))
        .map_err(|error| format!("cannot listen on port {}: {error}. Choose another with --port", options.port))?;
    let tokenizer = checkpoint::tokenizer(&options.folder)?;
    let pids = wait_until_loaded(comm)?;
    writeln!(io::stdout(), "listening on http://{}", listener.local_addr()?)?;
    service::run(comm, &model, tokenizer, listener, pids);
    Ok(())
}

/// Collective. Gives each rank's pid.
fn wait_until_loaded(comm: &Communicator) -> Result<Vec<u32>> {
    let mut pids = vec![0; comm.size()];
    comm.timeout(LOAD_TIMEOUT).all_gather(&process::id(), &mut pids)?;
    Ok(pids)
}

/// One write, so that the ranks' lines do not mix, and no panic if nobody reads them.
fn say(message: impl Display) {
    io::stderr().write_all(format!("covey-server: {message}\n").as_bytes()).ok();
}
