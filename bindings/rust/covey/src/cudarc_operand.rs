//! cudarc's streams, slices and errors, as Covey takes them.
//!
//! cudarc orders a slice's uses with two events: a use waits for them, and then records one. Here the slice's own stream
//! does both. In between it is the slice's home, which a passage orders with the call's stream like any other.

use std::sync::Arc;

use cudarc::driver::sys::{CUstreamCaptureMode, CUstreamCaptureStatus};
use cudarc::driver::{
    CudaEvent, CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, DriverError,
    SyncOnDrop, result,
};

use crate::error::refuse;
use crate::operand::{Origin, Region};
use crate::stream::Lane;
use crate::{AsStream, Buffer, Element, Error, ErrorKind, Failed, Input, Output, Result, Stream, graph};

/// The handles up to this one name a default stream of whichever context is current.
const PER_THREAD: usize = 2;

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        let is_memory = error.0 == cudarc::driver::sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY;
        Self::new(if is_memory { ErrorKind::OutOfMemory } else { ErrorKind::Cuda }, error)
    }
}

#[inline]
fn is_default(stream: &CudaStream) -> bool {
    stream.cu_stream().addr() <= PER_THREAD
}

/// A thread's own default stream would be another on each thread that uses a buffer. So the context's stands in, which
/// CUDA orders with them all.
#[inline]
pub(crate) fn lane_of(stream: &CudaStream) -> Lane {
    let context = stream.context();
    if !context.is_primary() {
        // It has been a thread's current one, so the core may have made something in it, and cannot hold it.
        std::mem::forget(context.clone());
        return Lane::UNKNOWN;
    }
    let raw = if is_default(stream) { std::ptr::null_mut() } else { stream.cu_stream().cast() };
    Lane { device: context.ordinal() as _, raw }
}

fn bind_context(stream: &CudaStream) {
    stream.context().record_err(stream.context().bind_to_thread());
}

/// Gives a default stream its meaning on this thread, as each of cudarc's own calls does.
#[inline]
fn bind(stream: &CudaStream) {
    if is_default(stream) {
        bind_context(stream);
    }
}

/// Whether anyone is capturing it. Asking leaves the capture intact.
#[inline]
pub(crate) fn is_capturing(stream: &CudaStream) -> bool {
    // SAFETY: the stream lives.
    let status = unsafe { result::stream::is_capturing(stream.cu_stream()) };
    status.is_ok_and(|status| status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
}

/// A capture cannot wait for an event from outside it, and an event that it records is of no use afterwards. Where
/// cudarc uses no events, it is left to the core to refuse another's capture.
#[inline]
fn may_touch_events(stream: &CudaStream) -> bool {
    bind(stream);
    graph::capturing().is_none() && !(stream.context().is_managing_stream_synchronization() && is_capturing(stream))
}

/// Work on `per_thread_stream()` goes to the default stream, which is ordered with it.
impl AsStream for Arc<CudaStream> {
    fn to_stream(&self) -> Stream {
        Stream::of(lane_of(self), Some(self.clone()))
    }

    #[inline]
    fn lane(&self) -> Lane {
        bind(self);
        lane_of(self)
    }
}

/// A slice of cudarc's that a call borrows.
pub(crate) enum Borrowed<'a> {
    /// Its stream waits for its earlier uses, and this event is to mark the call's end.
    Ready(&'a CudaStream, Option<&'a CudaEvent>),
    /// It was met in a capture, so it is untouched, and its address is not known.
    Captured(&'a CudaStream),
}

impl<'a> Borrowed<'a> {
    #[inline]
    fn region<T>(
        stream: &'a CudaStream,
        count: usize,
        writes: bool,
        borrow: impl FnOnce() -> (u64, SyncOnDrop<'a>),
    ) -> Region<'a> {
        if !may_touch_events(stream) {
            return Region::new(std::ptr::null_mut::<T>(), count, writes, Origin::Cudarc(Self::Captured(stream)));
        }
        let (address, mut guard) = borrow();
        // The guard would record the event as it is dropped, which for a group or a request is too soon.
        let event = if let SyncOnDrop::Record(target) = &mut guard { target.take() } else { None };
        let borrowed = Self::Ready(stream, event.map(|(event, _)| event));
        Region::new(address as *mut T, count, writes, Origin::Cudarc(borrowed))
    }

    #[inline]
    fn stream(&self) -> &'a CudaStream {
        let (Self::Ready(stream, _) | Self::Captured(stream)) = self;
        stream
    }

    #[inline]
    pub(crate) fn home(&self) -> Lane {
        lane_of(self.stream())
    }

    #[inline]
    pub(crate) fn admit(&self, name: &str) -> Result<()> {
        let Self::Ready(stream, _) = self else { return refuse_capture(name) };
        // cudarc leaves a failure to wait for the events there.
        Ok(stream.context().check_err()?)
    }

    #[inline]
    pub(crate) fn announce(&self) {
        if let Self::Ready(stream, Some(event)) = self
            && stream.context().is_managing_stream_synchronization()
            && let Err(error) = event.record(stream)
        {
            _ = self.home().synchronize(); // in the event's place; it fails only if no work can run there
            stream.context().record_err::<()>(Err(error));
        }
    }

    pub(crate) fn bind(&self) {
        bind_context(self.stream());
    }
}

