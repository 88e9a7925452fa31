//! cudarc's streams, slices and events in Covey's calls, and Covey's buffers in cudarc's.

use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

use covey::cudarc::driver::{
    CudaContext, CudaSlice, CudaStream, DriverError, LaunchConfig, PushKernelArg, result, sys,
};
use covey::cudarc::nvrtc::Ptx;
use covey::{Buffer, Communicator, Error, ErrorKind, Graph, Kernel, Op, Result, Stream, bf16, f16};

use crate::allocator::allocations;
use crate::collectives::{compare, inexact};
use crate::driver::{Memory, delay, in_foreign_capture, new_context};
use crate::request::block_on;
use crate::support::{alone, eventually, expect_error, pattern, processes, threads, total};

const LEN: usize = 256;

/// Streams of one context. cudarc's first waits for the whole GPU, which would spoil another thread's capture.
fn streams<const N: usize>(comm: &Communicator) -> Result<[Arc<CudaStream>; N]> {
    let context = CudaContext::new(comm.device().unwrap())?;
    let streams = [(); N].map(|()| context.new_stream().unwrap());
    comm.barrier().map(|()| streams)
}

fn read(stream: &Arc<CudaStream>, slice: &CudaSlice<f32>) -> Result<Vec<f32>> {
    let elements = stream.clone_dtoh(slice)?;
    stream.synchronize()?;
    Ok(elements)
}

fn compare_slices(comm: &Communicator, stream: &Arc<CudaStream>) -> Result<()> {
    let make = |elements: Vec<f32>| Ok(stream.clone_htod(&elements)?);
    compare(comm, |number| number, 1, make, |slice| read(stream, slice))
}

#[test]
fn every_call_on_slices_gives_the_hosts_bits() {
    threads(3, |comm, _| compare_slices(comm, &streams::<1>(comm)?[0]));
    processes(2, |comm, stream| compare_slices(&comm, &CudaContext::new(stream.device())?.default_stream()));
}

#[test]
fn views_of_half_precision_give_the_hosts_bits() {
    macro_rules! check {
        ($comm:ident, $stream:ident, $half:ty) => {
            let mut expected = inexact(<$half>::from_f32, $comm.rank(), 0, LEN);
            let mut bits = $stream.clone_htod(&expected.iter().map(|half| half.to_bits()).collect::<Vec<_>>())?;
            // SAFETY: both types take any 16 bits.
            let mut halves = unsafe { bits.transmute_mut::<$half>(LEN) }.unwrap();
            let (input, mut output) = halves.split_at_mut(LEN / 2);
            $comm.all_reduce_into(&input.slice(1..), &mut output.slice_mut(1..), Op::Sum)?;
            let (input, output) = expected.split_at_mut(LEN / 2);
            $comm.all_reduce_into(&input[1..], &mut output[1..], Op::Sum)?;
            let bits = Buffer::try_from(bits)?.to_vec()?;
            assert_eq!(bits, expected.iter().map(|half| half.to_bits()).collect::<Vec<_>>());
        };
    }
    threads(3, |comm, _| {
        let [stream] = streams(comm)?;
        check!(comm, stream, f16);
        check!(comm, stream, bf16);
        Ok(())
    });
}

#[test]
fn calls_groups_and_requests_keep_to_a_slices_events() {
    threads(2, |comm, _| {
        let [home, writer, caller, reader] = streams(comm)?;
        let mut x = home.alloc_zeros::<f32>(LEN)?;
        comm.all_reduce(&mut x, Op::Sum)?; // the first call waits on the host
        for iteration in 0..8 {
            let source = home.clone_htod(&pattern::<f32>(comm.rank(), iteration, LEN))?;
            delay(if iteration % 2 == 0 { &writer } else { &caller });
            writer.memcpy_dtod(&source, &mut x)?;
            match iteration / 2 {
                0 => comm.stream(&caller).all_reduce(&mut x, Op::Sum)?,
                1 => covey::group(|group| group.on(comm).stream(&caller).all_reduce(&mut x, Op::Sum))?,
                2 => x = comm.start().stream(&caller).all_reduce(x, Op::Sum)?.order()?,
                _ => x = block_on(comm.start().stream(&caller).all_reduce(x, Op::Sum)?)?,
            }
            assert_eq!(read(&reader, &x)?, total::<f32>(2, iteration, LEN));
        }
        Ok(())
    });
}

