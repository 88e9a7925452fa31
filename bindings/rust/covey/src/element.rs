//! The types that buffers hold.

use covey_sys as sys;

/// The type of an element, as the core and other languages know it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(i32)]
#[allow(missing_docs)]
pub enum Type {
    Bool = sys::COVEY_BOOL,
    Int8 = sys::COVEY_INT8,
    Uint8 = sys::COVEY_UINT8,
    Int16 = sys::COVEY_INT16,
    Uint16 = sys::COVEY_UINT16,
    Int32 = sys::COVEY_INT32,
    Uint32 = sys::COVEY_UINT32,
    Int64 = sys::COVEY_INT64,
    Uint64 = sys::COVEY_UINT64,
    Float8E4m3 = sys::COVEY_FLOAT8_E4M3,
    Float8E5m2 = sys::COVEY_FLOAT8_E5M2,
    Float16 = sys::COVEY_FLOAT16,
    Bfloat16 = sys::COVEY_BFLOAT16,
    Float32 = sys::COVEY_FLOAT32,
    Float64 = sys::COVEY_FLOAT64,
    Complex64 = sys::COVEY_COMPLEX64,
    Complex128 = sys::COVEY_COMPLEX128,
}

impl Type {
    #[inline]
    pub(crate) fn raw(self) -> sys::covey_type {
        self as sys::covey_type
    }
}

/// The name that errors give it, such as `float32`.
impl std::fmt::Display for Type {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        // SAFETY: the name is static.
        formatter.pad(&unsafe { crate::error::text(sys::covey_type_name(self.raw())) })
    }
}

/// What a buffer can hold: the integers, `f32`, `f64`, [`f16`](half::f16), [`bf16`](half::bf16) and [`Bool`]; with the
/// feature `float8` that crate's two types; and with `num-complex`, `Complex<f32>` and `Complex<f64>`.
///
/// # Safety
/// The type has the size of [`TYPE`](Self::TYPE) and no padding, and any bits are a valid value, since peers may send
/// any. A `#[repr(C)]` struct of numbers can so pass for the unsigned integer of its size, in a custom op:
///
/// ```
/// #[derive(Clone, Copy)]
/// #[repr(C, align(8))] // as the integer is
/// struct Scored {
///     score: f32,
///     index: u32,
/// }
///
/// // SAFETY: it is two numbers, of 8 bytes in all.
/// unsafe impl covey::Element for Scored {
///     const TYPE: covey::Type = covey::Type::Uint64;
///     type Value = Self;
/// }
///
/// let best = covey::CustomOp::<Scored>::builder("best");
/// let best = best.combine(|a, b| if b.score > a.score { b } else { a }).build()?;
/// let winners = covey::spawn(3, |comm| {
///     let mut x = Scored { score: [0.2, 0.7, 0.1][comm.rank()], index: comm.rank() as u32 };
///     comm.all_reduce(&mut x, &best).map(|()| x.index)
/// })?;
/// assert_eq!(winners, [1; 3]);
/// # Ok::<(), covey::Error>(())
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be an element of Covey's buffers",
    note = "elements are numbers; for `bool`, use `covey::Bool`",
    note = "a request owns its buffers: after `start()`, pass the `Vec` itself, and `wait` or `.await` gives it back"
)]
pub unsafe trait Element: Copy + Send + Sync + 'static {
    /// What the core takes it for.
    const TYPE: Type;

    /// What a [`CustomOp`](crate::CustomOp)'s closures see: `f32` for floats of 8 and 16 bits, and otherwise `Self`.
    type Value: Element;
}

/// A boolean that may hold any byte, which `bool` may not. All but 0 are true.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Bool(u8);

impl From<bool> for Bool {
    fn from(value: bool) -> Self {
        Self(value.into())
    }
}

impl From<Bool> for bool {
    fn from(value: Bool) -> Self {
        value.0 != 0
    }
}

impl PartialEq for Bool {
    fn eq(&self, other: &Self) -> bool {
        bool::from(*self) == bool::from(*other)
    }
}

impl Eq for Bool {}

impl std::fmt::Debug for Bool {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        bool::from(*self).fmt(formatter)
    }
}

macro_rules! elements {
    ($value:ty: $($rust:ty => $core:ident),+ $(,)?) => {$(
        // SAFETY: a plain number of that size; the crate builds only for 64-bit machines.
        unsafe impl Element for $rust {
            const TYPE: Type = Type::$core;
            type Value = $value;
        }
    )+};
}

elements! {
    Self: Bool => Bool,
    i8 => Int8, u8 => Uint8, i16 => Int16, u16 => Uint16, i32 => Int32, u32 => Uint32,
    i64 => Int64, u64 => Uint64, isize => Int64, usize => Uint64,
    f32 => Float32, f64 => Float64,
}

elements!(f32: half::f16 => Float16, half::bf16 => Bfloat16);

#[cfg(feature = "float8")]
elements!(f32: float8::F8E4M3 => Float8E4m3, float8::F8E5M2 => Float8E5m2);

#[cfg(feature = "num-complex")]
elements!(Self: num_complex::Complex<f32> => Complex64, num_complex::Complex<f64> => Complex128);

/// A vector of zeros, or an error if there is no room for it.
pub(crate) fn zeros<T: Element>(count: usize) -> crate::Result<Vec<T>> {
    let mut elements = Vec::new();
    if elements.try_reserve_exact(count).is_err() {
        crate::error::refuse!(OutOfMemory, "there is no room for {count} {} in host memory", T::TYPE);
    }
    // SAFETY: any bits are a valid element.
    elements.resize(count, unsafe { std::mem::zeroed() });
    Ok(elements)
}
