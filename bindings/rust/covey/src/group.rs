//! Calls that run together. The core collects them, and uses their buffers only at the group's end.

use std::cell::RefCell;
use std::sync::Arc;
use std::{fmt, mem, ptr};

use covey_sys as sys;

use crate::call::{Operation, Options, option_setters};
use crate::error::{check, refuse};
use crate::handle::{Claim, Handle, is_in_group};
use crate::operand::Region;
use crate::passage::Passage;
use crate::{Communicator, Keep, Result, graph, log};

/// What a group's calls use.
#[derive(Default)]
pub(crate) struct Uses<'a> {
    /// Each with its call's passage. A call with no buffers has an empty one.
    pub(crate) regions: Vec<(Passage, Region<'a>)>,
    /// What its options named.
    others: Vec<Keep>,
}

/// Collects calls, whose buffers stay borrowed for `'a`. See [`group`] and [`start`](crate::start).
pub struct Group<'a> {
    /// The cell makes `'a` invariant, so that no shorter borrow can pass for it.
    uses: RefCell<Uses<'a>>,
    open: Open,
    claims: RefCell<Vec<Claim<Arc<Handle>>>>,
    is_request: bool,
}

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
pub fn group<'a>(collect: impl FnOnce(&Group<'a>) -> Result<()>) -> Result<()> {
    let group = Group::begin(false)?;
    collect(&group)?;
    // SAFETY: without a request, host work is done on return. The regions are borrowed until the passages are closed.
    let (outcome, uses) = unsafe { group.end(ptr::null_mut()) };
    uses.regions.iter().for_each(|(passage, region)| passage.close([region].into_iter()));
    outcome
}

impl<'a> Group<'a> {
    /// The collectives and messages of `comm`, as members of this group.
    pub fn on<'g>(&'g self, comm: &'g Communicator) -> Member<'g, 'a> {
        Member { group: self, comm, options: Options::default() }
    }

    pub(crate) fn begin(is_request: bool) -> Result<Self> {
        log::connect();
        if is_in_group() {
            refuse!(State, "this thread already has a group open; make the calls through that one, or after it");
        }
        // SAFETY: `Open` ends it.
        check(unsafe { sys::covey_group_begin() })?;
        Ok(Self { uses: RefCell::default(), open: Open, claims: RefCell::default(), is_request })
    }

    /// # Safety
    /// `request` is null or valid. The caller keeps the regions borrowed until the work is done, or for GPU work, until
    /// their homes wait for it.
    pub(crate) unsafe fn end(self, request: *mut *mut sys::covey_request) -> (Result<()>, Uses<'a>) {
        mem::forget(self.open);
        // SAFETY: as the caller promises, and `self` holds the claims.
        (check(unsafe { sys::covey_group_end(request) }), self.uses.into_inner())
    }

    fn claim(&self, handle: &Arc<Handle>) -> Result<*mut sys::covey_comm> {
        let mut claims = self.claims.borrow_mut();
        if !claims.iter().any(|claim| claim.raw() == handle.raw()) {
            claims.push(Claim::new(handle.clone())?);
        }
        Ok(handle.raw())
    }
}

impl fmt::Debug for Group<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Group").finish_non_exhaustive()
    }
}

/// A communicator's collectives and messages, which a [`Group`] checks now and runs at its end.
#[derive(Clone, Copy)]
#[must_use = "it only holds options; make a call on it"]
pub struct Member<'g, 'a> {
    group: &'g Group<'a>,
    comm: &'g Communicator,
    pub(crate) options: Options<'g>,
}

impl<'g, 'a> Member<'g, 'a> {
    option_setters!('g);

    pub(crate) fn run(&self, mut operation: Operation<'_, 'a>) -> Result<()> {
        let comm = self.group.claim(self.comm.handle())?;
        let prepared = operation.prepare(self.comm.handle(), &self.options)?;
        let passage = prepared.passage;
        if self.group.is_request && graph::capturing().is_some() && !matches!(passage, Passage::Captured(_)) {
            refuse!(State, "{}: in a capture, a request takes only calls that are captured", operation.name);
        }
        // SAFETY: the core's group is open, and this one holds the claim and takes the regions.
        unsafe { operation.issue(comm, prepared) }?;
        let Operation { operands, operator, .. } = operation;
        let regions = [operands.input, operands.output].into_iter().chain(operator.regions.iter_mut().map(mem::take));
        let mut uses = self.group.uses.borrow_mut();
        uses.regions.extend(regions.map(|region| (passage, region)));
        uses.others.extend(self.options.stream.map(|stream| Arc::new(stream.to_stream()) as Keep));
        uses.others.extend(self.options.event());
        Ok(())
    }
}

impl fmt::Debug for Member<'_, '_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Member").field("comm", self.comm).finish_non_exhaustive()
    }
}
