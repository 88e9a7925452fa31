//! Work that goes on by itself.
//!
//! A request owns its buffers, on the heap, and gives them up only once the core is done with them. So forgetting it
//! only leaks them, and dropping it leaves them to be dropped when the work ends.

use std::ffi::c_void;
use std::panic::{self, AssertUnwindSafe};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::{fmt, mem, ptr};

use covey_sys as sys;

use crate::anchored::Anchored;
use crate::call::{Options, option_setters};
use crate::error::check;
use crate::group::Uses;
use crate::guard::{call_back, contain, is_in_callback, lock};
use crate::passage::Passage;
use crate::stream::{self, Lane};
use crate::{Communicator, Failed, Group, Member, Result, background, graph};

/// The core's request.
pub(crate) struct Ticket(*mut sys::covey_request);

// SAFETY: any thread may call the request functions at any time.
unsafe impl Send for Ticket {}
// SAFETY: likewise.
unsafe impl Sync for Ticket {}

impl Ticket {
    pub(crate) fn is_done(&self) -> bool {
        // SAFETY: the request is valid.
        unsafe { sys::covey_request_test(self.0) != sys::COVEY_IN_PROGRESS }
    }

    fn wait(&self) -> Result<()> {
        // SAFETY: the request is valid.
        check(unsafe { sys::covey_request_wait(self.0) })
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        // SAFETY: nothing else has it.
        unsafe { sys::covey_request_free(self.0) }
    }
}

/// Dropping it is sound only once the work has ended.
struct Work<D> {
    ticket: Arc<Ticket>,
    /// They borrow from `buffers`, and are not really static. They are dropped first.
    uses: Box<Uses<'static>>,
    buffers: Anchored<D>,
}

// SAFETY: the regions point into the buffers or static memory, and their origins are `Sync`.
unsafe impl<D: Send> Send for Work<D> {}
// SAFETY: a shared reference gives no way to the buffers.
unsafe impl<D: Send> Sync for Work<D> {}

impl<D> Work<D> {
    fn captured_on(&self) -> Option<Lane> {
        self.uses.regions.iter().find_map(|(passage, _)| match passage {
            Passage::Captured(lane) => Some(*lane),
            _ => None,
        })
    }

    /// The streams that must wait for the work if its buffers are given up while the GPU may still use them.
    fn lanes(&self) -> Vec<Lane> {
        if let Some(lane) = self.captured_on() {
            return vec![lane];
        }
        let mut lanes = Vec::new();
        for lane in self.uses.regions.iter().flat_map(|(passage, region)| [passage.lane(), region.home()]).flatten() {
            if !lanes.contains(&lane) {
                lanes.push(lane);
            }
        }
        lanes
    }

    /// Waits for host work if there is a stream at all, and tries every stream even after a failure.
    fn order(&self, lanes: &[Lane]) -> Result<()> {
        // SAFETY: the request is valid, and the buffers and `uses` keep the streams.
        let order = |lane: &Lane| check(unsafe { sys::covey_request_order(self.ticket.0, lane.raw) });
        let outcome = lanes.iter().map(order).fold(Ok(()), Result::and);
        self.uses.regions.iter().for_each(|(_, region)| region.announce());
        outcome
    }

    /// Waits until host work has ended, and GPU work has either ended or is ordered before any other use.
    fn wait(&self) -> Result<()> {
        // After a failure the core stops waiting for a GPU that is held up.
        self.ticket.wait().inspect_err(|_| _ = self.order(&self.lanes()))
    }

    /// After `wait` or `order`.
    fn conclude(self, outcome: Result<()>) -> Result<D, Failed<D>> {
        let storages = self.uses.regions.iter().filter_map(|(_, region)| region.storage());
        storages.for_each(|storage| storage.take_back(&self.ticket));
        drop(self.uses);
        let buffers = *self.buffers.into_box();
        match outcome {
            Ok(()) => Ok(buffers),
            Err(error) => Err(Failed { error, buffers }),
        }
    }

    fn finish(self) -> Result<D, Failed<D>> {
        self.uses.regions.iter().for_each(|(_, region)| region.adopt_thread());
        let outcome = self.wait();
        self.conclude(outcome)
    }

    /// Once it has ended. The outcome of host work is left for the communicator to report.
    fn discard(self)
    where
        D: Send + 'static,
    {
        let lanes = self.lanes();
        if lanes.is_empty() {
            return drop(self.conclude(Ok(())));
        }
        // SAFETY: the request is valid.
        if unsafe { sys::covey_request_test(self.ticket.0) } == sys::COVEY_ERROR_STATE {
            return drop(self.finish()); // it is part of a capture, or of the process that forked this one
        }
        // A slice of cudarc's is freed on its stream, which would spoil a capture there.
        stream::between_captures(lanes, || drop(self.finish()));
    }
}

