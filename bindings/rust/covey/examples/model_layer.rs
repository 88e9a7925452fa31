//! One layer of a mixture of experts on four ranks, in host memory: `cargo run --example model_layer`.
//!
//! A trainer's weights are resharded for it, a tensor-parallel result is summed and normed, and the tokens visit their
//! experts. With `covey::Buffer`s on a stream in place of the vectors, the same calls run on GPUs.

use covey::{Communicator, Result, Routing, Sharding};

const RANKS: usize = 4;
const HIDDEN: usize = 16;
const TOKENS: usize = 3; // of each rank
const EXPERTS: usize = 8;
const TOP_K: usize = 2;

/// An expert multiplies each column by a gain.
fn gain(expert: usize, column: usize) -> f32 {
    (1 + expert + column % 3) as f32
}

/// The trainer has the gains in blocks of columns on ranks 0 and 1. Every rank gets the rows of its own experts.
fn fetch_gains(comm: &Communicator) -> Result<Vec<f32>> {
    let shape = [EXPERTS, HIDDEN];
    let (trainer, server) = (Sharding::new(0..2).split(2, 1), Sharding::new(0..RANKS).split(RANKS, 0));
    let mut trained = Vec::new();
    if let Some(part) = trainer.locate(&shape, comm.rank())? {
        trained.extend(part[0].clone().flat_map(|expert| part[1].clone().map(move |column| gain(expert, column))));
    }
    let mut gains = vec![0.0; EXPERTS / RANKS * HIDDEN];
    comm.reshard(&trained, &mut gains, &shape, &trainer, &server)?;
    Ok(gains)
}

/// Returns how many rows each of this rank's experts served.
fn layer(comm: &Communicator) -> Result<Vec<i32>> {
    let (rank, gains) = (comm.rank(), fetch_gains(comm)?);

    let mut x = Vec::from_iter((0..RANKS * TOKENS * HIDDEN).map(|at| ((at * (rank + 2)) % 11) as f32 - 5.0));
    let mut residual = vec![1.0; x.len()];
    comm.all_reduce_rms_norm(&mut x, &mut residual, &[1.0; HIDDEN], 1e-6)?;

    let tokens = &x[rank * TOKENS * HIDDEN..][..TOKENS * HIDDEN];
    let experts = Vec::from_iter((0..TOKENS * TOP_K).map(|choice| ((choice * 3 + rank * rank) % EXPERTS) as i32));
    let rows = vec![0; RANKS * TOKENS * TOP_K];
    let (mut routed, mut counts) = (vec![0.0; rows.len() * HIDDEN], vec![0; EXPERTS / RANKS]);
    let mut routing = Routing { experts, rows, top_k: TOP_K, expert_count: EXPERTS, max_tokens: TOKENS };
    comm.dispatch(tokens, &mut routed, &mut counts, HIDDEN, &mut routing, None)?;

    let mut rows = routed.chunks_mut(HIDDEN);
    for (&count, gains) in counts.iter().zip(gains.chunks(HIDDEN)) {
        for row in rows.by_ref().take(count as usize) {
            row.iter_mut().zip(gains).for_each(|(element, gain)| *element *= gain);
        }
    }
    let mut output = vec![0f32; tokens.len()];
    comm.combine(&routed, &mut output, Some(&[0.5; TOKENS * TOP_K]), HIDDEN, &routing, None)?;

    for (at, found) in output.iter().enumerate() {
        let chosen = &routing.experts[at / HIDDEN * TOP_K..][..TOP_K];
        let expected: f32 = chosen.iter().map(|&expert| tokens[at] * gain(expert as usize, at % HIDDEN) * 0.5).sum();
        assert_eq!(*found, expected);
    }
    Ok(counts)
}

fn main() -> Result<()> {
    let counts = covey::spawn(RANKS, layer)?.concat();
    println!("the experts served {} rows: {counts:?}", counts.iter().sum::<i32>());
    Ok(())
}
