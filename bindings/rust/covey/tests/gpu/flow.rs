//! Flows, under an all-reduce of the caller's own.

use covey::{Buffer, ErrorKind, Flow, FlowConfig, Graph, Kernel, LaunchConfig, Protocol, Result, Stream};

use crate::support::{alone, both, config, expect_error, pattern, threads, total};

const LEN: usize = 500;
const BLOCKS: usize = 2;

fn one_shot() -> Kernel {
    Kernel::new(include_str!("../../../../../examples/kernels/one_shot.cu"), "one_shot").unwrap()
}

fn shape() -> FlowConfig {
    FlowConfig::new(Protocol::Line16).channels(BLOCKS).slots(2).slot_bytes(4096)
}

fn all_reduce(kernel: &Kernel, flow: &Flow, input: &Buffer<f32>, output: &mut Buffer<f32>) -> Result<()> {
    assert!(input.len() == LEN && output.len() == LEN);
    // SAFETY: both have `LEN` elements, the flow has a channel for each block, and the kernel follows the stream.
    unsafe { kernel.launch(LaunchConfig::new(BLOCKS, 64).early(true), (flow, input, output, LEN)) }
}

#[test]
fn a_kernel_reduces_over_a_flow_in_launches_and_replays() {
    let kernel = one_shot();
    both(3, |comm, stream| {
        let flow = comm.flow(stream, shape())?;
        assert!(flow.protocol() == Protocol::Line16 && !flow.device_handle()?.is_null());
        let (mut input, mut output) = (Buffer::zeros(stream, LEN)?, Buffer::zeros(stream, LEN)?);
        kernel.load(stream.device())?;
        let graph = Graph::capture(stream, || all_reduce(&kernel, &flow, &input, &mut output))?;
        for iteration in 0..6 {
            input.copy_from(&pattern(comm.rank(), iteration, LEN))?;
            comm.barrier()?;
            if iteration < 3 { all_reduce(&kernel, &flow, &input, &mut output) } else { graph.launch() }?;
            assert_eq!(output.to_vec()?, total::<f32>(3, iteration, LEN));
        }
        let refused = flow.free().unwrap_err();
        assert!(refused.error.to_string().contains("a graph still uses"), "{refused}");
        comm.barrier()?;
        drop(graph);
        Ok(refused.buffers.free()?)
    });
}

#[test]
fn a_bad_flow_is_refused_and_a_dropped_one_involves_no_peer() {
    threads(2, |comm, stream| {
        expect_error(comm.flow(stream, shape().slots(3)), ErrorKind::Argument, "power of two");
        expect_error(comm.flow(stream, shape().channels(usize::MAX)), ErrorKind::Argument, "channels");
        let flow = comm.flow(stream, FlowConfig::new(Protocol::Bulk))?;
        let _kept = (comm.rank() == 0).then_some(flow);
        comm.barrier()
    });
    alone(|| {
        let comm = config().create_all(1)?.remove(0);
        expect_error(comm.flow(&Stream::new(0)?, shape()), ErrorKind::State, "Config::device");
        Ok(())
    });
}

#[test]
fn a_flow_is_unusable_after_a_close_or_a_failure() {
    alone(|| {
        let (kernel, stream) = (one_shot(), Stream::new(0)?);
        let (input, mut output) = (Buffer::zeros(&stream, LEN)?, Buffer::zeros(&stream, LEN)?);
        let comm = config().device(0).create_all(1)?.remove(0);
        let (first, second) = (comm.flow(&stream, shape())?, comm.flow(&stream, shape())?);
        all_reduce(&kernel, &first, &input, &mut output)?;
        comm.synchronize()?;

        comm.abort();
        expect_error(all_reduce(&kernel, &first, &input, &mut output), ErrorKind::Aborted, "abort");
        let freed = first.free().unwrap_err();
        assert!(freed.error.kind() == ErrorKind::Aborted && freed.buffers.as_raw().is_null());
        expect_error(all_reduce(&kernel, &freed.buffers, &input, &mut output), ErrorKind::Aborted, "abort");

        comm.close()?;
        expect_error(all_reduce(&kernel, &second, &input, &mut output), ErrorKind::State, "closed");
        expect_error(second.device_handle(), ErrorKind::State, "closed");
        expect_error(second.free(), ErrorKind::State, "closed");
        Ok(())
    });
}