#[test]
fn default_streams_work_from_threads_that_have_no_context() {
    threads(2, |comm, stream| {
        let context = CudaContext::new(stream.device())?;
        for (iteration, stream) in [context.default_stream(), context.per_thread_stream()].iter().enumerate() {
            let mut x = stream.clone_htod(&pattern::<f32>(comm.rank(), iteration, LEN))?;
            // SAFETY: no context is a valid one to set.
            unsafe { result::ctx::set_current(std::ptr::null_mut()) }?;
            comm.all_reduce(&mut x, Op::Sum)?;
            let x = Buffer::try_from(x)?;
            assert_eq!(thread::spawn(move || x.to_vec()).join().unwrap()?, total::<f32>(2, iteration, LEN));
            expect_error(Graph::capture(stream, || Ok(())), ErrorKind::Argument, "create a stream");

            // The slice of a request that is dropped is freed on another thread.
            drop(comm.start().all_reduce(stream.alloc_zeros::<f32>(LEN)?, Op::Sum)?);
            eventually("both slices are freed", || Arc::strong_count(stream) == 1);
            context.check_err()?;
        }
        Ok(())
    });
}

#[test]
fn a_context_that_is_not_primary_is_refused_and_outlives_what_covey_made_in_it() {
    processes(1, |comm, stream| {
        let device = result::device::get(stream.device() as _)?;
        // SAFETY: the context is new, and so is cudarc's to destroy.
        let context = unsafe { CudaContext::from_raw_context(stream.device(), device, new_context(device).cast()) }?;
        let (made_there, data) = (Stream::new(stream.device())?, pattern::<f32>(0, 0, LEN));
        let mut buffer = Buffer::from_slice(stream, &data)?;
        for stream in [context.default_stream(), context.new_stream()?] {
            let mut x = stream.clone_htod(&data)?;
            expect_error(comm.all_reduce(&mut x, Op::Sum), ErrorKind::Argument, "primary");
            expect_error(comm.stream(&stream).all_reduce(&mut buffer, Op::Sum), ErrorKind::Argument, "primary");
            expect_error(Buffer::<f32>::zeros(&stream, 1), ErrorKind::Argument, "primary");
            expect_error(buffer.as_cudarc(&stream), ErrorKind::Argument, "primary");
            expect_error(Graph::capture(&stream, || Ok(())), ErrorKind::Argument, "primary");
            expect_error(Buffer::try_from(x), ErrorKind::Argument, "primary");
        }
        drop(context);
        made_there.synchronize()?;
        comm.all_reduce(&mut buffer, Op::Sum)?;
        assert_eq!(buffer.to_vec()?, data);
        comm.close()
    });
}

#[test]
fn the_slice_of_a_dropped_request_is_not_freed_in_a_capture() {
    let capturing = Barrier::new(2);
    threads(2, |comm, _| {
        let [stream] = streams(comm)?;
        let (x, mut y) = (Buffer::from_slice(&stream, &[1u8; LEN])?, Buffer::zeros(&stream, LEN)?);
        let (mut slice, token) = (stream.alloc_zeros::<f32>(LEN)?, Arc::new(()));
        comm.all_reduce(&mut slice, Op::Sum)?;
        comm.synchronize()?;
        if comm.rank() == 1 {
            capturing.wait();
            comm.all_reduce(&mut slice, Op::Sum)?;
            comm.synchronize()?;
            capturing.wait();
            return Ok(());
        }
        drop(covey::start((slice, token.clone()), |group, (slice, _)| group.on(comm).all_reduce(slice, Op::Sum))?);
        let graph = Graph::capture(&stream, || {
            capturing.wait();
            capturing.wait();
            thread::sleep(Duration::from_millis(200)); // for the request's end to be seen
            y.copy_from(&x)
        })?;
        eventually("the slice is freed", || Arc::strong_count(&token) == 1);
        graph.launch()?;
        assert_eq!(y.to_vec()?, [1; LEN]);
        Ok(stream.context().check_err()?)
    });
}

