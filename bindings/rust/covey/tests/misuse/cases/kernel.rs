//! A launch is unsafe, and its arguments are still borrowed and typed.

use covey::{Buffer, ByValue, Flow, Kernel, LaunchConfig, Result};

pub fn arguments_are_borrowed(kernel: &Kernel, grid: LaunchConfig<'_>, x: &mut Buffer<f32>) -> Result<()> {
    //~ E0133 kernel.launch(grid, (&mut *x,))?;
    // SAFETY: it is never run.
    unsafe {
        //~ E0502 kernel.launch(grid, (&mut *x, &*x))?;
        //~ E0277 kernel.launch(grid, (Buffer::<f32>::zeros(covey::Host, 4)?,))?;
        //~ E0277 kernel.launch(grid, (ByValue(String::new()),))?;
        kernel.launch(grid, (x, ByValue([1, 2])))
    }
}

pub fn a_freed_flow_is_gone(kernel: &Kernel, grid: LaunchConfig<'_>, flow: Flow) -> Result<()> {
    //~ E0382 flow.free()?;
    // SAFETY: it is never run.
    unsafe { kernel.launch(grid, (&flow,)) } //~ here
}

pub fn code_is_borrowed_from_its_kernel(kernel: Kernel) -> Result<usize> {
    let cubin = kernel.cubin(90)?;
    //~ E0505 drop(kernel);
    Ok(cubin.len())
}

pub fn kernels_and_ops_are_shared_among_threads(kernel: Kernel, op: covey::CustomOp<f32, covey::Table<f32>>) {
    fn share(_: impl Clone + Send + Sync + 'static) {}
    share((kernel, op));
}
