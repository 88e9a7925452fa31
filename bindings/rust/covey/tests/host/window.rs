//! Windows, and their one-sided calls.

use std::time::Duration;

use covey::ErrorKind::{Aborted, Argument, Mismatch, State, Timeout, Unavailable};
use covey::{Buffer, Communicator, Host, Op, Result, Signal, Window, sys};

use crate::support::*;

/// Large enough for a put between hosts to skip the frames. One rank's part is empty.
fn len_of(rank: usize) -> usize {
    if rank == 1 { 0 } else { 70_001 + rank }
}

/// Each rank has a zeroed part of `len_of` elements.
fn use_every_call(comm: &Communicator, window: Window<u32>) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    assert_eq!((window.device(), window.local().to_vec()?), (None, vec![0; len_of(rank)]));
    comm.barrier()?;
    for round in 1..=3 {
        let data = pattern::<u32>(rank, window.len_of(next)?, round);
        let (head, tail) = data.split_at(data.len() / 100);
        window.put(head, next, 0)?;
        window.put_signal(&Buffer::from_slice(Host, tail)?, next, head.len(), Signal::add(0, 1))?;
        window.wait(0, round as u64)?;
        assert_eq!(window.local().to_vec()?, pattern::<u32>(previous, len_of(rank), round));
        comm.barrier()?;

        for peer in 0..size {
            let expected = pattern::<u32>((peer + size - 1) % size, len_of(peer), round);
            let (offset, mut fetched) = (expected.len() / 100, vec![0; expected.len() - expected.len() / 100]);
            window.get(&mut fetched, peer, offset)?;
            assert_eq!(fetched, expected[offset..]);
            if window.reaches(peer) {
                assert_eq!(window.peer(peer)?.to_vec()?, expected);
            } else {
                assert_eq!(expect_error(window.peer(peer), Unavailable, "use put and get").ranks(), [peer]);
            }
        }
        comm.barrier()?;
    }

    let last = Signal::COUNT - 1;
    for signal in [Signal::add(last, 5), Signal::set(last, u64::MAX - rank as u64)] {
        window.signal(next, signal)?;
    }
    window.flush()?;
    comm.barrier()?;
    assert_eq!([window.read_signal(0)?, window.read_signal(last)?], [3, u64::MAX - previous as u64]);
    window.free()?;
    add_atomically(comm)
}

fn add_atomically(comm: &Communicator) -> Result<()> {
    let (counter, sums) = (comm.window::<i64>(Host, 2)?, comm.window::<f32>(Host, 103)?);
    let mut tickets = [0; 20];
    for ticket in &mut tickets {
        counter.atomic_fetch_add(&1, ticket, 0, 1)?;
    }
    for peer in 0..comm.size() {
        sums.atomic_add(&pattern::<f32>(comm.rank(), 100, peer), peer, 3)?;
    }
    sums.flush()?;
    let mut all = vec![0; 20 * comm.size()];
    comm.all_gather(&tickets, &mut all)?;
    all.sort();
    assert!(all.into_iter().eq(0..20 * comm.size() as i64));
    let (expected, mut before) = (pattern_sum::<f32>(comm.size(), 100, comm.rank()), [0.0; 100]);
    sums.atomic_fetch_add(&[0.5; 100], &mut before, comm.rank(), 3)?;
    assert_eq!(before[..], expected);
    assert_eq!(sums.local().to_vec()?[2..4], [0.0, expected[0] + 0.5]);
    counter.free()?;
    Ok(sums.free()?)
}

/// `same_place` tells which ranks can map each other.
fn use_allocated(comm: &Communicator, same_place: impl Fn(usize, usize) -> bool) -> Result<()> {
    let window = comm.window(Host, len_of(comm.rank()))?;
    assert!((0..comm.size()).all(|peer| window.reaches(peer) == same_place(peer, comm.rank())));
    assert_eq!(window.is_shared(), (0..comm.size()).all(|peer| same_place(peer, 0)));
    use_every_call(comm, window)
}

fn use_registered(comm: &Communicator, buffer: Buffer<u32>, is_shared: bool) -> Result<()> {
    let address = buffer.as_ptr();
    let window = comm.register_window(buffer)?;
    assert_eq!((window.local().as_ptr(), window.is_shared()), (address, is_shared));
    assert_eq!(window.reaches((comm.rank() + 1) % comm.size()), is_shared);
    use_every_call(comm, window)
}

#[test]
fn every_call_works_among_threads() {
    threads(3, |comm| {
        use_allocated(comm, |_, _| true)?;
        use_registered(comm, vec![0; len_of(comm.rank())].into(), true)
    });
}

