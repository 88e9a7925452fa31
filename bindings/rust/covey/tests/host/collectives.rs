//! Results of the collectives and messages.

use std::fmt::Debug;
use std::iter::Sum;
use std::sync::Arc;

use covey::{Buffer, Communicator, Element, Host, Op, Result};

use crate::support::{allocations, config, pattern, pattern_sum, processes, threads, watchdog};
use crate::table::{Case, FORMS, Form, ROWS, case, perform};

fn check_rows<T: Element + From<u8> + Sum + PartialEq + Debug>(comm: &Communicator, counts: &[usize]) -> Result<()> {
    let rounds = counts.iter().flat_map(|&count| FORMS.map(|form| (count, form)));
    for (round, (count, form)) in rounds.enumerate() {
        for row in ROWS {
            let seed = round + round / FORMS.len();
            let Case { input, output, expected, parameters } = case::<T>(comm, row, count, seed);
            let (outcome, buffers) = perform(comm, (row, form), (input.clone(), output), &parameters);
            outcome?;
            assert_eq!(buffers, (input, expected), "{row}, {form:?}, count {count}, seed {seed}, {comm:?}");
        }
    }
    Ok(())
}

#[test]
fn every_call_gives_the_reference_result_in_every_form() {
    for size in 1..=3 {
        threads(size, |comm| check_rows::<i16>(comm, &[0, 1, 3, 257]));
    }
}

#[test]
fn every_call_is_right_among_processes() {
    processes(2, &[], |comm| check_rows::<f64>(comm, &[0, 4099]));
}

#[test]
fn every_call_is_right_across_hosts() {
    processes(3, &[("COVEY_PRETEND_HOSTS", "0,1,0")], |comm| {
        assert_eq!((comm.host_count(), comm.hosts(), comm.transport().as_str()), (2, vec![0, 1, 0], "tcp"));
        assert_eq!((comm.local_rank(), comm.local_size()), [(0, 2), (0, 1), (1, 2)][comm.rank()]);
        check_rows::<f64>(comm, &[0, 131])
    });
}

#[test]
fn every_call_is_right_while_sequence_counters_wrap() {
    processes(2, &[("COVEY_FIRST_SEQUENCE", "4294967270")], |comm| check_rows::<i16>(comm, &[5]));
}

#[test]
fn every_call_takes_buffers() {
    threads(2, |comm| {
        for (seed, form) in FORMS.into_iter().enumerate() {
            for row in ROWS {
                let Case { input, output, expected, parameters } = case::<f64>(comm, row, 67, seed);
                let buffers = (Buffer::from_slice(Host, &input)?, Buffer::from(output));
                let (outcome, (read, written)) = perform(comm, (row, form), buffers, &parameters);
                outcome?;
                assert_eq!((read.to_vec()?, written.to_vec()?), (input, expected), "{row}, {form:?}");
            }
        }
        Ok(())
    });
}

#[test]
fn no_blocking_call_allocates() {
    assert_eq!(allocations(|| vec![1]).0, 1);
    threads(2, |comm| {
        for form in [Form::Blocking, Form::WithOptions] {
            for row in ROWS {
                let Case { input, output, parameters, .. } = case::<f64>(comm, row, 67, 0);
                let (count, (outcome, _)) = allocations(|| perform(comm, (row, form), (input, output), &parameters));
                assert_eq!(outcome.map(|()| count)?, 0, "{row}, {form:?}, on slices");
            }
            for row in ROWS {
                let Case { input, output, parameters, .. } = case::<f64>(comm, row, 67, 2);
                let buffers = (Buffer::from(input), Buffer::from(output));
                let (count, (outcome, _)) = allocations(|| perform(comm, (row, form), buffers, &parameters));
                assert_eq!(outcome.map(|()| count)?, 0, "{row}, {form:?}, on buffers");
            }
        }
        let mut buffer = Buffer::<f32>::zeros(Host, 8)?;
        let (count, outcome) = allocations(|| comm.all_reduce(&mut buffer.slice_mut(1..4)?, Op::Sum));
        assert_eq!(outcome.map(|()| count)?, 0, "on a view");
        Ok(())
    });
}

#[test]
fn large_odd_lengths_at_odd_addresses_leave_their_surroundings_alone() {
    threads(3, |comm| {
        for len in [(256 << 10) - 1, (256 << 10) + 1] {
            let mut padded = [vec![200u8; 3], pattern(comm.rank(), len, len), vec![200; 64]].concat();
            comm.all_reduce(&mut padded[3..3 + len], Op::Sum)?;
            let sums = pattern_sum::<u16>(3, len, len).into_iter().map(|sum| sum as u8).collect();
            assert!(padded == [vec![200; 3], sums, vec![200; 64]].concat());
        }
        Ok(())
    });
}

#[test]
fn numbers_arrays_boxes_and_shared_vectors_are_operands() {
    threads(2, |comm| {
        let mine = comm.rank() as u32 + 1;
        let (mut number, mut array, mut boxed) = (mine, [0; 2], Box::<[u32]>::from([0; 4]));
        comm.all_reduce(&mut number, Op::Sum)?;
        comm.all_gather(&mine, &mut array)?;
        comm.all_gather(&Arc::new(vec![mine, 7]), &mut boxed)?;
        assert_eq!((number, array, &*boxed), (3, [1, 2], &[1, 7, 2, 7][..]));
        let (_, sums) = comm.start().all_reduce_into(Arc::<[u32]>::from([mine, 5]), [0; 2], Op::Sum)?.wait()?;
        let (_, copies) = comm.start().all_gather(&[4u32][..], [0; 2])?.wait()?;
        assert_eq!((sums, copies), ([3, 10], [4, 4]));
        Ok(())
    });
}

#[test]
fn messages_with_different_tags_reach_their_own_receives() {
    threads(2, |comm| {
        let (rank, peer, tags) = (comm.rank(), 1 - comm.rank(), [0, 7, i64::MAX]);
        for (index, tag) in tags.into_iter().enumerate() {
            comm.send(&pattern::<u32>(rank, 50, index), peer, tag)?;
        }
        for (index, tag) in tags.into_iter().enumerate().rev() {
            let mut received = vec![0u32; 50];
            comm.recv(&mut received, peer, tag)?;
            assert_eq!(received, pattern::<u32>(peer, 50, index));
        }
        Ok(())
    });
}

#[test]
fn many_large_requests_each_way_all_arrive() {
    const LEN: usize = 40_000;
    let _watchdog = watchdog();
    let comms = config().create_all(2).unwrap();
    let messages = || (0..2).flat_map(|rank| (0..32).map(move |index| (rank, index)));
    let sent = |rank: usize, index: usize| vec![100 * index + rank; LEN];
    let send = |(rank, index): (usize, _)| comms[rank].start().send(sent(rank, index), 1 - rank, 0).unwrap();
    let receive = |(rank, _): (usize, _)| comms[1 - rank].start().recv(vec![0usize; LEN], rank, 0).unwrap();
    let (sends, receives): (Vec<_>, Vec<_>) = (messages().map(send).collect(), messages().map(receive).collect());
    for ((send, receive), (rank, index)) in sends.into_iter().zip(receives).zip(messages()) {
        assert!([send.wait().unwrap(), receive.wait().unwrap()] == [sent(rank, index), sent(rank, index)]);
    }
}
