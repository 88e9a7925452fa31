//! Requests on GPU memory.

use std::sync::{Arc, Barrier};
use std::task::{Context, Poll, Wake, Waker};
use std::{mem, thread};

use covey::{Buffer, ErrorKind, Graph, Op, Stream};

use crate::driver::{Memory, delay};
use crate::support::{both, eventually, expect_error, pattern, processes, threads, total};

/// It polls again only when it is woken.
pub fn block_on<F: Future + Unpin>(mut future: F) -> F::Output {
    struct Unpark(thread::Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    loop {
        match std::pin::Pin::new(&mut future).poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}

#[test]
fn a_request_follows_its_buffers_stream_and_ends_in_any_way() {
    both(2, |comm, stream| {
        let (other, peer) = (Stream::new(stream.device())?, 1 - comm.rank());
        let (mut input, mut output) = (Buffer::<f32>::zeros(stream, 2000)?, Buffer::zeros(&other, 2000)?);
        for iteration in 0..6 {
            delay(if iteration % 2 == 0 { stream } else { &other });
            input.copy_from(&pattern(comm.rank(), iteration, 2000))?;
            let request = match iteration {
                ..3 => comm.start().stream(&other).all_reduce_into(input, output, Op::Sum)?,
                _ => covey::start((input, output), |group, (input, output)| {
                    group.on(comm).send(input, peer, 0)?;
                    group.on(comm).recv(output, peer, 0)
                })?,
            };
            (input, output) = match iteration % 3 {
                0 => request.wait()?,
                1 => block_on(request)?,
                _ => request.order()?,
            };
            input.copy_from(&[-1.0; 2000])?;
            let expected: Vec<f32> =
                if iteration < 3 { total(2, iteration, 2000) } else { pattern(peer, iteration, 2000) };
            assert_eq!(output.to_vec()?, expected);
        }
        Ok(())
    });
}

#[test]
fn a_request_that_is_dropped_or_forgotten_still_serves_its_peer() {
    let given_up = Barrier::new(2);
    threads(2, |comm, stream| {
        let buffer = |iteration| Buffer::from_slice(stream, &pattern::<f32>(comm.rank(), iteration, 100));
        let mut buffers = [buffer(0)?, buffer(1)?];
        let memories = buffers.each_ref().map(Memory::of);
        if comm.rank() == 1 {
            given_up.wait();
            for (iteration, x) in buffers.iter_mut().enumerate() {
                comm.all_reduce(x, Op::Sum)?;
                assert_eq!(x.to_vec()?, total::<f32>(2, iteration, 100));
            }
            given_up.wait();
            return Ok(());
        }
        let [first, second] = buffers;
        drop(comm.start().all_reduce(first, Op::Sum)?);
        mem::forget(comm.start().all_reduce(second, Op::Sum)?);
        assert!(!memories[0].is_freed());
        given_up.wait();
        eventually("the dropped request's buffer is freed", || memories[0].is_freed());
        assert!(!memories[1].is_freed());
        given_up.wait();
        Ok(())
    });
}

#[test]
fn a_replay_is_refused_while_a_request_has_its_buffer() {
    let refused = Barrier::new(2);
    threads(2, |comm, stream| {
        let (mut x, mut copy) = (Buffer::<f32>::zeros(stream, 100)?, Buffer::zeros(stream, 100)?);
        let graph = Graph::capture(stream, || copy.copy_from(&x))?;
        x.copy_from(&pattern(comm.rank(), 0, 100))?;
        if comm.rank() == 1 {
            refused.wait();
        }
        let request = comm.start().all_reduce(x, Op::Sum)?;
        if comm.rank() == 0 {
            let outcome = graph.launch();
            refused.wait();
            expect_error(outcome, ErrorKind::State, "unfinished request");
        }
        drop(request.order()?);
        graph.launch()?;
        assert_eq!(copy.to_vec()?, total::<f32>(2, 0, 100));
        Ok(())
    });
}

#[test]
fn requests_and_groups_are_captured() {
    processes(2, |comm, stream| {
        let (peer, zeros) = (1 - comm.rank(), || Buffer::<f32>::zeros(stream, 100));
        let (mut input, mut sum, mut received, branch) = (zeros()?, zeros()?, zeros()?, (zeros()?, zeros()?));
        let graph = Graph::capture(stream, || {
            let (mut x, spare) = branch;
            x.copy_from(&input)?;
            let request = comm.start().all_reduce_into(x, spare, Op::Sum)?;
            covey::group(|group| {
                group.on(&comm).send(&input, peer, 0)?;
                group.on(&comm).recv(&mut received, peer, 0)
            })?;
            sum.copy_from(&request.order()?.1)
        })?;
        for iteration in 0..3 {
            input.copy_from(&pattern(comm.rank(), iteration, 100))?;
            graph.launch()?;
            assert_eq!(
                [sum.to_vec()?, received.to_vec()?],
                [total::<f32>(2, iteration, 100), pattern(peer, iteration, 100)]
            );
        }

        // One that is not ordered within its capture fails the capture, and then ends at once.
        let mut escaped = None;
        let outcome = Graph::capture(stream, || {
            escaped = Some(comm.start().all_reduce(sum, Op::Sum)?);
            Ok(())
        });
        expect_error(outcome, ErrorKind::State, "every request");
        let mut sum = escaped.unwrap().wait().unwrap_or_else(|failed| failed.buffers);
        sum.copy_from(&pattern(comm.rank(), 9, 100))?;
        comm.all_reduce(&mut sum, Op::Sum)?;
        assert_eq!(sum.to_vec()?, total::<f32>(2, 9, 100));
        drop(graph);
        comm.close()
    });
}
