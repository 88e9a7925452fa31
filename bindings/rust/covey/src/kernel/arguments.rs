//! What a kernel can be given.

use std::ptr;
use std::sync::Arc;

use covey_sys as sys;

use crate::handle::Handle;
use crate::operand::Region;
use crate::window::Retained;
use crate::{Bool, Communicator, Element, Flow, Input, Output, Result, Window, argument};

/// A value for a parameter of a [`Kernel`](crate::Kernel), against which the launch checks it. Only this crate
/// implements it.
///
/// | Parameter | Argument |
/// |---|---|
/// | A number or `bool` | A number or `bool` that it can hold. A float never becomes an integer |
/// | `const T *`, `T *` | `&x` or `&mut x` of any [`Input`] or [`Output`] on the GPU, [`Null`], or a raw pointer |
/// | `T *`, to this rank's part | `&Window<T>` |
/// | A struct | [`ByValue`] |
/// | `covey_device_comm *`, `covey_device_launch` | `&Communicator` |
/// | `covey_device_window *` | `&Window<T>` |
/// | `covey_device_flow *` | `&Flow` |
///
/// An `Option` of an argument is that argument or null. PTX and IR do not name their parameters' types, so there a
/// number must be of the right kind, and a window is always its handle.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be an argument of a kernel",
    note = "pass buffers, communicators, windows and flows by reference, and a struct in `covey::ByValue`"
)]
pub trait KernelArgument {
    #[doc(hidden)]
    fn describe(&mut self) -> Described<'_>;
}

/// A tuple of up to 16 [`KernelArgument`]s, or for any number of them, an array of `&mut dyn KernelArgument`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be the arguments of a kernel",
    note = "pass a tuple, such as `(&mut x,)` for one argument"
)]
pub trait KernelArguments {
    #[doc(hidden)]
    fn pass(&mut self, launch: impl FnOnce(&[Described<'_>], &[sys::covey_argument]) -> Result<()>) -> Result<()>;
}

/// An argument, and what a launch must claim, order and hold for it. Users cannot name this type, which seals the two
/// traits.
#[allow(missing_debug_implementations)]
pub struct Described<'a> {
    raw: sys::covey_argument,
    pub(super) region: Region<'a>,
    pub(super) comm: Option<&'a Arc<Handle>>,
    pub(super) window: Option<&'a Arc<Retained>>,
}

impl<'a> Described<'a> {
    #[inline]
    fn plain(raw: sys::covey_argument) -> Self {
        Self { raw, region: Region::default(), comm: None, window: None }
    }

    #[inline]
    fn array<T: Element>(region: Region<'a>) -> Self {
        Self { raw: argument::array(T::TYPE, &region), region, comm: None, window: None }
    }

    #[inline]
    fn object<T>(kind: sys::covey_argument_kind, object: *mut T, comm: &'a Arc<Handle>, region: Region<'a>) -> Self {
        let raw = sys::covey_argument { kind, value: object.cast_const().cast(), ..argument::NULL };
        Self { raw, region, comm: Some(comm), window: None }
    }
}

macro_rules! numbers {
    ($($number:ty),+) => {$(
        impl KernelArgument for $number {
            #[inline]
            fn describe(&mut self) -> Described<'_> {
                Described::plain(argument::number::<Self>(self))
            }
        }
    )+};
}

numbers!(Bool, i8, u8, i16, u16, i32, u32, i64, u64, isize, usize, half::f16, half::bf16, f32, f64);
#[cfg(feature = "float8")]
numbers!(float8::F8E4M3, float8::F8E5M2);
#[cfg(feature = "num-complex")]
numbers!(num_complex::Complex<f32>, num_complex::Complex<f64>);

impl KernelArgument for bool {
    #[inline]
    fn describe(&mut self) -> Described<'_> {
        Described::plain(argument::number::<Bool>(ptr::from_ref(self).cast()))
    }
}

/// A null pointer, as a [`KernelArgument`].
#[derive(Clone, Copy, Debug)]
pub struct Null;