fn refuse_capture(name: &str) -> Result<()> {
    refuse!(
        State,
        "{name}: a graph cannot keep a slice of cudarc's; before the capture, turn it into a covey::Buffer with \
         Buffer::try_from, and capture with covey::Graph"
    )
}

macro_rules! operands {
    (read: $($slice:ty),+) => {$(
        impl<T: Element> Input for $slice {
            type Element = T;

            fn region(&self) -> Region<'_> {
                let stream = DeviceSlice::stream(self);
                Borrowed::region::<T>(stream, self.len(), false, || self.device_ptr(stream))
            }
        }
    )+};
    (written: $($slice:ty),+) => {$(
        impl<T: Element> Output for $slice {
            fn region_mut(&mut self) -> Region<'_> {
                // SAFETY: the slice keeps its stream, which is on the heap, while it is borrowed.
                let stream = unsafe { &*Arc::as_ptr(DeviceSlice::stream(self)) };
                Borrowed::region::<T>(stream, self.len(), true, || self.device_ptr_mut(stream))
            }
        }
    )+};
}

operands!(read: CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);
operands!(written: CudaSlice<T>, CudaViewMut<'_, T>);

/// Memory that was a slice's. A slice would free it on its stream, where a capture may have begun by then.
struct Allocation {
    address: u64,
    stream: Arc<CudaStream>,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: this is one of Covey's threads, and the storage has seen that nothing uses the memory. In the relaxed
        // mode a free spoils no other thread's capture. A context that cannot do these has no memory left to free.
        unsafe {
            _ = result::ctx::set_current(self.stream.context().cu_ctx());
            let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
            _ = cudarc::driver::sys::cuThreadExchangeStreamCaptureMode(&mut mode);
            _ = result::free_sync(self.address);
        }
    }
}

/// Takes over a slice's memory, without a copy, so that graphs can co-own it. Its stream becomes the buffer's, and its
/// events are dropped. In a capture it is refused, and comes back.
///
/// ```
/// use covey::cudarc::driver::CudaContext;
///
/// # if covey::gpu_count().is_err() { return Ok(()) }
/// let stream = CudaContext::new(0)?.new_stream()?;
/// let weights = covey::Buffer::try_from(stream.clone_htod(&[1.0f32, 2.0])?)?;
/// assert_eq!(weights.to_vec()?, [1.0, 2.0]);
/// # Ok::<(), covey::Error>(())
/// ```
impl<T: Element> TryFrom<CudaSlice<T>> for Buffer<T> {
    type Error = Failed<CudaSlice<T>>;

    fn try_from(mut slice: CudaSlice<T>) -> Result<Self, Self::Error> {
        let (stream, len) = (slice.stream().clone(), slice.len());
        let known = lane_of(&stream).require_known("try_from");
        let idle = known.and_then(|()| if is_capturing(&stream) { refuse_capture("try_from") } else { Ok(()) });
        if let Err(error) = idle.and_then(|()| slice.region_mut().admit("try_from")) {
            return Err(Failed { error, buffers: slice });
        }
        let owner = Allocation { address: slice.leak(), stream: stream.clone() };
        // SAFETY: the memory is the owner's alone, and the stream waits for its earlier uses.
        Ok(unsafe { Self::from_raw(&stream, owner.address as *mut T, len, owner) })
    }
}
