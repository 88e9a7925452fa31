//! Custom ops on host memory.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, mpsc};

use covey::{
    Bool, Buffer, Communicator, CustomOp, Element, ErrorKind, Host, Op, OpSource, PerInput, PerInputMut, PerOutput,
    PerOutputMut, Result, Table, Type, bf16, f16,
};

use crate::support::{
    PATIENCE, allocations, config, eventually, expect_error, noise, pattern, pattern_sum, processes, threads, watchdog,
};

/// Around the sizes of the crate's blocks and of the core's, and beyond one stage.
const LENGTHS: [usize; 6] = [0, 1, 255, 257, 2049, 70_001];

/// Neither commutative nor associative, so it shows the order.
fn mix(a: u32, b: u32) -> u32 {
    a.wrapping_mul(31).wrapping_sub(b)
}

fn mixer() -> CustomOp<u32> {
    CustomOp::<u32>::builder("mix").combine(mix).build().unwrap()
}

/// All ranks' patterns, combined in rank order.
fn folded<T: From<u8>>(size: usize, len: usize, iteration: usize, combine: impl Fn(T, T) -> T) -> Vec<T> {
    let fold = |all: Vec<T>, next: Vec<T>| all.into_iter().zip(next).map(|(a, b)| combine(a, b)).collect();
    (0..size).map(|rank| pattern(rank, len, iteration)).reduce(fold).unwrap()
}

#[test]
fn a_combine_runs_in_rank_order_in_every_reduction() {
    let op = mixer();
    threads(3, |comm| {
        for (iteration, len) in LENGTHS.into_iter().enumerate() {
            let (input, expected) = (pattern(comm.rank(), 3 * len, iteration), folded(3, 3 * len, iteration, mix));
            let (mut x, mut at_root, mut share) = (input.clone(), vec![0; 3 * len], vec![0; len]);
            comm.all_reduce(&mut x, &op)?;
            comm.reduce_into(&input, &mut at_root, &op, 1)?;
            comm.reduce_scatter(&input, &mut share, &op)?;
            assert!(x == expected && (comm.rank() != 1 || at_root == expected));
            assert!(share == expected[comm.rank() * len..][..len]);
        }
        Ok(())
    });
}

#[test]
fn an_op_works_in_groups_and_requests() {
    let op = mixer();
    let scaled = CustomOp::<u32, u32>::builder("scaled").prologue(|x, _, scale| x * scale).build().unwrap();
    threads(2, |comm| {
        let data = |iteration| pattern::<u32>(comm.rank(), 1000, iteration);
        let (mut first, mut second) = (data(0), data(1));
        covey::group(|group| {
            group.on(comm).all_reduce(&mut first, &op)?;
            group.on(comm).all_reduce(&mut second, scaled.with(1))
        })?;
        assert_eq!((first, second), (folded(2, 1000, 0, mix), pattern_sum(2, 1000, 1)));
        let (first, second) =
            (comm.start().all_reduce(data(2), &op)?, comm.start().all_reduce(data(3), scaled.with(3))?);
        assert_eq!(
            (first.wait()?, second.wait()?),
            (folded(2, 1000, 2, mix), folded(2, 1000, 3, |a: u32, b| 3 * (a + b)))
        );
        Ok(())
    });
}

#[test]
fn narrow_floats_appear_as_f32_and_are_rounded_once() {
    let half = CustomOp::<f16>::builder("half").combine(|a: f32, b| a + b).build().unwrap();
    let brain = CustomOp::<bf16>::builder("brain").combine(|a: f32, b| a + b).build().unwrap();
    threads(3, |comm| {
        // Each 1 alone would be rounded away.
        let mut x = [f16::from_f32([2048.0, 1.0, 1.0][comm.rank()]); 300];
        let mut y = [bf16::from_f32([256.0, 1.0, 1.0][comm.rank()]); 300];
        comm.all_reduce(&mut x, &half)?;
        comm.all_reduce(&mut y, &brain)?;
        assert!(x == [f16::from_f32(2050.0); 300] && y == [bf16::from_f32(258.0); 300]);
        Ok(())
    });
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C, align(16))]
struct Scored {
    score: f64,
    index: u64,
}

// SAFETY: it is two numbers, of 16 bytes in all.
unsafe impl Element for Scored {
    const TYPE: Type = Type::Complex128;
    type Value = Self;
}