impl KernelArgument for Null {
    #[inline]
    fn describe(&mut self) -> Described<'_> {
        Described::plain(argument::NULL)
    }
}

impl<A: KernelArgument> KernelArgument for Option<A> {
    #[inline]
    fn describe(&mut self) -> Described<'_> {
        self.as_mut().map_or_else(|| Described::plain(argument::NULL), A::describe)
    }
}

/// A `#[repr(C)]` struct, as a [`KernelArgument`]. Its bytes are passed as they are, and only its size is checked.
#[derive(Clone, Copy, Debug)]
pub struct ByValue<T>(pub T);

impl<T: Copy> KernelArgument for ByValue<T> {
    #[inline]
    fn describe(&mut self) -> Described<'_> {
        let (kind, value, bytes) = (sys::COVEY_ARGUMENT_BYTES, (&raw const self.0).cast(), size_of::<T>());
        Described::plain(sys::covey_argument { kind, value, bytes, ..argument::NULL })
    }
}

macro_rules! pointers {
    ($($pointer:ty),+) => {$(
        /// Nothing orders its memory with the launch, or keeps it for a graph.
        impl<T> KernelArgument for $pointer {
            #[inline]
            fn describe(&mut self) -> Described<'_> {
                Described::plain(sys::covey_argument { value: self.cast::<std::ffi::c_void>(), ..argument::NULL })
            }
        }
    )+};
}

pointers!(*const T, *mut T);

impl<S: Input + ?Sized> KernelArgument for &S {
    #[inline]
    fn describe(&mut self) -> Described<'_> {
        Described::array::<S::Element>(S::region(self))
    }
}

impl<S: Output + ?Sized> KernelArgument for &mut S {
    #[inline]
    fn describe(&mut self) -> Described<'_> {
        Described::array::<S::Element>(S::region_mut(self))
    }
}

impl KernelArgument for &Communicator {
    #[inline]
    fn describe(&mut self) -> Described<'_> {
        Described::object(sys::COVEY_ARGUMENT_COMM, self.as_raw(), self.handle(), Region::default())
    }
}

impl<T: Element> KernelArgument for &Window<T> {
    #[inline]
    fn describe(&mut self) -> Described<'_> {
        let rank = self.handle.rank;
        let own_part = self.region(rank, 0, self.parts[rank].len, true);
        let mut described = Described::object(sys::COVEY_ARGUMENT_WINDOW, self.as_raw(), &self.handle, own_part);
        (described.raw.type_, described.window) = (T::TYPE.raw(), Some(&self.retained));
        described
    }
}

impl KernelArgument for &Flow {
    #[inline]
    fn describe(&mut self) -> Described<'_> {
        Described::object(sys::COVEY_ARGUMENT_FLOW, self.as_raw(), &self.handle, self.region())
    }
}

#[inline]
fn pass_all<const N: usize>(
    described: [Described<'_>; N],
    launch: impl FnOnce(&[Described<'_>], &[sys::covey_argument]) -> Result<()>,
) -> Result<()> {
    launch(&described, &described.each_ref().map(|argument| argument.raw))
}

impl<const N: usize> KernelArguments for [&mut dyn KernelArgument; N] {
    #[inline]
    fn pass(&mut self, launch: impl FnOnce(&[Described<'_>], &[sys::covey_argument]) -> Result<()>) -> Result<()> {
        pass_all(self.each_mut().map(|argument| argument.describe()), launch)
    }
}

macro_rules! tuple {
    ($($_parameter:ident $argument:ident $index:tt)*) => {
        impl<$($argument: KernelArgument),*> KernelArguments for ($($argument,)*) {
            #[inline]
            fn pass(
                &mut self,
                launch: impl FnOnce(&[Described<'_>], &[sys::covey_argument]) -> Result<()>,
            ) -> Result<()> {
                pass_all([$(self.$index.describe()),*], launch)
            }
        }
    };
}

argument::for_tuples!(tuple);