#[test]
fn a_buffer_whose_stream_is_capturing_is_not_lent_to_a_stream_that_cannot_wait_for_it() {
    alone(|| {
        let context = CudaContext::new(0)?;
        let (home, other) = (context.new_stream()?, context.new_stream()?);
        let buffer = Buffer::<f32>::zeros(&home, LEN)?;
        let earlier = buffer.as_cudarc(&other)?;
        Graph::capture(&home, || {
            expect_error(buffer.as_cudarc(&other), ErrorKind::State, "captur");
            assert!(other.clone_dtoh(&earlier).and_then(|_| other.synchronize()).is_err());
            Ok(())
        })
        .map(drop)
    });
}

#[test]
fn a_capture_refuses_a_borrowed_slice_and_keeps_one_that_a_buffer_took_over() {
    threads(2, |comm, _| {
        let [stream] = streams(comm)?;
        let mut slice = stream.clone_htod(&pattern::<f32>(comm.rank(), 0, LEN))?;
        let weights = Buffer::try_from(stream.clone_htod(&pattern::<f32>(comm.rank(), 1, LEN))?)?;
        let (mut output, mut refused) = (Buffer::<f32>::zeros(&stream, LEN)?, None);
        assert!(in_foreign_capture(&stream, || {
            expect_error(comm.all_reduce(&mut slice, Op::Sum), ErrorKind::State, "Buffer::try_from");
            Ok(())
        })?);
        let graph = Graph::capture(&stream, || {
            expect_error(comm.all_reduce(&mut slice, Op::Sum), ErrorKind::State, "Buffer::try_from");
            expect_error(output.copy_from(&slice.slice(..)), ErrorKind::State, "Buffer::try_from");
            refused = Some(Buffer::try_from(slice).unwrap_err().buffers);
            stream.memcpy_dtod(&weights.as_cudarc(&stream)?, &mut output.as_cudarc_mut(&stream)?)?;
            comm.all_reduce(&mut output, Op::Sum)
        })?;
        drop(weights);
        comm.barrier()?;
        graph.launch()?;
        assert_eq!(output.to_vec()?, total::<f32>(2, 1, LEN));
        assert_eq!(read(&stream, &refused.unwrap())?, pattern::<f32>(comm.rank(), 0, LEN));
        drop((graph, output));
        eventually("all that has the stream is freed", || Arc::strong_count(&stream) == 1);
        Ok(stream.context().check_err()?)
    });
}

#[test]
fn cudarcs_work_on_a_buffer_is_ordered_on_any_stream() {
    alone(|| {
        let context = CudaContext::new(0)?;
        let (home, other) = (context.new_stream()?, context.new_stream()?);
        let (mut buffer, mut slice) = (Buffer::<f32>::zeros(&home, LEN)?, other.alloc_zeros(LEN)?);
        for (iteration, (late, user)) in [(&home, &home), (&home, &other), (&other, &other)].into_iter().enumerate() {
            delay(late);
            buffer.copy_from(&pattern(0, iteration, LEN))?;
            user.memcpy_dtod(&buffer.as_cudarc(user)?, &mut slice)?;
            home.memset_zeros(&mut buffer.slice_mut(1..)?.as_cudarc_mut(&home)?)?;
            assert_eq!(read(&other, &slice)?, pattern::<f32>(0, iteration, LEN));
            assert_eq!(buffer.to_vec()?[1..], [0.0; LEN - 1]);
        }
        expect_error(Buffer::from(vec![0u8]).as_cudarc(&home), ErrorKind::Argument, "not on the stream's GPU");

        // Another library's capture would not keep the buffer.
        assert!(!in_foreign_capture(&home, || Ok(home.memset_zeros(&mut buffer.as_cudarc_mut(&home)?)?))?);
        assert!(context.check_err().is_err());
        Ok(())
    });
}

