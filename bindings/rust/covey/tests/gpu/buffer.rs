//! Buffers in GPU memory, and the streams that order them.

use std::thread;

use covey::{Buffer, ErrorKind, Graph, Host, Op, Stream};

use crate::driver::{Memory, current_context, delay, free_bytes, managed};
use crate::support::{alone, eventually, expect_error, pattern, processes_with, say, threads, total};

#[test]
fn copies_reach_every_kind_of_memory() {
    alone(|| {
        let streams = [Stream::new(0)?, Stream::new(0)?];
        for (iteration, len) in [0, 1, 1000, 100_000].into_iter().enumerate() {
            let data = pattern::<u32>(1, iteration, len);
            let (mut first, mut second) = (Buffer::zeros(&streams[0], len)?, Buffer::zeros(&streams[1], len)?);
            assert_eq!((first.device(), first.to_vec()?), (Some(0), vec![0; len]));
            delay(&streams[0]);
            first.copy_from(&data.clone())?; // the source is gone before the stream gets to it
            second.copy_from(&first)?;
            let mut host = Buffer::zeros(Host, len)?;
            second.copy_to(&mut host)?;
            assert_eq!(host.to_vec()?, data);
        }
        Ok(())
    });
}

#[test]
fn a_call_on_a_range_leaves_the_rest() {
    threads(2, |comm, stream| {
        let mut expected = pattern::<f32>(comm.rank(), 0, 100);
        let mut x = Buffer::from_slice(stream, &expected)?;
        comm.all_reduce(&mut x.slice_mut(3..70)?, Op::Sum)?;
        expected[3..70].copy_from_slice(&total(2, 0, 100)[3..70]);
        assert_eq!(x.to_vec()?, expected);
        Ok(())
    });
}

#[test]
fn a_call_on_another_stream_is_ordered_with_its_buffers_streams() {
    threads(2, |comm, stream| {
        let (second, third) = (Stream::new(stream.device())?, Stream::new(stream.device())?);
        let (mut input, mut output) = (Buffer::<f32>::zeros(stream, 500)?, Buffer::zeros(&second, 500)?);
        comm.all_reduce(&mut input, Op::Sum)?; // the first call waits on the host
        for (iteration, late) in [stream, &second, &third, stream, &third].into_iter().enumerate() {
            let source = Buffer::from_slice(stream, &pattern(comm.rank(), iteration, 500))?;
            delay(late);
            input.copy_from(&source)?;
            match iteration {
                ..3 => comm.stream(&third).all_reduce_into(&input, &mut output, Op::Sum)?,
                _ => covey::group(|group| group.on(comm).stream(&third).all_reduce_into(&input, &mut output, Op::Sum))?,
            }
            input.copy_from(&[-1.0; 500])?;
            assert_eq!(output.to_vec()?, total::<f32>(2, iteration, 500));
        }
        Ok(())
    });
}

#[test]
fn bad_requests_are_refused_and_the_communicator_goes_on() {
    threads(2, |comm, stream| {
        expect_error(Stream::new(999), ErrorKind::Argument, "999");
        expect_error(Buffer::<u8>::zeros(stream, 1 << 42), ErrorKind::OutOfMemory, "no room");
        let mut x = Buffer::from_slice(stream, &pattern::<f32>(comm.rank(), 0, 8))?;
        expect_error(comm.all_reduce_into(&x, &mut [0.0; 8], Op::Sum), ErrorKind::Argument, "host memory");
        expect_error(x.copy_from(&[0.0; 7]), ErrorKind::Argument, "7 elements");
        if covey::gpu_count()? > 1 {
            let elsewhere = Stream::new(1 - stream.device())?;
            expect_error(comm.stream(&elsewhere).all_reduce(&mut x, Op::Sum), ErrorKind::Argument, "use one GPU");
        }
        comm.all_reduce(&mut x, Op::Sum)?;
        assert_eq!(x.to_vec()?, total::<f32>(2, 0, 8));
        Ok(())
    });
}

#[test]
fn memory_is_given_back_once_its_work_is_done() {
    alone(|| {
        let (home, other) = (Stream::new(0)?, Stream::new(0)?);
        let data = pattern::<f32>(0, 0, 1000);
        let (mut source, mut target) = (Buffer::from_slice(&home, &data)?, Buffer::zeros(&other, 1000)?);
        let (memory, tail) = (Memory::of(&source), source.split_off(500)?);
        target.slice_mut(..500)?.copy_from(&source)?;
        drop(source);
        delay(&other);
        target.slice_mut(500..)?.copy_from(&tail)?;
        assert!(!memory.is_freed());
        drop(tail);
        assert_eq!(target.to_vec()?, data);
        eventually("the memory is freed", || memory.is_freed());
        Ok(())
    });
}

#[test]
fn a_thread_needs_no_context_and_is_left_with_none() {
    threads(2, |comm, stream| {
        let mut x = Buffer::from_slice(stream, &pattern::<f32>(comm.rank(), 0, 64))?;
        comm.all_reduce(&mut x, Op::Sum)?;
        let mut x = comm.start().broadcast(x, 0)?.order()?;
        let graph = Graph::capture(stream, || comm.all_reduce(&mut x, Op::Sum))?;
        comm.barrier()?;
        let elsewhere = move || {
            graph.launch()?;
            graph.synchronize()?;
            assert_eq!(x.to_vec()?, total::<f32>(2, 0, 64).iter().map(|sum| 2.0 * sum).collect::<Vec<_>>());
            drop((graph, x));
            Ok::<_, covey::Error>(current_context())
        };
        assert_eq!((thread::spawn(elsewhere).join().unwrap()?, current_context()), (0, 0));
        Ok(())
    });
}

#[test]
fn a_copy_is_done_with_a_slice_of_managed_memory_when_it_returns() {
    alone(|| {
        let (stream, data) = (Stream::new(0)?, pattern::<f32>(0, 1, 1000));
        let (mut buffer, slice) = (Buffer::zeros(&stream, 1000)?, managed(&stream, 1000));
        slice.copy_from_slice(&data);
        delay(&stream);
        buffer.copy_from(slice)?;
        slice.fill(-1.0);
        delay(&stream);
        buffer.copy_to(slice)?;
        assert!(slice == data);
        Ok(())
    });
}

#[test]
fn a_buffer_has_the_room_of_one_that_was_just_dropped() {
    processes_with(1, &[("SIMULATOR_MEMORY_MIB", "128")], |_comm, stream| {
        let most = free_bytes(stream) / 4 * 3;
        if most > 128 << 20 {
            say("skipped: filling a real GPU would starve its other users");
            return Ok(());
        }
        for _ in 0..3 {
            let _buffer = Buffer::<u8>::zeros(stream, most)?;
            expect_error(Buffer::<u8>::zeros(stream, most), ErrorKind::OutOfMemory, "no room");
            delay(stream);
        }
        Ok(())
    });
}
