//! Values for the caller's own code, a kernel or a custom op, as the core takes them.

use std::ptr;

use covey_sys as sys;

use crate::operand::Region;
use crate::{Element, Type};

/// A null pointer to anything.
pub(crate) const NULL: sys::covey_argument =
    sys::covey_argument { kind: sys::COVEY_ARGUMENT_ARRAY, type_: sys::COVEY_TYPE_NONE, value: ptr::null(), bytes: 0 };

#[inline]
pub(crate) fn number<T: Element>(value: *const T) -> sys::covey_argument {
    sys::covey_argument { kind: sys::COVEY_ARGUMENT_SCALAR, type_: T::TYPE.raw(), value: value.cast(), ..NULL }
}

/// An empty array is null, since its address may be of no kind of memory.
#[inline]
pub(crate) fn array(element: Type, region: &Region<'_>) -> sys::covey_argument {
    let value = if region.count == 0 { ptr::null() } else { region.address.cast_const() };
    sys::covey_argument { type_: element.raw(), value, bytes: region.bytes(), ..NULL }
}

/// Expands a macro for tuples of up to 16. For each field it gets two names of types and the index.
macro_rules! for_tuples {
    ($expand:ident) => {
        $crate::argument::for_tuples! {
            $expand [] P0 A0 0 P1 A1 1 P2 A2 2 P3 A3 3 P4 A4 4 P5 A5 5 P6 A6 6 P7 A7 7
            P8 A8 8 P9 A9 9 P10 A10 10 P11 A11 11 P12 A12 12 P13 A13 13 P14 A14 14 P15 A15 15
        }
    };
    ($expand:ident [$($fields:tt)*]) => {
        $expand! { $($fields)* }
    };
    ($expand:ident [$($fields:tt)*] $first:ident $second:ident $index:tt $($rest:tt)*) => {
        $expand! { $($fields)* }
        $crate::argument::for_tuples! { $expand [$($fields)* $first $second $index] $($rest)* }
    };
}
pub(crate) use for_tuples;
