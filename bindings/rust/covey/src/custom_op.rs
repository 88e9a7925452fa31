//! The caller's code inside the built-in reductions.

mod block;
mod host;
mod parameter;

use std::ffi::{CStr, CString};
use std::marker::PhantomData;
use std::sync::Arc;
use std::{fmt, ptr};

use covey_sys as sys;

use self::host::Functions;
use self::parameter::{Declarations, Epilogue, Packed, Prologue, Visible};
pub use self::parameter::{OpArguments, Parameters, PerInput, PerInputMut, PerOutput, PerOutputMut, Table};
use crate::error::{c_number, c_text, check};
use crate::op::Operator;
use crate::{Element, Keep, Op, Reduction, Result, background, machine};

/// A reduction of the caller's own. A reference to it goes where an [`Op`] does. For each element,
///
/// ```text
/// result = epilogue(combine(...combine(prologue(x of rank 0), prologue(x of rank 1))..., prologue(x of the last)))
/// ```
///
/// It reduces elements `T`, takes the [`Parameters`] `P`, and reads and writes buffers of `I` and `O`. Each of its
/// three parts is optional, and is a closure for host memory, [`OpSource`] for GPU memory, or both. Floats of 8 and 16
/// bits [appear](Element::Value) as `f32`. Clones are the same op, which works with any communicator of this process,
/// and lives as long as a call or a graph uses it.
///
/// ```
/// let largest = covey::CustomOp::<f32>::builder("largest");
/// let largest = largest.combine(|a, b| if b.abs() > a.abs() { b } else { a }).build()?;
/// let results = covey::spawn(3, |comm| {
///     let mut x = [comm.rank() as f32 - 2.0, comm.rank() as f32];
///     comm.all_reduce(&mut x, &largest)?;
///     Ok(x)
/// })?;
/// assert_eq!(results, [[-2.0, 2.0]; 3]);
/// # Ok::<(), covey::Error>(())
/// ```
///
/// A step of gradient descent with momentum, inside a sum that travels as `bf16`:
///
/// ```
/// use covey::{CustomOp, PerOutputMut, bf16};
///
/// let step = CustomOp::<bf16, (f32, PerOutputMut<f32>), f32, f32>::builder("step")
///     .epilogue(|gradient, _, (rate, momentum)| {
///         *momentum = 0.5 * *momentum + gradient;
///         -rate * *momentum
///     })
///     .build()?;
/// let results = covey::spawn(2, |comm| {
///     let (mut momentum, mut change) = ([2.0], [0.0]);
///     comm.reduce_scatter(&[1.0, 3.0], &mut change, step.with((0.25, &mut momentum)))?;
///     Ok((momentum, change))
/// })?;
/// assert_eq!(results, [([3.0], [-0.75]), ([7.0], [-1.75])]);
/// # Ok::<(), covey::Error>(())
/// ```
pub struct CustomOp<T, P = (), I = T, O = T> {
    code: sys::covey_op,
    /// Its `Registered`.
    keep: Keep,
    types: Types<T, P, I, O>,
}

/// Invariant, and both `Send` and `Sync`.
type Types<T, P, I, O> = PhantomData<fn(T, P, I, O) -> (T, P, I, O)>;

/// The op in the core's table. Calls in flight keep the core's part by themselves.
struct Registered {
    code: sys::covey_op,
    has_source: bool,
    /// So that the closures of an idle op are dropped here, and not later in the background.
    _functions: Arc<Functions>,
}

impl Drop for Registered {
    fn drop(&mut self) {
        let code = self.code;
        // SAFETY: it has no conditions.
        let free = move || _ = unsafe { sys::covey_op_free(code) };
        // Unloading its kernels waits for the GPU.
        if self.has_source { background::queue(free) } else { free() }
    }
}

impl<T: Element, P: Parameters, I: Element, O: Element> CustomOp<T, P, I, O> {
    /// Begins an op. Ranks cannot compare closures, but they do compare names, so give different ops different ones.
    pub fn builder(name: &str) -> CustomOpBuilder<T, P, I, O> {
        let (functions, source) = Default::default();
        CustomOpBuilder { name: name.into(), base: Op::Sum, functions, source, types: PhantomData }
    }