#[test]
fn a_struct_is_an_element() {
    let better = |a: Scored, b: Scored| if b.score > a.score { b } else { a };
    let op = CustomOp::<Scored>::builder("best").combine(better).build().unwrap();
    // As a float, the index is a NaN, which must not be rewritten.
    let at = |rank, position| Scored { score: noise(rank, position, 0) as f64, index: u64::MAX - rank as u64 };
    threads(3, |comm| {
        let mut x: Vec<_> = (0..1000).map(|position| at(comm.rank(), position)).collect();
        comm.all_reduce(&mut x, &op)?;
        assert!((0..1000).all(|position| Some(x[position]) == (0..3).map(|rank| at(rank, position)).reduce(better)));
        Ok(())
    });
}

#[test]
fn the_base_reduces_and_the_stages_convert() {
    let op = CustomOp::<i64, (), f16, Bool>::builder("any above")
        .prologue(|x, index, ()| x as i64 - (index % 50) as i64)
        .base(Op::Max)
        .epilogue(|x, _, ()| (x > 40).into())
        .build()
        .unwrap();
    let narrow = CustomOp::<bf16, (), f32, f32>::builder("narrow").build().unwrap();
    threads(2, |comm| {
        let mut flags = vec![Bool::default(); 3000];
        comm.all_reduce_into(&pattern::<f16>(comm.rank(), 3000, 0), &mut flags, &op)?;
        let largest = folded(2, 3000, 0, usize::max);
        assert!((0..3000).all(|index| bool::from(flags[index]) == (largest[index] > 40 + index % 50)));
        let mut x = [257.0, 3.0];
        comm.all_reduce(&mut x, &narrow)?;
        assert_eq!(x, [512.0, 6.0]);
        Ok(())
    });
}

type EveryKind = (u8, PerInput<u16>, PerOutputMut<u32>, Table<u64>, PerInputMut<u8>, bool, PerOutput<i8>, f64);

fn use_every_kind_of_parameter(comm: &Communicator) -> Result<()> {
    let op = CustomOp::<u64, EveryKind>::builder("every kind")
        .prologue(|x, _, (scale, offset, (), _, visits, _, (), _)| {
            *visits += 1;
            x * u64::from(scale) + u64::from(offset)
        })
        .epilogue(|x, index, (_, (), state, table, (), is_on, extra, half)| {
            *state += x as u32;
            assert!(is_on && half == 0.5 && table.get(table.len()).is_none());
            x + table.get(index % table.len()).unwrap() + extra as u64
        })
        .build()?;
    let (rank, size) = (comm.rank(), comm.size());
    for (iteration, len) in LENGTHS.into_iter().enumerate() {
        let whole = size * len;
        let (offsets, table) = (pattern(rank, whole, 7), Buffer::from_slice(Host, &[1000, 2000, rank as u64])?);
        let (mut x, mut visits, mut state) = (pattern(rank, whole, iteration), vec![0; whole], vec![5; len]);
        let extra: Vec<_> = (0..len).map(|index| (index % 100) as i8).collect();
        comm.reduce_scatter_in_place(
            &mut x,
            op.with((3, &offsets, &mut state, &table, &mut visits, true, &extra, 0.5)),
        )?;
        let (sums, offsets) = (pattern_sum::<u64>(size, whole, iteration), pattern_sum::<u64>(size, whole, 7));
        assert!(visits.iter().all(|&visits| visits == 1));
        for (index, position) in (rank * len..(rank + 1) * len).enumerate() {
            let sum = 3 * sums[position] + offsets[position];
            assert_eq!(x[position], sum + [1000, 2000, rank as u64][index % 3] + index as u64 % 100);
            assert_eq!(u64::from(state[index]), 5 + sum);
        }
    }
    Ok(())
}

#[test]
fn each_stage_sees_its_own_parameters_once_for_each_element() {
    threads(3, use_every_kind_of_parameter);
}

#[test]
fn parameters_work_across_hosts() {
    processes(3, &[("COVEY_PRETEND_HOSTS", "0,0,1")], |comm| {
        assert_eq!(comm.host_count(), 2);
        use_every_kind_of_parameter(comm)
    });
}

fn accumulator() -> CustomOp<u32, (PerInput<u32>, PerOutputMut<u32>)> {
    CustomOp::<u32, (PerInput<u32>, PerOutputMut<u32>)>::builder("accumulate")
        .prologue(|x, _, (weight, ())| x * weight)
        .epilogue(|x, _, ((), total)| std::mem::replace(total, *total + x))
        .build()
        .unwrap()
}

