//! An op's parameters: how they are declared to the core, packed for a call, and shown to a closure.
//!
//! All three follow from the one type, so they cannot disagree. An array that a closure may write belongs to one stage
//! and is reached only at the element's own index, so no two runs of a closure share any of it.

use std::ffi::{CString, c_void};
use std::marker::PhantomData;
use std::{array, fmt, mem, ptr};

use covey_sys as sys;

use super::block::Block;
use crate::error::{c_text, refuse};
use crate::op::{Extent, Operator};
use crate::operand::Region;
use crate::{Bool, Element, Input, Output, Result, Type, argument};

const MOST: usize = sys::COVEY_OP_MAX_PARAMETERS;

/// What a [`CustomOp`](super::CustomOp) takes with each call: one of these, or a tuple of them. There may be 16, of
/// which a table counts as two. Only this crate implements it.
///
/// | Parameter | Argument | The prologue sees | The epilogue sees | GPU source sees |
/// |---|---|---|---|---|
/// | An integer, `f32`, `f64`, `bool` | The value | The value | The value | The value |
/// | [`Table<T>`] | `&x`, of any length | `&Table<T>` | `&Table<T>` | `const T *name, uint64_t name_len` |
/// | [`PerInput<T>`] | `&x`, as long as the input | `T` | `()` | `const T *name` |
/// | [`PerInputMut<T>`] | `&mut x`, likewise | `&mut T` | `()` | `T *name` |
/// | [`PerOutput<T>`] | `&x`, as long as the output | `()` | `T` | `const T *name` |
/// | [`PerOutputMut<T>`] | `&mut x`, likewise | `()` | `&mut T` | `T *name` |
///
/// An array is any [`Input`] or [`Output`] in the same kind of memory as the call's buffers. Its elements are not
/// widened. In GPU source, one of 8-bit floats or complex numbers is a `void *`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be the parameters of a custom op",
    note = "use numbers, `Table`, `PerInput`, `PerInputMut`, `PerOutput` and `PerOutputMut`, alone or in a tuple"
)]
pub trait Parameters: Visible<Prologue> + Visible<Epilogue> + 'static {
    #[doc(hidden)]
    fn declare(declarations: &mut Declarations);
}

/// Values for the [`Parameters`] `P`, whose arrays are borrowed for `'a`. Only this crate implements it.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is no argument for the parameter `{P}`",
    note = "a number has its parameter's type; an array is `&x`, or `&mut x` for a parameter that is `Mut`"
)]
pub trait OpArguments<'a, P> {
    #[doc(hidden)]
    fn pack(self, packed: &mut Packed<'a>);
}

/// Each parameter's C type, and whether a length follows it. Users cannot name this type, which seals the trait.
#[allow(missing_debug_implementations)]
pub struct Declarations(Vec<(String, bool)>);

impl Declarations {
    /// As C declares them. An op with no source has no names of its own.
    pub(super) fn of<P: Parameters>(op: &str, names: Option<&[String]>) -> Result<CString> {
        let mut declarations = Self(Vec::new());
        P::declare(&mut declarations);
        let count = declarations.0.len();
        let numbered: Vec<_> = (1..=count).map(|number| format!("parameter{number}")).collect();
        let names = names.unwrap_or(&numbered);
        if names.len() != count {
            let given = names.len();
            refuse!(Argument, "op {op}: its source names {given} parameters, but its type has {count}; name each one");
        }
        // Anything else could change a declaration, or add one.
        let is_letter = |letter: char| letter.is_ascii_alphanumeric() || letter == '_';
        if let Some(name) = names.iter().find(|name| name.is_empty() || !name.chars().all(is_letter)) {
            refuse!(Argument, "op {op}: {name:?} is no name for a parameter; give a C identifier, without its type");
        }
        let declare = |((kind, has_length), name): (&(String, bool), &String)| match has_length {
            true => format!("{kind}{name}, uint64_t {name}_len"),
            false => format!("{kind}{name}"),
        };
        c_text("the parameters", declarations.0.iter().zip(names).map(declare).collect::<Vec<_>>().join(", "))
    }

