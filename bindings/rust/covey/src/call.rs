//! A call's options, and its way into the core.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use covey_sys as sys;

use crate::config::seconds;
use crate::error::{c_number, check};
use crate::handle::Handle;
use crate::op::Operator;
use crate::operand::Region;
use crate::passage::Passage;
use crate::verb::{Operands, Shape, Verb};
use crate::{AsStream, Communicator, Result};

#[derive(Clone, Copy, Default)]
pub(crate) struct Options<'c> {
    pub(crate) timeout: Option<Duration>,
    pub(crate) stream: Option<&'c dyn AsStream>,
    pub(crate) max_blocks: usize,
    pub(crate) copy_engine: bool,
    pub(crate) wire: Option<crate::Wire>,
    #[cfg(feature = "cudarc")]
    pub(crate) launch_event: Option<&'c Arc<cudarc::driver::CudaEvent>>,
}

impl Options<'_> {
    /// As the core takes them, but for the stream, which a passage chooses.
    #[inline]
    pub(crate) fn raw(&self) -> Result<sys::covey_options> {
        Ok(sys::covey_options {
            timeout: seconds(self.timeout),
            max_blocks: c_number("max_blocks", self.max_blocks)?,
            flags: if self.copy_engine { sys::COVEY_CALL_COPY_ENGINE } else { 0 },
            wire: self.wire.map_or(sys::COVEY_WIRE_NONE, |wire| wire as sys::covey_wire),
            #[cfg(feature = "cudarc")]
            launch_event: self.launch_event.map_or(std::ptr::null_mut(), |event| event.cu_event().cast()),
            ..sys::COVEY_OPTIONS_INIT
        })
    }

    /// Prepares the stream of a call on these regions, which is a barrier of streams if it `is_barrier` and has one.
    #[inline(always)]
    pub(crate) fn open<'r, 'a: 'r>(
        &self,
        name: &str,
        handle: &Arc<Handle>,
        regions: impl Iterator<Item = &'r Region<'a>> + Clone,
        is_barrier: bool,
    ) -> Result<(Passage, sys::covey_options)> {
        let mut raw = self.raw()?;
        Passage::require_one_kind(name, regions.clone())?;
        let passage = Passage::open(name, regions, self.stream.map(AsStream::lane), is_barrier)?;
        passage.describe(&mut raw);
        passage.hold_communicator(handle);
        passage.hold(|| self.event());
        Ok((passage, raw))
    }

    /// The event, for work that outlives the call to keep.
    pub(crate) fn event(&self) -> Option<crate::Keep> {
        #[cfg(feature = "cudarc")]
        if let Some(event) = self.launch_event {
            return Some(event.clone());
        }
        None
    }
}

/// The setters of a type that has a field `options`, with this lifetime.
macro_rules! option_setters {
    ($life:lifetime) => {
        /// How long the call may wait, in place of the communicator's time. With `Duration::MAX` it is for ever.
        #[inline]
        pub fn timeout(mut self, timeout: std::time::Duration) -> Self {
            self.options.timeout = Some(timeout);
            self
        }

        /// The stream for a call on GPU memory, in place of its first buffer's. It makes a barrier one of streams.
        #[inline]
        pub fn stream(mut self, stream: &$life impl $crate::AsStream) -> Self {
            self.options.stream = Some(stream);
            self
        }

        /// The most thread blocks that the call's kernels use.
        #[inline]
        pub fn max_blocks(mut self, max_blocks: usize) -> Self {
            self.options.max_blocks = max_blocks;
            self
        }

        /// Whether a collective that only moves data uses the GPU's copy engines. All ranks must agree.
        #[inline]
        pub fn copy_engine(mut self, on: bool) -> Self {
            self.options.copy_engine = on;
            self
        }

        /// What the `f32` or `bf16` of an all-reduce's or a reduce-scatter's sum or average travel as. They are summed in
        /// `f32`, and all ranks get the same bits. Such a call shares no group with another.
        #[inline]
        pub fn wire(mut self, wire: $crate::Wire) -> Self {
            self.options.wire = Some(wire);
            self
        }

        /// An event, made without timing, that fires once the call's thread blocks have all started. A kernel that waits
        /// for it cannot crowd them out.
        #[cfg(feature = "cudarc")]
        #[inline]
        pub fn launch_event(mut self, event: &$life std::sync::Arc<cudarc::driver::CudaEvent>) -> Self {
            self.options.launch_event = Some(event);
            self
        }
    };
}
pub(crate) use option_setters;

/// A collective or a message, with all its arguments.
pub(crate) struct Operation<'o, 'a> {
    pub(crate) name: &'static str,
    pub(crate) verb: Verb<'o>,
    pub(crate) operands: Operands<'a>,
    pub(crate) operator: Operator<'o, 'a>,
}

