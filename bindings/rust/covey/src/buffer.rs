//! Memory that is not a Rust slice: on a GPU, or open to peers.

use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, Deref, RangeBounds};
use std::sync::Arc;

use covey_sys as sys;

use crate::error::{check, refuse};
use crate::operand::{Origin, Region};
use crate::passage::Passage;
use crate::storage::{Storage, allocate_with_patience};
use crate::{AsStream, Element, Input, Output, Place, Result, Stream, element, machine};

/// Elements in host or GPU memory that Covey can share with peers, and that a [`Graph`](crate::Graph) can co-own.
///
/// It is never a slice, since a GPU or a peer may be writing it: data goes in and out by copies. A GPU buffer has a
/// stream, on which calls and copies run by default. One that runs elsewhere waits for that stream and makes it wait,
/// so uses of a buffer never overlap. Dropping it does not block, and the memory is freed once its work is done.
///
/// ```
/// use covey::{Buffer, Host};
///
/// let mut buffer = Buffer::from_slice(Host, &[1, 2, 3, 4])?; // or on a GPU: `&covey::Stream::new(0)?`
/// buffer.slice_mut(2..)?.copy_from(&[7, 8])?;
/// assert_eq!(buffer.to_vec()?, [1, 2, 7, 8]);
/// # Ok::<(), covey::Error>(())
/// ```
pub struct Buffer<T> {
    pub(crate) storage: Arc<Storage>,
    pub(crate) address: *mut T,
    len: usize,
}

// SAFETY: the storage keeps the memory, and only the core touches it.
unsafe impl<T: Element> Send for Buffer<T> {}
// SAFETY: likewise.
unsafe impl<T: Element> Sync for Buffer<T> {}

struct Allocation(*mut c_void);

// SAFETY: any thread may free it.
unsafe impl Send for Allocation {}
// SAFETY: it has no methods.
unsafe impl Sync for Allocation {}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: it is the core's, and its storage has seen that nothing uses it.
        unsafe { sys::covey_memory_free(self.0) };
    }
}

/// The size of `len` elements.
pub(crate) fn byte_size<T: Element>(len: usize) -> Result<usize> {
    match len.checked_mul(size_of::<T>()) {
        Some(bytes) => Ok(bytes),
        None => refuse!(Argument, "{len} {} are too many for any memory; pass a smaller length", T::TYPE),
    }
}

impl<T: Element> Buffer<T> {
    /// Zeros. A GPU gives memory in steps of 2 MiB, so [split](Self::split_off) one buffer in place of many small ones.
    pub fn zeros(place: impl Place, len: usize) -> Result<Self> {
        machine::prepare();
        let (home, mut address) = (place.into_stream(), std::ptr::null_mut());
        home.as_ref().map_or(Ok(()), |home| home.lane().require_known("zeros"))?;
        let device = home.as_ref().map_or(sys::COVEY_DEVICE_HOST, |home| home.lane().device);
        let bytes = byte_size::<T>(len)?;
        // SAFETY: the pointer is valid.
        allocate_with_patience(|| check(unsafe { sys::covey_memory_allocate(device, bytes, &mut address) }))?;
        // SAFETY: the allocation has that size, and is aligned to a page.
        Ok(unsafe { Self::from_raw(home.as_ref(), address.cast(), len, Allocation(address)) })
    }

    /// A copy of `elements`.
    pub fn from_slice(place: impl Place, elements: &[T]) -> Result<Self> {
        let mut buffer = Self::zeros(place, elements.len())?;
        buffer.copy_from(elements)?;
        Ok(buffer)
    }

    /// Another library's memory. `owner` is dropped, on any thread, once Covey is done with it.
    ///
    /// # Safety
    /// `address` points to `len` aligned elements in that place, which can be read and written until `owner` is
    /// dropped. Until then there is no Rust reference to them while a call uses them, and on a GPU, other work on them
    /// is ordered on the place's stream.
    pub unsafe fn from_raw(place: impl Place, address: *mut T, len: usize, owner: impl Send + Sync + 'static) -> Self {
        machine::prepare();
        Self { storage: Storage::new(place.into_stream(), Arc::new(owner)), address, len }
    }

    /// Another way to memory that `storage` keeps.
    ///
    /// # Safety
    /// It does keep those elements.
    pub(crate) unsafe fn within(storage: &Arc<Storage>, address: *mut T, len: usize) -> Self {
        Self { storage: storage.clone(), address, len }
    }

    /// How many elements it has.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The stream that orders its use, or `None` in host memory.
    pub fn stream(&self) -> Option<&Stream> {
        self.storage.home.as_ref()
    }

    /// Its CUDA ordinal, or `None` in host memory.
    pub fn device(&self) -> Option<usize> {
        self.stream().map(Stream::device)
    }

    /// The address of its first element, on the host or the GPU.
    pub fn as_ptr(&self) -> *mut T {
        self.address
    }