    fn add_pointer(&mut self, element: Type, writes: bool, has_length: bool) {
        self.0.push((format!("{}{} *", if writes { "" } else { "const " }, c_name(element)), has_length));
    }
}

fn c_name(element: Type) -> String {
    match element {
        Type::Bool => "bool".into(),
        Type::Float16 => "__half".into(),
        Type::Bfloat16 => "__nv_bfloat16".into(),
        Type::Float32 => "float".into(),
        Type::Float64 => "double".into(),
        Type::Float8E4m3 | Type::Float8E5m2 | Type::Complex64 | Type::Complex128 => "void".into(),
        integer => format!("{integer}_t"),
    }
}

/// A call's arguments. No op has more than fit. Users cannot name this type, which seals the trait.
#[allow(missing_debug_implementations)]
pub struct Packed<'a> {
    arguments: [sys::covey_argument; MOST],
    /// The value of each argument that is a number.
    numbers: [u64; MOST],
    count: usize,
    regions: [Region<'a>; MOST],
    extents: [Extent; MOST],
    arrays: usize,
}

impl<'a> Packed<'a> {
    #[inline]
    pub(super) fn new() -> Self {
        let (regions, extents) = (array::from_fn(|_| Region::default()), [Extent::Any; MOST]);
        Self { arguments: [argument::NULL; MOST], numbers: [0; MOST], count: 0, regions, extents, arrays: 0 }
    }

    #[inline]
    fn add_number<T: Element>(&mut self, number: T) {
        const { assert!(size_of::<T>() <= size_of::<u64>()) };
        // SAFETY: it fits.
        unsafe { (&raw mut self.numbers[self.count]).cast::<T>().write_unaligned(number) };
        self.arguments[self.count] = argument::number::<T>(ptr::null());
        self.count += 1;
    }

    #[inline]
    fn add_array(&mut self, element: Type, region: Region<'a>, extent: Extent) {
        self.arguments[self.count] = argument::array(element, &region);
        (self.regions[self.arrays], self.extents[self.arrays]) = (region, extent);
        (self.count, self.arrays) = (self.count + 1, self.arrays + 1);
    }

    /// The numbers get their addresses only now that they can no longer move.
    #[inline]
    pub(super) fn attach<'o>(&'o mut self, operator: Operator<'o, 'a>) -> Operator<'o, 'a> {
        let arguments = &mut self.arguments[..self.count];
        for (argument, number) in arguments.iter_mut().zip(&self.numbers) {
            if argument.kind == sys::COVEY_ARGUMENT_SCALAR {
                argument.value = ptr::from_ref(number).cast();
            }
        }
        let (regions, extents) = (&mut self.regions[..self.arrays], &self.extents[..self.arrays]);
        Operator { arguments, regions, extents, ..operator }
    }
}

/// The arguments that the core gives a function, from the next one on.
#[allow(missing_debug_implementations)]
pub struct Words(*const *const c_void);

impl Words {
    #[inline]
    pub(super) fn new(arguments: *const *const c_void) -> Self {
        Self(arguments)
    }

    /// # Safety
    /// There is a next one, and it was declared as a `V`.
    #[inline]
    unsafe fn take<V>(&mut self) -> V {
        let next = self.0.wrapping_add(1);
        // SAFETY: as the caller promises.
        unsafe { (*mem::replace(&mut self.0, next)).cast::<V>().read_unaligned() }
    }
}

#[allow(missing_debug_implementations)]
pub enum Prologue {}

#[allow(missing_debug_implementations)]
pub enum Epilogue {}

/// How a stage's closure sees a parameter, a block of elements at a time.
pub trait Visible<Stage> {
    /// What the closure is given.
    type Seen<'s>;
    type State;

    /// # Safety
    /// The next words are this parameter's, and the state does not outlive the core's callback.
    unsafe fn open(words: &mut Words) -> Self::State;

    /// # Safety
    /// These are at most a block of elements of the stage's buffer.
    #[inline]
    unsafe fn load(_state: &mut Self::State, _first: usize, _count: usize) {}

