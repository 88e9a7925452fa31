//! Windows, one-sided calls and registration on a GPU.

use covey::ErrorKind::{Argument, State};
use covey::{Buffer, Communicator, Error, ErrorKind, Failed, Graph, Host, Op, Result, Signal, Stream, Window};

use crate::support::*;

const LEN: usize = 20_003;

#[track_caller]
fn refused<T: std::fmt::Debug>(outcome: Result<T, impl Into<Error>>, kind: ErrorKind, words: &str) {
    let error = outcome.map_err(Into::into).expect_err(words);
    assert!(error.kind() == kind && error.to_string().contains(words), "wanted {kind:?} with {words:?}: {error:?}");
}

/// What `free` gave back because of a graph.
#[track_caller]
fn kept_by_graph<T>(outcome: Result<(), Failed<T>>) -> T {
    let Failed { error, buffers } = outcome.expect_err("a graph uses it");
    refused(Err::<(), _>(error), State, "drop the graph first");
    buffers
}

/// The window has `LEN` zeros. No memory is freed, and no copy queued, while a stream waits: either can stall the
/// relay.
fn use_every_call(comm: &Communicator, stream: &Stream, window: Window<f32>) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let (side, counter) = (Stream::new(stream.device())?, comm.window::<u64>(stream, 1)?);
    let (mut data, mut ticket) = (Buffer::<f32>::zeros(&side, LEN)?, Buffer::<u64>::zeros(stream, 1)?);
    assert_eq!(window.device(), Some(stream.device()));
    comm.barrier()?;
    for round in 1..=2 {
        data.copy_from(&pattern(rank, round, LEN))?;
        window.stream(&side).put(&data.slice(..7)?, next, 0)?;
        window.put_signal(&data.slice(7..)?, next, 7, Signal::add(0, 1))?;
        window.stream(&side).wait(0, round as u64)?;
        stream.synchronize()?;
        assert_eq!(window.local().to_vec()?, pattern::<f32>(previous, round, LEN));
        comm.barrier()?;

        window.get(&mut data, previous, 0)?;
        assert_eq!(data.to_vec()?, pattern::<f32>((previous + size - 1) % size, round, LEN));
        if window.reaches(next) {
            assert_eq!(window.peer(next)?.to_vec()?, pattern::<f32>(rank, round, LEN));
        }
        comm.barrier()?;
    }

    data.copy_from(&pattern(rank, 3, LEN))?;
    window.atomic_add(&data.slice(..50)?, next, 0)?;
    window.atomic_add(&0.5, next, 1)?;
    window.signal(next, Signal::set(9, 70 + rank as u64))?;
    window.wait(9, 70)?;
    stream.synchronize()?;
    let terms = pattern::<f32>(previous, 2, 50).into_iter().zip(pattern::<f32>(previous, 3, 50));
    let mut expected: Vec<_> = terms.map(|(first, second)| first + second).collect();
    expected[1] += 0.5;
    assert_eq!(window.local().slice(..50)?.to_vec()?, expected);
    assert_eq!(window.read_signal(9)?, 70 + previous as u64);

    counter.atomic_fetch_add(&1, &mut ticket, 0, 0)?;
    counter.flush()?;
    stream.synchronize()?;
    let mut tickets = vec![0; size];
    comm.all_gather(&ticket.to_vec()?, &mut tickets)?;
    tickets.sort();
    assert!(tickets.into_iter().eq(0..size as u64));
    counter.free()?;
    Ok(window.free()?)
}

#[test]
fn every_call_works_on_allocated_and_registered_windows() {
    both(2, |comm, stream| {
        use_every_call(comm, stream, comm.window(stream, LEN)?)?;
        use_every_call(comm, stream, comm.register_window(Buffer::zeros(stream, 3 + LEN)?.split_off(3)?)?)
    });
}

#[test]
fn every_call_works_across_hosts() {
    processes_with(2, &[("COVEY_PRETEND_HOSTS", "2"), ("COVEY_INTERFACE", "lo")], |comm, stream| {
        let window = comm.window(stream, LEN)?;
        assert!(comm.host_count() == 2 && !window.is_shared() && !window.reaches(1 - comm.rank()));
        use_every_call(&comm, stream, window)?;
        comm.close()
    });
}

#[test]
fn parts_have_addresses_for_kernels_and_outlive_the_communicator() {
    processes(2, |comm, stream| {
        let (rank, other) = (comm.rank(), 1 - comm.rank());
        let window = comm.register_window(Buffer::from_slice(stream, &pattern::<f32>(rank, 0, LEN + rank))?)?;
        let (pointers, signals) = (window.pointers()?, window.signal_pointers()?.to_vec()?);
        assert!(!window.device_handle()?.is_null() && signals[rank] != 0 && window.len_of(other)? == LEN + other);
        let parts = [0, 1].map(|owner| window.peer(owner).ok());
        let empty = comm.register_window(window.local().split_off(if rank == 0 { LEN } else { 0 })?)?;
        assert_eq!((empty.len_of(0)?, empty.device()), (0, window.device()));
        window.free()?;
        comm.close()?;
        for (owner, (part, address)) in parts.into_iter().zip(pointers.to_vec()?).enumerate() {
            assert_eq!(part.as_ref().map_or(0, |part| part.as_ptr().addr()), address as usize);
            if let Some(part) = part {
                assert_eq!(part.to_vec()?, pattern::<f32>(owner, 0, LEN + owner));
            }
        }
        Ok(())
    });
}