    fn part(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len,
        };
        if start > end || end > self.len {
            refuse!(Argument, "the range is {start}..{end}; pass one within the buffer's 0..{}", self.len);
        }
        // SAFETY: the range is within this buffer's.
        Ok(unsafe { Self::within(&self.storage, self.address.wrapping_add(start), end - start) })
    }

    /// A range of its elements, to read.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T>> {
        Ok(View(self.part(range)?, PhantomData))
    }

    /// A range of its elements, to write.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
        Ok(ViewMut(self.part(range)?, PhantomData))
    }

    /// The elements before `index` and the rest, to write at the same time.
    pub fn split_at_mut(&mut self, index: usize) -> Result<(ViewMut<'_, T>, ViewMut<'_, T>)> {
        Ok((ViewMut(self.part(..index)?, PhantomData), ViewMut(self.part(index..)?, PhantomData)))
    }

    /// Takes the elements from `index` on into a buffer of their own, without a copy.
    pub fn split_off(&mut self, index: usize) -> Result<Self> {
        let tail = self.part(index..)?;
        self.len = index;
        Ok(tail)
    }

    /// Copies all of `source`, which has the same length, into this buffer.
    ///
    /// On a GPU the copy is ordered on the stream, after the calls and replays before it. A source in host memory can
    /// be reused as soon as this returns. A copy within GPU memory does not block, and can be captured.
    pub fn copy_from(&mut self, source: &(impl Input<Element = T> + ?Sized)) -> Result<()> {
        copy("copy_from", self.region_mut(), source.region())
    }

    /// Copies this buffer into `target`, which has the same length. For a target in host memory it waits for the stream.
    pub fn copy_to(&self, target: &mut (impl Output<Element = T> + ?Sized)) -> Result<()> {
        copy("copy_to", target.region_mut(), self.region())
    }

    /// A copy of its elements, after the work on its stream.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut elements = element::zeros(self.len)?;
        copy("to_vec", elements.region_mut(), self.region())?;
        Ok(elements)
    }
}

fn copy(name: &str, target: Region<'_>, source: Region<'_>) -> Result<()> {
    if target.count != source.count {
        let (from, to) = (source.count, target.count);
        refuse!(Argument, "{name}: the source has {from} elements and the target {to}; slice the longer one");
    }
    if target.access().conflicts_with(&source.access()) {
        refuse!(Argument, "{name}: the source and the target overlap; copy through another buffer");
    }
    let regions = [&target, &source].into_iter();
    let passage = Passage::open(name, regions.clone(), None, false)?;
    let mut options = sys::COVEY_OPTIONS_INIT;
    passage.describe(&mut options);
    if regions.clone().any(|region| region.home().is_none()) {
        options.flags |= sys::COVEY_CALL_NO_CAPTURE;
    }
    let device = passage.lane().map_or(sys::COVEY_DEVICE_HOST, |lane| lane.device);
    // SAFETY: both have that size, the core is done with host memory on return, and the passage guards the GPU's.
    let outcome =
        check(unsafe { sys::covey_memory_copy(device, target.address, source.address, target.bytes(), &options) });
    passage.close(regions);
    outcome
}

/// Takes over a vector's memory, for a window or a registration. Only ranks of this process can share it.
impl<T: Element> From<Vec<T>> for Buffer<T> {
    fn from(mut elements: Vec<T>) -> Self {
        // SAFETY: moving a vector does not move its elements, and nothing else can reach them.
        unsafe { Self::from_raw(crate::Host, elements.as_mut_ptr(), elements.len(), elements) }
    }
}

impl<T: Element> fmt::Debug for Buffer<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Buffer");
        fields.field("type", &T::TYPE).field("len", &self.len).field("device", &self.device()).finish()
    }
}

impl<T: Element> Input for Buffer<T> {
    type Element = T;

    #[inline]
    fn region(&self) -> Region<'_> {
        Region::new(self.address, self.len, false, Origin::Storage(&self.storage))
    }
}

impl<T: Element> Output for Buffer<T> {
    #[inline]
    fn region_mut(&mut self) -> Region<'_> {
        Region::new(self.address, self.len, true, Origin::Storage(&self.storage))
    }
}

/// A borrowed range of a [`Buffer`].
pub struct View<'a, T>(Buffer<T>, PhantomData<&'a ()>);

/// A mutably borrowed range of a [`Buffer`].
pub struct ViewMut<'a, T>(Buffer<T>, PhantomData<&'a mut ()>);

macro_rules! views {
    ($($view:ident),+) => {$(
        impl<T> Deref for $view<'_, T> {
            type Target = Buffer<T>;

            fn deref(&self) -> &Buffer<T> {
                &self.0
            }
        }

        impl<T: Element> Input for $view<'_, T> {
            type Element = T;

            #[inline]
            fn region(&self) -> Region<'_> {
                self.0.region()
            }
        }

        impl<T: Element> fmt::Debug for $view<'_, T> {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }
    )+};
}

views!(View, ViewMut);

// It gives no `&mut Buffer`, from which a buffer that outlives the borrow could be taken.
impl<T: Element> ViewMut<'_, T> {
    /// As [`Buffer::slice_mut`].
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
        self.0.slice_mut(range)
    }

    /// As [`Buffer::split_at_mut`].
    pub fn split_at_mut(&mut self, index: usize) -> Result<(ViewMut<'_, T>, ViewMut<'_, T>)> {
        self.0.split_at_mut(index)
    }

    /// As [`Buffer::copy_from`].
    pub fn copy_from(&mut self, source: &(impl Input<Element = T> + ?Sized)) -> Result<()> {
        self.0.copy_from(source)
    }
}

impl<T: Element> Output for ViewMut<'_, T> {
    #[inline]
    fn region_mut(&mut self) -> Region<'_> {
        self.0.region_mut()
    }
}
