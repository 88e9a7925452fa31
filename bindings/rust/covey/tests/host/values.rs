//! Values whose size the other ranks do not know.

use crate::support::{pattern, threads};

#[test]
fn vectors_of_any_length_are_broadcast_and_gathered() {
    threads(3, |comm| {
        let of = |rank: usize| pattern::<u16>(rank, [5, 0, 70_001][rank], 0);
        for root in 0..3 {
            assert_eq!(comm.broadcast_vec(&of(comm.rank()), root)?, of(root));
        }
        assert_eq!(comm.all_gather_vec(&of(comm.rank()))?, [of(0), of(1), of(2)]);
        assert_eq!(comm.all_gather_vec::<f32>(&[])?, [[0f32; 0]; 3]);
        Ok(())
    });
}

#[test]
fn exchanged_counts_are_the_transpose() {
    let received = threads(3, |comm| comm.exchange_counts(&[0, 1, 2].map(|peer| 10 * comm.rank() + peer)));
    assert_eq!(received, [[0, 10, 20], [1, 11, 21], [2, 12, 22]]);
}

#[cfg(feature = "serde")]
mod objects {
    use std::cell::RefCell;
    use std::collections::BTreeMap;

    use covey::ErrorKind;

    use crate::support::{expect_error, threads};

    #[test]
    fn objects_are_broadcast_and_gathered() {
        threads(2, |comm| {
            let of = |rank: usize| BTreeMap::from([("é".repeat(rank), (vec![rank; 9 * rank], Some(-0.5)))]);
            assert_eq!(comm.broadcast_object((comm.rank() == 1).then_some(&of(1)), 1)?, of(1));
            assert_eq!(comm.all_gather_object(&of(comm.rank()))?, [of(0), of(1)]);
            Ok(())
        });
    }

    #[test]
    fn a_missing_unfit_or_mistyped_object_is_an_error_that_costs_nothing() {
        threads(2, |comm| {
            if comm.rank() == 1 {
                expect_error(comm.broadcast_object::<u8>(None, 0), ErrorKind::Argument, "rank 0's value is no u8");
                return comm.barrier();
            }
            let unfit = RefCell::new(0);
            let _borrowed = unfit.borrow_mut();
            expect_error(comm.all_gather_object(&unfit), ErrorKind::Argument, "cannot be serialised");
            expect_error(comm.broadcast_object::<u8>(None, 0), ErrorKind::Argument, "must pass a value");
            comm.broadcast_object(Some(&"text".to_owned()), 0)?;
            comm.barrier()
        });
    }
}
