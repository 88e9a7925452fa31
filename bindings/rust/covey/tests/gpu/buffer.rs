//! Buffers in GPU memory.

use covey::{Buffer, Op};

use crate::support::{both, pattern, total};

#[test]
fn a_call_on_a_range_leaves_the_rest() {
    both(2, |comm, stream| {
        let mut expected = pattern::<f32>(comm.rank(), 0, 100);
        let mut x = Buffer::from_slice(stream, &expected)?;
        comm.all_reduce(&mut x.slice_mut(3..70)?, Op::Sum)?;
        expected[3..70].copy_from_slice(&total(2, 0, 100)[3..70]);
        assert_eq!(x.to_vec()?, expected);
        Ok(())
    });
}
