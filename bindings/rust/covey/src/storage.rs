//! The memory behind buffers, which graphs and windows share.
//!
//! On a GPU, all work on it is ordered on its home stream: work that runs on another stream waits for the home first,
//! and the home waits for it afterwards. The exception is a request, which borrows a range until it ends. So once no
//! request owns the storage and the home has run dry, nothing uses the memory.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::{Duration, Instant};

use crate::error::refuse;
use crate::guard::lock;
use crate::request::Ticket;
use crate::window::Retained;
use crate::{ErrorKind, Keep, Result, Stream};

/// Addresses, and whether they are written.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Access {
    pub(crate) bytes: Range<usize>,
    pub(crate) writes: bool,
}

impl Access {
    pub(crate) fn conflicts_with(&self, other: &Self) -> bool {
        (self.writes || other.writes) && self.bytes.start.max(other.bytes.start) < self.bytes.end.min(other.bytes.end)
    }
}

pub(crate) struct Storage {
    /// None in host memory.
    pub(crate) home: Option<Stream>,
    /// Frees the memory as it is dropped.
    owner: Option<Keep>,
    /// A request owns its buffers, so these matter only where a graph or a window is a second way to the memory.
    loans: Mutex<Vec<(Access, Arc<Ticket>)>>,
    has_loans: AtomicBool,
    /// How many times graphs hold it.
    pub(crate) captures: AtomicUsize,
    /// The window that it is part of. Captured calls reach it through that, which another binding may free.
    pub(crate) window: Mutex<Weak<Retained>>,
}

impl Storage {
    pub(crate) fn new(home: Option<Stream>, owner: Keep) -> Arc<Self> {
        let (loans, has_loans, captures, window) = Default::default();
        Arc::new(Self { home, owner: Some(owner), loans, has_loans, captures, window })
    }

    /// Refuses an access that would race with an unfinished request.
    #[inline(always)]
    pub(crate) fn admit(&self, name: &str, access: impl FnOnce() -> Access) -> Result<()> {
        // It only saves taking the lock: a thread that must see a loan is ordered after it by other means.
        if self.has_loans.load(Ordering::Relaxed) { self.admit_beside_loans(name, &access()) } else { Ok(()) }
    }

    #[cold]
    fn admit_beside_loans(&self, name: &str, access: &Access) -> Result<()> {
        if lock(&self.loans).iter().any(|(lent, ticket)| lent.conflicts_with(access) && !ticket.is_done()) {
            refuse!(State, "{name}: an unfinished request is using the same memory; wait for that request first");
        }
        Ok(())
    }

    pub(crate) fn lend(&self, access: Access, ticket: &Arc<Ticket>) {
        let mut loans = lock(&self.loans);
        loans.push((access, ticket.clone()));
        self.has_loans.store(true, Ordering::Relaxed);
    }

    pub(crate) fn take_back(&self, ticket: &Arc<Ticket>) {
        let mut loans = lock(&self.loans);
        loans.retain(|(_, borrower)| !Arc::ptr_eq(borrower, ticket));
        self.has_loans.store(!loans.is_empty(), Ordering::Relaxed);
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        if let Some(home) = self.home.take() {
            DROPPED.fetch_add(1, Ordering::SeqCst);
            home.drop_after_work((self.owner.take(), Freeing));
        }
    }
}

/// How many storages on GPUs have been dropped, and how many of those have been freed.
static DROPPED: AtomicUsize = AtomicUsize::new(0);
static FREED: AtomicUsize = AtomicUsize::new(0);

struct Freeing;

impl Drop for Freeing {
    fn drop(&mut self) {
        FREED.fetch_add(1, Ordering::SeqCst);
    }
}

/// Runs `allocate`, and if there is no room, again whenever a dropped buffer has been freed. The work that one waits for
/// may be waiting for this thread, so they get only a while.
pub(crate) fn allocate_with_patience(mut allocate: impl FnMut() -> Result<()>) -> Result<()> {
    const PATIENCE: Duration = Duration::from_secs(5);
    let start = Instant::now();
    loop {
        let freed = FREED.load(Ordering::SeqCst);
        let outcome = allocate();
        if !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfMemory) {
            return outcome;
        }
        loop {
            if DROPPED.load(Ordering::SeqCst) == freed || start.elapsed() > PATIENCE {
                return outcome;
            }
            if FREED.load(Ordering::SeqCst) != freed {
                break;
            }
            thread::sleep(Duration::from_millis(1));
        }
    }
}
