//! What a call costs beyond the same call of the C ABI. `cargo bench` prints a table.
//!
//! The two take turns in short bursts on the same buffers, and the C call has its options ready and names its kind of
//! memory. The difference is the median over pairs of bursts.

use std::ffi::c_void;
use std::hint::black_box;
use std::time::Instant;

use covey::{Buffer, Communicator, Config, Host, Op, Result, Stream, sys};

const COUNT: usize = 32;
const CALLS: u32 = 100;
const PAIRS: usize = 1001;

/// Nanoseconds a call.
fn burst(mut call: impl FnMut() -> bool) -> f64 {
    let start = Instant::now();
    for _ in 0..CALLS {
        assert!(black_box(call()), "a call failed");
    }
    start.elapsed().as_secs_f64() * 1e9 / f64::from(CALLS)
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn compare(
    comm: &Communicator,
    name: &str,
    mut c: impl FnMut() -> sys::covey_status,
    mut rust: impl FnMut() -> Result<()>,
) -> Result<()> {
    let mut pairs = Vec::new();
    for pair in 0..PAIRS {
        let mut times = [0.0; 2];
        for turn in [pair % 2, 1 - pair % 2] {
            comm.synchronize()?;
            times[turn] = if turn == 0 { burst(|| c() == sys::COVEY_OK) } else { burst(|| rust().is_ok()) };
        }
        pairs.push(times);
    }
    if comm.rank() == 0 {
        let [c, rust] = [0, 1].map(|side| median(pairs.iter().map(|pair| pair[side])));
        let more = median(pairs.iter().map(|pair| pair[1] - pair[0]));
        println!("| {name} | {} | {c:.0} | {rust:.0} | {more:+.0} |", comm.size());
    }
    Ok(())
}

/// # Safety
/// Both point to `COUNT` floats of the memory that the options name.
#[inline]
unsafe fn all_reduce(comm: &Communicator, from: *mut f32, to: *mut f32, how: &sys::covey_options) -> sys::covey_status {
    // SAFETY: as the caller promises.
    unsafe {
        sys::covey_all_reduce(
            comm.as_raw(),
            from.cast(),
            to.cast(),
            COUNT as u64,
            sys::COVEY_FLOAT32,
            sys::COVEY_SUM,
            how,
        )
    }
}

fn on_host(comm: &Communicator) -> Result<()> {
    let options = sys::covey_options { memory: sys::COVEY_MEMORY_HOST, ..sys::COVEY_OPTIONS_INIT };
    let (mut x, mut all) = (vec![0f32; COUNT], vec![0f32; COUNT * comm.size()]);
    let (piece, whole) = (x.as_mut_ptr(), all.as_mut_ptr().cast::<c_void>());

    // SAFETY: the vector has `COUNT` floats.
    let c = || unsafe { all_reduce(comm, piece, piece, &options) };
    compare(comm, "all_reduce, a slice", c, || comm.all_reduce(&mut x, Op::Sum))?;

    let (raw, count) = (comm.as_raw(), COUNT as u64);
    // SAFETY: the vectors have one rank's floats, and all ranks'.
    let c = || unsafe { sys::covey_all_gather(raw, piece.cast(), whole, count, sys::COVEY_FLOAT32, &options) };
    compare(comm, "all_gather, slices", c, || comm.all_gather(&x, &mut all))?;

    // SAFETY: the communicator is open.
    compare(comm, "barrier", || unsafe { sys::covey_barrier(raw, &options) }, || comm.barrier())?;

    let (window, next) = (comm.window::<f32>(Host, COUNT)?, (comm.rank() + 1) % comm.size());
    // SAFETY: the vector and each part have `COUNT` floats.
    let c = || unsafe { sys::covey_window_put(window.as_raw(), next as _, 0, piece.cast(), 4 * COUNT, &options) };
    compare(comm, "put, a slice", c, || window.put(&x, next, 0))?;
    window.free()?;
    on_buffers(comm, "all_reduce_into, host buffers", &options, || Buffer::zeros(Host, COUNT))
}

fn on_buffers(
    comm: &Communicator,
    name: &str,
    options: &sys::covey_options,
    make: impl Fn() -> Result<Buffer<f32>>,
) -> Result<()> {
    let (input, mut output) = (make()?, make()?);
    let (from, to) = (input.as_ptr(), output.as_ptr());
    // SAFETY: the buffers have `COUNT` floats.
    let c = || unsafe { all_reduce(comm, from, to, options) };
    compare(comm, name, c, || comm.all_reduce_into(&input, &mut output, Op::Sum))
}

/// The time to queue a call. One rank shows it best, since it waits for no other.
fn on_gpu(comm: &Communicator) -> Result<()> {
    let stream = Stream::new(0)?;
    let options =
        sys::covey_options { memory: sys::COVEY_MEMORY_GPU, stream: stream.as_raw(), ..sys::COVEY_OPTIONS_INIT };
    on_buffers(comm, "all_reduce_into, GPU buffers", &options, || Buffer::zeros(&stream, COUNT))?;
    #[cfg(feature = "cudarc")]
    on_cudarc(comm)?;
    Ok(())
}

/// Once a context has a second stream, cudarc waits for and records events around each use of a slice. So the C call
/// borrows its slice as any user of cudarc must.
#[cfg(feature = "cudarc")]
fn on_cudarc(comm: &Communicator) -> Result<()> {
    use covey::cudarc::driver::{CudaContext, DevicePtrMut};

    for (name, tracks) in [("all_reduce, a cudarc slice", false), ("The same, with cudarc's events", true)] {
        let context = CudaContext::new(0)?;
        if !tracks {
            // SAFETY: the slices are used on one stream, which outlives them.
            unsafe { context.disable_event_tracking() };
        }
        let stream = context.new_stream()?;
        let (mut x, mut twin) = (stream.alloc_zeros::<f32>(COUNT)?, stream.alloc_zeros::<f32>(COUNT)?);
        let raw = stream.cu_stream().cast();
        let options = sys::covey_options { memory: sys::COVEY_MEMORY_GPU, stream: raw, ..sys::COVEY_OPTIONS_INIT };
        let c = || {
            let (address, _record) = twin.device_ptr_mut(&stream);
            // SAFETY: the slice has `COUNT` floats.
            unsafe { all_reduce(comm, address as *mut f32, address as *mut f32, &options) }
        };
        compare(comm, name, c, || comm.all_reduce(&mut x, Op::Sum))?;
    }
    Ok(())
}

fn main() -> Result<()> {
    println!("| 128 bytes | Ranks | C, ns | Rust, ns | Difference |\n|---|--:|--:|--:|--:|");
    covey::spawn(1, on_host)?;
    covey::spawn(2, on_host)?;
    match covey::gpu_count() {
        Ok(_) => Config::new().device(0).spawn(1, on_gpu).map(drop),
        Err(error) => {
            eprintln!("No GPU rows: {error}");
            Ok(())
        }
    }
}