#[test]
fn every_call_works_among_processes_whether_or_not_memory_is_shared() {
    processes(3, &[], |comm| {
        use_allocated(comm, |_, _| true)?;
        use_registered(comm, Buffer::zeros(Host, 7 + len_of(comm.rank()))?.split_off(7)?, true)?;
        use_registered(comm, vec![0; len_of(comm.rank())].into(), false)
    });
}

#[test]
fn every_call_works_across_hosts() {
    processes(4, &[("COVEY_PRETEND_HOSTS", "2")], |comm| {
        let hosts = comm.hosts();
        assert_eq!(comm.host_count(), 2);
        use_allocated(comm, |first, second| hosts[first] == hosts[second])?;
        use_registered(comm, vec![0; len_of(comm.rank())].into(), false)
    });
}

#[test]
fn collectives_take_a_window_on_one_rank_and_other_memory_on_the_others() {
    processes(3, &[], |comm| {
        let (rank, len) = (comm.rank(), 100_000);
        let window = comm.window::<f32>(Host, len)?;
        let mut x = if rank == 0 { window.local() } else { Buffer::zeros(Host, len)? };
        let registration = if rank == 1 { Some(comm.register(&x)?) } else { None };
        x.copy_from(&pattern(rank, len, 0))?;
        comm.all_reduce(&mut x, Op::Avg)?;
        assert!(x.to_vec()?.into_iter().eq(pattern_sum::<f32>(3, len, 0).into_iter().map(|sum| sum / 3.0)));
        assert!(registration.is_none_or(|registration| registration.is_shared()));

        let mut rest = window.local();
        rest.copy_from(&pattern(rank, len, 1))?;
        let mut pieces = [48, 32, 16, 0].map(|start| rest.split_off(start).unwrap());
        covey::group(|group| pieces.iter_mut().try_for_each(|piece| group.on(comm).all_reduce(piece, Op::Sum)))?;
        assert_eq!(window.local().to_vec()?, pattern_sum::<f32>(3, len, 1));
        Ok(window.free()?)
    });
}

#[test]
fn ranks_that_disagree_on_the_type_all_get_a_mismatch() {
    let _watchdog = watchdog();
    _ = config().spawn(3, |comm| {
        let outcome = match comm.rank() {
            2 => comm.window::<u32>(Host, 4).map(drop),
            _ => comm.window::<f32>(Host, 4).map(drop),
        };
        let error = expect_error(outcome, Mismatch, "rank 0 has elements of float32 and rank 2 of uint32");
        assert_eq!(error.ranks(), [0, 2]);
        Ok(())
    });
}

#[test]
fn bad_calls_are_refused_and_change_nothing() {
    threads(2, |comm| {
        let (window, other) = (comm.window::<u64>(Host, 4 + comm.rank())?, 1 - comm.rank());
        let (len, mut pair) = (window.len_of(other)?, [7; 2]);
        for offset in [len - 1, len + 1, usize::MAX, usize::MAX / 8 + 1] {
            let words = format!("2 elements at offset {offset} lie outside rank {other}'s part");
            expect_error(window.put(&pair, other, offset), Argument, &words);
            expect_error(window.put_signal(&pair, other, offset, Signal::add(0, 1)), Argument, &words);
            expect_error(window.get(&mut pair, other, offset), Argument, &words);
            expect_error(window.atomic_add(&pair, other, offset), Argument, &words);
        }
        window.put(&pair[..0], other, len)?;
        for rank in [2, 1 << 32, usize::MAX] {
            expect_error(window.put(&pair, rank, 0), Argument, "from 0 to 1");
            expect_error(window.signal(rank, Signal::add(0, 1)), Argument, "from 0 to 1");
            expect_error(window.peer(rank), Argument, "from 0 to 1");
            expect_error(window.len_of(rank), Argument, "from 0 to 1");
            assert!(!window.reaches(rank));
        }
        for index in [Signal::COUNT, 1 << 32] {
            expect_error(window.put_signal(&pair, other, 0, Signal::add(index, 1)), Argument, "0 to 1023");
            expect_error(window.signal(other, Signal::set(index, 1)), Argument, "0 to 1023");
            expect_error(window.wait(index, 0), Argument, "0 to 1023");
            expect_error(window.read_signal(index), Argument, "0 to 1023");
        }
        expect_error(window.atomic_fetch_add(&1, &mut pair, other, 0), Argument, "as many");
        expect_error(window.put(&window.local().slice(..2)?, comm.rank(), 1), Argument, "overlaps");
        expect_error(window.device_handle(), Argument, "host memory");
        expect_error(window.pointers(), Argument, "host memory");
        expect_error(comm.window::<u64>(Host, usize::MAX / 4), Argument, "too many");
        expect_error(covey::group(|_| window.put(&pair, other, 0)), State, "group");
        expect_error(covey::group(|_| comm.window::<u8>(Host, 1).map(drop)), State, "group");

        let mut window = Some(window);
        covey::group(|_| {
            let refusal = window.take().unwrap().free().unwrap_err();
            assert_eq!(refusal.error.kind(), State);
            window = Some(refusal.buffers);
            Ok(())
        })?;
        let window = window.unwrap();
        comm.barrier()?;
        assert_eq!((window.local().to_vec()?, window.read_signal(0)?, pair), (vec![0; 4 + comm.rank()], 0, [7; 2]));
        Ok(window.free()?)
    });
}