    /// The op with this rank's values for its parameters. Arrays stay borrowed as the call's buffers do.
    pub fn with<A>(&self, arguments: A) -> WithArguments<'_, Self, A> {
        WithArguments { op: self, arguments }
    }

    /// Compiles its source for an architecture, such as 90, into the cache, as its first GPU call would. It needs no
    /// GPU.
    pub fn compile(&self, arch: usize) -> Result<()> {
        let arch = c_number("the architecture", arch)?;
        // SAFETY: it has no conditions.
        check(unsafe { sys::covey_op_compile(self.code, T::TYPE.raw(), arch) })
    }

    /// The name that errors give it.
    pub fn name(&self) -> String {
        // SAFETY: the string lasts until the op is freed.
        unsafe { crate::error::text(sys::covey_op_name(self.code)) }
    }

    #[inline]
    fn operator<'a>(&self) -> Operator<'_, 'a> {
        Operator { keep: Some(&self.keep), ..Operator::new(self.code, T::TYPE) }
    }
}

impl<T, P, I, O> Clone for CustomOp<T, P, I, O> {
    fn clone(&self) -> Self {
        Self { code: self.code, keep: self.keep.clone(), types: PhantomData }
    }
}

impl<T: Element, P: Parameters, I: Element, O: Element> fmt::Debug for CustomOp<T, P, I, O> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("CustomOp").field("name", &self.name()).field("type", &T::TYPE).finish()
    }
}

impl<'a, T: Element, I: Element, O: Element> Reduction<'a, I, O> for &CustomOp<T, (), I, O> {
    #[inline]
    fn apply(self, call: impl FnOnce(Operator<'_, 'a>) -> Result<()>) -> Result<()> {
        call(self.operator())
    }
}

/// A [`CustomOp`] [`with`](CustomOp::with) its arguments.
#[derive(Debug)]
#[must_use = "pass it to a reduction"]
pub struct WithArguments<'o, C, A> {
    op: &'o C,
    arguments: A,
}

impl<'a, T: Element, P: Parameters, I: Element, O: Element, A: OpArguments<'a, P>> Reduction<'a, I, O>
    for WithArguments<'_, CustomOp<T, P, I, O>, A>
{
    #[inline]
    fn apply(self, call: impl FnOnce(Operator<'_, 'a>) -> Result<()>) -> Result<()> {
        let mut packed = Packed::new();
        self.arguments.pack(&mut packed);
        call(packed.attach(self.op.operator()))
    }
}

/// A [`CustomOp`]'s code for GPU memory.
///
/// Each part is one C expression, or CUDA C++ that defines a function of the part's name. `value_t`, `input_t` and
/// `output_t` are the op's types. A parameter of `f16` or `bf16` needs a part to include `cuda_fp16.h` or
/// `cuda_bf16.h`.
#[derive(Clone, Debug, Default)]
#[must_use = "give it to an op's builder"]
pub struct OpSource {
    combine: Option<String>,
    prologue: Option<String>,
    epilogue: Option<String>,
    names: Vec<String>,
}

impl OpSource {
    /// Source with no parts.
    pub fn new() -> Self {
        Self::default()
    }

    /// The combination of `a` and `b`.
    pub fn combine(self, source: &str) -> Self {
        Self { combine: Some(source.into()), ..self }
    }

    /// A function of `x`, its index `i` in this rank's input, and the parameters.
    pub fn prologue(self, source: &str) -> Self {
        Self { prologue: Some(source.into()), ..self }
    }

    /// A function of `x`, its index `i` in this rank's output, and the parameters.
    pub fn epilogue(self, source: &str) -> Self {
        Self { epilogue: Some(source.into()), ..self }
    }

    /// A name for each of the op's [`Parameters`], whose types give their declarations.
    pub fn parameters(self, names: &[&str]) -> Self {
        Self { names: names.iter().map(|&name| name.into()).collect(), ..self }
    }
}

/// Describes a [`CustomOp`].
///
/// Closures may run on Covey's threads, and for several ranks at once. They must not wait for Covey's work. One that
/// panics fails the communicator on all ranks, with [`Aborted`](crate::ErrorKind::Aborted) and the panic's message.
#[must_use = "it makes an op only with `build`"]
pub struct CustomOpBuilder<T, P, I, O> {
    name: String,
    base: Op,
    functions: Functions,
    source: Option<OpSource>,
    types: Types<T, P, I, O>,
}

impl<T: Element, P: Parameters, I: Element, O: Element> CustomOpBuilder<T, P, I, O> {
    /// Combines two elements, in rank order and on any rank. It need not be commutative or associative, but it must
    /// depend only on them.
    pub fn combine(mut self, combine: impl Fn(T::Value, T::Value) -> T::Value + Send + Sync + 'static) -> Self {
        self.functions.combine = Some(host::combine::<T>(combine));
        self
    }

    /// The built-in op that reduces if there is no combine. It is the sum by default.
    pub fn base(mut self, base: Op) -> Self {
        self.base = base;
        self
    }