#[test]
fn a_launch_event_fires_no_sooner_than_the_call_starts() {
    threads(2, |comm, _| {
        let [stream, follower] = streams(comm)?;
        let event = Arc::new(stream.context().new_event(None)?);
        let (mut x, mut earlier) = (Buffer::<f32>::zeros(&stream, LEN)?, Buffer::<f32>::zeros(&stream, LEN)?);
        comm.all_reduce(&mut x, Op::Sum)?;
        delay(&stream);
        earlier.copy_from(&pattern(comm.rank(), 0, LEN))?;
        comm.call().launch_event(&event).all_reduce(&mut x, Op::Sum)?;
        follower.wait(&event)?;
        let mut seen = vec![0.0; LEN];
        // SAFETY: the buffer outlives the copy, which only the event orders.
        unsafe { result::memcpy_dtoh_async(&mut seen, earlier.as_ptr() as u64, follower.cu_stream()) }?;
        follower.synchronize()?;
        assert_eq!(seen, pattern::<f32>(comm.rank(), 0, LEN));
        Ok(())
    });
}

#[test]
fn a_drivers_error_becomes_coveys() {
    alone(|| {
        let cause = DriverError(sys::CUresult::CUDA_ERROR_INVALID_VALUE);
        let error = expect_error(Err::<(), _>(cause), ErrorKind::Cuda, "INVALID_VALUE");
        assert_eq!(error.downcast_ref(), Some(&cause));
        assert_eq!(Error::from(DriverError(sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY)).kind(), ErrorKind::OutOfMemory);
        Ok(())
    });
}

#[test]
fn calls_and_replays_allocate_nothing() {
    threads(2, |comm, _| {
        let [other, home] = streams(comm)?;
        let (mut slice, mut buffer) = (home.alloc_zeros::<f32>(LEN)?, Buffer::<f32>::zeros(&home, LEN)?);
        let graph = Graph::capture(&other, || comm.all_reduce(&mut buffer, Op::Sum))?;
        comm.barrier()?;
        let (count, outcome) = allocations(|| {
            comm.all_reduce(&mut slice, Op::Sum)?;
            comm.stream(&other).all_reduce_into(&slice.as_view(), &mut buffer, Op::Sum)?;
            buffer.copy_from(&[1.0; LEN])?;
            graph.launch()
        });
        outcome?;
        assert_eq!((count, buffer.to_vec()?), (0, vec![2.0; LEN]));
        Ok(())
    });
}

#[test]
fn a_graph_keeps_the_buffers_of_cudarcs_kernels() {
    let source =
        r#"extern "C" __global__ void add(const float *x, float *sum) { sum[threadIdx.x] += x[threadIdx.x]; }"#;
    alone(|| {
        let context = CudaContext::new(0)?;
        let (home, captured, (major, minor)) =
            (context.new_stream()?, context.new_stream()?, context.compute_capability()?);
        let cubin = Kernel::new(source, "add")?.cubin((10 * major + minor) as usize)?.to_vec();
        let add = context.load_module(Ptx::from_binary(cubin))?.load_function("add")?;
        let grid = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (LEN as u32, 1, 1), shared_mem_bytes: 0 };
        let x = Buffer::from_slice(&home, &[pattern::<f32>(0, 0, LEN), pattern(1, 0, LEN)].concat())?;
        let (mut sum, memory) = (Buffer::<f32>::zeros(&home, LEN)?, Memory::of(&x));
        // SAFETY: both are long enough, and on that stream.
        unsafe { home.launch_builder(&add).arg(&x).arg(&mut sum).launch(grid) }?;
        let mut graph = Graph::capture(&captured, || {
            // SAFETY: both are long enough, and the stream is the one that is captured.
            unsafe { captured.launch_builder(&add).arg(&x.slice(LEN..)?).arg(&mut sum.slice_mut(..)?).launch(grid) }?;
            Ok(())
        })?;
        graph.keep(add);
        drop(x);
        delay(&captured);
        graph.launch()?;
        assert_eq!(sum.to_vec()?, total::<f32>(2, 0, LEN));
        assert!(!memory.is_freed());
        drop(graph);
        eventually("the buffer is freed", || memory.is_freed());
        Ok(())
    });
}