#[test]
fn buffers_of_the_other_kind_are_refused() {
    threads(1, |comm, stream| {
        let (on_gpu, on_host) = (comm.window::<f32>(stream, 4)?, comm.window::<f32>(Host, 4)?);
        refused(on_gpu.put(&[1.0], 0, 0), Argument, "the window is on a GPU");
        refused(on_gpu.get(&mut on_host.local(), 0, 0), Argument, "the window is on a GPU");
        refused(on_gpu.atomic_add(&[1.0; 2], 0, 0), Argument, "the window is on a GPU");
        refused(on_gpu.atomic_fetch_add(&1.0, &mut 0.0, 0, 0), Argument, "the window is on a GPU");
        refused(on_host.put(&on_gpu.local(), 0, 0), Argument, "the window is in host memory");
        refused(on_host.get(&mut on_gpu.local(), 0, 0), Argument, "the window is in host memory");
        on_host.stream(stream).put(&[1.0], 0, 3)?;
        assert_eq!([on_gpu.local().to_vec()?, on_host.local().to_vec()?], [[0.0; 4], [0.0, 0.0, 0.0, 1.0]]);
        Ok(())
    });
}

/// Passes `data` to the other rank's part, and what arrives to `received`. Signal 1 says that the other rank may go on.
fn exchange(window: &Window<f32>, other: usize, data: &Buffer<f32>, received: &mut Buffer<f32>) -> Result<()> {
    let own = 1 - other;
    window.put_signal(data, other, 0, Signal::set(0, 1))?;
    window.wait(0, 1)?;
    window.signal(own, Signal::set(0, 0))?;
    received.copy_from(&window.local())?;
    window.signal(other, Signal::add(1, 1))?;
    window.wait(1, 1)?;
    window.signal(own, Signal::add(1, u64::MAX))
}

#[test]
fn a_graph_replays_one_sided_calls_and_owns_the_window_and_the_communicator() {
    processes(2, |comm, stream| {
        let (rank, other) = (comm.rank(), 1 - comm.rank());
        let window = comm.window::<f32>(stream, LEN)?;
        let (mut data, mut received) = (Buffer::zeros(stream, LEN)?, Buffer::zeros(stream, LEN)?);
        let graph = Graph::capture(&Stream::new(stream.device())?, || exchange(&window, other, &data, &mut received))?;
        drop((kept_by_graph(window.free()), comm));
        for round in 0..3 {
            data.copy_from(&pattern(rank, round, LEN))?;
            graph.launch()?;
            assert_eq!(received.to_vec()?, pattern::<f32>(other, round, LEN));
        }
        graph.synchronize()
    });
}

#[test]
fn memory_that_a_graph_uses_is_freed_only_after_the_graph() {
    both(2, |comm, stream| {
        let (window, mut x) = (comm.window::<f32>(stream, LEN)?, Buffer::<f32>::zeros(stream, LEN)?);
        let (registration, mut y) = (comm.register(&x)?, window.local());
        x.copy_from(&pattern(comm.rank(), 0, LEN))?;
        let graph = Graph::capture(stream, || comm.all_reduce_into(&x, &mut y, Op::Sum))?;
        let (window, registration) = (kept_by_graph(window.free()), kept_by_graph(registration.free()));
        graph.launch()?;
        drop((graph, x));
        registration.free()?;
        window.free()?;
        assert_eq!(y.to_vec()?, total::<f32>(2, 0, LEN));
        Ok(())
    });
}

#[test]
fn a_capture_survives_the_calls_that_it_refuses_and_its_graph_knows_a_freed_window() {
    threads(1, |comm, stream| {
        let (window, mut spare) = (comm.window::<u64>(stream, 1)?, Some(comm.window::<u64>(stream, 1)?));
        let graph = Graph::capture(stream, || {
            refused(window.pointers(), State, "capture");
            refused(spare.take().unwrap().free(), State, "capture");
            refused(comm.register_window(window.local()), State, "captur");
            window.atomic_add(&5, 0, 0)
        })?;
        graph.launch()?;
        graph.launch()?;
        assert_eq!(window.local().to_vec()?, [10]);
        // SAFETY: the window stays retained, as it does when another binding frees it.
        assert_eq!(unsafe { covey::sys::covey_window_free(window.as_raw()) }, covey::sys::COVEY_OK);
        refused(graph.launch(), State, "freed");
        Ok(())
    });
}