#[test]
fn a_wait_ends_at_its_timeout_and_at_an_abort() {
    let _watchdog = watchdog();
    let comm = config().create_all(1).unwrap().remove(0);
    let window = comm.window::<u8>(Host, 0).unwrap();
    expect_error(window.timeout(Duration::from_millis(20)).wait(5, 3), Timeout, "signal 5");
    expect_error(window.free(), Timeout, "signal 5");

    let comm = config().create_all(1).unwrap().remove(0);
    let window = comm.window::<u8>(Host, 0).unwrap();
    let waiter = std::thread::spawn(move || {
        loop {
            match window.timeout(Duration::MAX).wait(0, 1) {
                Err(error) if error.kind() == State => {} // it met a call below
                outcome => return outcome,
            }
        }
    });
    eventually("the wait keeps this thread's calls out", || comm.barrier().is_err_and(|error| error.kind() == State));
    comm.abort();
    expect_error(waiter.join().unwrap(), Aborted, "abort");
}

#[test]
fn calls_keep_off_memory_that_a_request_is_using() {
    threads(1, |comm| {
        let window = comm.window::<u32>(Host, 8)?;
        let receive = comm.start().recv(window.local().split_off(4)?, 0, 0)?;
        let busy = |outcome| expect_error::<()>(outcome, State, "unfinished request");
        busy(window.put(&[1, 2], 0, 3));
        busy(window.get(&mut [0], 0, 7));
        busy(window.atomic_add(&1, 0, 4));
        busy(window.put(&window.local().slice(4..6)?, 0, 0));
        busy(window.get(&mut window.peer(0)?.slice_mut(4..6)?, 0, 0));
        busy(comm.register_window(window.local()).map(drop).map_err(Into::into));
        window.put(&[1, 2, 3, 4], 0, 0)?;

        comm.send(&[5u32, 6, 7, 8], 0, 0)?;
        receive.wait()?;
        window.atomic_add(&10, 0, 4)?;
        assert_eq!(window.local().to_vec()?, [1, 2, 3, 4, 15, 6, 7, 8]);
        Ok(())
    });
}

#[test]
fn a_rank_of_c_may_join_but_its_own_memory_is_no_buffer() {
    threads(2, |comm| {
        if comm.rank() == 0 {
            let window = comm.window::<u16>(Host, 0)?;
            assert!(window.is_shared() && !window.reaches(1) && window.len_of(1)? == 3);
            expect_error(window.peer(1), Unavailable, "may free at any time");
            window.put(&[4, 5], 1, 1)?;
            return Ok(window.free()?);
        }
        let (mut memory, mut raw) = ([3u16; 3], std::ptr::null_mut());
        // SAFETY: the memory outlives the window, and no other thread has this communicator.
        unsafe {
            assert_eq!(sys::covey_window_register(comm.as_raw(), memory.as_mut_ptr().cast(), 6, &mut raw), 0);
            assert_eq!(sys::covey_window_free(raw), 0);
        }
        assert_eq!(memory, [3, 4, 5]);
        Ok(())
    });
}

#[test]
fn calls_allocate_nothing() {
    threads(2, |comm| {
        let (window, other, mut data) = (comm.window::<u64>(Host, 8)?, 1 - comm.rank(), [1; 4]);
        let (count, outcome) = allocations(|| {
            window.put(&data, other, 0)?;
            window.put_signal(&window.local().slice(4..)?, other, 0, Signal::add(0, 1))?;
            window.signal(other, Signal::add(0, 1))?;
            window.timeout(PATIENCE).wait(0, 2)?;
            window.get(&mut data, other, 0)?;
            window.atomic_fetch_add(&1, &mut data[0], other, 7)?;
            window.flush()?;
            window.read_signal(0)
        });
        assert_eq!((count, outcome?), (0, 2));
        Ok(window.free()?)
    });
}
