//! Calls that run together. The core collects them, and uses their buffers only at the group's end.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::sync::Arc;
use std::{fmt, mem, ptr};

use covey_sys as sys;

use crate::anchored::Anchored;
use crate::call::{Operation, Options, Prepared, option_setters};
use crate::error::{check, refuse};
use crate::handle::{Claim, Handle, Membership, is_in_group};
use crate::models::Issue;
use crate::operand::Region;
use crate::passage::Passage;
use crate::{Communicator, Input, Keep, Result, graph, machine};

/// What a group's calls use.
#[derive(Default)]
pub(crate) struct Uses<'a> {
    /// Each with its call's passage. A call with no buffers has an empty one.
    pub(crate) regions: Vec<(Passage, Region<'a>)>,
    /// What its options named.
    others: Vec<Keep>,
    /// Operands that the regions borrow.
    held: Vec<Anchored<dyn Send + 'a>>,
}

impl Uses<'_> {
    pub(crate) fn close_passages(&self) {
        self.regions.iter().for_each(|(passage, region)| passage.close([region].into_iter()));
    }
}

/// Collects calls, whose buffers stay borrowed for `'a`. See [`group`] and [`start`](crate::start).
///
/// As with [`std::thread::Scope`], whatever is borrowed for `'env`, from outside the closure, lasts long enough.
pub struct Group<'a, 'env: 'a> {
    /// The cell makes `'a` invariant, so that no shorter borrow can pass for it.
    uses: RefCell<Uses<'a>>,
    open: Cell<Option<Open>>,
    /// The request of a call that the core takes only outside its groups, which has started in the place of one.
    started: Cell<*mut sys::covey_request>,
    claims: RefCell<Vec<Seat>>,
    is_request: bool,
    environment: PhantomData<&'env ()>,
}

/// The membership keeps the rank in the job if the closure drops its communicator, and is dropped after the claim.
type Seat = (Claim<Arc<Handle>>, Arc<Membership>);

/// The core's group, which is cancelled if this is dropped.
struct Open;

impl Drop for Open {
    fn drop(&mut self) {
        // SAFETY: it has no conditions.
        unsafe { sys::covey_group_cancel() };
    }
}

/// Runs the calls that `collect` makes together: none waits for another, and small ones share a launch. They may be on
/// any communicators, and none may read what another writes.
///
/// It then behaves as one call: it waits for host work, and orders GPU work on its streams. If `collect` fails or
/// panics, nothing runs.
///
/// ```
/// let received = covey::spawn(3, |comm| {
///     let (outgoing, mut incoming) = (vec![comm.rank(); 100_000], vec![0usize; 100_000]);
///     covey::group(|group| {
///         group.on(comm).send(&outgoing, (comm.rank() + 1) % 3, 0)?;
///         group.on(comm).recv(&mut incoming, (comm.rank() + 2) % 3, 0)
///     })?;
///     Ok(incoming[0])
/// })?;
/// assert_eq!(received, [2, 0, 1]);
/// # Ok::<(), covey::Error>(())
/// ```
pub fn group<'env>(collect: impl for<'a> FnOnce(&Group<'a, 'env>) -> Result<()>) -> Result<()> {
    let group = Group::begin(false)?;
    collect(&group)?;
    // SAFETY: without a request, host work is done on return. The regions are borrowed until the passages are closed.
    let (outcome, uses) = unsafe { group.end(ptr::null_mut()) };
    uses.close_passages();
    outcome
}

