//! Every collective and message, in every form, and what a plain reference expects of it.

use std::iter::Sum;

use covey::{Communicator, Element, Failed, Op, Output, Request, Result};

use crate::support::{PATIENCE, noise, pattern, pattern_sum};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Blocking,
    WithOptions,
    InGroup,
    AsRequest,
}

pub const FORMS: [Form; 4] = [Form::Blocking, Form::WithOptions, Form::InGroup, Form::AsRequest];

/// What a row takes besides its buffers.
#[derive(Clone, Debug)]
pub struct Parameters {
    /// The root or the peer.
    pub other: usize,
    pub counts: Vec<usize>,
    pub recv_counts: Vec<usize>,
    pub tag: i64,
}

/// A call's outcome, and the buffers that it was given.
fn settle<D: Send>(started: Result<Request<D>, Failed<D>>) -> (Result<()>, D) {
    match started.and_then(Request::wait) {
        Ok(buffers) => (Ok(()), buffers),
        Err(Failed { error, buffers }) => (Err(error), buffers),
    }
}

macro_rules! rows {
    ($parameters:ident, $input:ident, $output:ident; $(
        $name:ident($([$($borrow:tt)+] $buffer:ident),* ; $($argument:expr),*);
    )+) => {
        /// In an order in which they can be called: a small send comes before its receive.
        pub const ROWS: &[&str] = &[$(stringify!($name)),+];

        /// Makes a row's call. A row that works in place does so in the output.
        #[allow(unused_parens)]
        pub fn perform<B: Output + Send + 'static>(
            comm: &Communicator,
            (row, form): (&str, Form),
            (mut $input, mut $output): (B, B),
            $parameters: &Parameters,
        ) -> (Result<()>, (B, B)) {
            let outcome;
            match (row, form) {
                $((stringify!($name), Form::Blocking) => outcome = comm.$name($($($borrow)+ $buffer,)* $($argument),*),
                (stringify!($name), Form::WithOptions) => {
                    outcome = comm.timeout(PATIENCE).max_blocks(3).$name($($($borrow)+ $buffer,)* $($argument),*);
                }
                (stringify!($name), Form::InGroup) => {
                    outcome = covey::group(|group| group.on(comm).$name($($($borrow)+ $buffer,)* $($argument),*));
                }
                (stringify!($name), Form::AsRequest) => {
                    (outcome, ($($buffer),*)) = settle(comm.start().$name($($buffer,)* $($argument),*));
                })+
                _ => panic!("there is no row {row}"),
            }
            (outcome, ($input, $output))
        }
    };
}

rows! { given, input, output;
    all_reduce([&mut] output; Op::Sum);
    all_reduce_into([&] input, [&mut] output; Op::Sum);
    reduce([&mut] output; Op::Sum, given.other);
    reduce_into([&] input, [&mut] output; Op::Sum, given.other);
    broadcast([&mut] output; given.other);
    broadcast_into([&] input, [&mut] output; given.other);
    all_gather([&] input, [&mut] output;);
    all_gather_in_place([&mut] output;);
    all_gather_uneven([&] input, [&mut] output; &given.counts);
    reduce_scatter([&] input, [&mut] output; Op::Sum);
    reduce_scatter_in_place([&mut] output; Op::Sum);
    reduce_scatter_uneven([&] input, [&mut] output; Op::Sum, &given.counts);
    all_to_all([&] input, [&mut] output;);
    all_to_all_in_place([&mut] output;);
    all_to_all_uneven([&] input, [&mut] output; &given.counts, &given.recv_counts);
    gather([&] input, [&mut] output; given.other);
    gather_uneven([&] input, [&mut] output; &given.counts, given.other);
    scatter([&] input, [&mut] output; given.other);
    scatter_uneven([&] input, [&mut] output; &given.counts, given.other);
    barrier(;);
    send([&] input; given.other, given.tag);
    recv([&mut] output; given.other, given.tag);
}

/// One rank's side of a call.
#[derive(Clone)]
pub struct Case<T> {
    pub input: Vec<T>,
    pub output: Vec<T>,
    pub expected: Vec<T>,
    pub parameters: Parameters,
}

