//! CUDA streams.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fmt, mem, process, ptr, thread};

use covey_sys as sys;

use crate::error::{c_number, check, refuse};
use crate::guard::lock;
use crate::{Keep, Result, background, machine};

/// How soon to ask again of a stream that is capturing or reserved.
const NAP: Duration = Duration::from_millis(5);

/// Streams on which only the thread that reserved them may begin a capture.
static RESERVED: Mutex<Vec<Lane>> = Mutex::new(Vec::new());

struct Reservation<'l>(&'l [Lane]);

impl<'l> Reservation<'l> {
    fn new(lanes: &'l [Lane]) -> Option<Self> {
        let mut reserved = lock(&RESERVED);
        lanes.iter().all(|lane| !reserved.contains(lane)).then(|| {
            reserved.extend(lanes);
            Self(lanes)
        })
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        lock(&RESERVED).retain(|lane| !self.0.contains(lane));
    }
}

/// Runs `job` while none of the streams is capturing: now if it can, or else in the background. The job keeps them.
pub(crate) fn between_captures(lanes: Vec<Lane>, job: impl FnOnce() + Send + 'static) {
    fn attempt(lanes: Vec<Lane>, job: Box<dyn FnOnce() + Send>) {
        if let Some(_reservation) = Reservation::new(&lanes).filter(|_| !lanes.iter().any(|lane| lane.is_capturing())) {
            return job();
        }
        queue_after_nap(|| attempt(lanes, job));
    }
    attempt(lanes, Box::new(job));
}

/// Jobs that are queued together share one nap.
fn queue_after_nap(job: impl FnOnce() + Send + 'static) {
    let queued = Instant::now();
    background::queue(move || {
        thread::sleep(NAP.saturating_sub(queued.elapsed()));
        job();
    });
}

/// A stream and its GPU, as the core takes them. Whoever has one sees that the stream lives while it is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lane {
    pub(crate) device: c_int,
    pub(crate) raw: *mut c_void,
}

// SAFETY: any thread may use a CUDA stream.
unsafe impl Send for Lane {}
// SAFETY: likewise.
unsafe impl Sync for Lane {}

impl Lane {
    /// A stream of a context other than the primary one, where the core's kernels may not be loaded. It gets a device
    /// that the core refuses.
    pub(crate) const UNKNOWN: Self = Self { device: c_int::MIN, raw: ptr::null_mut() };

    #[inline]
    pub(crate) fn require_known(self, name: &str) -> Result<()> {
        if self.device == Self::UNKNOWN.device {
            refuse!(Argument, "{name}: the stream is not of its GPU's primary context; use CudaContext::new");
        }
        Ok(())
    }

    pub(crate) fn synchronize(self) -> Result<()> {
        // SAFETY: the stream lives.
        check(unsafe { sys::covey_stream_synchronize(self.device, self.raw) })
    }

    /// Whether anyone is capturing it. Asking leaves the capture intact.
    pub(crate) fn is_capturing(self) -> bool {
        // SAFETY: the stream lives. To follow itself is to do nothing, which only a capture refuses.
        unsafe { sys::covey_stream_order(self.device, self.raw, self.raw) == sys::COVEY_ERROR_STATE }
    }

    /// Begins a capture, once no job of [`between_captures`] is running.
    pub(crate) fn when_reserved<R>(self, begin: impl FnOnce() -> R) -> R {
        loop {
            if let Some(_reservation) = Reservation::new(&[self]) {
                return begin();
            }
            thread::sleep(NAP);
        }
    }

    /// Makes this stream wait for what the other holds now.
    #[inline]
    pub(crate) fn follow(self, earlier: Self) -> Result<()> {
        if self == earlier {
            return Ok(());
        }
        // SAFETY: both streams live.
        check(unsafe { sys::covey_stream_order(self.device, self.raw, earlier.raw) })
    }
}

/// A queue of work on one GPU. Clones are the same stream.
#[derive(Clone)]
pub struct Stream(Arc<Shared>);

struct Shared {
    lane: Lane,
    process: u32,
    /// What keeps another library's stream alive.
    owner: Option<Keep>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.owner.is_none() && self.process == process::id() {
            let lane = self.lane;
            // SAFETY: nothing else has it. The context may end with it, which waits for the GPU.
            background::queue(move || unsafe { sys::covey_stream_free(lane.device, { lane }.raw) });
        }
    }
}

