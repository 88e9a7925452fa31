//! Calls that run together.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use covey::{Buffer, Error, ErrorKind, Host, Op};

use crate::support::{config, expect_error, pattern, pattern_sum, threads, watchdog};

#[test]
fn one_thread_drives_all_ranks_through_a_group() {
    let _watchdog = watchdog();
    let comms = config().create_all(3).unwrap();
    let mut data: Vec<Vec<u32>> = (0..3).map(|rank| pattern(rank, 1001, 0)).collect();
    covey::group(|group| comms.iter().zip(&mut data).try_for_each(|(comm, x)| group.on(comm).all_reduce(x, Op::Sum)))
        .unwrap();
    assert_eq!(data, vec![pattern_sum::<u32>(3, 1001, 0); 3]);
}

#[test]
fn a_group_keeps_communicators_that_its_closure_drops() {
    let _watchdog = watchdog();
    let (comms, mut data) = (config().create_all(2).unwrap(), [[1], [2]]);
    covey::group(|group| {
        comms.into_iter().zip(&mut data).try_for_each(|(comm, x)| group.on(&comm).all_reduce(x, Op::Sum))
    })
    .unwrap();
    assert_eq!(data, [[3], [3]]);
}

#[test]
fn a_group_holds_views_and_other_temporaries() {
    threads(2, |comm| {
        let (mine, peer) = (comm.rank() as u8 + 1, 1 - comm.rank());
        let mut buffer = Buffer::<u8>::zeros(Host, 5)?;
        covey::group(|group| {
            group.on(comm).send(group.hold(vec![mine; 2]), peer, 0)?;
            group.on(comm).recv(group.hold(buffer.slice_mut(1..3)?), peer, 0)
        })?;
        assert_eq!(buffer.to_vec()?, [0, 3 - mine, 3 - mine, 0, 0]);
        let request = covey::start((buffer, Buffer::zeros(Host, 4)?), |group, (input, output)| {
            group.on(comm).all_gather(group.hold(input.slice(2..3)?), group.hold(output.slice_mut(2..)?))
        })?;
        assert_eq!(request.wait()?.1.to_vec()?, [0, 0, 2, 1]);
        Ok(())
    });
}

#[test]
fn counts_need_not_outlive_their_call_in_a_group() {
    threads(2, |comm| {
        let (input, mut output) = (vec![comm.rank() + 5; comm.rank() + 1], [0; 3]);
        covey::group(|group| {
            let mut counts = vec![1, 2];
            group.on(comm).all_gather_uneven(&input, &mut output, &counts)?;
            counts.fill(1 << 30);
            Ok(())
        })?;
        assert_eq!(output, [5, 6, 6]);
        Ok(())
    });
}

#[test]
fn an_empty_group_does_nothing() {
    covey::group(|_| Ok(())).unwrap();
    let request = covey::start(7, |_, _| Ok(())).unwrap();
    assert!(request.is_done());
    assert_eq!(request.wait().unwrap(), 7);
}

/// Only rank 0 makes the calls that are given up, so one that ran would disagree with rank 1's.
#[test]
fn nothing_runs_if_the_closure_fails_or_panics() {
    threads(2, |comm| {
        let mut x = vec![1; 4];
        for panics in [false, true].into_iter().filter(|_| comm.rank() == 0) {
            let give_up = || if panics { panic!("on purpose") } else { Err(Error::other("on purpose")) };
            let grouped = catch_unwind(AssertUnwindSafe(|| {
                covey::group(|group| group.on(comm).broadcast(&mut x, 1).and_then(|()| give_up()))
            }));
            let started = catch_unwind(AssertUnwindSafe(|| {
                covey::start(vec![9], |group, y| group.on(comm).broadcast(y, 1).and_then(|()| give_up()))
            }));
            assert_eq!([grouped.is_err(), started.is_err()], [panics; 2]);
            if let (Ok(grouped), Ok(started)) = (grouped, started) {
                expect_error(grouped, ErrorKind::Other, "on purpose");
                assert_eq!(started.unwrap_err().buffers, [9]);
            }
        }
        comm.all_reduce(&mut x, Op::Sum)?;
        assert_eq!(x, [2; 4]);
        Ok(())
    });
}

#[test]
fn a_refused_call_is_left_out_of_its_group() {
    threads(2, |comm| {
        let (mut unused, mut sum) = ([0], [1]);
        covey::group(|group| {
            expect_error(group.on(comm).broadcast(&mut unused, 2), ErrorKind::Argument, "the root is 2");
            group.on(comm).all_reduce(&mut sum, Op::Sum)
        })?;
        assert_eq!(sum, [2]);
        Ok(())
    });
}

#[test]
fn a_communicator_that_moves_to_another_thread_is_refused_there_until_its_group_ends() {
    let _watchdog = watchdog();
    let mut comm = config().create_all(1).unwrap().remove(0);
    covey::group(|group| {
        group.on(&comm).barrier()?;
        let moved = &mut comm;
        let outcome = thread::scope(|scope| scope.spawn(move || moved.barrier()).join().unwrap());
        expect_error(outcome, ErrorKind::State, "in use by another call or group");
        Ok(())
    })
    .unwrap();
    comm.barrier().unwrap();
}
