//! Decodes greedily with a model that is split over GPUs, first call by call and then by replaying graphs.

mod model;
mod shard;

use std::time::{Duration, Instant};

use covey::{Communicator, Config, Error, Result};

use crate::model::{Model, POSITIONS, VOCABULARY};
use crate::shard::{LARGEST_BATCH, Shard};

const BATCHES: [usize; 2] = [1, LARGEST_BATCH];
/// The GPU adds in another order than the CPU.
const TOLERANCE: f32 = 1e-3;

/// What one sequence gave at one step.
#[derive(PartialEq)]
struct Prediction {
    token: usize,
    position: usize,
    logits: Vec<f32>,
}

struct Run {
    predictions: Vec<Prediction>,
    /// The median of its steps.
    step_time: Duration,
}

/// `step` queues the model for a batch size. The size changes now and then, as sequences come and go in a server.
fn decode(shard: &mut Shard, mut step: impl FnMut(&mut Shard, usize) -> Result<()>) -> Result<Run> {
    let mut tokens: [usize; LARGEST_BATCH] = std::array::from_fn(|sequence| 7 * sequence);
    let (mut predictions, mut times) = (Vec::new(), Vec::new());
    for position in 0..POSITIONS {
        let (batch, start) = (if position % 4 == 3 { BATCHES[1] } else { BATCHES[0] }, Instant::now());
        // The refill, the step and the read are in stream order, and only the read waits.
        shard.inputs.copy_from(tokens.map(|token| [token as u32, position as u32]).as_flattened())?;
        step(shard, batch)?;
        let logits = shard.logits.slice(..batch * VOCABULARY)?.to_vec()?;
        times.push(start.elapsed());
        for (token, logits) in tokens.iter_mut().zip(logits.chunks(VOCABULARY)) {
            predictions.push(Prediction { token: *token, position, logits: logits.to_vec() });
            *token = (0..VOCABULARY).max_by(|&left, &right| logits[left].total_cmp(&logits[right])).unwrap_or(0);
        }
    }
    times.sort();
    Ok(Run { predictions, step_time: times[times.len() / 2] })
}

fn run_rank(model: &Model, comm: &Communicator, device: usize) -> Result<[Run; 2]> {
    let mut shard = Shard::new(model, comm, device)?;
    let eager = decode(&mut shard, |shard, batch| shard.forward(comm, batch))?;
    let [small, large] = [shard.capture(comm, BATCHES[0])?, shard.capture(comm, BATCHES[1])?];
    // Where ranks share a GPU, one that is still preparing would wait for the other's replay, which waits for it.
    comm.barrier()?;
    let replayed = decode(&mut shard, |_, batch| if batch == BATCHES[0] { small.launch() } else { large.launch() })?;
    comm.check()?; // a replay that fails leaves NaN, and the reason here
    Ok([eager, replayed])
}

fn verify(model: &Model, ranks: &[[Run; 2]]) -> Result<()> {
    let first = &ranks[0][0].predictions;
    for Prediction { token, position, logits } in first {
        let expected = model.logits(*token, *position);
        if !logits.iter().zip(expected).all(|(logit, expected)| (logit - expected).abs() <= TOLERANCE) {
            return Err(Error::other(format!("the logits of token {token} at {position} differ from the CPU's")));
        }
    }
    match ranks.iter().position(|runs| runs.iter().any(|run| run.predictions != *first)) {
        Some(rank) => Err(Error::other(format!("rank {rank}'s logits differ from rank 0's eager ones"))),
        None => Ok(()),
    }
}

fn main() -> Result<()> {
    let (model, gpus) = (Model::new(), covey::gpu_count()?.clamp(1, 4));
    let size = if gpus == 4 { 4 } else { 2 };
    let config = Config::new().devices(0..gpus).timeout(Duration::from_secs(60));
    let ranks = config.spawn(size, |comm| run_rank(&model, comm, comm.rank() % gpus))?;
    verify(&model, &ranks)?;
    let [eager, replayed] = &ranks[0];
    println!("{size} ranks on {} GPU(s): all {POSITIONS} steps match the CPU, eager and replayed", gpus.min(size));
    println!("eager:    {:8.1} us a step", eager.step_time.as_secs_f64() * 1e6);
    println!("replayed: {:8.1} us a step", replayed.step_time.as_secs_f64() * 1e6);
    Ok(())
}
