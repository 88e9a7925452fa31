//! A bad argument is refused before anything is sent, and costs nothing.

use std::time::Duration;

use covey::{Bool, Communicator, ErrorKind, Op, PremulSumBy, Result};

use crate::support::{expect_error, threads};
use crate::table::{Case, FORMS, ROWS, case, perform};

/// Each way to spoil a row's call on the root, or on another rank, with words that its error must have.
fn spoil(row: &str, good: &Case<i16>, is_root: bool) -> Vec<(Case<i16>, &'static str)> {
    let mut cases = Vec::new();
    let mut add = |words, change: &dyn Fn(&mut Case<i16>)| {
        let mut bad = good.clone();
        change(&mut bad);
        cases.push((bad, words));
    };
    let lengthen_both = |case: &mut Case<i16>| {
        case.input.push(1);
        case.output.push(1);
    };
    let is_rooted = ["reduce", "reduce_into", "broadcast", "broadcast_into"].contains(&row)
        || row.starts_with("gather")
        || row.starts_with("scatter");
    let has_free_length = ["all_reduce", "reduce", "broadcast", "barrier", "send", "recv"].contains(&row);
    if row.ends_with("in_place") {
        add("a multiple of the 3 ranks", &|case| case.output.push(1));
    } else if !has_free_length && (is_root || !is_rooted) {
        add("elements; pass", &|case| case.input.push(1));
        add("elements; pass", &|case| case.output.push(1));
        add("elements; pass", &|case| case.input.truncate(case.input.len() - 1));
        add("elements; pass", &|case| case.output.clear());
    } else if row.ends_with("uneven") {
        add("this rank's count", &lengthen_both);
    }
    if row == "all_to_all" {
        add("a multiple of the 3 ranks", &lengthen_both);
    }
    if row.ends_with("uneven") {
        add("4 counts; pass one for each of the 3 ranks", &|case| case.parameters.counts.push(0));
        add("0 counts; pass one for each of the 3 ranks", &|case| case.parameters.counts.clear());
        // The sum wraps around to what it was. Only ranks 0 and 1 spoil calls.
        add("more than any buffer", &|case| {
            let counts = &mut case.parameters.counts;
            let other = usize::from(is_root);
            (counts[other], counts[2]) = (usize::MAX, counts[other] + counts[2] + 1);
        });
    }
    if row == "all_to_all_uneven" {
        add("2 counts", &|case| case.parameters.recv_counts.truncate(2));
        add("recv_counts", &|case| case.parameters.recv_counts[2] += 1);
        add("more than any buffer", &|case| case.parameters.recv_counts.fill(usize::MAX / 2));
    }
    if is_rooted || ["send", "recv"].contains(&row) {
        for other in [3, 1 << 32, usize::MAX] {
            add("pass a rank from 0 to 2", &|case| case.parameters.other = other);
        }
    }
    cases
}

fn expect_usable(comm: &Communicator) -> Result<()> {
    let mut ranks = [1];
    comm.all_reduce(&mut ranks, Op::Sum)?;
    assert_eq!(ranks, [comm.size()]);
    Ok(())
}

/// Rank 2 makes only the good calls, so anything that the others sent with a bad one would disagree with it.
#[test]
fn wrong_lengths_counts_roots_and_peers_are_refused_in_every_form() {
    let refused = threads(3, |comm| {
        let mut refused = 0;
        for (form, &row) in FORMS.into_iter().flat_map(|form| ROWS.iter().map(move |row| (form, row))) {
            let good = case::<i16>(comm, row, 40, 0);
            for (bad, words) in spoil(row, &good, comm.rank() == 0).into_iter().filter(|_| comm.rank() < 2) {
                let given = (bad.input, bad.output);
                let (outcome, returned) = perform(comm, (row, form), given.clone(), &bad.parameters);
                assert!(outcome.is_err(), "{row}, {form:?} on rank {} took {:?}", comm.rank(), bad.parameters);
                let error = expect_error(outcome, ErrorKind::Argument, words);
                assert!(error.to_string().starts_with(&format!("{row}: ")), "{row}: {error}");
                assert_eq!((returned, error.ranks()), (given, &[][..]));
                refused += 1;
            }
            let (outcome, (_, output)) = perform(comm, (row, form), (good.input, good.output), &good.parameters);
            assert_eq!(outcome.map(|()| output)?, good.expected, "{row}, {form:?}");
        }
        Ok(refused)
    });
    assert!(refused[0] > 4 * 80 && refused[1] > 4 * 60, "{refused:?}");
}

#[test]
fn bad_ops_scalars_and_options_are_refused() {
    threads(2, |comm| {
        if comm.rank() == 0 {
            expect_error(comm.all_reduce(&mut [1.0f32], Op::Xor), ErrorKind::Argument, "float32");
            expect_error(comm.all_reduce(&mut [Bool::from(true)], Op::Avg), ErrorKind::Argument, "bool");
            expect_error(comm.all_reduce(&mut [1.0], PremulSumBy(&[1.0; 2])), ErrorKind::Argument, "pass one");
            expect_error(comm.call().max_blocks(usize::MAX).barrier(), ErrorKind::Argument, "max_blocks");
            let failed = comm.start().all_reduce(vec![1.5f64], Op::And).unwrap_err();
            assert_eq!((failed.error.kind(), failed.buffers), (ErrorKind::Argument, vec![1.5]));
        }
        expect_usable(comm)
    });
}

#[test]
fn bad_splits_and_values_are_refused() {
    threads(2, |comm| {
        if comm.rank() == 0 {
            expect_error(comm.split(Some(usize::MAX), 0), ErrorKind::Argument, "the color");
            let config = covey::Config::new().name("a\0b").timeout(Duration::ZERO);
            expect_error(comm.split_with(Some(0), 0, &config), ErrorKind::Argument, "NUL at byte 1");
            expect_error(comm.exchange_counts(&[1]), ErrorKind::Argument, "exchange_counts: there are 1 counts");
            expect_error(comm.broadcast_vec(&[1], 2), ErrorKind::Argument, "the root is 2");
        }
        expect_usable(comm)
    });
}

#[test]
fn only_the_groups_own_calls_are_allowed_while_it_is_open() {
    threads(2, |comm| {
        let mut sum = [1];
        covey::group(|group| {
            for &row in ROWS {
                for form in FORMS {
                    let Case { input, output, parameters, .. } = case::<i16>(comm, row, 3, 0);
                    let (outcome, _) = perform(comm, (row, form), (input, output), &parameters);
                    expect_error(outcome, ErrorKind::State, "a group open");
                }
            }
            expect_error(comm.synchronize(), ErrorKind::State, "a group open");
            expect_error(comm.split(Some(0), 0), ErrorKind::State, "a group open");
            expect_error(comm.all_gather_vec(&[1]), ErrorKind::State, "a group open");
            group.on(comm).all_reduce(&mut sum, Op::Sum)
        })?;
        assert_eq!(sum, [2]);
        expect_usable(comm)
    });
}
