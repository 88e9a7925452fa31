//! What calls read and write.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr;
use std::sync::Arc;

use crate::storage::{Access, Storage};
use crate::stream::Lane;
use crate::{AsStream, Element, Result};

/// Memory that a call reads: a slice, an array, a `Vec`, a `Box<[T]>`, an `Arc<[T]>`, one number, a
/// [`Buffer`](crate::Buffer) or a view of one, and with the feature `cudarc`, its slices and views. Only this crate
/// implements it.
#[diagnostic::on_unimplemented(
    message = "Covey cannot read elements from `{Self}`",
    note = "pass numbers in a slice, a `Vec` or a `covey::Buffer`; for `bool`, use `covey::Bool`",
    note = "a request owns its buffers: after `start()`, pass the `Vec` itself, and `wait` or `.await` gives it back"
)]
pub trait Input {
    /// What it holds.
    type Element: Element;

    #[doc(hidden)]
    fn region(&self) -> Region<'_>;
}

/// Memory that a call writes: any [`Input`] that is not shared.
#[diagnostic::on_unimplemented(
    message = "Covey cannot write elements into `{Self}`",
    note = "pass numbers in a mutable slice, a `Vec` or a `covey::Buffer`; for `bool`, use `covey::Bool`",
    note = "a request owns its buffers: after `start()`, pass the `Vec` itself, and `wait` or `.await` gives it back"
)]
pub trait Output: Input {
    #[doc(hidden)]
    fn region_mut(&mut self) -> Region<'_>;
}

/// An operand's memory, which is valid for `'a`. Users cannot name this type, which seals the two traits.
#[allow(missing_debug_implementations)]
pub struct Region<'a> {
    pub(crate) address: *mut c_void,
    pub(crate) count: usize,
    pub(crate) element_bytes: usize,
    pub(crate) writes: bool,
    pub(crate) origin: Origin<'a>,
}

pub(crate) enum Origin<'a> {
    Slice(PhantomData<&'a ()>),
    Storage(&'a Arc<Storage>),
    #[cfg(feature = "cudarc")]
    Cudarc(crate::cudarc_operand::Borrowed<'a>),
}

/// Stands for a buffer that this rank does not use.
impl Default for Region<'_> {
    #[inline]
    fn default() -> Self {
        Self::new(ptr::null_mut::<u8>(), 0, false, Origin::Slice(PhantomData))
    }
}

impl<'a> Region<'a> {
    #[inline]
    pub(crate) fn new<T>(address: *mut T, count: usize, writes: bool, origin: Origin<'a>) -> Self {
        Self { address: address.cast(), count, element_bytes: size_of::<T>(), writes, origin }
    }

    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.count * self.element_bytes
    }

    pub(crate) fn access(&self) -> Access {
        Access { bytes: self.address.addr()..self.address.addr() + self.bytes(), writes: self.writes }
    }

    /// The stream that orders its use, if it is on a GPU.
    #[inline(always)]
    pub(crate) fn home(&self) -> Option<Lane> {
        match &self.origin {
            Origin::Slice(_) => None,
            Origin::Storage(storage) => storage.home.as_ref().map(AsStream::lane),
            #[cfg(feature = "cudarc")]
            Origin::Cudarc(borrowed) => Some(borrowed.home()),
        }
    }

    #[inline]
    pub(crate) fn storage(&self) -> Option<&'a Arc<Storage>> {
        if let Origin::Storage(storage) = self.origin { Some(storage) } else { None }
    }

    /// Refuses memory that cannot be used now, such as what an unfinished request is using.
    #[inline(always)]
    pub(crate) fn admit(&self, name: &str) -> Result<()> {
        match &self.origin {
            Origin::Slice(_) => Ok(()),
            Origin::Storage(storage) => storage.admit(name, || self.access()),
            #[cfg(feature = "cudarc")]
            Origin::Cudarc(borrowed) => borrowed.admit(name),
        }
    }

    /// Tells its owner of the work, once its home waits for that.
    #[inline(always)]
    pub(crate) fn announce(&self) {
        #[cfg(feature = "cudarc")]
        if let Origin::Cudarc(borrowed) = &self.origin {
            borrowed.announce();
        }
    }

    /// Lets this thread, which may have no CUDA context, use its home and drop its owner.
    pub(crate) fn adopt_thread(&self) {
        #[cfg(feature = "cudarc")]
        if let Origin::Cudarc(borrowed) = &self.origin {
            borrowed.bind();
        }
    }
}

impl<T: Element> Input for [T] {
    type Element = T;

    #[inline]
    fn region(&self) -> Region<'_> {
        Region::new(self.as_ptr().cast_mut(), self.len(), false, Origin::Slice(PhantomData))
    }
}

impl<T: Element> Output for [T] {
    #[inline]
    fn region_mut(&mut self) -> Region<'_> {
        Region::new(self.as_mut_ptr(), self.len(), true, Origin::Slice(PhantomData))
    }
}

#[diagnostic::do_not_recommend]
impl<T: Element> Input for T {
    type Element = T;

    #[inline]
    fn region(&self) -> Region<'_> {
        std::slice::from_ref(self).region()
    }
}

#[diagnostic::do_not_recommend]
impl<T: Element> Output for T {
    #[inline]
    fn region_mut(&mut self) -> Region<'_> {
        std::slice::from_mut(self).region_mut()
    }
}

macro_rules! like_slices {
    (read: $([$($generics:tt)*] $holder:ty),+) => {$(
        impl<T: Element, $($generics)*> Input for $holder {
            type Element = T;

            #[inline]
            fn region(&self) -> Region<'_> {
                self[..].region()
            }
        }
    )+};
    (written: $([$($generics:tt)*] $holder:ty),+) => {$(
        like_slices!(read: [$($generics)*] $holder);

        impl<T: Element, $($generics)*> Output for $holder {
            #[inline]
            fn region_mut(&mut self) -> Region<'_> {
                self[..].region_mut()
            }
        }
    )+};
}

like_slices!(read: [] &[T], [] Arc<[T]>, [] Arc<Vec<T>>);
like_slices!(written: [] &mut [T], [] Vec<T>, [] Box<[T]>, [const N: usize] [T; N]);
