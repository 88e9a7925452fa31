//! The collectives that are shaped like models. Each part checks its lengths and gives a [`Job`], and the table here
//! expands into the methods that run one.

mod experts;
mod lists;
mod norm;
mod reshard;

use covey_sys as sys;
pub use experts::{Routing, Scales};
pub use lists::ListEntry;
pub use norm::Quantization;
pub use reshard::Sharding;

use crate::error::refuse;
use crate::handle::Handle;
use crate::operand::Region;
use crate::{Call, Communicator, Element, Input, Member, Op, Output, Result};

/// What the data of an all-reduce or a reduce-scatter travels as: see [`Call::wire`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(i32)]
pub enum Wire {
    /// Rounded to `bf16`.
    Bfloat16 = sys::COVEY_WIRE_BFLOAT16,
    /// As e4m3, with a scale for each block of elements.
    Float8 = sys::COVEY_WIRE_FLOAT8,
    /// As `i8`, with a scale for each block of elements.
    Int8 = sys::COVEY_WIRE_INT8,
}

/// A call whose lengths have been checked. It touches no memory but the regions', and reads its other arguments before
/// it returns. So it is sound on the communicator that it was measured for, while that is claimed, if the regions last
/// until the work is done.
pub(crate) struct Job<R, F> {
    pub(crate) regions: R,
    pub(crate) issue: F,
}

/// The call into the core.
pub(crate) trait Issue: FnOnce(*mut sys::covey_comm, &sys::covey_options) -> sys::covey_status {}
impl<F: FnOnce(*mut sys::covey_comm, &sys::covey_options) -> sys::covey_status> Issue for F {}

/// Checks lengths, for the call of that name.
#[derive(Clone, Copy)]
pub(crate) struct Gauge {
    name: &'static str,
    rank: usize,
    size: usize,
}

impl Gauge {
    fn new(name: &'static str, handle: &Handle) -> Self {
        Self { name, rank: handle.rank, size: handle.size }
    }

    /// The length must be the product of `factors`.
    fn expect(self, role: &str, region: &Region<'_>, factors: &[usize], why: &str) -> Result<()> {
        let count = factors.iter().fold(1, |product: usize, &factor| product.saturating_mul(factor));
        if region.count != count {
            refuse!(Argument, "{}: {role} has {} elements; pass {count}, {why}", self.name, region.count);
        }
        Ok(())
    }

    /// How many rows of `width` elements it has.
    fn rows(self, role: &str, region: &Region<'_>, width: usize) -> Result<usize> {
        let (name, count) = (self.name, region.count);
        if width == 0 || !count.is_multiple_of(width) {
            refuse!(Argument, "{name}: {role} has {count} elements; pass whole rows of {width}, which is not 0");
        }
        Ok(count / width)
    }
}

/// An empty buffer's address may be of no kind of memory.
fn address<T>(region: &Region<'_>) -> *mut T {
    if region.count == 0 { std::ptr::null_mut() } else { region.address.cast() }
}

