//! Every collective and message gives the bits that it gives on host memory.

use std::fmt::Debug;

use covey::{Buffer, Communicator, Element, Op, Output, PremulSum, PremulSumBy, Result, Stream, bf16, f16};

use crate::support::{both, pattern, threads, total};

/// Numbers whose sums depend on their order, and on the precision in which they are made.
pub fn inexact<T>(convert: fn(f32) -> T, rank: usize, iteration: usize, len: usize) -> Vec<T> {
    pattern::<f32>(rank, iteration, len).into_iter().map(|whole| convert((whole - 30.5) / 7.0)).collect()
}

/// Makes every call on the memory that `make` gives, and returns their names and outputs.
fn every_call<T: Element, M: Output<Element = T>>(
    comm: &Communicator,
    convert: fn(f32) -> T,
    fewest: usize,
    make: impl Fn(Vec<T>) -> Result<M>,
    read: impl Fn(&M) -> Result<Vec<T>>,
) -> Result<Vec<(&'static str, Vec<T>)>> {
    let (rank, size, root, piece) = (comm.rank(), comm.size(), 1, 333);
    let counts: Vec<_> = (0..size).map(|rank| fewest + 100 * rank).collect();
    let (whole, mine, all) = (piece * size, counts[rank], counts.iter().sum());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let mut outputs = Vec::new();
    let mut run = |name, [read_len, written_len]: [usize; 2], call: &dyn Fn(&M, &mut M) -> Result<()>| {
        let input = make(inexact(convert, rank, 2 * outputs.len(), read_len))?;
        let mut output = make(inexact(convert, rank, 2 * outputs.len() + 1, written_len))?;
        call(&input, &mut output)?;
        read(&output).map(|output| outputs.push((name, output)))
    };
    run("all_reduce", [1, piece], &|_, x| comm.all_reduce(x, Op::Sum))?;
    run("all_reduce_into", [piece, piece], &|input, output| comm.all_reduce_into(input, output, Op::Sum))?;
    run("reduce", [1, piece], &|_, x| comm.reduce(x, Op::Sum, root))?;
    run("reduce_into", [piece, piece], &|input, output| comm.reduce_into(input, output, Op::Sum, root))?;
    run("broadcast", [1, piece], &|_, x| comm.broadcast(x, root))?;
    run("broadcast_into", [piece, piece], &|input, output| comm.broadcast_into(input, output, root))?;
    run("all_gather", [piece, whole], &|input, output| comm.all_gather(input, output))?;
    run("copy_engine", [piece, whole], &|input, output| comm.call().copy_engine(true).all_gather(input, output))?;
    run("all_gather_in_place", [1, whole], &|_, x| comm.all_gather_in_place(x))?;
    run("all_gather_uneven", [mine, all], &|input, output| comm.all_gather_uneven(input, output, &counts))?;
    run("reduce_scatter", [whole, piece], &|input, output| comm.reduce_scatter(input, output, Op::Sum))?;
    run("reduce_scatter_in_place", [1, whole], &|_, x| comm.reduce_scatter_in_place(x, Op::Sum))?;
    run("reduce_scatter_uneven", [all, mine], &|input, output| {
        comm.reduce_scatter_uneven(input, output, Op::Sum, &counts)
    })?;
    run("all_to_all", [whole, whole], &|input, output| comm.all_to_all(input, output))?;
    run("all_to_all_in_place", [1, whole], &|_, x| comm.all_to_all_in_place(x))?;
    run("all_to_all_uneven", [all, mine * size], &|input, output| {
        comm.all_to_all_uneven(input, output, &counts, &vec![mine; size])
    })?;
    run("gather", [piece, whole], &|input, output| comm.gather(input, output, root))?;
    run("gather_uneven", [mine, all], &|input, output| comm.gather_uneven(input, output, &counts, root))?;
    run("scatter", [whole, piece], &|input, output| comm.scatter(input, output, root))?;
    run("scatter_uneven", [all, mine], &|input, output| comm.scatter_uneven(input, output, &counts, root))?;
    run("a message", [piece, piece], &|input, output| match rank {
        0 => comm.send(input, 1, 7),
        1 => comm.recv(output, 0, 7),
        _ => Ok(()),
    })?;
    run("a ring", [20_000, 20_000], &|input, output| {
        covey::group(|group| {
            group.on(comm).send(input, next, -1)?;
            group.on(comm).recv(output, previous, -1)
        })
    })?;
    Ok(outputs)
}

