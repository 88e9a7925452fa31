//! Buffers that calls use where they lie. The core holds their storage until it is done with them.

use std::ffi::c_void;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Weak};
use std::{fmt, ptr};

use covey_sys as sys;

use crate::error::{check, refuse};
use crate::guard::contain;
use crate::handle::Handle;
use crate::storage::Storage;
use crate::{Buffer, Communicator, Element, Failed, Input, Result, Stream, graph};

/// A [`Buffer`] that the peers have mapped, so that calls use it with no staging copy.
///
/// ```
/// use covey::{Buffer, Host, Op};
///
/// covey::spawn(2, |comm| {
///     let mut x = Buffer::from_slice(Host, &[1.0f32; 100_000])?;
///     let registration = comm.register(&x)?;
///     comm.all_reduce(&mut x, Op::Sum)?;
///     assert!(registration.is_shared());
///     Ok(registration.free()?)
/// })?;
/// # Ok::<(), covey::Error>(())
/// ```
///
/// # Dropping
/// Dropping it leaves the memory registered, and allocated, until the communicator closes.
pub struct Registration {
    handle: Arc<Handle>,
    raw: Arc<AtomicPtr<sys::covey_buffer>>,
    storage: Weak<Storage>,
    is_shared: bool,
}

/// The core holds it until it frees its handle.
struct Entry {
    /// Null from then on. Claims on the communicator order its uses.
    raw: Arc<AtomicPtr<sys::covey_buffer>>,
    _storage: Arc<Storage>,
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.raw.store(ptr::null_mut(), Ordering::Relaxed);
    }
}

impl Communicator {
    /// Lets calls use this rank's buffer where it lies. It is not collective. Memory that cannot be shared, such as a
    /// `Vec`'s between processes, is staged as before.
    pub fn register<T: Element>(&self, buffer: &Buffer<T>) -> Result<Registration> {
        let claim = self.handle().claim("register")?;
        let (region, mut raw) = (buffer.region(), ptr::null_mut());
        // The address of an empty range may lie in anything.
        let address = if buffer.is_empty() { ptr::null_mut() } else { region.address };
        // SAFETY: it is claimed, and the entry keeps the memory from here on.
        check(unsafe { sys::covey_buffer_register(claim.raw(), address, region.bytes(), &mut raw) })?;
        let shared = Arc::new(AtomicPtr::new(raw));
        let entry = Arc::into_raw(Arc::new(Entry { raw: shared.clone(), _storage: buffer.storage.clone() }));
        // SAFETY: the claim keeps the handle valid, and the core calls back once.
        let is_shared = unsafe {
            sys::covey_buffer_notify(raw, Some(release::<Entry>), entry.cast_mut().cast());
            sys::covey_buffer_is_shared(raw) != 0
        };
        Ok(Registration {
            handle: self.handle().clone(),
            raw: shared,
            storage: Arc::downgrade(&buffer.storage),
            is_shared,
        })
    }
}

impl Registration {
    /// False if the memory could not be shared, so that calls stage it.
    pub fn is_shared(&self) -> bool {
        self.is_shared
    }

    /// Ends it, after the communicator's calls and requests if any used the buffer. It is not collective, and does
    /// nothing once the communicator is closed.
    ///
    /// It is refused while a [`Graph`](crate::Graph) uses the buffer, or another that was split from the same memory.
    /// The registration then comes back.
    pub fn free(self) -> Result<(), Failed<Self>> {
        self.end().map_err(|error| Failed { error, buffers: self })
    }

    fn end(&self) -> Result<()> {
        let _claim = self.handle.claim("free")?;
        let raw = self.raw.load(Ordering::Relaxed);
        let Some(storage) = self.storage.upgrade().filter(|_| !raw.is_null()) else { return Ok(()) };
        require_idle("free", &[&storage])?;
        // SAFETY: the core has not freed the handle, the claim keeps it from doing so, and no replay uses the memory.
        check(unsafe { sys::covey_buffer_deregister(raw) })
    }
}

impl fmt::Debug for Registration {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Registration").field("is_shared", &self.is_shared).finish_non_exhaustive()
    }
}

/// For the core to call once it is done with memory.
///
/// # Safety
/// `context` is from `Arc::<K>::into_raw`, and is given up.
pub(crate) unsafe extern "C" fn release<K: Send + Sync>(context: *mut c_void) {
    // SAFETY: as the caller promises.
    _ = contain(|| drop(unsafe { Arc::from_raw(context.cast_const().cast::<K>()) }));
}

/// Sees that no replay will use storages that have one home. The core waits for calls, but knows nothing of replays.
/// The caller's claim keeps new captures of the communicator out.
pub(crate) fn require_idle(name: &str, storages: &[&Storage]) -> Result<()> {
    if storages.iter().any(|storage| storage.captures.load(Ordering::SeqCst) != 0) {
        refuse!(State, "{name}: a graph still uses this memory; drop the graph first");
    }
    let home = storages.first().and_then(|storage| storage.home.as_ref());
    if home.is_some() && graph::capturing().is_some() {
        refuse!(State, "{name}: this thread is in a capture; end that first");
    }
    home.map_or(Ok(()), Stream::synchronize) // for the replays of graphs that were dropped
}
