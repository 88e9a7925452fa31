//! Nothing is left behind. The counts are the process's, so each test runs alone.

use std::ffi::c_int;
use std::fs;
use std::time::Duration;

use covey::{Buffer, ErrorKind, Host, Op, Result, UniqueId};

use crate::support::{alone, config, eventually, expect_error};

/// Descriptors, threads, and mappings of shared memory.
fn resources() -> [usize; 3] {
    let entries = |folder| fs::read_dir(folder).unwrap().count();
    let mappings = fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:").count();
    [entries("/proc/self/fd"), entries("/proc/self/task"), mappings]
}

/// A job that ends in one of six ways.
fn live_and_end(round: usize) -> Result<()> {
    let comms = config().create_all(2)?;
    let start = |rank: usize| Ok(comms[rank].start().all_reduce(Buffer::<f32>::zeros(Host, 1000)?, Op::Sum)?);
    let [first, second]: [Result<_>; 2] = [start(0), start(1)];
    first?.wait().and(second?.wait())?;
    match round % 6 {
        0 => comms.into_iter().try_for_each(|comm| comm.close())?,
        1 => start(0).map(|_pending| comms[1].abort())?,
        2 => drop(config().blocking(false).create(&UniqueId::local()?, 0, 2)?),
        3 => drop(config().connect_timeout(Duration::from_millis(1)).create(&UniqueId::local()?, 0, 2).unwrap_err()),
        4 => drop(config().spawn(2, |comm| comm.split(Some(0), 0))?),
        _ => std::mem::forget(comms[0].abort_handle()),
    }
    Ok(())
}

#[test]
fn no_descriptor_thread_or_mapping_outlives_its_communicator() {
    for (hosts, rounds) in [("1", "120"), ("2", "6")] {
        alone(&[("COVEY_PRETEND_HOSTS", hosts), ("ROUNDS", rounds)], || {
            let before = resources();
            let comms = config().create_all(2)?;
            assert_ne!(resources(), before);
            drop(comms);
            (0..std::env::var("ROUNDS").unwrap().parse().unwrap()).try_for_each(live_and_end)?;
            eventually(&format!("{:?} is {before:?} again", resources()), || resources() == before);
            Ok(())
        });
    }
}

#[test]
fn a_forked_child_that_drops_what_it_inherited_harms_nothing() {
    unsafe extern "C" {
        fn fork() -> c_int;
        safe fn waitpid(child: c_int, status: &mut c_int, options: c_int) -> c_int;
        safe fn _exit(code: c_int) -> !;
    }
    alone(&[], || {
        let comms = config().create_all(2)?;
        let request = comms[0].start().recv(vec![0], 1, 0)?;
        // SAFETY: no other thread is running Rust code that takes a lock, and the C library prepares for forks.
        let child = unsafe { fork() };
        if child == 0 {
            expect_error(comms[1].barrier(), ErrorKind::State, "fork");
            comms[1].abort();
            drop((request, comms));
            _exit(7);
        }
        let mut status = 0;
        assert_eq!((waitpid(child, &mut status, 0), status >> 8), (child, 7));
        comms[1].send(&5, 0, 0)?;
        assert_eq!(request.wait()?, [5]);
        Ok(())
    });
}