/// Compares every call on that memory with the same on the host. `fewest` is the smallest of the uneven counts.
pub fn compare<T: Element + PartialEq + Debug, M: Output<Element = T>>(
    comm: &Communicator,
    convert: fn(f32) -> T,
    fewest: usize,
    make: impl Fn(Vec<T>) -> Result<M>,
    read: impl Fn(&M) -> Result<Vec<T>>,
) -> Result<()> {
    let on_host = every_call(comm, convert, fewest, Ok, |output| Ok(output.clone()))?;
    for (on_gpu, on_host) in every_call(comm, convert, fewest, make, read)?.into_iter().zip(on_host) {
        assert_eq!(on_gpu, on_host, "on rank {}", comm.rank());
    }
    Ok(())
}

fn compare_buffers<T>(comm: &Communicator, stream: &Stream, convert: fn(f32) -> T) -> Result<()>
where
    T: Element + PartialEq + Debug,
{
    compare(comm, convert, 0, |elements| Buffer::from_slice(stream, &elements), Buffer::to_vec)
}

#[test]
fn every_call_gives_the_hosts_bits() {
    both(3, |comm, stream| {
        compare_buffers(comm, stream, |number| number)?;
        let mut large = Buffer::from_slice(stream, &pattern::<f32>(comm.rank(), 0, 600_001))?;
        comm.call().max_blocks(2).all_reduce(&mut large, Op::Sum)?;
        comm.stream(stream).barrier()?;
        assert!(large.to_vec()? == total::<f32>(3, 0, 600_001));
        Ok(())
    });
}

#[test]
fn every_call_gives_the_hosts_bits_in_half_precision() {
    threads(3, |comm, stream| {
        compare_buffers(comm, stream, f16::from_f32)?;
        compare_buffers(comm, stream, bf16::from_f32)
    });
}

#[test]
fn a_pre_multiplied_sum_takes_its_number_from_either_memory() {
    threads(2, |comm, stream| {
        let (input, factor) = (inexact(|number| number, comm.rank(), 0, 100), 0.3 + comm.rank() as f32);
        let mut expected = input.clone();
        comm.all_reduce(&mut expected, PremulSum(factor))?;
        let (mut first, mut second) = (Buffer::from_slice(stream, &input)?, Buffer::from_slice(stream, &input)?);
        comm.all_reduce(&mut first, PremulSum(factor))?;
        comm.all_reduce(&mut second, PremulSumBy(&Buffer::from_slice(&Stream::new(stream.device())?, &[factor])?))?;
        assert_eq!([first.to_vec()?, second.to_vec()?], [&expected[..]; 2]);
        Ok(())
    });
}

#[test]
fn a_group_mixes_communicators_and_kinds_of_memory() {
    threads(2, |comm, stream| {
        let child = comm.split(Some(0), 0)?.unwrap();
        let buffer = |iteration| Buffer::from_slice(stream, &pattern::<f32>(comm.rank(), iteration, 50));
        let (mut buffers, mut host) = ([buffer(0)?, buffer(1)?, buffer(2)?], pattern::<f32>(comm.rank(), 3, 50));
        covey::group(|group| {
            for (x, comm) in buffers.iter_mut().zip([comm, &child, comm]) {
                group.on(comm).all_reduce(x, Op::Sum)?;
            }
            group.on(comm).all_reduce(&mut host, Op::Sum)
        })?;
        let results = [buffers[0].to_vec()?, buffers[1].to_vec()?, buffers[2].to_vec()?, host];
        assert_eq!(results, [0, 1, 2, 3].map(|iteration| total::<f32>(2, iteration, 50)));
        child.close()
    });
}
