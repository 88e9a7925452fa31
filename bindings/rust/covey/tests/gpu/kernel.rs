//! The caller's kernels: building them, their arguments, and their order among other work.

use std::{env, fs, process};

use covey::{
    Buffer, ByValue, DeviceLibrary, ErrorKind, Graph, Kernel, KernelArgument, LaunchConfig, Null, Op, Result, Stream,
};

use crate::support::{alone, both, config, expect_error, pattern, processes, say};

/// An architecture that every supported compiler has.
const ARCH: usize = 90;

const AFFINE: &str = r#"
struct Line { float slope; int offset; };

extern "C" __global__ void affine(float *output, const float *input, const float *bias, Line line, int count,
                                  bool flips)
{
    const int i = (blockIdx.y * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x;
    if (i < count) {
        output[flips ? count - 1 - i : i] = line.slope * input[i] + line.offset + (bias ? bias[i] : 0);
    }
}
"#;

#[derive(Clone, Copy)]
#[repr(C)]
struct Line {
    slope: f32,
    offset: i32,
}

const LINE: ByValue<Line> = ByValue(Line { slope: 2.0, offset: 3 });
const LEN: usize = 200;

fn affine() -> Kernel {
    Kernel::new(AFFINE, "affine").unwrap()
}

fn grid() -> LaunchConfig<'static> {
    LaunchConfig::new([2, 2], 64)
}

fn on_line(input: &[f32]) -> Vec<f32> {
    input.iter().map(|x| 2.0 * x + 3.0).collect()
}

fn map(kernel: &Kernel, config: LaunchConfig<'_>, input: &Buffer<f32>, output: &mut Buffer<f32>) -> Result<()> {
    let count = i32::try_from(input.len().min(output.len())).unwrap();
    // SAFETY: both have `count` elements.
    unsafe { kernel.launch(config, (output, input, Null, LINE, count, false)) }
}

#[test]
fn a_kernel_takes_buffers_views_structs_and_numbers() {
    alone(|| {
        let (kernel, stream, data) = (affine(), Stream::new(0)?, pattern::<f32>(1, 0, LEN));
        let (input, mut output) = (Buffer::from_slice(&stream, &data)?, Buffer::<f32>::zeros(&stream, LEN)?);
        kernel.load(0)?;
        map(&kernel, grid(), &input, &mut output)?;
        let mut expected = on_line(&data);
        assert_eq!(output.to_vec()?, expected);

        let (bias, count) = (input.slice(10..13)?, 3usize);
        // SAFETY: all have `count` elements.
        unsafe { kernel.launch(grid(), (&mut output.slice_mut(5..8)?, &input, Some(&bias), LINE, count, true)) }?;
        (0..3).for_each(|index| expected[7 - index] = 2.0 * data[index] + 3.0 + data[10 + index]);
        assert_eq!(output.to_vec()?, expected);

        let mut line = LINE;
        let arguments: [&mut dyn KernelArgument; 6] =
            [&mut output.as_ptr(), &mut &input, &mut None::<&Buffer<f32>>, &mut line, &mut { LEN }, &mut false];
        // SAFETY: both have `LEN` elements, and the output is on the launch's stream.
        unsafe { kernel.launch(grid().shared(64 << 10), arguments) }?;
        assert_eq!(output.to_vec()?, on_line(&data));
        Ok(())
    });
}

#[test]
fn launches_are_ordered_with_buffers_of_other_streams_and_outlive_them() {
    alone(|| {
        let (first, second, third) = (Stream::new(0)?, Stream::new(0)?, Stream::new(0)?);
        let (kernel, data) = (affine(), pattern::<f32>(2, 1, LEN));
        let (mut x, mut y) = (Buffer::from_slice(&first, &data)?, Buffer::zeros(&second, LEN)?);
        for _ in 0..4 {
            map(&kernel, grid(), &x, &mut y)?;
            map(&kernel.clone(), grid().stream(&third), &y, &mut x)?;
        }
        drop((kernel, y, second, third));
        assert_eq!(x.to_vec()?, (0..8).fold(data, |data, _| on_line(&data)));
        Ok(())
    });
}