impl<'a> Operation<'_, 'a> {
    #[inline(always)]
    pub(crate) fn regions(&self) -> impl Iterator<Item = &Region<'a>> + Clone {
        [&self.operands.input, &self.operands.output].into_iter().chain(&*self.operator.regions)
    }

    /// Checks it, and prepares its stream.
    #[inline(always)]
    pub(crate) fn prepare(&mut self, handle: &Arc<Handle>, options: &Options<'_>) -> Result<Prepared> {
        let shape = self.verb.measure(self.name, handle, &mut self.operands)?;
        if !self.operator.extents.is_empty() {
            self.operator.measure(self.name, self.verb.reduced_lengths(handle, &self.operands))?;
        }
        let (passage, mut raw) = options.open(self.name, handle, self.regions(), matches!(self.verb, Verb::Barrier))?;
        passage.hold(|| self.operator.keep.cloned());
        self.operator.describe(&mut raw);
        Ok(Prepared { passage, shape, options: raw })
    }

    /// # Safety
    /// `comm` is claimed and is the one that it was prepared for. Its regions stay borrowed until host work is done,
    /// and until the passage is closed.
    #[inline(always)]
    pub(crate) unsafe fn issue(&self, comm: *mut sys::covey_comm, prepared: Prepared) -> Result<()> {
        // SAFETY: as the caller promises.
        check(unsafe { self.verb.issue(comm, prepared.shape, &self.operator, &prepared.options) })
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Prepared {
    pub(crate) passage: Passage,
    pub(crate) shape: Shape,
    pub(crate) options: sys::covey_options,
}

/// A communicator with options for its calls. It has the same collectives and messages.
///
/// ```
/// use std::time::Duration;
///
/// let comm = covey::Communicator::init()?;
/// comm.timeout(Duration::from_secs(1)).max_blocks(8).all_reduce(&mut [1.0f32; 4], covey::Op::Sum)?;
/// # Ok::<(), covey::Error>(())
/// ```
#[derive(Clone, Copy)]
#[must_use = "it only holds options; make a call on it"]
pub struct Call<'c> {
    pub(crate) comm: &'c Communicator,
    pub(crate) options: Options<'c>,
}

impl<'c> Call<'c> {
    option_setters!('c);

    #[inline(always)]
    pub(crate) fn run(&self, mut operation: Operation<'_, '_>) -> Result<()> {
        let Operation { name, verb, operands, operator } = &mut operation;
        let direct = Passage::direct(&operands.input, &operands.output, self.options.stream.map(AsStream::lane));
        let Some(passage) = direct.filter(|_| operator.regions.is_empty()) else { return self.run_through(operation) };
        let claim = self.comm.handle().claim(name)?;
        let (shape, mut options) = (verb.measure(name, claim.0, operands)?, self.options.raw()?);
        operands.input.admit(name)?;
        operands.output.admit(name)?;
        passage.describe(&mut options);
        operator.describe(&mut options);
        // SAFETY: no group is open and no request is asked for, so host work is done on return. GPU work is on its home.
        let outcome = check(unsafe { verb.issue(claim.raw(), shape, operator, &options) });
        operands.input.announce();
        operands.output.announce();
        outcome
    }

    /// Out of line, so that the usual call is short and keeps its arguments in registers.
    #[cold]
    #[inline(never)]
    fn run_through(self, mut operation: Operation<'_, '_>) -> Result<()> {
        let handle = self.comm.handle();
        let claim = handle.claim(operation.name)?;
        let prepared = operation.prepare(handle, &self.options)?;
        let passage = prepared.passage;
        // SAFETY: no group is open and no request is asked for, so host work is done on return.
        let outcome = unsafe { operation.issue(claim.raw(), prepared) };
        passage.close(operation.regions());
        outcome
    }
}

impl fmt::Debug for Call<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Call").field("comm", self.comm).finish_non_exhaustive()
    }
}

impl Communicator {
    /// Its calls, with the default options.
    #[inline]
    pub fn call(&self) -> Call<'_> {
        Call { comm: self, options: Options::default() }
    }

    /// Short for `call().timeout(timeout)`: see [`Call::timeout`].
    #[inline]
    pub fn timeout(&self, timeout: Duration) -> Call<'_> {
        self.call().timeout(timeout)
    }

    /// Short for `call().stream(stream)`: see [`Call::stream`].
    #[inline]
    pub fn stream<'c>(&'c self, stream: &'c impl AsStream) -> Call<'c> {
        self.call().stream(stream)
    }

    #[inline(always)]
    pub(crate) fn run(&self, operation: Operation<'_, '_>) -> Result<()> {
        self.call().run(operation)
    }
}
