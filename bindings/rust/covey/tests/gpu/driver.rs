//! What tests ask of the CUDA driver itself, with or without cudarc.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::time::Duration;
use std::{mem, ptr, thread};

use covey::{AsStream, Buffer, Element, Result, Stream, sys};

type Pointer = *mut c_void;

unsafe extern "C" {
    fn dlopen(name: *const c_char, flags: c_int) -> Pointer;
    fn dlsym(library: Pointer, name: *const c_char) -> Pointer;
}

/// Calls a function of the driver, and gives its result.
macro_rules! call {
    ($name:literal($($argument:expr => $kind:ty),*)) => {
        mem::transmute::<Pointer, unsafe extern "C" fn($($kind),*) -> c_int>(find($name))($($argument),*)
    };
}

fn find(name: &CStr) -> Pointer {
    const LAZY: c_int = 1;
    // SAFETY: both are C strings.
    let function = unsafe { dlsym(dlopen(c"libcuda.so.1".as_ptr(), LAZY), name.as_ptr()) };
    assert!(!function.is_null(), "the driver lacks {name:?}");
    function
}

/// This thread's context, or 0.
pub fn current_context() -> usize {
    let mut context = ptr::null_mut();
    // SAFETY: the pointer is valid.
    assert_eq!(unsafe { call!(c"cuCtxGetCurrent"(&mut context => *mut Pointer)) }, 0);
    context.addr()
}

/// Runs `work` in the context of a stream other than the default one.
fn in_context<R>(stream: &Stream, work: impl FnOnce() -> R) -> R {
    let mut context = ptr::null_mut();
    // SAFETY: the stream lives, and so does its context.
    unsafe {
        assert_eq!(call!(c"cuStreamGetCtx"(stream.as_raw() => Pointer, &mut context => *mut Pointer)), 0);
        assert_eq!(call!(c"cuCtxPushCurrent_v2"(context => Pointer)), 0);
    }
    let result = work();
    // SAFETY: it pairs with the push.
    assert_eq!(unsafe { call!(c"cuCtxPopCurrent_v2"(&mut context => *mut Pointer)) }, 0);
    result
}

/// Holds the stream up for a moment, so that work which fails to wait for it runs too soon.
pub fn delay(stream: &impl AsStream) {
    extern "C" fn sleep(_: Pointer) {
        thread::sleep(Duration::from_millis(50));
    }
    let stream = stream.to_stream();
    // SAFETY: the stream lives.
    let status = in_context(&stream, || unsafe {
        call!(c"cuLaunchHostFunc"(stream.as_raw() => Pointer, sleep => extern "C" fn(Pointer), ptr::null_mut() => Pointer))
    });
    assert_eq!(status, 0);
}

/// Watches a buffer's memory, without keeping it.
pub struct Memory {
    stream: Stream,
    address: usize,
    /// It tells this allocation from a later one at the same address.
    id: u64,
}

impl Memory {
    pub fn of<T: Element>(buffer: &Buffer<T>) -> Self {
        let (stream, address) = (buffer.stream().unwrap().clone(), buffer.as_ptr().addr());
        Self { id: Self::id_at(&stream, address).unwrap(), stream, address }
    }

    pub fn is_freed(&self) -> bool {
        Self::id_at(&self.stream, self.address) != Some(self.id)
    }

    fn id_at(stream: &Stream, address: usize) -> Option<u64> {
        const BUFFER_ID: c_int = 7;
        let mut id = 0;
        // SAFETY: that attribute has 64 bits.
        let status = in_context(stream, || unsafe {
            call!(c"cuPointerGetAttribute"(&mut id => *mut u64, BUFFER_ID => c_int, address => usize))
        });
        (status == 0).then_some(id)
    }
}

/// Runs `work` in a capture that the crate knows nothing of, and says whether the capture survived.
pub fn in_foreign_capture(stream: &impl AsStream, work: impl FnOnce() -> Result<()>) -> Result<bool> {
    let (stream, mut graph) = (stream.to_stream(), ptr::null_mut());
    // SAFETY: the stream lives.
    assert_eq!(unsafe { sys::covey_graph_begin(stream.device() as c_int, stream.as_raw()) }, sys::COVEY_OK);
    let outcome = work();
    // SAFETY: this thread began it, and the graph is null or new.
    unsafe {
        let status = sys::covey_graph_end(stream.device() as c_int, stream.as_raw(), &mut graph);
        sys::covey_graph_free(graph);
        outcome.map(|()| status == sys::COVEY_OK)
    }
}