#[test]
fn an_array_of_the_wrong_length_is_refused_at_no_cost() {
    let op = accumulator();
    threads(2, |comm| {
        let (mut x, mut share, mut total) = ([1; 4], [0; 2], [7; 2]);
        let outcome = comm.all_reduce(&mut x, op.with((&[1; 4], &mut total)));
        expect_error(
            outcome,
            ErrorKind::Argument,
            "array 2 of the op's arguments has 2 elements; pass 4, as the output",
        );
        let outcome = comm.reduce_scatter(&x, &mut share, op.with((&[1; 2], &mut total)));
        expect_error(
            outcome,
            ErrorKind::Argument,
            "array 1 of the op's arguments has 2 elements; pass 4, as the input",
        );
        let outcome = comm.reduce_scatter_in_place(&mut x, op.with((&[1; 4], &mut [0; 4])));
        expect_error(outcome, ErrorKind::Argument, "pass 2, as the output");
        let outcome = comm.reduce(&mut x, op.with((&[1; 4], &mut [0; 4])), 0);
        expect_error(outcome, ErrorKind::Argument, "use all_reduce or reduce_scatter");
        comm.reduce_scatter(&x, &mut share, op.with((&[3; 4], &mut total)))?;
        assert_eq!((share, total), ([7; 2], [13; 2]));
        Ok(())
    });
}

#[test]
fn a_request_owns_the_arrays_of_its_op() {
    let op = accumulator();
    threads(2, |comm| {
        let buffers = (pattern::<u32>(comm.rank(), 5000, 0), vec![1; 5000], vec![0; 5000]);
        let request = covey::start(buffers, |group, (x, weights, total)| {
            group.on(comm).all_reduce(x, op.with((&*weights, total)))
        })?;
        assert!(request.wait()?.2 == pattern_sum::<u32>(2, 5000, 0));
        Ok(())
    });
}

#[test]
fn a_call_with_arguments_allocates_nothing() {
    let op = accumulator();
    threads(2, |comm| {
        let (mut x, mut total) = ([1; 8], [0; 8]);
        let (count, outcome) = allocations(|| comm.all_reduce(&mut x, op.with((&[2; 8], &mut total))));
        assert_eq!((count, total), (0, [4; 8]));
        outcome
    });
}

#[test]
fn a_panic_fails_the_communicator_with_its_message() {
    let _watchdog = watchdog();
    let builder = || CustomOp::<u32>::builder("fragile");
    let fragile = |x: u32| if x == 13 { std::panic::resume_unwind(Box::new(format!("unlucky\0{x}"))) } else { x };
    for (stage, op) in [
        ("combine", builder().combine(move |_, b| fragile(b))),
        ("prologue", builder().prologue(move |x, _, ()| fragile(x))),
        ("epilogue", builder().epilogue(move |x, _, ()| fragile(x))),
    ] {
        let (op, comms) = (op.build().unwrap(), config().create_all(2).unwrap());
        let start = |comm: &Communicator| comm.start().all_reduce(vec![13 * comm.rank() as u32; 10], &op).unwrap();
        for request in [start(&comms[0]), start(&comms[1])] {
            let error = expect_error(request.wait(), ErrorKind::Aborted, "it panicked: unlucky 13");
            assert!(error.to_string().contains(&format!("the {stage} of the op fragile")) && error.ranks().len() == 1);
        }
    }
}

/// Narrow floats pass through scratch memory, which the closure has then not filled.
#[test]
fn an_epilogue_that_panics_leaves_no_uninitialised_memory_in_the_output() -> Result<()> {
    let _watchdog = watchdog();
    let op = CustomOp::<f16>::builder("fragile").epilogue(|_, _, ()| std::panic::resume_unwind(Box::new("at once")));
    let (comms, mut output) = (config().create_all(1)?, [f16::PI; 500]);
    expect_error(comms[0].all_reduce_into(&[f16::ONE; 500], &mut output, &op.build()?), ErrorKind::Aborted, "at once");
    assert_eq!(output, [f16::PI; 500]);
    Ok(())
}

/// Counts its drop, and then panics.
struct Grenade(Arc<AtomicUsize>);

impl Drop for Grenade {
    fn drop(&mut self) {
        self.0.fetch_add(1, Ordering::SeqCst);
        std::panic::resume_unwind(Box::new("quietly, since the harness captures no output of other threads"));
    }
}