impl<'a> Group<'a, '_> {
    /// The collectives and messages of `comm`, as members of this group.
    pub fn on<'g>(&'g self, comm: &'g Communicator) -> Member<'g, 'a> {
        Member { group: self, comm, options: Options::default() }
    }

    /// Keeps a temporary, such as a range of a [`Buffer`](crate::Buffer), until the calls are done.
    ///
    /// ```
    /// let comm = covey::Communicator::init()?;
    /// let mut buffer = covey::Buffer::from_slice(covey::Host, &[1, 2, 3, 4])?;
    /// covey::group(|group| group.on(&comm).all_gather(&[7, 8], group.hold(buffer.slice_mut(2..)?)))?;
    /// assert_eq!(buffer.to_vec()?, [1, 2, 7, 8]);
    /// # Ok::<(), covey::Error>(())
    /// ```
    pub fn hold<V: Input + Send + 'a>(&self, operand: V) -> &'a mut V {
        let held: Anchored<dyn Send + 'a> = Anchored::new(Box::new(operand));
        let operand = held.as_ptr().cast::<V>();
        self.uses.borrow_mut().held.push(held);
        // SAFETY: the closure works for any `'a`, so the borrow can last only in `uses`, which own the operand. No
        // operand's destructor uses what it borrows, so they can be dropped in any order.
        unsafe { &mut *operand }
    }

    pub(crate) fn begin(is_request: bool) -> Result<Self> {
        machine::prepare();
        if is_in_group() {
            refuse!(State, "this thread already has a group open; make the calls through that one, or after it");
        }
        // SAFETY: `Open` ends it.
        check(unsafe { sys::covey_group_begin() })?;
        Ok(Self {
            uses: RefCell::default(),
            open: Cell::new(Some(Open)),
            started: Cell::new(ptr::null_mut()),
            claims: RefCell::default(),
            is_request,
            environment: PhantomData,
        })
    }

    /// # Safety
    /// `request` is null or valid. The caller keeps the regions borrowed until the work is done, or for GPU work, until
    /// their homes wait for it.
    pub(crate) unsafe fn end(self, request: *mut *mut sys::covey_request) -> (Result<()>, Uses<'a>) {
        if self.has_started() {
            // SAFETY: only a request's group starts early.
            unsafe { request.write(self.started.get()) };
            return (Ok(()), self.uses.into_inner());
        }
        mem::forget(self.open);
        // SAFETY: as the caller promises, and `self` holds the claims.
        (check(unsafe { sys::covey_group_end(request) }), self.uses.into_inner())
    }

    /// Whether work has begun before the end. The caller of `begin` must then end the group, whatever happens.
    pub(crate) fn has_started(&self) -> bool {
        !self.started.get().is_null()
    }

    /// Makes a call that no group of the core's takes. It is refused there, unless it is a request's first.
    fn issue_alone(
        &self,
        mut options: sys::covey_options,
        issue: impl FnOnce(&sys::covey_options) -> Result<()>,
    ) -> Result<()> {
        if !self.is_request || !self.uses.borrow().regions.is_empty() {
            return issue(&options);
        }
        drop(self.open.take());
        options.request = self.started.as_ptr();
        let outcome = issue(&options);
        // SAFETY: `Open` ends it.
        if outcome.is_err() && unsafe { sys::covey_group_begin() } == sys::COVEY_OK {
            self.open.set(Some(Open));
        }
        outcome
    }

    fn claim(&self, comm: &Communicator) -> Result<*mut sys::covey_comm> {
        let open = self.open.take();
        let is_open = open.is_some();
        self.open.set(open);
        if !is_open {
            refuse!(State, "a call for a model, or one with a wire, is the only call of its request; start another");
        }
        let mut claims = self.claims.borrow_mut();
        if !claims.iter().any(|(claim, _)| claim.raw() == comm.as_raw()) {
            claims.push((Claim::new(comm.handle().clone())?, comm.membership.clone()));
        }
        Ok(comm.as_raw())
    }
}

impl fmt::Debug for Group<'_, '_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Group").finish_non_exhaustive()
    }
}

/// A communicator's collectives and messages, which a [`Group`] checks now and runs at its end.
#[derive(Clone, Copy)]
#[must_use = "it only holds options; make a call on it"]
pub struct Member<'g, 'a> {
    group: &'g Group<'a, 'a>,
    pub(crate) comm: &'g Communicator,
    pub(crate) options: Options<'g>,
}

impl<'g, 'a> Member<'g, 'a> {
    option_setters!('g);

    pub(crate) fn run(&self, mut operation: Operation<'_, 'a>) -> Result<()> {
        let comm = self.group.claim(self.comm)?;
        let prepared = operation.prepare(self.comm.handle(), &self.options)?;
        let passage = prepared.passage;
        self.admit(operation.name, passage)?;
        // SAFETY: the core's group is open or a request is asked for. This one holds the claim and takes the regions.
        let issue = |options: &_| unsafe { operation.issue(comm, Prepared { options: *options, ..prepared }) };
        if self.options.wire.is_none() {
            issue(&prepared.options)?;
        } else {
            self.group.issue_alone(prepared.options, issue).inspect_err(|_| passage.close(operation.regions()))?;
        }
        let Operation { operands, operator, .. } = operation;
        self.keep(
            passage,
            [operands.input, operands.output].into_iter().chain(operator.regions.iter_mut().map(mem::take)),
        );
        Ok(())
    }

    pub(crate) fn run_alone(&self, name: &str, regions: &mut [Region<'a>], issue: impl Issue) -> Result<()> {
        let comm = self.group.claim(self.comm)?;
        let (passage, options) = self.options.open(name, self.comm.handle(), regions.iter(), false)?;
        self.admit(name, passage)?;
        self.group
            .issue_alone(options, |options| check(issue(comm, options)))
            .inspect_err(|_| passage.close(regions.iter()))?;
        self.keep(passage, regions.iter_mut().map(mem::take).chain([Region::default()]));
        Ok(())
    }

    fn admit(&self, name: &str, passage: Passage) -> Result<()> {
        if self.group.is_request && graph::capturing().is_some() && !matches!(passage, Passage::Captured(_)) {
            refuse!(State, "{name}: in a capture, a request takes only calls that are captured");
        }
        Ok(())
    }

    fn keep(&self, passage: Passage, regions: impl Iterator<Item = Region<'a>>) {
        let mut uses = self.group.uses.borrow_mut();
        uses.regions.extend(regions.map(|region| (passage, region)));
        uses.others.extend(self.options.stream.map(|stream| Arc::new(stream.to_stream()) as Keep));
        uses.others.extend(self.options.event());
    }
}

impl fmt::Debug for Member<'_, '_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Member").field("comm", self.comm).finish_non_exhaustive()
    }
}