    /// Maps each element of this rank's input, once and in any order, given its index and the [`Parameters`]. Only
    /// all-reduce and reduce-scatter take an op that has one.
    pub fn prologue(
        mut self,
        prologue: impl Fn(I::Value, usize, <P as Visible<Prologue>>::Seen<'_>) -> T::Value + Send + Sync + 'static,
    ) -> Self {
        self.functions.prologue = Some(host::map::<Prologue, P, I, T>(prologue));
        self
    }

    /// As [`prologue`](Self::prologue), for each element of this rank's output.
    pub fn epilogue(
        mut self,
        epilogue: impl Fn(T::Value, usize, <P as Visible<Epilogue>>::Seen<'_>) -> O::Value + Send + Sync + 'static,
    ) -> Self {
        self.functions.epilogue = Some(host::map::<Epilogue, P, T, O>(epilogue));
        self
    }

    /// The same parts for GPU memory. They are compiled by the first call there, or by [`CustomOp::compile`].
    ///
    /// # Safety
    /// GPU code can touch any memory, and calls with the op are safe. So for any elements, which peers choose, and any
    /// arguments, the source must have no undefined behaviour, and must touch no memory but its own variables and:
    ///
    /// - in the prologue, element `i` of a [`PerInput`] or a [`PerInputMut`];
    /// - in the epilogue, element `i` of a [`PerOutput`] or a [`PerOutputMut`];
    /// - the first `<name>_len` elements of a [`Table`], which may be none.
    ///
    /// It writes only those that are `Mut`. Every call checks that these elements exist. Arithmetic on `a`, `b`, `x`
    /// and numbers touches no memory at all.
    ///
    /// ```
    /// use covey::{Buffer, CustomOp, OpSource, Stream, Table};
    ///
    /// let source = OpSource::new().parameters(&["scale", "bias"]);
    /// let source = source.prologue("x * scale").epilogue("bias_len ? x + bias[i % bias_len] : x");
    /// // SAFETY: it reads only within the table.
    /// let layer = unsafe { CustomOp::<f32, (f32, Table<f32>)>::builder("layer").source(source) }.build()?;
    /// # if covey::gpu_count().is_err() { return Ok(()) }
    /// covey::Config::new().device(0).spawn(2, |comm| {
    ///     let stream = Stream::new(0)?;
    ///     let mut x = Buffer::from_slice(&stream, &[comm.rank() as f32 + 1.0; 4])?;
    ///     let bias = Buffer::from_slice(&stream, &[0.0, 10.0])?;
    ///     comm.all_reduce(&mut x, layer.with((0.5, &bias)))?;
    ///     assert_eq!(x.to_vec()?, [1.5, 11.5, 1.5, 11.5]);
    ///     comm.synchronize()
    /// })?;
    /// # Ok::<(), covey::Error>(())
    /// ```
    pub unsafe fn source(mut self, source: OpSource) -> Self {
        self.source = Some(source);
        self
    }

    /// Makes the op. It is not collective, and compiles nothing.
    pub fn build(self) -> Result<CustomOp<T, P, I, O>> {
        machine::prepare();
        let name = c_text("the op's name", self.name.as_str())?;
        let parameters = Declarations::of::<P>(&self.name, self.source.as_ref().map(|source| &source.names[..]))?;
        let (has_source, source) = (self.source.is_some(), self.source.unwrap_or_default());
        let part = |what: &str, text: Option<String>| text.map(|text| c_text(what, text)).transpose();
        let combine = part("the op's combine", source.combine)?;
        let prologue = part("the op's prologue", source.prologue)?;
        let epilogue = part("the op's epilogue", source.epilogue)?;
        let pointer = |text: &Option<CString>| text.as_deref().map_or(ptr::null(), CStr::as_ptr);
        let buffer = |element: crate::Type| if element == T::TYPE { sys::COVEY_TYPE_NONE } else { element.raw() };
        let config = sys::covey_op_config {
            name: name.as_ptr(),
            base: self.base as sys::covey_op,
            input_type: buffer(I::TYPE),
            output_type: buffer(O::TYPE),
            element_type: T::TYPE.raw(),
            combine: pointer(&combine),
            prologue: pointer(&prologue),
            epilogue: pointer(&epilogue),
            parameters: parameters.as_ptr(),
            ..sys::COVEY_OP_CONFIG_INIT
        };
        let functions = Arc::new(self.functions);
        // SAFETY: the texts are valid, and the types and the parameters are those that the closures were wrapped for.
        let code = unsafe { functions.create_op(config) }?;
        Ok(CustomOp {
            code,
            keep: Arc::new(Registered { code, has_source, _functions: functions }),
            types: PhantomData,
        })
    }
}

impl<T, P, I, O> fmt::Debug for CustomOpBuilder<T, P, I, O> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("CustomOpBuilder").field("name", &self.name).finish_non_exhaustive()
    }
}
