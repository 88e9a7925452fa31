//! A `Box` that can move while its contents are borrowed.

use std::mem::ManuallyDrop;
use std::ptr::NonNull;

pub(crate) struct Anchored<D: ?Sized>(NonNull<D>);

impl<D: ?Sized> Anchored<D> {
    pub(crate) fn new(contents: Box<D>) -> Self {
        Self(NonNull::from(Box::leak(contents)))
    }

    pub(crate) fn as_ptr(&self) -> *mut D {
        self.0.as_ptr()
    }

    pub(crate) fn into_box(self) -> Box<D> {
        // SAFETY: it came from a box, and the destructor does not run.
        unsafe { Box::from_raw(ManuallyDrop::new(self).as_ptr()) }
    }
}

impl<D: ?Sized> Drop for Anchored<D> {
    fn drop(&mut self) {
        // SAFETY: it came from a box.
        drop(unsafe { Box::from_raw(self.as_ptr()) });
    }
}
