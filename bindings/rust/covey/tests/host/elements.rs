//! Every type of element with every op, against a reference that works in a wider type.

use std::fmt::Debug;

use covey::{Bool, Communicator, Element, ErrorKind, Op, PremulSum, PremulSumBy, Result, bf16, f16};

use crate::support::{expect_error, noise, threads};

const SIZE: usize = 3;
const LEN: usize = 33;
const OPS: [Op; 8] = [Op::Sum, Op::Product, Op::Min, Op::Max, Op::Avg, Op::And, Op::Or, Op::Xor];

/// `reference` reduces one element of each rank, or says that the op does not apply.
fn check_ops<T: Element + PartialEq + Debug>(
    comm: &Communicator,
    draw: fn(u64) -> T,
    reference: &dyn Fn(Op, [T; SIZE]) -> Option<T>,
) -> Result<()> {
    for (round, op) in OPS.into_iter().enumerate() {
        let column = |position| std::array::from_fn(|rank| draw(noise(rank, position, round)));
        let mut x: Vec<T> = (0..LEN).map(|position| column(position)[comm.rank()]).collect();
        let outcome = comm.all_reduce(&mut x, op);
        match (0..LEN).map(|position| reference(op, column(position))).collect::<Option<Vec<T>>>() {
            Some(expected) => assert_eq!(outcome.map(|()| x)?, expected, "{op:?} of {}", T::TYPE),
            None => drop(expect_error(outcome, ErrorKind::Argument, &T::TYPE.to_string())),
        }
    }
    Ok(())
}

fn of_integers(op: Op, [a, b, c]: [i128; SIZE]) -> i128 {
    match op {
        Op::Sum => a + b + c,
        Op::Product => a.wrapping_mul(b).wrapping_mul(c),
        Op::Min => a.min(b).min(c),
        Op::Max => a.max(b).max(c),
        Op::Avg => (a + b + c) / 3,
        Op::And => a & b & c,
        Op::Or => a | b | c,
        _ => a ^ b ^ c,
    }
}

#[test]
fn integers_reduce_with_every_op() {
    macro_rules! check {
        ($comm:ident: $($kind:ty),+) => {$(
            // A third of the range, so that a sum fits, and a product wraps.
            let reference = |op, column: [$kind; SIZE]| Some(of_integers(op, column.map(|x| x as i128)) as $kind);
            check_ops($comm, |bits| bits as $kind / 3, &reference)?;
        )+};
    }
    threads(SIZE, |comm| {
        check!(comm: i8, u8, i16, u16, i32, u32, i64, u64, isize, usize);
        Ok(())
    });
}

macro_rules! of_floats {
    ($op:expr, $column:expr) => {{
        let [a, b, c] = $column;
        match $op {
            Op::Sum => Some(a + b + c),
            Op::Product => Some(a * b * c),
            Op::Min => Some(a.min(b).min(c)),
            Op::Max => Some(a.max(b).max(c)),
            Op::Avg => Some((a + b + c) / 3.0),
            _ => None,
        }
    }};
}

/// From -3 to 3, with more digits than the narrow types keep.
fn fraction(bits: u64) -> f32 {
    (bits % 6000) as f32 / 1000.0 - 2.9995
}

/// For types that are combined in `f32` and rounded once.
macro_rules! check_narrow {
    ($comm:ident: $($kind:ty),+) => {$(
        let reference = |op, column: [$kind; SIZE]| of_floats!(op, column.map(|x| x.to_f32())).map(<$kind>::from_f32);
        check_ops($comm, |bits| <$kind>::from_f32(fraction(bits)), &reference)?;
    )+};
}

#[test]
fn floats_reduce_with_every_op_that_applies() {
    threads(SIZE, |comm| {
        check_ops(comm, fraction, &|op, column| of_floats!(op, column))?;
        check_ops(comm, |bits| f64::from(fraction(bits)) / 7.0, &|op, column: [f64; SIZE]| of_floats!(op, column))?;
        check_narrow!(comm: f16, bf16);
        Ok(())
    });
}

