//! How reductions combine elements.

use std::ffi::c_void;
use std::ptr;

use covey_sys as sys;

use crate::error::refuse;
use crate::operand::Region;
use crate::{Element, Input, Keep, Result, Type};

/// A built-in op. Results have the same bits whatever the length, the algorithm or the kind of memory: elements are
/// combined in rank order, narrow floats in `f32`, and integers wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(i32)]
pub enum Op {
    /// For all types; "or" on [`Bool`](crate::Bool).
    Sum = sys::COVEY_SUM,
    /// For all but complex numbers; "and" on `Bool`.
    Product = sys::COVEY_PRODUCT,
    /// For all but complex numbers. NaN wins, and -0 is below +0.
    Min = sys::COVEY_MIN,
    /// As `Min`.
    Max = sys::COVEY_MAX,
    /// The sum over the number of ranks, for all but `Bool`. Integers round toward zero.
    Avg = sys::COVEY_AVG,
    /// For integers and `Bool`.
    And = sys::COVEY_AND,
    /// As `And`.
    Or = sys::COVEY_OR,
    /// As `And`.
    Xor = sys::COVEY_XOR,
}

/// The sum of each rank's input times that rank's number.
#[derive(Clone, Copy, Debug)]
pub struct PremulSum<T>(pub T);

/// As [`PremulSum`], with the number in a buffer of one element. On a GPU it is read when the call runs.
#[derive(Debug)]
pub struct PremulSumBy<'a, S: ?Sized>(pub &'a S);

/// What can reduce elements `I` into elements `O`: an [`Op`], a [`PremulSum`], a reference to a
/// [`CustomOp`](crate::CustomOp), or one [`with`](crate::CustomOp::with) its arguments. It uses memory that is borrowed
/// for `'a`. Only this crate implements it.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot reduce elements of `{I}` into elements of `{O}`",
    note = "pass a `covey::Op`, such as `Op::Sum`",
    note = "input and output hold one type, unless a custom op converts",
    note = "pass a custom op as `&op`, or with parameters as `op.with(..)`"
)]
pub trait Reduction<'a, I: Element, O: Element = I> {
    #[doc(hidden)]
    fn apply(self, call: impl FnOnce(Operator<'_, 'a>) -> Result<()>) -> Result<()>;
}

/// A reduction as the core takes it. Users cannot name this type, which seals the trait.
#[allow(missing_debug_implementations)]
pub struct Operator<'o, 'a> {
    pub(crate) code: sys::covey_op,
    /// The call's type.
    pub(crate) element: Type,
    pub(crate) scalar: *const c_void,
    pub(crate) arguments: &'o [sys::covey_argument],
    /// Memory that it reads or writes while the call runs.
    pub(crate) regions: &'o mut [Region<'a>],
    /// The length that each of those must have. Any past the end of this may have any.
    pub(crate) extents: &'o [Extent],
    /// What a graph must keep for it.
    pub(crate) keep: Option<&'o Keep>,
}

/// How long an array of an op must be.
#[derive(Clone, Copy)]
pub(crate) enum Extent {
    Any,
    Input,
    Output,
}

impl Operator<'_, '_> {
    #[inline]
    pub(crate) fn new(code: sys::covey_op, element: Type) -> Self {
        Self { code, element, scalar: ptr::null(), arguments: &[], regions: &mut [], extents: &[], keep: None }
    }

    #[inline]
    pub(crate) fn describe(&self, options: &mut sys::covey_options) {
        options.scalar = self.scalar;
        options.arguments = self.arguments.as_ptr();
        options.argument_count = self.arguments.len();
    }

    /// For a call that only moves data, and so ignores the op.
    #[inline]
    pub(crate) fn none(element: Type) -> Self {
        Self::new(sys::COVEY_SUM, element)
    }

    /// Checks the lengths of its arrays against those of this rank's input and output.
    pub(crate) fn measure(&self, name: &str, [input, output]: [usize; 2]) -> Result<()> {
        for (number, (region, extent)) in (1..).zip(self.regions.iter().zip(self.extents)) {
            let (count, role) = match extent {
                Extent::Any => continue,
                Extent::Input => (input, "input"),
                Extent::Output => (output, "output"),
            };
            if region.count != count {
                let given = region.count;
                refuse!(
                    Argument,
                    "{name}: array {number} of the op's arguments has {given} elements; pass {count}, as the {role} has"
                );
            }
        }
        Ok(())
    }
}

impl<'a, T: Element> Reduction<'a, T> for Op {
    #[inline]
    fn apply(self, call: impl FnOnce(Operator<'_, 'a>) -> Result<()>) -> Result<()> {
        call(Operator::new(self as sys::covey_op, T::TYPE))
    }
}

impl<'a, T: Element> Reduction<'a, T> for PremulSum<T> {
    #[inline]
    fn apply(self, call: impl FnOnce(Operator<'_, 'a>) -> Result<()>) -> Result<()> {
        call(Operator { scalar: (&raw const self.0).cast(), ..Operator::new(sys::COVEY_PREMUL_SUM, T::TYPE) })
    }
}

impl<'a, 'b: 'a, S: Input + ?Sized> Reduction<'a, S::Element> for PremulSumBy<'b, S> {
    fn apply(self, call: impl FnOnce(Operator<'_, 'a>) -> Result<()>) -> Result<()> {
        let region = self.0.region();
        if region.count != 1 {
            refuse!(Argument, "the scalar of a pre-multiplied sum has {} elements; pass one", region.count);
        }
        let plain = Operator::new(sys::COVEY_PREMUL_SUM, S::Element::TYPE);
        call(Operator { scalar: region.address, regions: &mut [region], ..plain })
    }
}
