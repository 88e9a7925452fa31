//! Each call for models against a plain reference, in host memory or with a stream on its GPU. The data are small whole
//! numbers, so that sums are exact.

use covey::{
    Buffer, Communicator, Element, Graph, ListEntry, Op, Result, Routing, Scales, Sharding, Stream, Wire, bf16,
};

type Place<'s> = Option<&'s Stream>;

fn value(rank: usize, position: usize) -> f32 {
    ((position * (2 * rank + 3) + position / 7 + 5 * rank) % 31) as f32 - 9.0
}

fn values(rank: usize, len: usize) -> Vec<f32> {
    (0..len).map(|position| value(rank, position)).collect()
}

fn sums(comm: &Communicator, len: usize) -> Vec<f32> {
    (0..len).map(|position| (0..comm.size()).map(|rank| value(rank, position)).sum()).collect()
}

fn filled<T: Element>(place: Place<'_>, element: T, len: usize) -> Result<Buffer<T>> {
    Buffer::from_slice(place, &vec![element; len])
}

fn norm(comm: &Communicator, place: Place<'_>) -> Result<()> {
    const HIDDEN: usize = 37;
    const LEN: usize = 3 * HIDDEN;
    let (factors, before) = (values(9, HIDDEN), values(comm.rank() + 4, LEN));
    let after: Vec<f32> = sums(comm, LEN).iter().zip(&before).map(|(sum, old)| sum + old).collect();
    let of_row = |row: &[f32]| {
        let scale = 1.0 / (row.iter().map(|x| x * x).sum::<f32>() / HIDDEN as f32 + 0.5).sqrt();
        Vec::from_iter(row.iter().zip(&factors).map(|(x, factor)| x * factor * scale))
    };
    let expected: Vec<f32> = after.chunks(HIDDEN).flat_map(of_row).collect();

    let (weight, x) = (Buffer::from_slice(place, &factors)?, Buffer::from_slice(place, &values(comm.rank(), LEN))?);
    let (mut residual, mut output) = (Buffer::from_slice(place, &before)?, filled(place, 0f32, LEN)?);
    comm.all_reduce_rms_norm_into(&x, &mut residual, &weight, &mut output, 0.5, None)?;
    assert_eq!((residual.to_vec()?, &output.to_vec()?), (after.clone(), &expected));

    #[cfg(feature = "float8")]
    {
        let (mut narrow, mut scales) = (filled(place, float8::F8E4M3::ZERO, LEN)?, filled(place, 0f32, 3)?);
        let quantization = Some(covey::Quantization::token_scales(&mut scales));
        residual.copy_from(&before)?;
        comm.all_reduce_rms_norm_into(&x, &mut residual, &weight, &mut narrow, 0.5, quantization)?;
        let scales = scales.to_vec()?;
        for (position, (found, wanted)) in narrow.to_vec()?.iter().zip(&expected).enumerate() {
            let scale = scales[position / HIDDEN];
            assert!((found.to_f32() * scale - wanted).abs() <= wanted.abs() / 15.0 + scale / 512.0, "at {position}");
        }
    }

    residual.copy_from(&before)?;
    let request = covey::start((x, residual, weight), |group, (x, residual, weight)| {
        group.on(comm).all_reduce_rms_norm(x, residual, weight, 0.5)
    })?;
    let (x, residual, _) = request.wait()?;
    assert_eq!((residual.to_vec()?, x.to_vec()?), (after, expected));
    Ok(())
}