#[cfg(feature = "float8")]
#[test]
fn eight_bit_floats_reduce_with_every_op_that_applies() {
    threads(SIZE, |comm| {
        check_narrow!(comm: float8::F8E4M3, float8::F8E5M2);
        Ok(())
    });
}

#[cfg(feature = "num-complex")]
#[test]
fn complex_numbers_have_sums_and_averages() {
    use num_complex::Complex;
    macro_rules! check {
        ($comm:ident: $($part:ty),+) => {$(
            let reference = |op, [a, b, c]: [Complex<$part>; SIZE]| match op {
                Op::Sum => Some(a + b + c),
                Op::Avg => Some((a + b + c) / 3.0),
                _ => None,
            };
            check_ops($comm, |bits| Complex::new(fraction(bits).into(), fraction(bits >> 32).into()), &reference)?;
        )+};
    }
    threads(SIZE, |comm| {
        check!(comm: f32, f64);
        Ok(())
    });
}

#[test]
fn booleans_reduce_with_every_op_that_applies() {
    let reference = |op, column: [Bool; SIZE]| {
        let truths = column.map(|x| i128::from(bool::from(x)));
        (op != Op::Avg).then(|| Bool::from(of_integers(op, truths) != 0))
    };
    threads(SIZE, |comm| check_ops(comm, |bits| Bool::from(bits & 16 != 0), &reference));
}

#[test]
fn a_bfloat16_sum_is_rounded_once() {
    let sums = threads(5, |comm| {
        let mut x = bf16::from_f32(if comm.rank() == 0 { 256.0 } else { 1.0 });
        comm.all_reduce(&mut x, Op::Sum).map(|()| x.to_f32())
    });
    assert_eq!(sums, [260.0; 5]);
}

#[test]
fn a_row_has_the_same_bits_alone_and_in_a_batch() {
    threads(SIZE, |comm| {
        let mut batch: Vec<f32> = (0..100_003).map(|position| fraction(noise(comm.rank(), position, 0))).collect();
        let mut row = batch[70_001..][..LEN].to_vec();
        comm.all_reduce(&mut batch, Op::Sum)?;
        comm.all_reduce(&mut row, Op::Sum)?;
        assert_eq!(row, batch[70_001..][..LEN]);
        Ok(())
    });
}

#[test]
fn special_values_follow_the_documented_rules() {
    threads(2, |comm| {
        let mine = [[f32::NAN, 0.0, f32::INFINITY], [1.0, -0.0, f32::MIN]][comm.rank()];
        let (mut least, mut wrapped) = (mine, i8::MAX);
        comm.all_reduce(&mut least, Op::Min)?;
        comm.all_reduce(&mut wrapped, Op::Sum)?;
        assert!(least[0].is_nan() && least[1].is_sign_negative() && least[2] == f32::MIN, "{least:?}");
        assert_eq!(wrapped, -2);
        Ok(())
    });
}

/// In a group and in a request, a scalar that is passed by value is gone before the call runs.
#[test]
fn premultiplied_sums_use_each_ranks_scalar_in_every_form() {
    for size in [1, 3] {
        threads(size, |comm| {
            let (scale, data) = (comm.rank() as f32 + 2.0, [1.0f32, 2.0, 3.0]);
            let expected = data.map(|x| x * (2..size + 2).sum::<usize>() as f32);
            let [mut blocking, mut by_value, mut by_buffer] = [data; 3];
            comm.all_reduce(&mut blocking, PremulSum(scale))?;
            covey::group(|group| {
                group.on(comm).all_reduce(&mut by_value, PremulSum(scale))?;
                group.on(comm).all_reduce(&mut by_buffer, PremulSumBy(&scale))
            })?;
            let owned = comm.start().all_reduce(data, PremulSum(scale))?;
            let lent = covey::start((data, scale), |group, (x, by)| group.on(comm).all_reduce(x, PremulSumBy(by)))?;
            assert_eq!([blocking, by_value, by_buffer, owned.wait()?, lent.wait()?.0], [expected; 5]);
            Ok(())
        });
    }
}
