//! Runs an op's closures for the core. Each is compiled into its own loop over a block, which can be vectorised.

use std::ffi::{CString, c_void};
use std::sync::Arc;

use covey_sys as sys;

use super::block::{Block, blocks};
use super::parameter::{Visible, Words};
use crate::error::check;
use crate::guard::{call_back, contain};
use crate::{Element, Result, Type, background};

/// What the core asks of a function. Only its callbacks make one, so the arrays have `count` values of the types that
/// the op was created with, and the arguments are those of a call that was checked.
pub(super) struct Job {
    output: *mut c_void,
    input: *const c_void,
    first: usize,
    count: usize,
    arguments: *const *const c_void,
}

type Function = Box<dyn Fn(Job) + Send + Sync>;

#[derive(Default)]
pub(super) struct Functions {
    pub(super) combine: Option<Function>,
    pub(super) prologue: Option<Function>,
    pub(super) epilogue: Option<Function>,
}

impl Drop for Functions {
    fn drop(&mut self) {
        for function in [&mut self.combine, &mut self.prologue, &mut self.epilogue] {
            _ = contain(|| drop(function.take()));
        }
    }
}

/// Fails the build of an element whose value is not what the core shows.
const fn assert_value_size<T: Element>() {
    let is_narrow = matches!(T::TYPE, Type::Float8E4m3 | Type::Float8E5m2 | Type::Float16 | Type::Bfloat16);
    let shown = if is_narrow { size_of::<f32>() } else { size_of::<T>() };
    assert!(size_of::<T::Value>() == shown, "an element's `Value` is `f32` for a narrow float, and otherwise `Self`");
}

pub(super) fn combine<T: Element>(
    combine: impl Fn(T::Value, T::Value) -> T::Value + Send + Sync + 'static,
) -> Function {
    const { assert_value_size::<T>() };
    Box::new(move |job| {
        let (mut accumulated, mut next) = (Block::new(), Block::new());
        for (start, count) in blocks(job.count) {
            // SAFETY: the block is within the job's arrays, and only elements that were loaded are read.
            unsafe {
                accumulated.load(job.output.cast(), start, count);
                next.load(job.input.cast(), start, count);
                for offset in 0..count {
                    let element = accumulated.get(offset);
                    *element = combine(*element, *next.get(offset));
                }
                accumulated.store(job.output.cast(), start, count);
            }
        }
    })
}

pub(super) fn map<Stage, P: Visible<Stage>, From: Element, To: Element>(
    map: impl Fn(From::Value, usize, P::Seen<'_>) -> To::Value + Send + Sync + 'static,
) -> Function {
    const { (assert_value_size::<From>(), assert_value_size::<To>()) };
    Box::new(move |job| {
        let (mut input, mut output) = (Block::new(), Block::new());
        // SAFETY: the op was created with the declarations of `P`.
        let mut parameters = unsafe { P::open(&mut Words::new(job.arguments)) };
        for (start, count) in blocks(job.count) {
            let first = job.first + start;
            // SAFETY: the block is within the job's arrays, and so within this stage's buffer, whose length the call
            // checked the parameters against. Only elements that were loaded or set are read.
            unsafe {
                input.load(job.input.cast(), start, count);
                P::load(&mut parameters, first, count);
                for offset in 0..count {
                    output.set(offset, map(*input.get(offset), first + offset, P::see(&mut parameters, offset)));
                }
                P::store(&parameters, first, count);
                output.store(job.output.cast(), start, count);
            }
        }
    })
}

impl Functions {
    /// Creates the core's op, which becomes an owner of these.
    ///
    /// # Safety
    /// `config` is valid, and has the types and the parameters that the functions were made for.
    pub(super) unsafe fn create_op(self: &Arc<Self>, config: sys::covey_op_config) -> Result<sys::covey_op> {
        let context = Arc::into_raw(self.clone());
        let config = sys::covey_op_config {
            host_combine: self.combine.as_ref().and(Some(run_combine)),
            host_prologue: self.prologue.as_ref().and(Some(run_map::<true>)),
            host_epilogue: self.epilogue.as_ref().and(Some(run_map::<false>)),
            context: context.cast_mut().cast(),
            release: Some(release),
            ..config
        };
        let mut code = 0;
        // SAFETY: as the caller promises. If the core does not take the reference, it is taken back.
        unsafe { check(sys::covey_op_create(&config, &mut code)).inspect_err(|_| drop(Arc::from_raw(context))) }?;
        Ok(code)
    }
}

fn run(function: &Option<Function>, job: Job) {
    if let Err(message) = call_back(|| function.as_ref().map(|function| function(job))) {
        let reason = CString::new(format!("it panicked: {}", message.replace('\0', " "))).unwrap_or_default();
        // SAFETY: the core copies the string.
        unsafe { sys::covey_op_fail(reason.as_ptr()) };
    }
}

unsafe extern "C" fn run_combine(
    output: *mut c_void,
    input: *const c_void,
    count: u64,
    _: sys::covey_type,
    context: *mut c_void,
) {
    // SAFETY: the core owns a reference until `release`.
    let functions = unsafe { &*context.cast::<Functions>() };
    run(&functions.combine, Job { output, input, first: 0, count: count as usize, arguments: std::ptr::null() });
}

unsafe extern "C" fn run_map<const IS_PROLOGUE: bool>(
    output: *mut c_void,
    input: *const c_void,
    first: u64,
    count: u64,
    arguments: *const *const c_void,
    context: *mut c_void,
) {
    // SAFETY: the core owns a reference until `release`.
    let functions = unsafe { &*context.cast::<Functions>() };
    let function = if IS_PROLOGUE { &functions.prologue } else { &functions.epilogue };
    run(function, Job { output, input, first: first as usize, count: count as usize, arguments });
}

/// The closures' destructors may block or call Covey, so they do not run inside the core.
unsafe extern "C" fn release(context: *mut c_void) {
    // SAFETY: it is the reference that `create_op` gave away, and the core calls once.
    if let Some(last) = Arc::into_inner(unsafe { Arc::from_raw(context.cast_const().cast::<Functions>()) }) {
        _ = contain(|| background::queue(move || drop(last)));
    }
}
