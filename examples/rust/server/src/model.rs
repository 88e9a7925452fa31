//! One rank's shard of GPT-2, split as in Megatron-LM.
//!
//! Attention and the MLP each multiply by a matrix that is split by columns, and then by one that is split by rows. In
//! between, a rank needs only its own heads or columns, so each of the two ends in one all-reduce. The embedding, which
//! also gives the logits, is split by token. All ranks hold the same bits of the hidden state.

use std::ops::Range;

use candle_core::{D, DType, Device, IndexOp, Tensor};
use covey::{Communicator, Op};

use crate::Result;
use crate::checkpoint::{Checkpoint, Dimensions};

/// The keys and values of this rank's heads, for the tokens of one request.
#[derive(Default)]
pub struct Cache {
    tokens: usize,
    layers: Vec<Option<(Tensor, Tensor)>>,
}

pub struct Model {
    pub dimensions: Dimensions,
    own_tokens: Range<usize>,
    token_embedding: Tensor,
    position_embedding: Tensor,
    layers: Vec<Layer>,
    final_norm: Norm,
}

impl Model {
    pub fn load(checkpoint: &Checkpoint, rank: usize, size: usize) -> Result<Self> {
        let dimensions = checkpoint.dimensions;
        dimensions.check_split(size)?;
        let Dimensions { width, positions, vocabulary, .. } = dimensions;
        let loader = Loader { checkpoint, rank, size };
        let own_tokens = loader.share_of(vocabulary);
        Ok(Self {
            dimensions,
            token_embedding: checkpoint.block("wte.weight", [vocabulary, width], own_tokens.clone(), 0..width)?,
            own_tokens,
            position_embedding: checkpoint.block("wpe.weight", [positions, width], 0..positions, 0..width)?,
            layers: (0..dimensions.layers).map(|index| loader.layer(index)).collect::<Result<_>>()?,
            final_norm: loader.norm("ln_f")?,
        })
    }

    /// Collective. Adds `tokens` to those in the cache, and gives every rank the likeliest token to follow them.
    pub fn next_token(&self, comm: &Communicator, tokens: &[u32], cache: &mut Cache) -> Result<u32> {
        let positions = self.position_embedding.narrow(0, cache.tokens, tokens.len())?;
        let mask = causal_mask(cache.tokens, tokens.len())?;
        let mut hidden = (self.embed(comm, tokens)? + positions)?;
        cache.layers.resize(self.layers.len(), None);
        for (layer, past) in self.layers.iter().zip(&mut cache.layers) {
            hidden = (layer.attend(comm, &hidden, &mask, past)? + &hidden)?;
            hidden = (layer.feed_forward(comm, &hidden)? + &hidden)?;
        }
        cache.tokens += tokens.len();
        self.choose(comm, &self.final_norm.apply(&hidden.narrow(0, tokens.len() - 1, 1)?)?)
    }

    /// One rank has a token's row, and the others add zeros.
    fn embed(&self, comm: &Communicator, tokens: &[u32]) -> Result<Tensor> {
        let zeros = Tensor::zeros(self.dimensions.width, DType::F32, &Device::Cpu)?;
        let row_of = |token: usize| match self.own_tokens.contains(&token) {
            true => self.token_embedding.i(token - self.own_tokens.start),
            false => Ok(zeros.clone()),
        };
        let rows = tokens.iter().map(|&token| row_of(token as usize)).collect::<candle_core::Result<Vec<_>>>()?;
        sum_over_ranks(comm, &Tensor::stack(&rows, 0)?)
    }

    /// The logits stay where they are: each rank offers its best one. Of equals, the lowest token wins.
    fn choose(&self, comm: &Communicator, hidden: &Tensor) -> Result<u32> {
        let logits = hidden.matmul(&self.token_embedding.t()?)?.flatten_all()?;
        let best = logits.argmax(0)?.to_scalar::<u32>()? as usize;
        let offer = [f64::from(logits.i(best)?.to_scalar::<f32>()?), (self.own_tokens.start + best) as f64];
        let mut offers = vec![0.0; offer.len() * comm.size()];
        comm.all_gather(&offer, &mut offers)?;
        let winner = offers.chunks(2).fold(&offers[..2], |best, offer| if offer[0] > best[0] { offer } else { best });
        Ok(winner[1] as u32)
    }
}

struct Layer {
    own_heads: usize,
    attention_norm: Norm,
    query: ColumnLinear,
    key: ColumnLinear,
    value: ColumnLinear,
    attention_output: RowLinear,
    mlp_norm: Norm,
    mlp_input: ColumnLinear,
    mlp_output: RowLinear,
}

impl Layer {
    fn attend(
        &self,
        comm: &Communicator,
        hidden: &Tensor,
        mask: &Tensor,
        past: &mut Option<(Tensor, Tensor)>,
    ) -> Result<Tensor> {
        let input = self.attention_norm.apply(hidden)?;
        let tokens = input.dim(0)?;
        let by_head = |linear: &ColumnLinear| {
            linear.apply(&input)?.reshape((tokens, self.own_heads, ()))?.transpose(0, 1)?.contiguous()
        };
        let (queries, mut keys, mut values) = (by_head(&self.query)?, by_head(&self.key)?, by_head(&self.value)?);
        if let Some((past_keys, past_values)) = past {
            keys = Tensor::cat(&[&*past_keys, &keys], 1)?;
            values = Tensor::cat(&[&*past_values, &values], 1)?;
        }
        let scale = (queries.dim(2)? as f64).sqrt();
        let scores = (queries / scale)?.matmul(&keys.t()?)?.broadcast_add(mask)?;
        let weights = scores.broadcast_sub(&scores.max_keepdim(D::Minus1)?)?.exp()?;
        let mixed = weights.matmul(&values)?.broadcast_div(&weights.sum_keepdim(D::Minus1)?)?;
        *past = Some((keys, values));
        self.attention_output.apply(comm, &mixed.transpose(0, 1)?.reshape((tokens, ()))?)
    }

