//! Custom ops keep to their types, and borrow what they use.

use std::rc::Rc;

use covey::{Communicator, CustomOp, OpSource, PerOutputMut, Result, Table, f16};

pub fn closures_are_shared_among_threads(local: Rc<f32>, borrowed: &f32) -> Result<()> {
    let builder = || CustomOp::<f32>::builder("op");
    //~ E0277 builder().combine(move |a, b| a + b + *local).build()?;
    //~ E0521|error builder().combine(move |a, b| a + b + *borrowed).build()?;
    let owned = *local + *borrowed;
    builder().combine(move |a, b| a + b + owned).build().map(drop)
}

pub fn narrow_floats_appear_as_f32() -> Result<CustomOp<f16>> {
    //~ E0631 _ = CustomOp::<f16>::builder("op").combine(|a: f16, b: f16| a + b);
    CustomOp::<f16>::builder("op").combine(|a: f32, b: f32| a + b).build()
}

pub fn source_is_unsafe() -> Result<CustomOp<f32>> {
    //~ E0133 _ = CustomOp::<f32>::builder("op").source(OpSource::new().combine("*(float *)8"));
    // SAFETY: it touches no memory.
    unsafe { CustomOp::<f32>::builder("op").source(OpSource::new().combine("a + b")) }.build()
}

pub fn an_op_takes_its_own_elements(comm: &Communicator, op: &CustomOp<f32>) -> Result<()> {
    //~ E0277 comm.all_reduce(&mut [1u8; 4], op)?;
    //~ E0277 comm.all_reduce_into(&[1f32; 4], &mut [1f64; 4], op)?;
    comm.all_reduce(&mut [1f32; 4], op)
}

type Stateful = CustomOp<f32, (f32, PerOutputMut<f32>)>;

pub fn arguments_match_the_parameters(comm: &Communicator, op: &Stateful, x: &mut [f32], y: &mut [f32]) -> Result<()> {
    //~ E0277 comm.all_reduce(x, op)?;
    //~ E0277 comm.all_reduce(x, op.with((1u64, &mut *y)))?;
    //~ E0277 comm.all_reduce(x, op.with((1.0, &*y)))?;
    //~ E0271 comm.all_reduce(x, op.with((1.0, &mut [0u8; 4])))?;
    //~ E0499 comm.all_reduce(x, op.with((1.0, &mut *x)))?;
    comm.all_reduce(x, op.with((1.0, y)))
}

pub fn arguments_outlast_their_call(comm: &Communicator, op: &Stateful, x: &mut [f32], y: &mut [f32]) -> Result<()> {
    //~ E0716 _ = comm.start().all_reduce(vec![0f32; 4], op.with((1.0, &mut vec![0f32; 4])));
    //~ E0716 covey::group(|group| group.on(comm).all_reduce(&mut *x, op.with((1.0, &mut vec![0f32; 4]))))?;
    covey::group(|group| group.on(comm).all_reduce(x, op.with((1.0, y))))
}

pub fn a_table_stays_in_its_closure() -> Result<CustomOp<f32, Table<f32>>> {
    fn keep(_: &'static Table<f32>) -> f32 {
        0.0
    }
    let builder = || CustomOp::<f32, Table<f32>>::builder("op");
    //~ E0521|error _ = builder().epilogue(|_, _, table| keep(table));
    _ = keep;
    builder().epilogue(|x, index, table| table.get(index).unwrap_or(x)).build()
}