#[test]
fn arguments_that_do_not_fit_are_refused() {
    alone(|| {
        let (kernel, stream) = (affine(), Stream::new(0)?);
        let (mut y, x) = (Buffer::<f32>::zeros(&stream, 4)?, Buffer::from_slice(&stream, &[1.0f32; 4])?);
        let integers = Buffer::<i32>::zeros(&stream, 4)?;
        // SAFETY: none is launched, and all would stay within 4 elements.
        let outcomes = unsafe {
            [
                (kernel.launch(grid(), ()), "takes 6 arguments, but was given 0"),
                (kernel.launch(grid(), (&mut y, &integers, Null, LINE, 4, false)), "holds int32"),
                (kernel.launch(grid(), (&mut y, &[1.0f32; 4], Null, LINE, 4, false)), "argument 2 is in host memory"),
                (kernel.launch(grid(), (&mut y, &x, 0, LINE, 4, false)), "the kernel takes a pointer"),
                (kernel.launch(grid(), (&mut y, &x, Null, ByValue([0u8; 4]), 4, false)), "has 4 bytes"),
                (kernel.launch(grid(), (&mut y, &x, Null, LINE, 4.0, false)), "argument 5"),
                (kernel.launch(grid(), (&mut y, &x, Null, LINE, (1u64 << 40) + 4, false)), "argument 5"),
            ]
        };
        for (outcome, words) in outcomes {
            expect_error(outcome, ErrorKind::Argument, words);
        }
        for (config, words) in [
            (LaunchConfig::new(0, 1), "the grid's x is 0"),
            (LaunchConfig::new(1, (1 << 32) + 1), "the block's x"),
            (grid().shared(1 << 30), "shared memory"),
            (grid().device(1), "asks for GPU 1"),
        ] {
            expect_error(map(&kernel, config, &x, &mut y), ErrorKind::Argument, words);
        }
        assert_eq!(y.to_vec()?, [0.0; 4]);
        Ok(())
    });
}

#[test]
fn a_graph_owns_the_kernel_and_its_arguments() {
    alone(|| {
        let stream = Stream::new(0)?;
        let (mut input, mut output) = (Buffer::zeros(&stream, LEN)?, Buffer::zeros(&stream, LEN)?);
        let (kernel, mut between) = (affine(), Buffer::zeros(&Stream::new(0)?, LEN)?);
        let graph = Graph::capture(&stream, || {
            map(&kernel, grid(), &input, &mut between)?;
            map(&kernel, grid(), &between, &mut output)
        })?;
        drop((kernel, between));
        assert_eq!(output.to_vec()?, [0.0; LEN]);
        for iteration in 0..3 {
            let data = pattern(0, iteration, LEN);
            input.copy_from(&data)?;
            graph.launch()?;
            assert_eq!(output.to_vec()?, on_line(&on_line(&data)));
        }
        Ok(())
    });
}

#[test]
fn a_launch_with_no_buffer_joins_the_capture() {
    alone(|| {
        let (kernel, stream, data) = (affine(), Stream::new(0)?, pattern::<f32>(5, 0, LEN));
        let x = Buffer::from_slice(&stream, &data)?;
        // SAFETY: it has `LEN` elements, is on the graph's stream, and outlives the replay.
        let graph = Graph::capture(&stream, || unsafe {
            kernel.launch(grid(), (x.as_ptr(), x.as_ptr(), Null, LINE, LEN, false))
        })?;
        assert_eq!(x.to_vec()?, data);
        graph.launch()?;
        assert_eq!(x.to_vec()?, on_line(&data));
        Ok(())
    });
}

#[test]
#[cfg(feature = "cudarc")]
fn a_launch_takes_cudarcs_slices_and_allocates_nothing() {
    alone(|| {
        let stream = covey::cudarc::driver::CudaContext::new(0)?.new_stream()?;
        let (kernel, data) = (affine(), pattern::<f32>(6, 0, LEN));
        let (input, mut output) = (stream.clone_htod(&data)?, stream.clone_htod(&[0.0f32; LEN])?);
        // SAFETY: both have `LEN` elements.
        let mut launch = || unsafe { kernel.launch(grid(), (&mut output, &input, Null, LINE, LEN, false)) };
        launch()?;
        assert!(matches!(crate::allocator::allocations(launch), (0, Ok(()))));
        let result = stream.clone_dtoh(&output)?;
        stream.synchronize()?;
        assert_eq!(result, on_line(&data));
        Ok(())
    });
}

