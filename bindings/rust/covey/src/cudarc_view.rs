//! Buffers, as cudarc's kernels, copies and libraries take them. They have no events, so a capture can use them.

use std::sync::Arc;

use cudarc::driver::sys::CUresult;
use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, DriverError, LaunchArgs, PushKernelArg, SyncOnDrop,
};

use crate::cudarc_operand::{is_capturing, lane_of};
use crate::error::refuse;
use crate::operand::Region;
use crate::storage::Access;
use crate::{AsStream, Buffer, Element, Input, Output, Result, View, ViewMut, graph};

/// A [`Buffer`] as a source of cudarc's copies, cuBLAS and the like. See [`Buffer::as_cudarc`].
#[derive(Debug)]
pub struct CudarcView<'a, T: Element>(&'a Buffer<T>, &'a Arc<CudaStream>);

/// A [`Buffer`] as their source or target. See [`Buffer::as_cudarc_mut`].
#[derive(Debug)]
pub struct CudarcViewMut<'a, T: Element>(&'a Buffer<T>, &'a Arc<CudaStream>);

fn admit(name: &str, region: &Region<'_>, stream: &CudaStream) -> Result<()> {
    let lane = lane_of(stream);
    lane.require_known(name)?;
    let Some(home) = region.home().filter(|home| home.device == lane.device) else {
        refuse!(Argument, "{name}: the buffer is not on the stream's GPU, {}; make it on that stream", lane.device);
    };
    if home != lane && home.is_capturing() && !is_capturing(stream) {
        refuse!(State, "{name}: the buffer's stream is capturing, so no other can wait for it; use the captured one");
    }
    region.admit(name)
}

impl<T: Element> Buffer<T> {
    /// This buffer as a `DevicePtr`, for work of cudarc's on `stream`.
    ///
    /// On the buffer's own stream that work does not block, and in [`Graph::capture`](crate::Graph::capture) the graph
    /// becomes an owner of the buffer. On another stream, this thread waits for the work.
    ///
    /// A kernel needs no view: `arg` takes a buffer as it takes a slice. Its `launch` is then sound only if the buffer is
    /// on the GPU, and the stream is the buffer's or the one that `Graph::capture` is recording.
    ///
    /// ```
    /// use covey::cudarc::driver::CudaContext;
    /// use covey::{Buffer, Graph};
    ///
    /// # if covey::gpu_count().is_err() { return Ok(()) }
    /// let stream = CudaContext::new(0)?.new_stream()?;
    /// let (source, mut target) = (Buffer::from_slice(&stream, &[1, 2])?, Buffer::zeros(&stream, 2)?);
    /// let graph = Graph::capture(&stream, || {
    ///     Ok(stream.memcpy_dtod(&source.as_cudarc(&stream)?, &mut target.as_cudarc_mut(&stream)?)?)
    /// })?;
    /// drop(source);
    /// graph.launch()?;
    /// assert_eq!(target.to_vec()?, [1, 2]);
    /// # Ok::<(), covey::Error>(())
    /// ```
    pub fn as_cudarc<'a>(&'a self, stream: &'a Arc<CudaStream>) -> Result<CudarcView<'a, T>> {
        admit("as_cudarc", &self.region(), stream).map(|()| CudarcView(self, stream))
    }

    /// As [`as_cudarc`](Self::as_cudarc), and a `DevicePtrMut` too.
    pub fn as_cudarc_mut<'a>(&'a mut self, stream: &'a Arc<CudaStream>) -> Result<CudarcViewMut<'a, T>> {
        admit("as_cudarc_mut", &self.region_mut(), stream).map(|()| CudarcViewMut(self, stream))
    }

    /// Gives it to the graph that this thread is capturing, if there is one, and says so.
    fn offer_to_graph(&self, writes: bool) -> bool {
        let is_taken = graph::capturing().is_some_and(|lane| self.device() == Some(lane.device as usize));
        if is_taken {
            graph::hold_memory(&self.storage, Access { writes, ..self.region().access() });
        }
        is_taken
    }

    /// cudarc may name any stream here, and has no way to be refused.
    fn lend<'a>(&self, stream: &'a CudaStream, writes: bool) -> (u64, SyncOnDrop<'a>) {
        let (lane, home) = (lane_of(stream), self.stream().map(AsStream::lane));
        let is_captured = graph::capturing() == Some(lane) || is_capturing(stream);
        let is_ordered = if is_captured { self.offer_to_graph(writes) } else { home == Some(lane) };
        if is_ordered {
            return (self.address as u64, SyncOnDrop::Sync(None));
        }
        if home.is_some_and(|home| lane.follow(home).or_else(|_| home.synchronize()).is_err()) {
            // The home has begun a capture, or can run nothing any more. cudarc's next call reports this.
            stream.context().record_err::<()>(Err(DriverError(CUresult::CUDA_ERROR_STREAM_CAPTURE_ISOLATION)));
        }
        // In a capture that would not keep the buffer, this wait fails the capture.
        (self.address as u64, SyncOnDrop::sync_stream(stream))
    }

    fn push_to<'a>(&'a self, arguments: &mut LaunchArgs<'a>, writes: bool) {
        self.offer_to_graph(writes);
        // SAFETY: a pointer has the layout of a `u64`, since the crate builds only for 64-bit machines.
        arguments.arg(unsafe { &*(&raw const self.address).cast::<u64>() });
    }
}

impl<T: Element> ViewMut<'_, T> {
    /// As [`Buffer::as_cudarc_mut`].
    pub fn as_cudarc_mut<'a>(&'a mut self, stream: &'a Arc<CudaStream>) -> Result<CudarcViewMut<'a, T>> {
        admit("as_cudarc_mut", &self.region_mut(), stream).map(|()| CudarcViewMut(self, stream))
    }
}

macro_rules! sources {
    ($($view:ident),+) => {$(
        impl<T: Element> DeviceSlice<T> for $view<'_, T> {
            fn len(&self) -> usize {
                self.0.len()
            }

            fn stream(&self) -> &Arc<CudaStream> {
                self.1
            }
        }

        impl<T: Element> DevicePtr<T> for $view<'_, T> {
            fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
                self.0.lend(stream, false)
            }
        }
    )+};
}

sources!(CudarcView, CudarcViewMut);

impl<T: Element> DevicePtrMut<T> for CudarcViewMut<'_, T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        self.0.lend(stream, true)
    }
}

macro_rules! kernel_arguments {
    ($($argument:ty => $writes:literal),+) => {$(
        // SAFETY: it pushes one device pointer, which stays in place while the buffer is borrowed.
        unsafe impl<'a, 'b: 'a, T: Element> PushKernelArg<$argument> for LaunchArgs<'a> {
            fn arg(&mut self, buffer: $argument) -> &mut Self {
                Buffer::push_to(buffer, self, $writes);
                self
            }
        }
    )+};
}

kernel_arguments! {
    &'b Buffer<T> => false, &'b View<'_, T> => false, &'b mut Buffer<T> => true, &'b mut ViewMut<'_, T> => true
}
