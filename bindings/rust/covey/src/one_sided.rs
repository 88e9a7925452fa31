//! Calls on a peer's part of a window, in which that peer takes no part.

use std::ffi::c_int;
use std::time::Duration;
use std::{fmt, mem};

use covey_sys as sys;

use crate::call::Options;
use crate::error::{check, refuse};
use crate::operand::{Origin, Region};
use crate::passage::Passage;
use crate::{AsStream, Element, Input, Output, Result, Window};

/// A change to one of a peer's signals.
///
/// Each rank's part of a window has [`COUNT`](Self::COUNT) signals, even if it is empty. They are counters that start
/// at 0. A wait resets nothing, so a loop waits for 1, then 2, and so on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signal {
    index: usize,
    value: u64,
    op: sys::covey_signal_op,
}

impl Signal {
    /// How many each part has.
    pub const COUNT: usize = sys::COVEY_WINDOW_SIGNALS;

    /// Adds `value` to the signal `index`.
    pub const fn add(index: usize, value: u64) -> Self {
        Self { index, value, op: sys::COVEY_SIGNAL_ADD }
    }

    /// Stores `value` in the signal `index`.
    pub const fn set(index: usize, value: u64) -> Self {
        Self { index, value, op: sys::COVEY_SIGNAL_SET }
    }
}

#[inline]
fn signal_index(name: &str, index: usize) -> Result<c_int> {
    if index >= Signal::COUNT {
        refuse!(Argument, "{name}: the signal's index is {index}; pass one from 0 to {}", Signal::COUNT - 1);
    }
    Ok(index as c_int)
}

/// An element that [`Window::atomic_add`] takes: an integer or a float of 32 or 64 bits. Only this crate implements it.
#[diagnostic::on_unimplemented(
    message = "Covey cannot add `{Self}` atomically",
    note = "atomic additions take integers and floats of 32 or 64 bits"
)]
pub trait AtomicElement: Element + sealed::Sealed {}

mod sealed {
    pub trait Sealed {}
}

macro_rules! atomic_elements {
    ($($number:ty),+) => {$(
        impl sealed::Sealed for $number {}
        impl AtomicElement for $number {}
    )+};
}

atomic_elements!(i32, u32, i64, u64, isize, usize, f32, f64);

/// A window with options for its calls. It has the same one-sided calls.
///
/// ```
/// use std::time::Duration;
///
/// let comm = covey::Communicator::init()?;
/// let window = comm.window::<u8>(covey::Host, 0)?;
/// let error = window.timeout(Duration::from_millis(10)).wait(0, 1).unwrap_err(); // nobody signals
/// assert_eq!(error.kind(), covey::ErrorKind::Timeout);
/// # Ok::<(), covey::Error>(())
/// ```
#[derive(Clone, Copy)]
#[must_use = "it only holds options; make a call on it"]
pub struct WindowCall<'w, T> {
    window: &'w Window<T>,
    options: Options<'w>,
}

impl<T: Element> Window<T> {
    /// Its calls, with the default options.
    #[inline]
    pub fn call(&self) -> WindowCall<'_, T> {
        WindowCall { window: self, options: Options::default() }
    }

    /// Short for `call().timeout(timeout)`: see [`WindowCall::timeout`].
    #[inline]
    pub fn timeout(&self, timeout: Duration) -> WindowCall<'_, T> {
        self.call().timeout(timeout)
    }

    /// Short for `call().stream(stream)`: see [`WindowCall::stream`].
    #[inline]
    pub fn stream<'w>(&'w self, stream: &'w impl AsStream) -> WindowCall<'w, T> {
        self.call().stream(stream)
    }

    /// This rank's signal `index` as it is now. It waits for no stream, and cannot be captured.
    #[inline]
    pub fn read_signal(&self, index: usize) -> Result<u64> {
        let (index, mut value) = (signal_index("read_signal", index)?, 0);
        let _claim = self.handle.claim("read_signal")?;
        // SAFETY: its communicator is claimed.
        check(unsafe { sys::covey_window_read_signal(self.as_raw(), index, &mut value) }).map(|()| value)
    }
}

/// Elements of a peer's part.
struct Target<'w> {
    peer: c_int,
    byte_offset: usize,
    region: Region<'w>,
}