#[test]
fn a_kernel_is_made_of_ir_and_of_files() {
    alone(|| {
        let folder = env::temp_dir().join(format!("covey-kernel-{}", process::id()));
        let file = |name: &str, bytes: &[u8]| fs::write(folder.join(name), bytes).map(|()| folder.join(name)).unwrap();
        fs::create_dir_all(&folder).unwrap();
        let original = affine();
        original.compile(ARCH)?;
        assert!(original.cubin(ARCH)?.starts_with(b"\x7fELF"));
        file("affine.h", AFFINE.as_bytes());
        let renamed = Kernel::builder("renamed").option("-Daffine=renamed");
        let (stream, data) = (Stream::new(0)?, pattern::<f32>(3, 0, LEN));
        let input = Buffer::from_slice(&stream, &data)?;
        for builder in [
            Kernel::builder("affine").ir(original.ir(80)?),
            Kernel::builder("affine").file(file("affine.ltoir", original.ir(80)?)),
            renamed.file(file("main.cu", "\u{feff}#include \"affine.h\"\n".as_bytes())),
        ] {
            let mut output = Buffer::zeros(&stream, LEN)?;
            map(&builder.build()?, grid(), &input, &mut output)?;
            assert_eq!(output.to_vec()?, on_line(&data));
        }
        DeviceLibrary::Source.write(folder.join("library.cu"), ARCH)?;
        assert!(fs::read_to_string(folder.join("library.cu")).unwrap().contains("covey_device_barrier"));
        fs::remove_dir_all(folder).unwrap();
        Ok(())
    });
}

#[test]
fn a_kernel_is_made_of_its_own_ptx() {
    alone(|| {
        let ptx = match affine().ptx(80) {
            Err(error) if error.to_string().contains("the simulator makes no PTX") => {
                say("skipped: the simulator makes no PTX");
                return Ok(());
            }
            outcome => outcome?,
        };
        let (stream, data) = (Stream::new(0)?, pattern::<f32>(4, 0, LEN));
        let (input, mut output) = (Buffer::from_slice(&stream, &data)?, Buffer::zeros(&stream, LEN)?);
        map(&Kernel::builder("affine").ptx(&ptx).build()?, grid(), &input, &mut output)?;
        assert_eq!(output.to_vec()?, on_line(&data));
        Ok(())
    });
}

#[test]
fn a_compile_error_has_the_log() {
    alone(|| {
        let kernel = Kernel::new("__global__ void broken() { no_such_function(); }", "broken")?;
        expect_error(kernel.compile(ARCH), ErrorKind::Compile, "no_such_function");
        Ok(())
    });
}

#[test]
fn code_that_cannot_be_a_kernel_is_refused() {
    expect_error(Kernel::new("", "empty"), ErrorKind::Argument, "is empty");
    expect_error(Kernel::new("a\0b", "cut"), ErrorKind::Argument, "NUL at byte 1");
    expect_error(Kernel::new(AFFINE, "a\0"), ErrorKind::Argument, "name has a NUL");
    expect_error(Kernel::builder("none").build(), ErrorKind::Argument, "code");
    expect_error(Kernel::builder("lost").file("/no/such/file.cu").build(), ErrorKind::Argument, "/no/such/file.cu");
    expect_error(Kernel::builder("two").source("a").source("b").inline(true).build(), ErrorKind::Argument, "");
}

const PASS_ON: &str = r#"
#include "covey_device.h"

__global__ void pass_on(covey_device_comm *comm, covey_device_window *window, const int *own, const int *input,
                        int *output, unsigned long long offset)
{
    const int next = (covey_device_rank(comm) + 1) % covey_device_size(comm);
    covey_device_put(window, next, offset, input, blockDim.x * sizeof(int), COVEY_DEVICE_BLOCK);
    covey_device_signal(window, next, 0, 1, COVEY_DEVICE_SIGNAL_ADD, COVEY_DEVICE_BLOCK);
    covey_device_signal_wait(window, 0, 1, COVEY_DEVICE_BLOCK);
    output[threadIdx.x] = ((const volatile int *)own)[threadIdx.x];
}
"#;

fn pass_on() -> Kernel {
    Kernel::builder("pass_on").source(PASS_ON).checked(true).build().unwrap()
}

