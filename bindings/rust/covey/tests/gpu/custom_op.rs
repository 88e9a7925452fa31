//! Custom ops on GPU memory. One op serves all, since each costs a compilation.

use covey::{Buffer, CustomOp, ErrorKind, Graph, OpSource, PerInput, PerOutputMut, Stream, Table, bf16};

use crate::support::{alone, both, config, expect_error, pattern, threads};

type Layer = CustomOp<bf16, (f32, PerInput<u8>, Table<f32>, PerOutputMut<f32>), f32, f32>;

fn layer() -> Layer {
    let source = OpSource::new()
        .parameters(&["scale", "shifts", "bias", "totals"])
        .prologue("x * scale + shifts[i]")
        .combine("a * 0.5f - b")
        .epilogue("totals[i] += x, bias_len ? x + bias[i % bias_len] : x");
    let builder = Layer::builder("layer")
        .prologue(|x, _, (scale, shift, _, ())| x * scale + f32::from(shift))
        .combine(|a, b| a * 0.5 - b)
        .epilogue(|x, index, (_, (), bias, total)| {
            *total += x;
            index.checked_rem(bias.len()).and_then(|index| bias.get(index)).map_or(x, |bias| x + bias)
        });
    // SAFETY: each array is used by its own stage, at `i` or within its length.
    unsafe { builder.source(source) }.build().unwrap()
}

#[test]
fn source_and_closures_give_the_same_bits() {
    const LEN: usize = 6000;
    let op = layer();
    both(2, |comm, stream| {
        let (rank, scale) = (comm.rank(), 1.1 + comm.rank() as f32);
        let (data, shifts, bias) = (pattern::<f32>(rank, 0, LEN), pattern::<u8>(rank, 1, LEN), pattern(rank, 2, 7));
        let (mut sum, mut share, mut totals) = (data.clone(), vec![0.0; LEN / 2], vec![0.0; LEN]);
        comm.all_reduce(&mut sum, op.with((scale, &shifts, &bias, &mut totals)))?;
        comm.reduce_scatter(&data, &mut share, op.with((scale, &shifts, &[0.0; 0], &mut totals[..LEN / 2])))?;
        assert!(sum != data && totals.iter().any(|&total| total != 0.0));

        let other = Stream::new(stream.device())?;
        let (input, mut gpu_sum) = (Buffer::from_slice(stream, &data)?, Buffer::from_slice(stream, &data)?);
        let (shifts, bias) = (Buffer::from_slice(&other, &shifts)?, Buffer::from_slice(stream, &bias)?);
        let (mut gpu_share, mut gpu_totals) = (Buffer::zeros(stream, LEN / 2)?, Buffer::zeros(&other, LEN)?);
        comm.barrier()?;
        let outcome = comm.all_reduce(&mut gpu_sum, op.with((scale, &shifts, &[1.0], &mut gpu_totals)));
        expect_error(outcome, ErrorKind::Argument, "host memory");
        let outcome = comm.all_reduce(&mut gpu_sum, op.with((scale, &shifts, &bias, &mut gpu_share)));
        expect_error(outcome, ErrorKind::Argument, "has 3000 elements; pass 6000");

        comm.all_reduce(&mut gpu_sum, op.with((scale, &shifts, &bias, &mut gpu_totals)))?;
        let mut first_totals = gpu_totals.slice_mut(..LEN / 2)?;
        comm.reduce_scatter(&input, &mut gpu_share, op.with((scale, &shifts, &[0.0; 0], &mut first_totals)))?;
        assert!(gpu_totals.to_vec()? == totals && gpu_sum.to_vec()? == sum && gpu_share.to_vec()? == share);
        comm.synchronize()?;
        comm.barrier()
    });
}

#[test]
fn a_graph_owns_the_op_and_its_arrays() {
    const LEN: usize = 300;
    threads(2, |comm, stream| {
        let (op, shifts, bias) = (layer(), pattern::<u8>(comm.rank(), 9, LEN), [5.0, 6.0]);
        let (mut x, mut gpu_totals) = (Buffer::zeros(stream, LEN)?, Buffer::zeros(stream, LEN)?);
        let graph = {
            let (op, shifts, bias) =
                (layer(), Buffer::from_slice(stream, &shifts)?, Buffer::from_slice(stream, &bias)?);
            Graph::capture(stream, || comm.all_reduce(&mut x, op.with((0.75, &shifts, &bias, &mut gpu_totals))))?
        };
        let mut totals = vec![0.0; LEN];
        for iteration in 0..3 {
            let mut data = pattern(comm.rank(), iteration, LEN);
            x.copy_from(&data)?;
            comm.all_reduce(&mut data, op.with((0.75, &shifts, &bias, &mut totals)))?;
            graph.launch()?;
            assert!(x.to_vec()? == data && gpu_totals.to_vec()? == totals);
        }
        graph.synchronize()?;
        comm.barrier()
    });
}

#[test]
fn a_compile_error_has_the_log_and_costs_nothing() {
    alone(|| {
        // SAFETY: it touches no memory.
        let broken = unsafe { CustomOp::<f32>::builder("broken").source(OpSource::new().combine("a + no_such_name")) };
        expect_error(broken.build()?.compile(90), ErrorKind::Compile, "no_such_name");
        let comm = config().device(0).create_all(1)?.remove(0);
        let closures_only = CustomOp::<f32>::builder("closures").combine(f32::max).build()?;
        let mut x = Buffer::zeros(&Stream::new(0)?, 4)?;
        expect_error(comm.all_reduce(&mut x, &closures_only), ErrorKind::Argument, "no source");
        comm.close()
    });
}