    /// # Safety
    /// `offset` is within the block that was loaded last.
    unsafe fn see(state: &mut Self::State, offset: usize) -> Self::Seen<'_>;

    /// # Safety
    /// This is the block that was loaded last.
    #[inline]
    unsafe fn store(_state: &Self::State, _first: usize, _count: usize) {}
}

macro_rules! numbers {
    ($($number:ty: $element:ty),+) => {$(
        impl Parameters for $number {
            fn declare(declarations: &mut Declarations) {
                declarations.0.push((format!("{} ", c_name(<$element>::TYPE)), false));
            }
        }

        impl OpArguments<'_, $number> for $number {
            #[inline]
            fn pack(self, packed: &mut Packed<'_>) {
                packed.add_number(<$element>::from(self));
            }
        }

        impl<Stage> Visible<Stage> for $number {
            type Seen<'s> = Self;
            type State = Self;

            #[inline]
            unsafe fn open(words: &mut Words) -> Self {
                // SAFETY: it was declared so.
                Self::from(unsafe { words.take::<$element>() })
            }

            #[inline(always)]
            unsafe fn see(state: &mut Self, _: usize) -> Self {
                *state
            }
        }
    )+};
}

numbers!(bool: Bool, f32: f32, f64: f64, isize: isize, usize: usize);
numbers!(i8: i8, u8: u8, i16: i16, u16: u16, i32: i32, u32: u32, i64: i64, u64: u64);

/// Among an op's [`Parameters`], an array of any length that both stages may read anywhere.
pub struct Table<T> {
    address: *const T,
    len: usize,
}

impl<T: Element> Table<T> {
    /// How many elements it has.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// A copy of an element, or `None` past the end.
    #[inline]
    pub fn get(&self, index: usize) -> Option<T> {
        // SAFETY: a table exists only while its call borrows the array, which is aligned. It is read just once, since
        // it may be a window's.
        (index < self.len).then(|| unsafe { self.address.add(index).read_volatile() })
    }
}

impl<T> fmt::Debug for Table<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Table").field("len", &self.len).finish_non_exhaustive()
    }
}

impl<T: Element> Parameters for Table<T> {
    fn declare(declarations: &mut Declarations) {
        declarations.add_pointer(T::TYPE, false, true);
    }
}

impl<'a, 'b: 'a, T: Element, S: Input<Element = T> + ?Sized> OpArguments<'a, Table<T>> for &'b S {
    #[inline]
    fn pack(self, packed: &mut Packed<'a>) {
        let region = self.region();
        let len = region.count;
        packed.add_array(T::TYPE, region, Extent::Any);
        packed.add_number(len);
    }
}

impl<Stage, T: Element> Visible<Stage> for Table<T> {
    type Seen<'s> = &'s Self;
    type State = Self;

    #[inline]
    unsafe fn open(words: &mut Words) -> Self {
        // SAFETY: they were declared so.
        unsafe { Self { address: words.take(), len: words.take() } }
    }

    #[inline(always)]
    unsafe fn see(state: &mut Self, _: usize) -> &Self {
        state
    }
}