#[test]
fn a_kernel_takes_a_communicator_and_a_window() {
    let kernel = pass_on();
    both(2, |comm, stream| {
        let (window, mut output) = (comm.window::<i32>(stream, 64)?, Buffer::<i32>::zeros(stream, 64)?);
        let input = Buffer::from_slice(stream, &pattern::<i32>(comm.rank(), 0, 64))?;
        kernel.load(stream.device())?;
        comm.barrier()?;
        // SAFETY: all have 64 elements.
        let mut launch = |grid: usize| unsafe {
            kernel.launch(LaunchConfig::new(grid, 64), (comm, &window, &window, &input, &mut output, 0))
        };
        expect_error(launch(1_000_000), ErrorKind::Argument, "must be resident");
        expect_error(covey::group(|_| launch(1)), ErrorKind::State, "group");
        launch(1)?;
        assert_eq!(output.to_vec()?, pattern::<i32>(1 - comm.rank(), 0, 64));
        assert!(!comm.device_handle()?.is_null());
        Ok(window.free()?)
    });
}

#[test]
fn a_graph_keeps_a_window_and_the_checked_library_reports_a_bad_offset() {
    alone(|| {
        let (kernel, stream, comm) = (pass_on(), Stream::new(0)?, config().device(0).create_all(1)?.remove(0));
        let (window, mut output) = (comm.window::<i32>(&stream, 64)?, Buffer::<i32>::zeros(&stream, 64)?);
        let input = Buffer::<i32>::zeros(&stream, 64)?;
        // SAFETY: all have 64 elements, and the checked library does not use an offset that is out of range.
        let graph = Graph::capture(&stream, || unsafe {
            kernel.launch(LaunchConfig::new(1, 64), (&comm, &window, &window, &input, &mut output, 4))
        })?;
        expect_error(window.free(), ErrorKind::State, "a graph still uses");
        drop((kernel, comm));
        graph.launch()?;
        expect_error(graph.synchronize(), ErrorKind::Argument, "covey_device_put");
        Ok(())
    });
}

#[test]
fn a_kernel_that_is_a_call_runs_in_turn_with_collectives() {
    let source = r#"
        #include "covey_device.h"
        __global__ void add_up(const __grid_constant__ covey_device_launch launch, int value, int *sum)
        {
            __shared__ covey_device_call call;
            if (covey_device_call_begin(&call, &launch, 0) == COVEY_DEVICE_OK) {
                if (threadIdx.x < 2) {
                    covey_device_greet(&call, threadIdx.x, 0, value);
                }
                if (covey_device_await_greetings(&call, 1) == COVEY_DEVICE_OK && threadIdx.x == 0) {
                    *sum += covey_device_greeting(&call, 0, 0) + covey_device_greeting(&call, 1, 0);
                }
            }
            covey_device_call_leave(&call);
            covey_device_call_end(&call, 0);
        }"#;
    processes(2, |comm, stream| {
        let (kernel, mut sum) = (Kernel::new(source, "add_up")?, Buffer::<i32>::zeros(stream, 1)?);
        let mut step = |value: usize| {
            // SAFETY: one thread writes the one element.
            unsafe { kernel.launch(LaunchConfig::new(1, 32), (&comm, value + comm.rank(), &mut sum)) }?;
            comm.all_reduce(&mut sum, Op::Sum)
        };
        step(10)?;
        let graph = Graph::capture(stream, || step(100))?;
        graph.launch()?;
        assert_eq!(sum.to_vec()?, [2 * (2 * 21 + 201)]);
        graph.synchronize()
    });
}

#[test]
fn a_grid_that_is_not_resident_runs_if_it_may_oversubscribe() {
    const BLOCKS: usize = 1000;
    let source = r#"
        #include "covey_device.h"
        __global__ void number(covey_device_window *window, unsigned *out, unsigned count)
        {
            covey_device_signal_wait(window, 0, count, COVEY_DEVICE_THREAD);
            out[blockIdx.x] = blockIdx.x;
        }"#;
    alone(|| {
        let (kernel, stream) = (Kernel::new(source, "number")?, Stream::new(0)?);
        let comm = config().device(0).create_all(1)?.remove(0);
        let (window, mut out) = (comm.window::<u8>(&stream, 1)?, Buffer::<u32>::zeros(&stream, BLOCKS)?);
        let grid = LaunchConfig::new(BLOCKS, 1).shared(64 << 10);
        // The count is an argument, since the compiler removes a wait for a constant 0.
        // SAFETY: each block writes one element, and waits for no other.
        let mut launch = |grid| unsafe { kernel.launch(grid, (&window, &mut out, 0u32)) };
        expect_error(launch(grid), ErrorKind::Argument, "must be resident");
        launch(grid.oversubscribe(true))?;
        assert!(out.to_vec()?.into_iter().eq(0..BLOCKS as u32));
        comm.synchronize()
    });
}