fn op_with_grenades(drops: &Arc<AtomicUsize>) -> CustomOp<u32> {
    let (first, second) = (Grenade(drops.clone()), Grenade(drops.clone()));
    let unless_dropped = |grenade: &Grenade, x| if grenade.0.load(Ordering::SeqCst) == 0 { x } else { 0 };
    let builder = CustomOp::<u32>::builder("armed").combine(move |a, b| unless_dropped(&first, a + b));
    builder.epilogue(move |x, _, ()| unless_dropped(&second, x)).build().unwrap()
}

#[test]
fn the_last_clone_drops_the_closures_and_contains_their_panics() {
    let (_watchdog, drops) = (watchdog(), Arc::default());
    let op = op_with_grenades(&drops);
    drop(op.clone());
    assert_eq!(drops.load(Ordering::SeqCst), 0);
    drop(op);
    assert_eq!(drops.load(Ordering::SeqCst), 2);
}

#[test]
fn an_op_that_is_dropped_lives_until_its_calls_end() -> Result<()> {
    let (_watchdog, drops, comms) = (watchdog(), Arc::default(), config().create_all(2)?);
    let first = comms[0].start().all_reduce(vec![1, 2], &op_with_grenades(&drops))?;
    let mut second = [10, 20];
    covey::group(|group| {
        group.on(&comms[1]).all_reduce(&mut second, &op_with_grenades(&Arc::default()))?;
        assert_eq!(drops.load(Ordering::SeqCst), 0);
        Ok(())
    })?;
    assert_eq!((first.wait()?, second), (vec![11, 22], [11, 22]));
    eventually("both closures are dropped", || drops.load(Ordering::SeqCst) == 2);
    Ok(())
}

#[test]
fn a_closure_that_calls_its_own_communicator_is_refused() -> Result<()> {
    let (_watchdog, mut comms, (report, reports)) = (watchdog(), config().create_all(2)?, mpsc::channel());
    let first = Arc::new(Mutex::new(comms.remove(0)));
    let inner = first.clone();
    let reentrant = CustomOp::<u32>::builder("reentrant").epilogue(move |x, _, ()| {
        let comm = inner.lock().unwrap();
        report.send([comm.barrier(), comm.synchronize()]).unwrap();
        x
    });
    let request = first.lock().unwrap().start().all_reduce([1], &reentrant.build()?)?;
    comms[0].all_reduce(&mut [2], &CustomOp::<u32>::builder("reentrant").epilogue(|x, _, ()| x).build()?)?;
    assert_eq!(request.wait()?, [3]);
    for outcome in reports.recv_timeout(PATIENCE).unwrap() {
        expect_error(outcome, ErrorKind::State, "");
    }
    Ok(())
}

#[test]
fn ranks_with_different_ops_get_a_mismatch() {
    let _watchdog = watchdog();
    let outcome = config().spawn(2, |comm| {
        comm.all_reduce(&mut [1], &CustomOp::<u32>::builder(["this", "that"][comm.rank()]).combine(mix).build()?)
    });
    expect_error(outcome, ErrorKind::Mismatch, "all_reduce");
}

#[test]
fn a_bad_description_is_refused() -> Result<()> {
    let _watchdog = watchdog();
    // SAFETY: no source here touches memory.
    let build = |source| unsafe { CustomOp::<f32, f32>::builder("bad").source(source) }.build();
    let named = |name| OpSource::new().parameters(&[name]);
    expect_error(build(OpSource::new().combine("a")), ErrorKind::Argument, "names 0 parameters, but its type has 1");
    expect_error(build(named("*scale")), ErrorKind::Argument, "give a C identifier");
    expect_error(build(named("x")), ErrorKind::Argument, "rename it");
    expect_error(build(named("scale").combine("a\0")), ErrorKind::Argument, "combine has a NUL");
    expect_error(CustomOp::<f32>::builder("a\0").build(), ErrorKind::Argument, "name has a NUL");
    type Four = (Table<u8>, Table<u8>, Table<u8>, Table<u8>);
    expect_error(CustomOp::<f32, (Four, Four, u8)>::builder("many").build(), ErrorKind::Argument, "more than 16");

    let comm = config().create_all(1)?.remove(0);
    let outcome = comm.all_reduce(&mut [1.0], build(named("scale").prologue("x * scale"))?.with(2.0));
    expect_error(outcome, ErrorKind::Argument, "no host function");
    let outcome = comm.all_reduce_into(&[1], &mut [0.0], &CustomOp::<f32, (), u8>::builder("bytes").build()?);
    expect_error(outcome, ErrorKind::Argument, "a prologue that converts");
    expect_error(mixer().compile(90), ErrorKind::Argument, "no source");
    Ok(())
}
