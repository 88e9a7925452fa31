//! How long the memory of windows and registrations lasts.

use std::sync::{Arc, Barrier, Weak};
use std::{fs, mem};

use covey::ErrorKind::{Aborted, PeerLost, State};
use covey::{Buffer, Host, Op, Signal};

use crate::support::*;

const LEN: usize = 100_000;

/// A buffer of this rank's pattern on the heap, and what lives as long as that memory.
fn watched(rank: usize) -> (Buffer<u32>, Weak<()>) {
    let (mut elements, life) = (pattern::<u32>(rank, LEN, 0), Arc::new(()));
    let watcher = Arc::downgrade(&life);
    // SAFETY: the vector owns the elements, and nothing else can reach them.
    (unsafe { Buffer::from_raw(Host, elements.as_mut_ptr(), LEN, (elements, life)) }, watcher)
}

fn is_alive(watcher: &Weak<()>) -> bool {
    watcher.strong_count() > 0
}

#[test]
fn a_peers_part_outlives_its_owner_and_ends_with_its_last_buffer() {
    for frees in [true, false] {
        let (parts, watchers): (Vec<_>, Vec<_>) = threads(2, |comm| {
            let (buffer, watcher) = watched(comm.rank());
            let window = comm.register_window(buffer)?;
            let theirs = window.peer(1 - comm.rank())?;
            if frees {
                window.free()?;
            }
            Ok((theirs, watcher))
        })
        .into_iter()
        .unzip();
        for (rank, part) in parts.into_iter().enumerate() {
            assert!(is_alive(&watchers[1 - rank]));
            assert_eq!(part.to_vec().unwrap(), pattern::<u32>(1 - rank, LEN, 0));
        }
        assert!(!watchers.iter().any(is_alive));
    }
}

#[test]
fn parts_outlive_the_process_that_they_belong_to() {
    let ranks = launch(2, &[], |rank| {
        let comm = config().init()?;
        let allocated = comm.window::<u32>(Host, LEN)?;
        allocated.local().copy_from(&pattern(rank, LEN, 1))?;
        let registered = comm.register_window(Buffer::<u32>::from_slice(Host, &pattern(rank, LEN, 2))?)?;
        if rank == 1 {
            return comm.close();
        }
        expect_error(allocated.wait(0, 1), PeerLost, "rank 1");
        _ = comm.close();
        expect_error(allocated.put(&1, 0, 0), State, "closed");
        expect_error(allocated.read_signal(0), State, "closed");
        let parts = [allocated.peer(1)?, registered.peer(1)?, allocated.local()];
        expect_error(allocated.free(), State, "closed");
        drop(registered);
        for (part, (owner, iteration)) in parts.iter().zip([(1, 1), (1, 2), (0, 1)]) {
            assert_eq!(part.to_vec()?, pattern::<u32>(owner, LEN, iteration));
        }
        Ok(())
    });
    ranks.iter().for_each(|rank| drop(expect_passed(rank)));
}

#[test]
fn a_dropped_window_stays_open_to_peers_until_the_close() {
    let dropped = Barrier::new(2);
    let watchers = threads(2, |comm| {
        let (buffer, watcher) = watched(comm.rank());
        let window = comm.register_window(buffer)?;
        if comm.rank() == 0 {
            drop(window);
            dropped.wait();
        } else {
            dropped.wait();
            let mut fetched = vec![0; LEN];
            window.get(&mut fetched, 0, 0)?;
            assert_eq!(fetched, pattern::<u32>(0, LEN, 0));
            window.put_signal(&fetched, 0, 0, Signal::add(0, 1))?;
            drop(window);
        }
        comm.barrier()?;
        assert!(is_alive(&watcher));
        Ok(watcher)
    });
    assert!(!watchers.iter().any(is_alive));
}

#[test]
fn freeing_a_window_releases_its_memory_before_the_close() {
    threads(2, |comm| {
        let (buffer, watcher) = watched(comm.rank());
        comm.register_window(buffer)?.free()?;
        comm.barrier()?;
        assert!(!is_alive(&watcher));
        Ok(())
    });
}

#[test]
fn a_window_that_fails_gives_the_buffer_back() {
    let _watchdog = watchdog();
    let comms = config().create_all(2).unwrap();
    comms[1].abort();
    let (buffer, watcher) = watched(0);
    expect_error(comms[0].register(&buffer), Aborted, "rank 1");
    let failed = comms[0].register_window(buffer).unwrap_err();
    assert_eq!((failed.error.kind(), failed.buffers.to_vec().unwrap()), (Aborted, pattern(0, LEN, 0)));
    drop(failed);
    assert!(!is_alive(&watcher));
}

#[test]
fn registered_memory_lasts_until_it_is_freed_or_the_communicator_closes() {
    let ends = threads(2, |comm| {
        let [(mut first, freed), (second, dropped), (third, forgotten), (fourth, late)] = [comm.rank(); 4].map(watched);
        let registration = comm.register(&first)?;
        assert!(registration.is_shared());
        comm.all_reduce(&mut first, Op::Sum)?;
        assert_eq!(first.to_vec()?, pattern_sum::<u32>(2, LEN, 0));
        drop(comm.register(&second)?);
        mem::forget(comm.register(&third)?);
        let outliving = comm.register(&fourth)?;
        drop((first, second, third, fourth));
        assert!([&freed, &dropped, &forgotten, &late].into_iter().all(is_alive));
        registration.free()?;
        assert!(!is_alive(&freed));
        Ok((dropped, forgotten, late, outliving))
    });
    for (dropped, forgotten, late, outliving) in ends {
        assert!(![&dropped, &forgotten, &late].into_iter().any(is_alive));
        outliving.free().unwrap();
    }
}

#[test]
fn ending_a_window_or_a_registration_waits_for_the_requests_that_use_it() {
    threads(2, |comm| {
        let window = comm.window::<u32>(Host, LEN)?;
        let (buffer, _) = watched(comm.rank());
        let registration = comm.register(&buffer)?;
        let request = comm.start().all_reduce(buffer, Op::Sum)?;
        registration.free()?;
        window.local().copy_from(&request.wait()?)?;
        let request = comm.start().all_reduce(window.local(), Op::Sum)?;
        window.free()?;
        assert!(request.is_done());
        assert!(request.wait()?.to_vec()?.into_iter().eq(pattern_sum::<u32>(2, LEN, 0).into_iter().map(|x| 2 * x)));
        Ok(())
    });
}

#[test]
fn a_panic_in_the_owner_of_registered_memory_stays_out_of_the_core() {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("as the memory is released");
        }
    }
    threads(1, |comm| {
        let mut elements = vec![0u8; 8];
        // SAFETY: the vector owns the elements, and nothing else can reach them.
        let buffer = unsafe { Buffer::from_raw(Host, elements.as_mut_ptr(), 8, (elements, Bomb)) };
        comm.register(&buffer)?;
        comm.register_window(buffer).map(drop).map_err(Into::into)
    });
}

#[test]
fn one_allocation_as_many_windows_keeps_the_address_space_flat() {
    processes(2, &[], |comm| {
        let pages = || fs::read_to_string("/proc/self/statm").unwrap().split(' ').next().unwrap().parse::<usize>();
        let whole = comm.window::<u8>(Host, 4 << 20)?;
        let mut after_a_few = 0;
        for round in 0..300 {
            comm.register_window(whole.local())?.free()?;
            comm.window::<u8>(Host, 4 << 20)?.free()?;
            after_a_few = if round == 10 { pages().unwrap() } else { after_a_few };
        }
        assert!(pages().unwrap() < after_a_few + 40_000);
        Ok(whole.free()?)
    });
}