impl<'w, T: Element> WindowCall<'w, T> {
    /// How long the call may wait, in place of the communicator's time. With `Duration::MAX` it is for ever.
    #[inline]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.options.timeout = Some(timeout);
        self
    }

    /// The stream for a call on a GPU window, in place of the window's. Each of the two then waits for the other.
    #[inline]
    pub fn stream(mut self, stream: &'w impl AsStream) -> Self {
        self.options.stream = Some(stream);
        self
    }

    #[inline(always)]
    fn target(&self, name: &str, rank: usize, offset: usize, count: usize, writes: bool) -> Result<Target<'w>> {
        let peer = self.window.handle.peer(name, "peer", rank)?;
        let len = self.window.parts[rank].len;
        if offset.checked_add(count).is_none_or(|end| end > len) {
            refuse!(
                Argument,
                "{name}: {count} elements at offset {offset} lie outside rank {rank}'s part, which has {len}"
            );
        }
        let region = self.window.region(rank, offset, count, writes);
        Ok(Target { peer, byte_offset: offset * size_of::<T>(), region })
    }

    /// For a call that moves no data, but is ordered with those that do.
    #[inline(always)]
    fn no_elements(&self) -> Region<'w> {
        self.window.region(self.window.handle.rank, 0, 0, false)
    }

    /// The first region is the window's. `issue` runs under a claim, and may use the regions until it returns, or on a
    /// GPU, in work that it queues as the options say.
    #[inline(always)]
    fn run<const N: usize>(
        &self,
        name: &str,
        regions: [&Region<'_>; N],
        issue: impl FnOnce(*mut sys::covey_window, &sys::covey_options) -> sys::covey_status,
    ) -> Result<()> {
        let (window, mut options) = (self.window, self.options.raw()?);
        let on_gpu = regions[0].home().is_some();
        if regions[1..].iter().any(|region| region.home().is_some() != on_gpu && (region.count > 0 || !on_gpu)) {
            let (there, here) = if on_gpu { ("on a GPU", "in host memory") } else { ("in host memory", "on a GPU") };
            refuse!(Argument, "{name}: the window is {there} and a buffer {here}; copy it to the window's kind");
        }
        let _claim = window.handle.claim(name)?;
        let passage = Passage::open(name, regions.into_iter(), self.options.stream.map(AsStream::lane), false)?;
        passage.describe(&mut options);
        window.hold(passage);
        let outcome = check(issue(window.as_raw(), &options));
        passage.close(regions.into_iter());
        outcome
    }

    #[inline(always)]
    fn add(&self, name: &str, input: Region<'_>, before: Option<Region<'_>>, peer: usize, offset: usize) -> Result<()> {
        let (count, mut source, number) = (input.count, input.address, &mut None);
        let Target { peer, byte_offset, region } = self.target(name, peer, offset, count, true)?;
        if let Some(Region { count: room, .. }) = before.as_ref().filter(|before| before.count != count) {
            refuse!(Argument, "{name}: the input has {count} elements and `before` {room}; pass as many in both");
        }
        let (mut input, before) = (input, before.unwrap_or_default());
        if count == 1 && region.home().is_some() && matches!(input.origin, Origin::Slice(_)) {
            // The core reads a number at once only if it is not pinned, which a slice may be.
            // SAFETY: the region is a slice of one `T`.
            source = (&raw mut *number.insert(unsafe { mem::take(&mut input).address.cast::<T>().read() })).cast();
        }
        // SAFETY: `run` guards the regions, which have `count` elements, and the number is read before this returns.
        self.run(name, [&region, &input, &before], |window, options| unsafe {
            sys::covey_window_atomic_add(
                window,
                peer,
                byte_offset,
                source,
                before.address,
                count as u64,
                T::TYPE.raw(),
                options,
            )
        })
    }
}