/// The context is the buffers' lifetime, and that again if each method declares it.
macro_rules! methods {
    ($a:lifetime $($own:lifetime)?) => {
        /// Adds the sum of all ranks' `x` into `residual`, and leaves the RMSNorm of that in `x`. Both are rows as long
        /// as `weight`. A row's bits do not depend on how many there are.
        pub fn all_reduce_rms_norm<$($own,)? T: Element>(
            &self,
            x: &$a mut (impl Output<Element = T> + ?Sized),
            residual: &$a mut (impl Output<Element = T> + ?Sized),
            weight: &$a (impl Input<Element = T> + ?Sized),
            eps: f32,
        ) -> Result<()> {
            let buffers = [x.region_mut(), residual.region_mut(), weight.region()];
            self.run_model("all_reduce_rms_norm", |gauge| norm::job(gauge, None, buffers, [T::TYPE; 2], eps, None))
        }

        /// As `all_reduce_rms_norm`, with the norm in `output`. That holds the input's type, or with a `quantization` a
        /// float8.
        pub fn all_reduce_rms_norm_into<$($own,)? T: Element, U: Element>(
            &self,
            input: &$a (impl Input<Element = T> + ?Sized),
            residual: &$a mut (impl Output<Element = T> + ?Sized),
            weight: &$a (impl Input<Element = T> + ?Sized),
            output: &$a mut (impl Output<Element = U> + ?Sized),
            eps: f32,
            quantization: Option<Quantization<$a>>,
        ) -> Result<()> {
            let (buffers, types) = ([output.region_mut(), residual.region_mut(), weight.region()], [T::TYPE, U::TYPE]);
            self.run_model("all_reduce_rms_norm_into", |gauge| {
                norm::job(gauge, Some(input.region()), buffers, types, eps, quantization)
            })
        }

        /// An all-to-all whose counts lie in the same memory as its data, and are read and written when the call runs.
        /// They count rows of `width` elements. `output` is as long on all ranks, and more rows than it holds fail the
        /// communicator.
        pub fn all_to_all_dynamic<$($own,)? T: Element>(
            &self,
            input: &$a (impl Input<Element = T> + ?Sized),
            send_counts: &$a (impl Input<Element = i64> + ?Sized),
            output: &$a mut (impl Output<Element = T> + ?Sized),
            recv_counts: &$a mut (impl Output<Element = i64> + ?Sized),
            width: usize,
        ) -> Result<()> {
            let buffers = [input.region(), send_counts.region(), output.region_mut(), recv_counts.region_mut()];
            self.run_model("all_to_all_dynamic", |gauge| experts::all_to_all(gauge, buffers, T::TYPE, width))
        }

        /// Copies each token of `input`, a row of `hidden` elements, to a row of `output` for each of its choices, on
        /// the rank that holds the expert. Rows are packed by expert, and `counts` gets how many each of this rank's
        /// has. `output` is as long on all ranks, and more rows than it holds fail the communicator.
        pub fn dispatch<$($own,)? T: Element>(
            &self,
            input: &$a (impl Input<Element = T> + ?Sized),
            output: &$a mut (impl Output<Element = T> + ?Sized),
            counts: &$a mut (impl Output<Element = i32> + ?Sized),
            hidden: usize,
            routing: &$a mut Routing<impl Input, impl Output<Element = i32>>,
            scales: Option<Scales<$a>>,
        ) -> Result<()> {
            let buffers = [input.region(), output.region_mut(), counts.region_mut()];
            self.run_model("dispatch", |gauge| experts::dispatch(gauge, buffers, T::TYPE, hidden, routing, scales))
        }

        /// The way back from a `dispatch` with that routing: each token of `output` gets the sum of its rows of
        /// `input`, each times its weight, in a fixed order. `input` holds the output's type, or a float8 that may have
        /// `scales`.
        pub fn combine<$($own,)? T: Element, U: Element>(
            &self,
            input: &$a (impl Input<Element = T> + ?Sized),
            output: &$a mut (impl Output<Element = U> + ?Sized),
            weights: Option<&$a dyn Input<Element = f32>>,
            hidden: usize,
            routing: &$a Routing<impl Input, impl Input<Element = i32>>,
            scales: Option<&$a dyn Input<Element = f32>>,
        ) -> Result<()> {
            let (buffers, factors) = ([input.region(), output.region_mut()], [weights, scales].map(|each| each.map(Input::region)));
            self.run_model("combine", |gauge| {
                experts::combine(gauge, buffers, [T::TYPE, U::TYPE], hidden, routing, factors)
            })
        }

        /// An all-gather of each entry, all in one call.
        pub fn all_gather_list<$($own)?>(&self, entries: impl IntoIterator<Item = ListEntry<$a>>) -> Result<()> {
            let entries = Vec::from_iter(entries);
            self.run_model("all_gather_list", |_| Ok(lists::job(entries, None)))
        }

        /// A reduce-scatter of each entry, all in one call. Their outputs hold one type.
        pub fn reduce_scatter_list<$($own)?>(
            &self,
            entries: impl IntoIterator<Item = ListEntry<$a>>,
            op: Op,
        ) -> Result<()> {
            let entries = Vec::from_iter(entries);
            self.run_model("reduce_scatter_list", |_| Ok(lists::job(entries, Some(op))))
        }

        /// Moves a tensor of that `shape` from one sharding to another. `input` and `output` are this rank's shards,
        /// dense and row-major, and empty on a rank that has none. All ranks call it.
        pub fn reshard<$($own,)? T: Element>(
            &self,
            input: &$a (impl Input<Element = T> + ?Sized),
            output: &$a mut (impl Output<Element = T> + ?Sized),
            shape: &[usize],
            source: &Sharding,
            target: &Sharding,
        ) -> Result<()> {
            let buffers = [input.region(), output.region_mut()];
            self.run_model("reshard", |gauge| reshard::job(gauge, buffers, T::TYPE, shape, [source, target]))
        }
    };
}

/// # Collectives shaped like models
/// None shares a group with another call. For a request, make one the only call of [`start`](crate::start).
impl Communicator {
    methods!('a 'a);

    /// Short for `call().wire(wire)`: see [`Call::wire`].
    #[inline]
    pub fn wire(&self, wire: Wire) -> Call<'_> {
        self.call().wire(wire)
    }

    fn run_model<'a, R: AsMut<[Region<'a>]>, F: Issue>(
        &self,
        name: &'static str,
        measure: impl FnOnce(Gauge) -> Result<Job<R, F>>,
    ) -> Result<()> {
        self.call().run_model(name, measure)
    }
}

impl Call<'_> {
    methods!('a 'a);

    fn run_model<'a, R: AsMut<[Region<'a>]>, F: Issue>(
        &self,
        name: &'static str,
        measure: impl FnOnce(Gauge) -> Result<Job<R, F>>,
    ) -> Result<()> {
        let handle = self.comm.handle();
        let claim = handle.claim(name)?;
        let Job { mut regions, issue } = measure(Gauge::new(name, handle))?;
        let regions = regions.as_mut();
        let (passage, options) = self.options.open(name, handle, regions.iter(), false)?;
        // No request is asked for, so host work is done on return.
        let outcome = crate::error::check(issue(claim.raw(), &options));
        passage.close(regions.iter());
        outcome
    }
}

impl<'a> Member<'_, 'a> {
    methods!('a);

    fn run_model<R: AsMut<[Region<'a>]>, F: Issue>(
        &self,
        name: &'static str,
        measure: impl FnOnce(Gauge) -> Result<Job<R, F>>,
    ) -> Result<()> {
        let Job { mut regions, issue } = measure(Gauge::new(name, self.comm.handle()))?;
        self.run_alone(name, regions.as_mut(), issue)
    }
}