impl Stream {
    /// A new stream on the GPU with this CUDA ordinal.
    pub fn new(device: usize) -> Result<Self> {
        machine::prepare();
        let mut lane = Lane { device: c_number("the device", device)?, raw: ptr::null_mut() };
        // SAFETY: the pointer is valid.
        check(unsafe { sys::covey_stream_create(lane.device, &mut lane.raw) })?;
        Ok(Self::of(lane, None))
    }

    /// Another library's stream. `owner` is dropped once Covey is done with it.
    ///
    /// # Safety
    /// `raw` is a `CUstream` of that GPU's primary context, other than a thread's own default one, and is valid until
    /// `owner` is dropped.
    pub unsafe fn from_raw(device: usize, raw: *mut c_void, owner: impl Send + Sync + 'static) -> Self {
        Self::of(Lane { device: device as c_int, raw }, Some(Arc::new(owner)))
    }

    pub(crate) fn of(lane: Lane, owner: Option<Keep>) -> Self {
        machine::prepare();
        background::note_gpu_use();
        Self(Arc::new(Shared { lane, process: process::id(), owner }))
    }

    /// The `CUstream`.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.lane.raw
    }

    /// Its GPU's CUDA ordinal.
    pub fn device(&self) -> usize {
        self.0.lane.device as usize
    }

    /// Waits until its work is done. A collective that failed there is reported by its communicator.
    pub fn synchronize(&self) -> Result<()> {
        self.0.lane.synchronize()
    }

    /// Makes this stream wait for what `earlier`, on the same GPU, holds now.
    pub fn wait_for(&self, earlier: &impl AsStream) -> Result<()> {
        self.0.lane.follow(earlier.lane())
    }

    /// Drops `value` in the background, once the work that the stream holds has ended. If that cannot be known, it is
    /// never dropped.
    pub(crate) fn drop_after_work(self, value: impl Send + 'static) {
        fn attempt(stream: Stream, job: Box<dyn FnOnce() + Send>) {
            let Lane { device, raw } = stream.0.lane;
            // SAFETY: the core calls back once if it succeeds, and the job keeps the stream alive.
            match unsafe {
                background::queue_when(job, |due, job| sys::covey_stream_notify(device, raw, Some(due), job))
            } {
                Ok(()) => {}
                Err((sys::COVEY_ERROR_STATE, job)) if stream.0.process == process::id() => {
                    queue_after_nap(|| attempt(stream, job));
                }
                Err((_, job)) => mem::forget(job),
            }
        }
        attempt(self.clone(), Box::new(move || drop((value, self))));
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        self.0.lane == other.0.lane
    }
}

impl Eq for Stream {}

impl fmt::Debug for Stream {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Stream").field("device", &self.device()).field("raw", &self.as_raw()).finish()
    }
}

/// A [`Stream`], or with the feature `cudarc`, an `Arc<CudaStream>`. Only this crate implements it.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a stream",
    note = "pass a `covey::Stream`, or with Covey's feature `cudarc`, an `Arc<CudaStream>` of `covey::cudarc`'s version"
)]
pub trait AsStream {
    /// The same stream, as Covey's.
    fn to_stream(&self) -> Stream;

    #[doc(hidden)]
    fn lane(&self) -> Lane;
}

impl AsStream for Stream {
    fn to_stream(&self) -> Stream {
        self.clone()
    }

    #[inline]
    fn lane(&self) -> Lane {
        self.0.lane
    }
}

impl<S: AsStream + ?Sized> AsStream for &S {
    fn to_stream(&self) -> Stream {
        (**self).to_stream()
    }

    #[inline]
    fn lane(&self) -> Lane {
        (**self).lane()
    }
}

/// Host memory, as a [`Place`].
#[derive(Clone, Copy, Debug)]
pub struct Host;

/// Where new memory goes: [`Host`], or a reference to a stream, for its GPU. An `Option` of a stream chooses at run
/// time.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a place for memory",
    note = "pass `covey::Host`, or for a GPU a reference to a stream, such as `&covey::Stream::new(device)?`"
)]
pub trait Place {
    /// The stream that orders the memory's use, if it is on a GPU.
    fn into_stream(self) -> Option<Stream>;
}

impl Place for Host {
    fn into_stream(self) -> Option<Stream> {
        None
    }
}

impl<S: AsStream + ?Sized> Place for &S {
    fn into_stream(self) -> Option<Stream> {
        Some(self.to_stream())
    }
}

impl<S: AsStream + ?Sized> Place for Option<&S> {
    fn into_stream(self) -> Option<Stream> {
        self.map(S::to_stream)
    }
}