/// Defines each call on `WindowCall`, and on `Window` with the default options.
macro_rules! calls {
    ($bound:ident: $($(#[$doc:meta])* fn $name:ident($call:ident $(, $argument:ident: $type:ty)*) $body:block)+) => {
        impl<T: $bound> Window<T> {$(
            $(#[$doc])*
            #[inline]
            pub fn $name(&self $(, $argument: $type)*) -> Result<()> {
                self.call().$name($($argument),*)
            }
        )+}

        impl<T: $bound> WindowCall<'_, T> {$(
            #[doc = concat!("As [`Window::", stringify!($name), "`].")]
            #[inline]
            pub fn $name(&self $(, $argument: $type)*) -> Result<()> {
                let $call = self;
                $body
            }
        )+}
    };
}

calls! {
    Element:

    /// Copies `input` into the peer's part, from element `offset` on. The peer may be this rank.
    ///
    /// `input` is of the window's kind, host or GPU, and may be reused once the call has ended. The data is known to
    /// have arrived only after a [`flush`](Self::flush), or once the peer has seen a later signal.
    fn put(call, input: &(impl Input<Element = T> + ?Sized), peer: usize, offset: usize) {
        let input = input.region();
        let Target { peer, byte_offset, region } = call.target("put", peer, offset, input.count, true)?;
        // SAFETY: `run` guards the regions.
        call.run("put", [&region, &input], |window, options| unsafe {
            sys::covey_window_put(window, peer, byte_offset, input.address, input.bytes(), options)
        })
    }

    /// A [`put`](Self::put) and then a [`signal`](Self::signal), at the cost of one call.
    fn put_signal(call, input: &(impl Input<Element = T> + ?Sized), peer: usize, offset: usize, signal: Signal) {
        let (input, index) = (input.region(), signal_index("put_signal", signal.index)?);
        let Target { peer, byte_offset, region } = call.target("put_signal", peer, offset, input.count, true)?;
        let (source, bytes, Signal { value, op, .. }) = (input.address, input.bytes(), signal);
        // SAFETY: `run` guards the regions.
        call.run("put_signal", [&region, &input], |window, options| unsafe {
            sys::covey_window_put_signal(window, peer, byte_offset, source, bytes, index, value, op, options)
        })
    }

    /// Fills `output` from the peer's part, from element `offset` on.
    fn get(call, output: &mut (impl Output<Element = T> + ?Sized), peer: usize, offset: usize) {
        let output = output.region_mut();
        let Target { peer, byte_offset, region } = call.target("get", peer, offset, output.count, false)?;
        // SAFETY: `run` guards the regions.
        call.run("get", [&region, &output], |window, options| unsafe {
            sys::covey_window_get(window, peer, byte_offset, output.address, output.bytes(), options)
        })
    }

    /// Changes a signal of the peer's, after all that this rank has put or added to that peer's part.
    fn signal(call, peer: usize, signal: Signal) {
        let (peer, index) = (call.window.handle.peer("signal", "peer", peer)?, signal_index("signal", signal.index)?);
        // SAFETY: `run` holds the claim.
        call.run("signal", [&call.no_elements()], |window, options| unsafe {
            sys::covey_window_signal(window, peer, index, signal.value, signal.op, options)
        })
    }

    /// Waits until this rank's signal `index` is at least `value`, and resets nothing. On a GPU it is the stream that
    /// waits. A wait that times out fails the communicator.
    ///
    /// A captured wait keeps its value. So for the next replay, set the signal back to 0 after the wait, and only then
    /// tell the sender to go on.
    fn wait(call, index: usize, value: u64) {
        let index = signal_index("wait", index)?;
        // SAFETY: `run` holds the claim.
        call.run("wait", [&call.no_elements()], |window, options| unsafe {
            sys::covey_window_wait(window, index, value, options)
        })
    }

    /// Waits until this rank's puts, additions and signals have arrived. On a GPU it is the stream that waits.
    fn flush(call) {
        // SAFETY: `run` holds the claim.
        call.run("flush", [&call.no_elements()], |window, options| unsafe { sys::covey_window_flush(window, options) })
    }
}

calls! {
    AtomicElement:

    /// Adds `input` to the peer's elements from `offset` on, each atomically among all such calls. On a GPU window too,
    /// `input` may be one plain number.
    fn atomic_add(call, input: &(impl Input<Element = T> + ?Sized), peer: usize, offset: usize) {
        call.add("atomic_add", input.region(), None, peer, offset)
    }

    /// As [`atomic_add`](Self::atomic_add), and stores what the elements held in `before`, which is of the window's
    /// kind.
    ///
    /// ```
    /// let mut tickets = covey::spawn(3, |comm| {
    ///     let (counter, mut ticket) = (comm.window::<u64>(covey::Host, 1)?, 0);
    ///     counter.atomic_fetch_add(&1, &mut ticket, 0, 0)?;
    ///     counter.free()?;
    ///     Ok(ticket)
    /// })?;
    /// tickets.sort();
    /// assert_eq!(tickets, [0, 1, 2]);
    /// # Ok::<(), covey::Error>(())
    /// ```
    fn atomic_fetch_add(
        call,
        input: &(impl Input<Element = T> + ?Sized),
        before: &mut (impl Output<Element = T> + ?Sized),
        peer: usize,
        offset: usize
    ) {
        call.add("atomic_fetch_add", input.region(), Some(before.region_mut()), peer, offset)
    }
}

impl<T: Element> fmt::Debug for WindowCall<'_, T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("WindowCall").field("window", self.window).finish_non_exhaustive()
    }
}