fn all_to_all_dynamic(comm: &Communicator, place: Place<'_>) -> Result<()> {
    const WIDTH: usize = 3;
    let (rank, size) = (comm.rank(), comm.size());
    let rows = |from: usize, to: usize| (from + 2 * to) % 3;
    let piece =
        |from: usize| values(from, 2 * size * WIDTH).split_off((0..rank).map(|to| rows(from, to) * WIDTH).sum());
    let mut expected: Vec<f32> = (0..size).flat_map(|from| piece(from)[..rows(from, rank) * WIDTH].to_vec()).collect();
    expected.resize(2 * size * WIDTH, -50.0);

    let input = Buffer::from_slice(place, &values(rank, 2 * size * WIDTH))?;
    let sent = Buffer::from_slice(place, &Vec::from_iter((0..size).map(|to| rows(rank, to) as i64)))?;
    let (mut output, mut received) = (filled(place, -50f32, expected.len())?, filled(place, -1i64, size)?);
    comm.all_to_all_dynamic(&input, &sent, &mut output, &mut received, WIDTH)?;
    assert_eq!(received.to_vec()?, Vec::from_iter((0..size).map(|from| rows(from, rank) as i64)));
    assert_eq!(output.to_vec()?, expected);
    Ok(())
}

/// Rank r has r + 2 tokens and two experts. On a GPU the round trip is a graph.
fn experts(comm: &Communicator, place: Place<'_>) -> Result<()> {
    const HIDDEN: usize = 5;
    let (rank, size) = (comm.rank(), comm.size());
    let (tokens, max_tokens, capacity) = (rank + 2, size + 1, 2 * size * (size + 1));
    let choices = |rank: usize| (0..2 * (rank + 2)).map(move |at| ((at * at + 3 * rank) % (2 * size + 1)) as i64 - 1);
    let arrivals = |expert: usize| {
        let of_rank = move |from| {
            choices(from)
                .enumerate()
                .filter(move |choice| choice.1 == expert as i64)
                .map(move |choice| (from, choice.0 / 2))
        };
        Vec::from_iter((0..size).flat_map(of_rank))
    };
    let mine = [2 * rank, 2 * rank + 1].map(arrivals);
    let row_of = |&(from, token): &(usize, usize)| (0..HIDDEN).map(move |column| value(from, token * HIDDEN + column));
    let factors = values(rank + 1, 2 * tokens);
    let kept =
        Vec::from_iter(choices(rank).zip(&factors).map(|(expert, &factor)| if expert < 0 { 0.0 } else { factor }));
    let combined = (0..tokens * HIDDEN).map(|at| value(rank, at) * (kept[at / HIDDEN * 2] + kept[at / HIDDEN * 2 + 1]));

    let experts = Buffer::from_slice(place, &Vec::from_iter(choices(rank)))?;
    let rows = filled(place, 0i32, size * max_tokens * 2)?;
    let mut routing = Routing { experts, rows, top_k: 2, expert_count: 2 * size, max_tokens };
    let (input, weights) =
        (Buffer::from_slice(place, &values(rank, tokens * HIDDEN))?, Buffer::from_slice(place, &factors)?);
    let (scales, mut routed_scales) =
        (Buffer::from_slice(place, &values(rank, tokens))?, filled(place, 0f32, capacity)?);
    let (mut routed, mut counts) = (filled(place, 0f32, capacity * HIDDEN)?, filled(place, -1i32, 2)?);
    let mut output = filled(place, -50f32, tokens * HIDDEN)?;
    let mut round_trip = || {
        let scales = Some(Scales::new(&scales, &mut routed_scales));
        comm.dispatch(&input, &mut routed, &mut counts, HIDDEN, &mut routing, scales)?;
        comm.combine(&routed, &mut output, Some(&weights), HIDDEN, &routing, None)
    };
    match place {
        None => round_trip()?,
        Some(stream) => {
            let graph = Graph::capture(stream, round_trip)?;
            comm.barrier()?; // a thread that allocates would stall another's replay
            graph.launch()?;
            graph.synchronize()?;
            comm.barrier()?;
        }
    }
    assert_eq!(counts.to_vec()?, mine.each_ref().map(|rows| rows.len() as i32));
    let mine = mine.concat();
    assert_eq!(routed.to_vec()?[..mine.len() * HIDDEN], Vec::from_iter(mine.iter().flat_map(row_of)));
    assert_eq!(
        routed_scales.to_vec()?[..mine.len()],
        Vec::from_iter(mine.iter().map(|&(from, token)| value(from, token)))
    );
    assert_eq!(output.to_vec()?, Vec::from_iter(combined));
    Ok(())
}