/// No pattern holds it.
const UNTOUCHED: u8 = 111;

/// A call in which a piece has about `count` elements. On odd seeds, buffers that a rank does not use are empty.
pub fn case<T: Element + From<u8> + Sum>(comm: &Communicator, row: &str, count: usize, seed: usize) -> Case<T> {
    let (rank, size) = (comm.rank(), comm.size());
    let root = seed / 2 % size;
    let between = |from: usize, to: usize| match row {
        "all_to_all_uneven" => noise(from, to, seed) as usize % (count + 1),
        _ if row.ends_with("uneven") => noise(0, to, seed) as usize % (count + 1),
        _ => count,
    };
    let counts_of = |from| (0..size).map(|to| between(from, to)).collect::<Vec<_>>();
    let counts = counts_of(rank);
    let piece = |from: usize, to: usize| {
        let start: usize = counts_of(from)[..to].iter().sum();
        start..start + between(from, to)
    };
    let (total, mine) = (counts.iter().sum(), piece(rank, rank));
    let data = |rank, len| pattern::<T>(rank, len, seed);
    let sum = |len| pattern_sum::<T>(size, len, seed);
    let blank = |len| vec![T::from(UNTOUCHED); len];
    let unused = |len| blank(if seed.is_multiple_of(2) { len } else { 0 });
    let arriving = |from| data(from, piece(from, rank).end)[piece(from, rank)].to_vec();
    let gathered = || (0..size).flat_map(|from| data(from, counts[from])).collect::<Vec<_>>();
    let with_mine = |mut whole: Vec<T>, piece: &[T]| {
        whole[mine.clone()].copy_from_slice(piece);
        whole
    };
    let apart = |input, expected: Vec<T>| (input, blank(expected.len()), expected);
    let (input, output, expected) = match (row.trim_end_matches("_uneven"), rank == root) {
        ("all_reduce", _) | ("reduce", true) => (vec![], data(rank, count), sum(count)),
        ("reduce", false) => (vec![], data(rank, count), data(rank, count)),
        ("all_reduce_into", _) | ("reduce_into", true) => apart(data(rank, count), sum(count)),
        ("reduce_into", false) => apart(data(rank, count), unused(count)),
        ("broadcast", _) => (vec![], data(rank, count), data(root, count)),
        ("broadcast_into", true) => apart(data(root, count), data(root, count)),
        ("broadcast_into", false) => apart(unused(count), data(root, count)),
        ("all_gather", _) | ("gather", true) => apart(data(rank, mine.len()), gathered()),
        ("gather", false) => apart(data(rank, mine.len()), unused(total)),
        ("all_gather_in_place", _) => (vec![], with_mine(blank(total), &data(rank, count)), gathered()),
        ("reduce_scatter", _) => apart(data(rank, total), sum(total)[mine.clone()].to_vec()),
        ("reduce_scatter_in_place", _) => {
            (vec![], data(rank, total), with_mine(data(rank, total), &sum(total)[mine.clone()]))
        }
        ("all_to_all", _) => apart(data(rank, total), (0..size).flat_map(arriving).collect()),
        ("all_to_all_in_place", _) => (vec![], data(rank, total), (0..size).flat_map(arriving).collect()),
        ("scatter", true) => apart(data(root, total), arriving(root)),
        ("scatter", false) => apart(unused(total), arriving(root)),
        ("barrier", _) => apart(vec![], vec![]),
        ("send", _) => apart(data(rank, count), vec![]),
        ("recv", _) => apart(vec![], data((rank + size - 1) % size, count)),
        _ => panic!("there is no row {row}"),
    };
    let other = match row {
        "send" => (rank + 1) % size,
        "recv" => (rank + size - 1) % size,
        _ => root,
    };
    let recv_counts = (0..size).map(|from| between(from, rank)).collect();
    Case { input, output, expected, parameters: Parameters { other, counts, recv_counts, tag: seed as i64 } }
}

#[test]
fn the_rows_here_are_those_of_the_crate() {
    let source = include_str!("../../src/calls.rs");
    assert_eq!(source.matches("=> Verb::").count(), ROWS.len());
}
