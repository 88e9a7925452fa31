//! Aborts, drops and exits while GPU work waits for a rank that never comes.

use std::time::{Duration, Instant};
use std::{mem, thread};

use covey::{Buffer, Communicator, Error, ErrorKind, Graph, Op, Result, Stream};

use crate::driver::{DELAY, Memory, delay};
use crate::request::block_on;
use crate::support::{alone, both, config, device, eventually, expect_error, pattern, processes, threads};

/// A buffer, after the communicator's first call, which waits on the host.
fn warm_up(comm: &Communicator, stream: &Stream) -> Result<Buffer<f32>> {
    let mut x = Buffer::from_slice(stream, &pattern(comm.rank(), 0, 100))?;
    comm.all_reduce(&mut x, Op::Sum)?;
    comm.synchronize().map(|()| x)
}

/// What the rank that never comes does.
fn await_failure(comm: &Communicator, kind: ErrorKind, words: &str) -> Error {
    eventually("the communicator fails", || comm.check().is_err());
    expect_error(comm.check(), kind, words)
}

/// The limit is far below the time for which the peer stays away.
#[track_caller]
fn drop_promptly(value: impl Sized) {
    let start = Instant::now();
    drop(value);
    assert!(start.elapsed() < Duration::from_secs(10));
}

#[test]
fn an_abort_from_another_thread_ends_a_replay_and_fails_all_later_ones() {
    both(2, |comm, stream| {
        let (input, mut output) = (warm_up(comm, stream)?, Buffer::zeros(stream, 200)?);
        let mut second = output.split_off(100)?;
        let graphs = [&mut output, &mut second]
            .map(|output| Graph::capture(stream, || comm.all_reduce_into(&input, output, Op::Sum)).unwrap());
        comm.barrier()?;
        if comm.rank() == 0 {
            graphs.iter().try_for_each(Graph::launch)?;
            let handle = comm.abort_handle();
            thread::spawn(move || {
                thread::sleep(Duration::from_millis(100));
                handle.abort();
            });
            expect_error(graphs[0].synchronize(), ErrorKind::Aborted, "rank 0");
            assert!(output.to_vec()?.into_iter().chain(second.to_vec()?).all(f32::is_nan));
        }
        await_failure(comm, ErrorKind::Aborted, "rank 0");
        expect_error(graphs[0].launch(), ErrorKind::Aborted, "rank 0");
        expect_error(comm.all_reduce(&mut output, Op::Sum), ErrorKind::Aborted, "rank 0");
        Ok(())
    });
}

#[test]
fn a_future_that_times_out_names_the_late_rank_and_gives_its_buffer_back() {
    threads(2, |comm, stream| {
        let x = warm_up(comm, stream)?;
        comm.barrier()?;
        if comm.rank() == 0 {
            let failed =
                block_on(comm.start().timeout(Duration::from_millis(200)).all_reduce(x, Op::Sum)?).unwrap_err();
            assert_eq!((failed.error.kind(), failed.buffers.to_vec()?.len()), (ErrorKind::Timeout, 100));
        }
        assert_eq!(await_failure(comm, ErrorKind::Timeout, "rank 1").ranks(), [1]);
        Ok(())
    });
}

/// Threads meet on the host between a call's launches, and the last launch still marks the output if that fails.
#[test]
fn a_failed_request_keeps_its_buffer_until_its_last_kernel_has_run() {
    alone(|| {
        let work = |comm: &Communicator| {
            let stream = Stream::new(0)?;
            let x = warm_up(comm, &stream)?;
            comm.barrier()?;
            if comm.rank() == 1 {
                comm.recv(&mut 0u8, 0, 0)?;
                thread::sleep(Duration::from_millis(100));
                comm.abort();
                await_failure(comm, ErrorKind::Aborted, "rank 1");
                return Ok(());
            }
            let start = Instant::now();
            (0..8).for_each(|_| delay(&stream));
            let request = comm.start().all_reduce(x, Op::Sum)?;
            comm.send(&0u8, 1, 0)?;
            let failed = request.wait().unwrap_err();
            assert_eq!(failed.error.kind(), ErrorKind::Aborted);
            // On a busy machine the abort may come before anything is launched.
            let has_waited = start.elapsed() >= 8 * DELAY;
            stream.synchronize()?;
            thread::sleep(DELAY);
            assert!(has_waited || !failed.buffers.to_vec()?[0].is_nan(), "a kernel wrote the buffer after the wait");
            Ok(())
        };
        config().device(0).spawn(2, work).map(drop)
    });
}

#[test]
fn drops_return_while_work_waits_and_the_rank_then_counts_as_lost() {
    processes(2, |comm, stream| {
        let (mut x, mut y, z) = (warm_up(&comm, stream)?, warm_up(&comm, stream)?, warm_up(&comm, stream)?);
        let memories = [&x, &y, &z].map(Memory::of);
        let graph = Graph::capture(stream, || comm.all_reduce(&mut x, Op::Sum))?;
        comm.barrier()?;
        if comm.rank() == 1 {
            assert_eq!(await_failure(&comm, ErrorKind::PeerLost, "dropped its communicator").ranks(), [0]);
            return Ok(());
        }
        graph.launch()?;
        comm.all_reduce(&mut y, Op::Sum)?;
        let request = comm.start().all_reduce(z, Op::Sum)?;
        drop_promptly((x, y, graph, request));
        assert!(!memories.iter().any(Memory::is_freed));
        drop_promptly(comm);
        eventually("the buffers are freed", || memories.iter().all(Memory::is_freed));
        Ok(())
    });
}

#[test]
fn a_thread_that_panics_ends_the_replay_that_waits_for_it() {
    alone(|| {
        let rank = |comm: Communicator| {
            let stream = Stream::new(device(comm.rank()))?;
            let mut x = warm_up(&comm, &stream)?;
            let graph = Graph::capture(&stream, || comm.all_reduce(&mut x, Op::Sum))?;
            comm.barrier()?;
            if comm.rank() == 1 {
                comm.recv(&mut 0u8, 0, 0)?;
                std::panic::resume_unwind(Box::new(()));
            }
            graph.launch()?;
            comm.send(&0u8, 1, 0)?;
            graph.synchronize()
        };
        let comms = config().devices([device(0), device(1)]).create_all(2)?;
        let mut ranks: Vec<_> = comms.into_iter().map(|comm| thread::spawn(move || rank(comm))).collect();
        assert!(ranks.pop().unwrap().join().is_err());
        assert_eq!(expect_error(ranks.pop().unwrap().join().unwrap(), ErrorKind::PeerLost, "panicked").ranks(), [1]);
        Ok(())
    });
}

#[test]
fn a_process_exits_cleanly_with_memory_still_to_free() {
    processes(2, |comm, stream| {
        let mut x = warm_up(&comm, stream)?;
        let idle = Stream::new(stream.device())?;
        let spare = (0..32).map(|_| Buffer::<u8>::zeros(&idle, 1)).collect::<Result<Vec<_>>>()?;
        comm.barrier()?;
        if comm.rank() == 0 {
            comm.all_reduce(&mut x, Op::Sum)?; // it still waits at the exit
            mem::forget(comm);
        } else {
            expect_error(comm.recv(&mut 0u8, 0, 0), ErrorKind::PeerLost, "rank 0");
            delay(stream);
        }
        drop((x, spare));
        Ok(())
    });
}