/// A row gives the stage that sees the array and the one that does not, its length, and how it is borrowed and seen.
macro_rules! per_element {
    ($($(#[$doc:meta])+ $name:ident: $own:ident, $other:ident, $extent:ident, $argument:ty, $bound:ident::$region:ident,
        $writes:literal, $seen:ty, |$element:ident| $show:expr;)+) => {$(
        $(#[$doc])+
        #[derive(Debug)]
        pub struct $name<T>(PhantomData<T>);

        impl<T: Element> Parameters for $name<T> {
            fn declare(declarations: &mut Declarations) {
                declarations.add_pointer(T::TYPE, $writes, false);
            }
        }

        impl<'a, 'b: 'a, T: Element, S: $bound<Element = T> + ?Sized> OpArguments<'a, $name<T>> for $argument {
            #[inline]
            fn pack(self, packed: &mut Packed<'a>) {
                packed.add_array(T::TYPE, self.$region(), Extent::$extent);
            }
        }

        impl<T: Element> Visible<$own> for $name<T> {
            type Seen<'s> = $seen;
            type State = (*mut T, Block<T>);

            #[inline]
            unsafe fn open(words: &mut Words) -> Self::State {
                // SAFETY: it was declared so.
                (unsafe { words.take() }, Block::new())
            }

            #[inline]
            unsafe fn load((array, block): &mut Self::State, first: usize, count: usize) {
                // SAFETY: the array is as long as the stage's buffer.
                unsafe { block.load(*array, first, count) }
            }

            #[inline(always)]
            unsafe fn see<'s>((_, block): &'s mut Self::State, offset: usize) -> Self::Seen<'s> {
                // SAFETY: it was loaded.
                let $element = unsafe { block.get(offset) };
                $show
            }

            #[inline]
            unsafe fn store((array, block): &Self::State, first: usize, count: usize) {
                if $writes {
                    // SAFETY: it was loaded from there, and the call borrows the array mutably.
                    unsafe { block.store(*array, first, count) }
                }
            }
        }

        impl<T: Element> Visible<$other> for $name<T> {
            type Seen<'s> = ();
            type State = ();

            #[inline]
            unsafe fn open(words: &mut Words) {
                // SAFETY: it was declared so.
                unsafe { words.take::<*mut T>() };
            }

            #[inline(always)]
            unsafe fn see((): &mut (), _: usize) {}
        }
    )+};
}

per_element! {
    /// Among an op's [`Parameters`], an array with an element for each of the input's, which the prologue reads.
    PerInput: Prologue, Epilogue, Input, &'b S, Input::region, false, T, |element| *element;
    /// As [`PerInput`], but the prologue may change its element, such as the error that rounding left.
    PerInputMut: Prologue, Epilogue, Input, &'b mut S, Output::region_mut, true, &'s mut T, |element| element;
    /// Among an op's [`Parameters`], an array with an element for each of the output's, which the epilogue reads.
    PerOutput: Epilogue, Prologue, Output, &'b S, Input::region, false, T, |element| *element;
    /// As [`PerOutput`], but the epilogue may change its element, such as an optimizer's state.
    PerOutputMut: Epilogue, Prologue, Output, &'b mut S, Output::region_mut, true, &'s mut T, |element| element;
}

macro_rules! tuple {
    ($($parameter:ident $argument:ident $index:tt)*) => {
        #[allow(unused_variables)]
        impl<$($parameter: Parameters),*> Parameters for ($($parameter,)*) {
            fn declare(declarations: &mut Declarations) {
                $($parameter::declare(declarations);)*
            }
        }

        #[allow(unused_variables)]
        impl<'a, $($parameter, $argument: OpArguments<'a, $parameter>),*> OpArguments<'a, ($($parameter,)*)>
            for ($($argument,)*)
        {
            #[inline]
            fn pack(self, packed: &mut Packed<'a>) {
                $(self.$index.pack(packed);)*
            }
        }

        #[allow(unused_variables, unused_unsafe, clippy::unused_unit)]
        impl<Stage, $($parameter: Visible<Stage>),*> Visible<Stage> for ($($parameter,)*) {
            type Seen<'s> = ($($parameter::Seen<'s>,)*);
            type State = ($($parameter::State,)*);

            #[inline]
            unsafe fn open(words: &mut Words) -> Self::State {
                // SAFETY: they were declared in this order.
                unsafe { ($($parameter::open(words),)*) }
            }

            #[inline]
            unsafe fn load(state: &mut Self::State, first: usize, count: usize) {
                // SAFETY: as the caller promises.
                unsafe { $($parameter::load(&mut state.$index, first, count);)* }
            }

            #[inline(always)]
            unsafe fn see(state: &mut Self::State, offset: usize) -> Self::Seen<'_> {
                // SAFETY: as the caller promises.
                unsafe { ($($parameter::see(&mut state.$index, offset),)*) }
            }

            #[inline]
            unsafe fn store(state: &Self::State, first: usize, count: usize) {
                // SAFETY: as the caller promises.
                unsafe { $($parameter::store(&state.$index, first, count);)* }
            }
        }
    };
}

argument::for_tuples!(tuple);