/// Starts a [`group`](crate::group()) and returns at once. The request owns `buffers`, and `collect` makes its calls on
/// them. If it is refused, they come back in the error.
///
/// A call for a model, or one with a wire, must be the only call, and starts at once. If `collect` fails after that, this
/// waits for it.
///
/// ```
/// let received = covey::spawn(2, |comm| {
///     let peer = 1 - comm.rank();
///     let exchange = covey::start((vec![comm.rank(); 100_000], vec![9usize; 100_000]), |group, (outgoing, incoming)| {
///         group.on(comm).send(outgoing, peer, 0)?;
///         group.on(comm).recv(incoming, peer, 0)
///     })?;
///     let (_, incoming) = exchange.wait()?;
///     Ok(incoming[0])
/// })?;
/// assert_eq!(received, [1, 0]);
/// # Ok::<(), covey::Error>(())
/// ```
pub fn start<D: Send + 'static>(
    buffers: D,
    collect: impl for<'a> FnOnce(&Group<'a, 'static>, &'a mut D) -> Result<()>,
) -> Result<Request<D>, Failed<D>> {
    let buffers = Anchored::new(Box::new(buffers));
    let mut raw = ptr::null_mut();
    let mut afterwards = Ok(Ok(()));
    let collected = Group::begin(true).and_then(|group| {
        // SAFETY: `collect` works for any lifetime, so only the group can keep the borrow, and what it calls on is
        // within the buffers or static. Nothing touches the buffers until `Work` has dropped the regions.
        let collected = panic::catch_unwind(AssertUnwindSafe(|| collect(&group, unsafe { &mut *buffers.as_ptr() })));
        if group.has_started() {
            afterwards = collected;
        } else {
            collected.unwrap_or_else(|payload| panic::resume_unwind(payload))?;
        }
        // SAFETY: the request keeps the regions. After an error, any work that is left is on the passages' streams.
        let (outcome, uses) = unsafe { group.end(&mut raw) };
        outcome.inspect_err(|_| uses.close_passages()).map(|()| Box::new(uses))
    });
    let uses = match collected {
        Ok(uses) => uses,
        Err(error) => return Err(Failed { error, buffers: *buffers.into_box() }),
    };
    let ticket = Arc::new(Ticket(raw));
    for (passage, region) in &uses.regions {
        if let Some(storage) = region.storage().filter(|_| !matches!(passage, Passage::Captured(_))) {
            storage.lend(region.access(), &ticket);
        }
    }
    let request = Request { work: Some(Work { ticket, uses, buffers }), waker: None };
    match afterwards {
        Ok(Ok(())) => Ok(request),
        Ok(Err(error)) => Err(Failed { error, buffers: request.wait().unwrap_or_else(|failed| failed.buffers) }),
        Err(payload) => {
            drop(request); // its buffers stay until the work ends
            panic::resume_unwind(payload)
        }
    }
}

/// A communicator's collectives and messages, as requests. Each takes its buffers by value, and its request gives them
/// back: the one, or `(input, output)`. An op that borrows memory needs [`start`].
#[derive(Clone, Copy)]
#[must_use = "it only holds options; make a call on it"]
pub struct Start<'c> {
    comm: &'c Communicator,
    pub(crate) options: Options<'c>,
}

impl Communicator {
    /// Its calls, as [requests](Request).
    pub fn start(&self) -> Start<'_> {
        Start { comm: self, options: Options::default() }
    }
}

impl<'c> Start<'c> {
    option_setters!('c);

    pub(crate) fn run<D: Send + 'static>(
        &self,
        buffers: D,
        call: impl for<'a> FnOnce(Member<'_, 'a>, &'a mut D) -> Result<()>,
    ) -> Result<Request<D>, Failed<D>> {
        start(buffers, |group, buffers| {
            let mut member = group.on(self.comm);
            member.options = self.options;
            call(member, buffers)
        })
    }
}

impl fmt::Debug for Start<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Start").field("comm", self.comm).finish_non_exhaustive()
    }
}

/// Work that progresses by itself, and the buffers `D` that it owns until it is done.
///
/// It is a future for any executor: the core wakes its task when the work ends. Dropping it, as a cancelled task does,
/// neither blocks nor stops the work, which the peers are part of; the buffers are dropped when it ends. On a GPU the
/// work starts after what its stream holds, and does not hold that stream up.
///
/// The waker runs inside the core, so calls on communicators are refused until it has returned.
///
/// ```
/// use covey::{Communicator, Op};
///
/// // With `&mut`, the future is `Send`.
/// async fn total(comm: &mut Communicator, x: Vec<f32>) -> covey::Result<Vec<f32>> {
///     Ok(comm.start().all_reduce(x, Op::Sum)?.await?)
/// }
///
/// // One thread can drive several ranks, and needs no executor.
/// let comms = Communicator::create_all(2)?;
/// let first = comms[0].start().all_reduce(vec![1, 2], Op::Sum)?;
/// let second = comms[1].start().all_reduce(vec![10, 20], Op::Sum)?;
/// assert_eq!([first.wait()?, second.wait()?], [[11, 22]; 2]);
/// # Ok::<(), covey::Error>(())
/// ```
#[must_use = "the work goes on if the request is dropped, but its result and its buffers are lost"]
pub struct Request<D: Send + 'static> {
    /// None once the buffers are given back.
    work: Option<Work<D>>,
    /// Shared with the core's callback, once the future has had to wait.
    waker: Option<Arc<Mutex<Option<Waker>>>>,
}

