//! The collectives that are shaped like models.

#[path = "support/model_cases.rs"]
mod cases;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use covey::{Communicator, ErrorKind, ListEntry, Op, Quantization, Routing, Scales, Sharding, Wire};

use crate::support::{eventually, expect_error, threads, watchdog};

#[test]
fn each_call_matches_its_reference() {
    for size in [2, 3, 5] {
        threads(size, |comm| cases::all(comm, None));
    }
}

#[test]
fn a_buffer_of_the_wrong_length_is_refused() {
    threads(2, |comm| {
        let refused = |outcome, words| drop(expect_error::<()>(outcome, ErrorKind::Argument, words));
        let floats = |len| vec![1f32; len];
        let norm = |[input, residual, weight, output]: [usize; 4], quantization| {
            let (mut residual, mut output) = (floats(residual), floats(output));
            let mut scales = floats(quantization);
            let quantization = (quantization > 0).then(|| Quantization::token_scales(&mut scales));
            comm.all_reduce_rms_norm_into(
                &floats(input),
                &mut residual,
                &floats(weight),
                &mut output,
                0.0,
                quantization,
            )
        };
        refused(norm([6, 6, 4, 6], 0), "whole rows of 4");
        refused(norm([6, 6, 0, 6], 0), "whole rows of 0");
        refused(norm([3, 6, 3, 6], 0), "the input has 3 elements; pass 6");
        refused(norm([6, 6, 3, 3], 0), "the output has 3 elements; pass 6");
        refused(norm([6, 6, 3, 6], 1), "token_scales has 1 elements; pass 2");
        refused(norm([6, 6, 3, 6], 2), "float8");
        refused(comm.all_reduce_rms_norm_into(&1f32, &mut 1f32, &1f32, &mut 0u8, 0.0, None), "pass a Quantization");
        refused(comm.all_to_all_dynamic(&[1, 2], &[1i64], &mut [0; 2], &mut [0i64; 2], 1), "send_counts has 1");
        refused(comm.all_to_all_dynamic(&[1, 2], &[1i64; 2], &mut [0; 2], &mut [0i64], 1), "recv_counts has 1");

        let routing =
            |rows| Routing { experts: [0i32; 4], rows: vec![0i32; rows], top_k: 2, expert_count: 4, max_tokens: 2 };
        let dispatch = |[input, output, counts, rows, scales, routed_scales]: [usize; 6]| {
            let (scales, mut routed_scales) = (floats(scales), floats(routed_scales));
            let scales = Some(Scales::new(&scales, &mut routed_scales));
            comm.dispatch(&floats(input), &mut floats(output), &mut vec![0; counts], 3, &mut routing(rows), scales)
        };
        refused(dispatch([3, 24, 2, 8, 2, 8]), "the input has 3 elements; pass 6");
        refused(dispatch([6, 23, 2, 8, 2, 8]), "whole rows of 3");
        refused(dispatch([6, 24, 1, 8, 2, 8]), "counts has 1 elements; pass 2");
        refused(dispatch([6, 24, 2, 7, 2, 8]), "routing.rows has 7 elements; pass 8");
        refused(dispatch([6, 24, 2, 8, 1, 8]), "the tokens' scales has 1");
        refused(dispatch([6, 24, 2, 8, 2, 7]), "the experts' scales has 7");
        refused(comm.combine(&floats(24), &mut floats(6), Some(&floats(3)), 3, &routing(8), None), "weights has 3");
        refused(comm.combine(&floats(24), &mut floats(3), None, 3, &routing(8), None), "the output has 3");

        refused(comm.all_gather_list([ListEntry::new(&floats(2), &mut floats(5))]), "all_gather_list");
        let (halves, lone) = (Sharding::new(0..2).split(2, 0), Sharding::new([0]).split(2, 0));
        refused(comm.reshard(&floats(2), &mut floats(3), &[4], &halves, &halves), "the output has 3 elements; pass 2");
        refused(comm.reshard(&floats(2), &mut floats(2), &[4], &halves, &lone), "a mesh of 2");
        refused(comm.wire(Wire::Int8).broadcast(&mut floats(2), 0), "wire");
        comm.barrier()
    });
}

#[test]
fn such_a_call_shares_no_group() {
    threads(2, |comm| {
        let grouped = covey::group(|group| group.on(comm).all_gather_list([]));
        expect_error(grouped, ErrorKind::State, "cannot be part of a group");
        let second = covey::start(vec![1f32], |group, x| {
            group.on(comm).barrier()?;
            group.on(comm).wire(Wire::Int8).all_reduce(x, Op::Sum)
        });
        expect_error(second, ErrorKind::State, "cannot be part of a group");

        let first = covey::start(vec![comm.rank() as f32 + 1.0], |group, x| {
            group.on(comm).wire(Wire::Bfloat16).all_reduce(x, Op::Sum)?;
            group.on(comm).barrier()
        });
        let failed = first.unwrap_err();
        assert_eq!((failed.error.kind(), failed.buffers), (ErrorKind::State, vec![3.0]));

        let after_a_refusal = covey::start((vec![1u8], vec![2]), |group, (bytes, x)| {
            group.on(comm).wire(Wire::Int8).all_reduce(bytes, Op::Sum).unwrap_err();
            group.on(comm).all_reduce(x, Op::Sum)
        })?;
        assert_eq!(after_a_refusal.wait()?.1, [4]);
        Ok(())
    });
}

#[test]
fn a_panic_after_the_start_keeps_the_buffers_until_the_work_ends() {
    let _watchdog = watchdog();
    let comms = Communicator::create_all(2).unwrap();
    let input: Arc<[f32]> = Arc::new([1.0, 2.0]);
    let panicked = catch_unwind(AssertUnwindSafe(|| {
        covey::start((input.clone(), vec![0f32; 4]), |group, (input, output)| {
            group.on(&comms[0]).all_gather_list([ListEntry::new(input, output)])?;
            panic!("after the call");
        })
    }));
    assert!(panicked.is_err() && Arc::strong_count(&input) == 2);
    let mut output = [0f32; 4];
    comms[1].all_gather_list([ListEntry::new(&[3f32, 4.0], &mut output)]).unwrap();
    assert_eq!(output, [1.0, 2.0, 3.0, 4.0]);
    eventually("the buffers are dropped", || Arc::strong_count(&input) == 1);
}
