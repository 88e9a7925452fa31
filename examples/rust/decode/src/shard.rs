//! One rank's part of the model, on its GPU.

use std::sync::Arc;

use covey::cudarc::driver::{CudaContext, CudaFunction, CudaStream, LaunchConfig, PushKernelArg};
use covey::cudarc::nvrtc::Ptx;
use covey::{Buffer, Communicator, Graph, Kernel, Op, Result};

use crate::model::{HIDDEN, INNER, Model, POSITIONS, VOCABULARY};

pub const LARGEST_BATCH: usize = 4;

/// All its memory is in `Buffer`s, which graphs can co-own. Graphs of all batch sizes use the same ones.
pub struct Shard {
    kernels: Kernels,
    tokens: Buffer<f32>,
    positions: Buffer<f32>,
    layers: Vec<[Buffer<f32>; 2]>,
    head: Buffer<f32>,
    /// A token and its position for each sequence.
    pub inputs: Buffer<u32>,
    x: Buffer<f32>,
    inner: Buffer<f32>,
    pub logits: Buffer<f32>,
}

impl Shard {
    pub fn new(model: &Model, comm: &Communicator, device: usize) -> Result<Self> {
        let stream = CudaContext::new(device)?.new_stream()?;
        let upload = |weights: &[f32]| -> Result<_> { Ok(Buffer::try_from(stream.clone_htod(weights)?)?) };
        let shards = model.layers.iter().map(|layer| layer.shard(comm.rank(), comm.size()));
        Ok(Self {
            tokens: upload(&model.tokens)?,
            positions: upload(&model.positions)?,
            layers: shards.map(|layer| Ok([upload(&layer.up)?, upload(&layer.down)?])).collect::<Result<_>>()?,
            head: upload(&model.head)?,
            inputs: Buffer::zeros(&stream, LARGEST_BATCH * 2)?,
            x: Buffer::zeros(&stream, LARGEST_BATCH * HIDDEN)?,
            inner: Buffer::zeros(&stream, LARGEST_BATCH * INNER / comm.size())?,
            logits: Buffer::zeros(&stream, LARGEST_BATCH * VOCABULARY)?,
            kernels: Kernels { embed: load(&stream, "embed")?, linear: load(&stream, "linear")?, stream },
        })
    }

    /// Queues the work that turns the inputs into logits.
    pub fn forward(&mut self, comm: &Communicator, batch: usize) -> Result<()> {
        assert!(batch <= LARGEST_BATCH);
        let kernels = &self.kernels;
        let mut embed = kernels.stream.launch_builder(&kernels.embed);
        embed.arg(&self.inputs).arg(&self.tokens).arg(&(VOCABULARY as u32));
        embed.arg(&self.positions).arg(&(POSITIONS as u32)).arg(&mut self.x);
        // SAFETY: the buffers are on this stream, and have room for the batch; any input picks a row that exists.
        unsafe { embed.launch(grid(batch, HIDDEN)) }?;
        for [up, down] in &self.layers {
            kernels.linear(batch, &self.x, up, &mut self.inner, false, 0.0)?;
            // One rank alone adds its part to x, so that the sum has x once.
            kernels.linear(batch, &self.inner, down, &mut self.x, comm.rank() == 0, f32::MIN)?;
            comm.all_reduce(&mut self.x.slice_mut(..batch * HIDDEN)?, Op::Sum)?;
        }
        kernels.linear(batch, &self.x, &self.head, &mut self.logits, false, f32::MIN)
    }

    /// Records `forward` for one batch size.
    pub fn capture(&mut self, comm: &Communicator, batch: usize) -> Result<Graph> {
        let kernels = self.kernels.clone();
        let mut graph = Graph::capture(&kernels.stream, || self.forward(comm, batch))?;
        graph.keep(kernels); // it has found the buffers and the communicator by itself
        Ok(graph)
    }
}

#[derive(Clone)]
struct Kernels {
    stream: Arc<CudaStream>,
    embed: CudaFunction,
    linear: CudaFunction,
}

impl Kernels {
    fn linear(
        &self,
        batch: usize,
        input: &Buffer<f32>,
        weights: &Buffer<f32>,
        output: &mut Buffer<f32>,
        adds: bool,
        least: f32,
    ) -> Result<()> {
        let (rows, columns) = (input.len() / LARGEST_BATCH, output.len() / LARGEST_BATCH);
        assert_eq!(weights.len(), rows * columns);
        let (width, adds) = (rows as i32, i32::from(adds));
        let mut linear = self.stream.launch_builder(&self.linear);
        linear.arg(input).arg(weights).arg(output).arg(&width).arg(&adds).arg(&least);
        // SAFETY: the buffers are on this stream, and their shapes fit each other and the batch.
        unsafe { linear.launch(grid(batch, columns)) }?;
        Ok(())
    }
}

fn grid(batch: usize, threads: usize) -> LaunchConfig {
    LaunchConfig { grid_dim: (batch as u32, 1, 1), block_dim: (threads as u32, 1, 1), shared_mem_bytes: 0 }
}

/// Covey compiles it, since it finds NVRTC without a toolkit and caches the result.
fn load(stream: &CudaStream, name: &str) -> Result<CudaFunction> {
    let (major, minor) = stream.context().compute_capability()?;
    let cubin = Kernel::new(include_str!("kernels.cu"), name)?.cubin((10 * major + minor) as usize)?.to_vec();
    Ok(stream.context().load_module(Ptx::from_binary(cubin))?.load_function(name)?)
}