impl<D: Send + 'static> Request<D> {
    /// Whether the work has ended, well or not. It never waits.
    pub fn is_done(&self) -> bool {
        self.work.as_ref().is_none_or(|work| work.ticket.is_done())
    }

    /// Blocks until the work is done, on the GPU too.
    ///
    /// # Panics
    /// If the future has already given its result. Also in a waker, a subscriber or an op's closure, unless the work
    /// [is done](Self::is_done): there it could wait for this very thread, and an error would have to give the buffers
    /// back.
    pub fn wait(mut self) -> Result<D, Failed<D>> {
        self.take_to_block().finish()
    }

    /// Makes the streams of the calls and of their buffers wait for the GPU work, and blocks only for host work. A
    /// request that was started in a capture ends this way, within that capture.
    ///
    /// # Panics
    /// As [`wait`](Self::wait).
    pub fn order(mut self) -> Result<D, Failed<D>> {
        let work = self.take_to_block();
        let lanes = work.lanes();
        // A stream that is capturing cannot wait for work from outside.
        if lanes.is_empty() || (graph::capturing().is_some() && work.captured_on().is_none()) {
            return work.finish();
        }
        let outcome = work.order(&lanes).inspect_err(|_| _ = work.ticket.wait());
        work.conclude(outcome)
    }

    /// It panics while the request still has the work, so that the buffers stay until that ends.
    fn take_to_block(&mut self) -> Work<D> {
        assert!(
            !is_in_callback() || self.is_done(),
            "a callback of Covey's cannot block on an unfinished request; await it, or wait on another thread"
        );
        self.take()
    }

    fn take(&mut self) -> Work<D> {
        self.work.take().expect("this request has already given its result")
    }

    /// Has the core wake this task when the work ends, and says whether it will.
    fn subscribe(&mut self, raw: *mut sys::covey_request, waker: &Waker) -> bool {
        unsafe extern "C" fn wake(slot: *mut c_void) {
            // SAFETY: it is the reference that was given away below, and the core calls once.
            let slot = unsafe { Arc::from_raw(slot.cast_const().cast::<Mutex<Option<Waker>>>()) };
            let waker = lock(&slot).take();
            _ = call_back(move || (waker.map(Waker::wake), drop(slot)));
        }
        let waker = Some(waker.clone());
        if let Some(slot) = &self.waker {
            let earlier = mem::replace(&mut *lock(slot), waker);
            _ = contain(|| drop(earlier)); // a panic in a request's destructor would free buffers that are in use
            return true;
        }
        let given = Arc::into_raw(self.waker.insert(Arc::new(Mutex::new(waker))).clone());
        // SAFETY: the request is valid. If the core does not take the reference, it is taken back.
        unsafe {
            let subscribed = sys::covey_request_notify(raw, Some(wake), given.cast_mut().cast()) == sys::COVEY_OK;
            if !subscribed {
                drop(Arc::from_raw(given));
            }
            subscribed
        }
    }
}

impl<D: Send + 'static> Unpin for Request<D> {}

impl<D: Send + 'static> Future for Request<D> {
    type Output = Result<D, Failed<D>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let raw = self.work.as_ref().map(|work| work.ticket.0);
        // The second test catches an end that woke the earlier waker.
        if raw.is_some_and(|raw| !self.is_done() && self.subscribe(raw, context.waker()) && !self.is_done()) {
            return Poll::Pending;
        }
        Poll::Ready(self.take().finish())
    }
}

impl<D: Send + 'static> Drop for Request<D> {
    fn drop(&mut self) {
        let Some(ticket) = self.work.as_ref().map(|work| work.ticket.clone()) else { return };
        // This lets go of the task. And unlike a test, the core's callback does not count as a report of a failure.
        let has_ended = if self.subscribe(ticket.0, Waker::noop()) {
            self.waker.as_mut().and_then(Arc::get_mut).is_some()
        } else {
            ticket.is_done()
        };
        let work = self.take();
        if has_ended {
            return work.discard();
        }
        // SAFETY: the request is valid, and the core calls back once if it succeeds.
        let queued = unsafe {
            background::queue_when(
                move || work.discard(),
                |due, job| sys::covey_request_notify(ticket.0, Some(due), job),
            )
        };
        mem::forget(queued); // the buffers of work whose end cannot be known must stay
    }
}

impl<D: Send + 'static> fmt::Debug for Request<D> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Request").field("done", &self.is_done()).finish()
    }
}
