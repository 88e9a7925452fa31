//! Private copies of elements. The memory that the core hands to an op may be unaligned, and a peer may be writing it,
//! so closures never see it.

use std::arch::asm;
use std::mem::MaybeUninit;
use std::ptr;

use crate::Element;

/// The most elements in a block. Those of an op and all its parameters stay in the first-level cache.
pub(super) const BLOCK: usize = 256;

/// Room for a block of elements.
#[allow(missing_debug_implementations)]
pub struct Block<T>([MaybeUninit<T>; BLOCK]);

impl<T: Element> Block<T> {
    #[inline]
    pub(super) fn new() -> Self {
        Self([const { MaybeUninit::uninit() }; BLOCK])
    }

    /// # Safety
    /// `count` is at most `BLOCK`, and that many elements of `array` can be read from `first` on.
    #[inline]
    pub(super) unsafe fn load(&mut self, array: *const T, first: usize, count: usize) {
        let room = self.0.as_mut_ptr().cast::<u8>();
        // SAFETY: as the caller promises. The assembly does nothing, but may have changed the copy for all that the
        // compiler knows. So it cannot read the array in the copy's place, and see one element with two values.
        unsafe {
            ptr::copy_nonoverlapping(array.add(first).cast(), room, count * size_of::<T>());
            asm!("/* {} */", in(reg) room, options(nostack, preserves_flags));
        }
    }

    /// # Safety
    /// The first `count` elements are set, and that many of `array` can be written from `first` on.
    #[inline]
    pub(super) unsafe fn store(&self, array: *mut T, first: usize, count: usize) {
        // SAFETY: as the caller promises.
        unsafe {
            ptr::copy_nonoverlapping(self.0.as_ptr().cast::<u8>(), array.add(first).cast(), count * size_of::<T>())
        }
    }

    /// # Safety
    /// That element is set.
    #[inline(always)]
    pub(super) unsafe fn get(&mut self, offset: usize) -> &mut T {
        // SAFETY: as the caller promises, and any bits are a valid element.
        unsafe { self.0.get_unchecked_mut(offset).assume_init_mut() }
    }

    #[inline(always)]
    pub(super) fn set(&mut self, offset: usize, element: T) {
        self.0[offset].write(element);
    }
}

/// The start and the length of each block of `count` elements.
#[inline]
pub(super) fn blocks(count: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..count).step_by(BLOCK).map(move |start| (start, BLOCK.min(count - start)))
}