fn wire(comm: &Communicator, place: Place<'_>) -> Result<()> {
    let (rank, len) = (comm.rank(), 333 * comm.size());
    let (input, expected) = (Buffer::from_slice(place, &values(rank, len))?, sums(comm, len));
    let mut piece = filled(place, 0f32, 333)?;
    comm.wire(Wire::Bfloat16).reduce_scatter(&input, &mut piece, Op::Sum)?;
    assert_eq!(piece.to_vec()?, expected[333 * rank..][..333]);

    let found = comm.start().wire(Wire::Int8).all_reduce(input, Op::Sum)?.wait()?.to_vec()?;
    let error: f32 = found.iter().zip(&expected).map(|(found, sum)| (found - sum).powi(2)).sum();
    let relative = (error / expected.iter().map(|sum| sum * sum).sum::<f32>()).sqrt();
    assert!(relative < 0.02 && (relative > 0.0 || comm.size() == 1), "the error is {relative}");
    Ok(())
}

/// The second entry converts, and its whole is one element short.
fn lists(comm: &Communicator, place: Place<'_>) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    let pieces = [Buffer::from_slice(place, &values(rank, 11))?, Buffer::from_slice(place, &values(rank + 1, 4))?];
    let (mut first, mut second) = (filled(place, 0f32, 11 * size)?, filled(place, bf16::ZERO, 4 * size - 1)?);
    comm.all_gather_list([ListEntry::new(&pieces[0], &mut first), ListEntry::new(&pieces[1], &mut second)])?;
    let joined = |shift: usize, len| Vec::from_iter((0..size).flat_map(|rank| values(rank + shift, len)));
    let short = joined(1, 4)[..4 * size - 1].to_vec();
    assert_eq!(first.to_vec()?, joined(0, 11));
    assert_eq!(Vec::from_iter(second.to_vec()?.into_iter().map(f32::from)), short);

    let [mut whole, _] = pieces;
    let mut last = filled(place, 0f32, if rank + 1 == size { 3 } else { 4 })?;
    let entries = [ListEntry::new(&first, &mut whole), ListEntry::new(&second, &mut last).count(4)];
    comm.reduce_scatter_list(entries, Op::Sum)?;
    let scaled = |piece: &[f32]| Vec::from_iter(piece.iter().map(|x| x * size as f32));
    assert_eq!(whole.to_vec()?, scaled(&values(rank, 11)));
    assert_eq!(last.to_vec()?, scaled(&short[4 * rank..][..last.len()]));
    Ok(())
}

/// From blocks of rows on all ranks, to blocks of columns on the last two in reverse.
fn reshard(comm: &Communicator, place: Place<'_>) -> Result<()> {
    let (rank, size, shape) = (comm.rank(), comm.size(), [7, 9]);
    let source = Sharding::new(0..size).split(size, 0);
    let target = Sharding::new([size - 1, size - 2]).split_uneven(&[2, 7], 1);
    let shard = |sharding: &Sharding| -> Result<Vec<f32>> {
        let Some(ranges) = sharding.locate(&shape, rank)? else { return Ok(Vec::new()) };
        Ok(ranges[0].clone().flat_map(|row| ranges[1].clone().map(move |column| (row * 9 + column) as f32)).collect())
    };
    let expected = shard(&target)?;
    assert_eq!(expected.len(), [14, 49].get(size - 1 - rank).copied().unwrap_or(0));
    let (input, mut output) = (Buffer::from_slice(place, &shard(&source)?)?, filled(place, -1f32, expected.len())?);
    comm.reshard(&input, &mut output, &shape, &source, &target)?;
    assert_eq!(output.to_vec()?, expected);
    Ok(())
}

pub fn all(comm: &Communicator, place: Place<'_>) -> Result<()> {
    [norm, all_to_all_dynamic, experts, wire, lists, reshard].iter().try_for_each(|case| case(comm, place))
}