    fn feed_forward(&self, comm: &Communicator, hidden: &Tensor) -> Result<Tensor> {
        let inner = self.mlp_input.apply(&self.mlp_norm.apply(hidden)?)?.gelu()?;
        self.mlp_output.apply(comm, &inner)
    }
}

/// Takes the whole input, and gives this rank's columns of the output.
struct ColumnLinear {
    weight: Tensor,
    bias: Tensor,
}

impl ColumnLinear {
    fn apply(&self, input: &Tensor) -> candle_core::Result<Tensor> {
        input.matmul(&self.weight)?.broadcast_add(&self.bias)
    }
}

/// Takes this rank's columns of the input, and gives the whole output.
struct RowLinear {
    weight: Tensor,
    bias: Tensor,
}

impl RowLinear {
    fn apply(&self, comm: &Communicator, input: &Tensor) -> Result<Tensor> {
        Ok(sum_over_ranks(comm, &input.matmul(&self.weight)?)?.broadcast_add(&self.bias)?)
    }
}

struct Norm {
    weight: Tensor,
    bias: Tensor,
    epsilon: f64,
}

impl Norm {
    fn apply(&self, input: &Tensor) -> candle_core::Result<Tensor> {
        let centred = input.broadcast_sub(&input.mean_keepdim(D::Minus1)?)?;
        let deviation = (centred.sqr()?.mean_keepdim(D::Minus1)? + self.epsilon)?.sqrt()?;
        centred.broadcast_div(&deviation)?.broadcast_mul(&self.weight)?.broadcast_add(&self.bias)
    }
}

fn sum_over_ranks(comm: &Communicator, partial: &Tensor) -> Result<Tensor> {
    let mut values = partial.flatten_all()?.to_vec1::<f32>()?;
    comm.all_reduce(&mut values, Op::Sum)?;
    Ok(Tensor::from_vec(values, partial.shape(), &Device::Cpu)?)
}

/// Added to the scores of `new` tokens that follow `past` ones, it hides from each those that come after it.
fn causal_mask(past: usize, new: usize) -> candle_core::Result<Tensor> {
    let mut mask = vec![0.0f32; new * (past + new)];
    for (token, row) in mask.chunks_mut(past + new).enumerate() {
        row[past + token + 1..].fill(f32::NEG_INFINITY);
    }
    Tensor::from_vec(mask, (new, past + new), &Device::Cpu)
}

/// Knows which part of each tensor is this rank's.
struct Loader<'a> {
    checkpoint: &'a Checkpoint,
    rank: usize,
    size: usize,
}

impl Loader<'_> {
    fn share_of(&self, count: usize) -> Range<usize> {
        count * self.rank / self.size..count * (self.rank + 1) / self.size
    }

    fn layer(&self, index: usize) -> Result<Layer> {
        let Dimensions { width, heads, .. } = self.checkpoint.dimensions;
        let name = |part: &str| format!("h.{index}.{part}");
        // The queries, keys and values lie side by side in one matrix, and a rank takes its heads from each third.
        let own = self.share_of(width);
        let third = |part: usize| {
            self.columns(&name("attn.c_attn"), 3 * width, part * width + own.start..part * width + own.end)
        };
        Ok(Layer {
            own_heads: heads / self.size,
            attention_norm: self.norm(&name("ln_1"))?,
            query: third(0)?,
            key: third(1)?,
            value: third(2)?,
            attention_output: self.rows(&name("attn.c_proj"), width)?,
            mlp_norm: self.norm(&name("ln_2"))?,
            mlp_input: self.columns(&name("mlp.c_fc"), 4 * width, self.share_of(4 * width))?,
            mlp_output: self.rows(&name("mlp.c_proj"), 4 * width)?,
        })
    }

    fn columns(&self, name: &str, outputs: usize, own: Range<usize>) -> Result<ColumnLinear> {
        let width = self.checkpoint.dimensions.width;
        Ok(ColumnLinear {
            bias: self.checkpoint.vector(&format!("{name}.bias"), outputs)?.i(own.clone())?,
            weight: self.checkpoint.block(&format!("{name}.weight"), [width, outputs], 0..width, own)?,
        })
    }

    fn rows(&self, name: &str, inputs: usize) -> Result<RowLinear> {
        let width = self.checkpoint.dimensions.width;
        Ok(RowLinear {
            bias: self.checkpoint.vector(&format!("{name}.bias"), width)?,
            weight: self.checkpoint.block(
                &format!("{name}.weight"),
                [inputs, width],
                self.share_of(inputs),
                0..width,
            )?,
        })
    }

    fn norm(&self, name: &str) -> Result<Norm> {
        let Dimensions { width, epsilon, .. } = self.checkpoint.dimensions;
        Ok(Norm {
            weight: self.checkpoint.vector(&format!("{name}.weight"), width)?,
            bias: self.checkpoint.vector(&format!("{name}.bias"), width)?,
            epsilon,
        })
    }
}
