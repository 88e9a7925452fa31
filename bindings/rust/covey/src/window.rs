//! Windows: how they are made, what they know, and how they end. Their calls are in `one_sided`.
//!
//! The core keeps a window until it is freed or its communicator closes. It holds registered memory for as long as any
//! window of this process can reach it, so retaining the core's window is all that a buffer of a part needs.

use std::ffi::{c_int, c_void};
use std::fmt;
use std::ptr::{self, NonNull};
use std::sync::{Arc, OnceLock};

use covey_sys as sys;

use crate::buffer::byte_size;
use crate::error::{check, refuse};
use crate::guard::lock;
use crate::handle::{Handle, Owner};
use crate::operand::{Origin, Region};
use crate::passage::Passage;
use crate::registration::{release, require_idle};
use crate::storage::Storage;
use crate::{AsStream, Buffer, Communicator, Element, Error, ErrorKind, Failed, Output, Place, Result, Stream, graph};

/// The core's window, whose queries answer even once it is freed.
pub(crate) struct Retained {
    raw: NonNull<sys::covey_window>,
}

// SAFETY: any thread may query and release it, and all else happens under a claim on its communicator.
unsafe impl Send for Retained {}
// SAFETY: likewise.
unsafe impl Sync for Retained {}

impl Retained {
    /// Refuses a window that has been freed.
    pub(crate) fn check(&self) -> Result<()> {
        // SAFETY: it is retained.
        check(unsafe { sys::covey_window_check(self.raw.as_ptr()) })
    }
}

impl Drop for Retained {
    fn drop(&mut self) {
        // SAFETY: it pairs with `Window::retain`.
        unsafe { sys::covey_window_release(self.raw.as_ptr()) }
    }
}

/// One rank's elements. The address is 0 where loads and stores do not reach.
#[derive(Clone, Copy)]
pub(crate) struct Part {
    address: usize,
    pub(crate) len: usize,
}

/// Memory of each rank that the others can read and write, while that rank makes no call.
///
/// Peers may write it at any time, so it is never a slice: [`local`](Self::local) and [`peer`](Self::peer) are
/// [`Buffer`]s. Collectives use those where they lie, with no staging copy. Offsets count elements.
///
/// Its calls count as calls of its communicator, so one that meets another thread's is refused. A GPU window has a
/// stream, as a buffer does: its calls run there by default, and in the order in which they were made on any stream.
///
/// ```
/// use covey::{Host, Signal};
///
/// let received = covey::spawn(3, |comm| {
///     let window = comm.window::<usize>(Host, 2)?;
///     window.put_signal(&[comm.rank(); 2], (comm.rank() + 1) % 3, 0, Signal::add(0, 1))?;
///     window.wait(0, 1)?; // until this rank's signal 0 is at least 1
///     let received = window.local().to_vec()?;
///     window.free()?;
///     Ok(received)
/// })?;
/// assert_eq!(received, [[2, 2], [0, 0], [1, 1]]);
/// # Ok::<(), covey::Error>(())
/// ```
///
/// # Dropping
/// Dropping it involves no other rank, so peers can still use this rank's part. The memory then lasts until the
/// communicator closes; [`free`](Self::free) ends it sooner.
pub struct Window<T> {
    pub(crate) handle: Arc<Handle>,
    pub(crate) retained: Arc<Retained>,
    /// Keeps `retained`, and so the parts. Graphs that use the window hold it.
    storage: Arc<Storage>,
    /// A buffer that was registered keeps its own storage, where its loans are. Both have the same home.
    local: Buffer<T>,
    pub(crate) parts: Box<[Part]>,
    /// Its buffers do not hold this, since the owner's communicator may hold them.
    pub(crate) owner: OnceLock<Owner>,
}

impl Communicator {
    /// Collective. A window with `len` zeros on this rank. Lengths may differ between ranks, and may be 0.
    ///
    /// If a rank cannot allocate its part, all get the error, and the communicator stays usable. Ranks that disagree on
    /// the type, or on host and GPU, fail with [`Mismatch`](ErrorKind::Mismatch).
    pub fn window<T: Element>(&self, place: impl Place, len: usize) -> Result<Window<T>> {
        let home = place.into_stream();
        let config = config::<T>(home.as_ref(), len)?;
        let claim = self.handle().claim("window")?;
        // SAFETY: it is claimed, and the config names no memory.
        let raw = unsafe { create(claim.raw(), &config) }?;
        // SAFETY: the window is new, and its memory is the core's.
        Ok(unsafe { Window::retain(self.handle().clone(), raw, home, None) })
    }

    /// Collective. A window of each rank's own buffer, which comes back if this fails. Otherwise it is as
    /// [`window`](Self::window). On a GPU it first waits for the buffer's stream.
    ///
    /// Memory that some rank cannot share, such as a `Vec`'s between processes, makes a window that only one-sided
    /// calls reach, and more slowly.
    pub fn register_window<T: Element>(&self, mut buffer: Buffer<T>) -> Result<Window<T>, Failed<Buffer<T>>> {
        let raw = match self.create_over(&mut buffer) {
            Ok(raw) => raw,
            Err(error) => return Err(Failed { error, buffers: buffer }),
        };
        // SAFETY: the window is new, and is made of that buffer.
        Ok(unsafe { Window::retain(self.handle().clone(), raw, buffer.stream().cloned(), Some(buffer)) })
    }

    fn create_over<T: Element>(&self, buffer: &mut Buffer<T>) -> Result<NonNull<sys::covey_window>> {
        let mut config = config::<T>(buffer.stream(), buffer.len())?;
        let claim = self.handle().claim("register_window")?;
        buffer.region_mut().admit("register_window")?;
        buffer.stream().map_or(Ok(()), Stream::synchronize)?;
        config.flags |= sys::COVEY_WINDOW_REGISTER;
        config.memory = buffer.as_ptr().cast();
        config.release = Some(release::<Storage>);
        config.context = Arc::into_raw(buffer.storage.clone()).cast_mut().cast();
        // SAFETY: it is claimed, and the core has the storage until it releases it.
        unsafe { create(claim.raw(), &config) }
    }
}

fn config<T: Element>(home: Option<&Stream>, len: usize) -> Result<sys::covey_window_config> {
    Ok(sys::covey_window_config {
        bytes: byte_size::<T>(len)?,
        device: home.map_or(sys::COVEY_DEVICE_HOST, |home| home.lane().device),
        type_: T::TYPE.raw(),
        flags: sys::COVEY_WINDOW_ONE_TYPE,
        ..sys::COVEY_WINDOW_CONFIG_INIT
    })
}

/// # Safety
/// `comm` is claimed, and memory that the config names is valid until its `release`.
unsafe fn create(comm: *mut sys::covey_comm, config: &sys::covey_window_config) -> Result<NonNull<sys::covey_window>> {
    let mut raw = ptr::null_mut();
    // SAFETY: as the caller promises.
    check(unsafe { sys::covey_window_create(comm, config, &mut raw) })?;
    Ok(NonNull::new(raw).expect("a creation that succeeds gives a window"))
}

impl<T: Element> Window<T> {
    /// # Safety
    /// `raw` is a live window of that communicator, and `home` is on its GPU if it has one. This rank's part is
    /// `registered`, or else is aligned for `T`, and lasts while the window is retained.
    pub(crate) unsafe fn retain(
        handle: Arc<Handle>,
        raw: NonNull<sys::covey_window>,
        home: Option<Stream>,
        registered: Option<Buffer<T>>,
    ) -> Self {
        // SAFETY: as the caller promises.
        let parts: Box<[Part]> = unsafe {
            sys::covey_window_retain(raw.as_ptr());
            let part = |rank| Part {
                address: sys::covey_window_peer(raw.as_ptr(), rank).expose_provenance(),
                len: sys::covey_window_bytes(raw.as_ptr(), rank) / size_of::<T>(),
            };
            (0..handle.size as c_int).map(part).collect()
        };
        let retained = Arc::new(Retained { raw });
        let storage = Storage::new(home, retained.clone());
        let own = parts[handle.rank];
        // SAFETY: as the caller promises.
        let local = registered.unwrap_or_else(|| unsafe { Buffer::within(&storage, own.start(), own.len) });
        *lock(&local.storage.window) = Arc::downgrade(&retained);
        *lock(&storage.window) = Arc::downgrade(&retained);
        Self { handle, retained, storage, local, parts, owner: OnceLock::new() }
    }

    /// The core's handle, for [`sys`] and for C code. It stays this window's.
    #[inline]
    pub fn as_raw(&self) -> *mut sys::covey_window {
        self.retained.raw.as_ptr()
    }

    /// This rank's part. The buffer stays valid after the window is freed and its communicator closed.
    pub fn local(&self) -> Buffer<T> {
        // SAFETY: it is the same memory, in the same storage.
        unsafe { Buffer::within(&self.local.storage, self.local.as_ptr(), self.local.len()) }
    }

    /// That rank's part, read and written where it lies. Order the accesses with signals or a barrier. The buffer stays
    /// valid whatever becomes of the window or of that rank.
    ///
    /// It is [`Unavailable`](ErrorKind::Unavailable) unless the window [reaches](Self::reaches) it. [`put`](Self::put)
    /// and [`get`](Self::get) work for every rank.
    pub fn peer(&self, rank: usize) -> Result<Buffer<T>> {
        let peer = self.handle.peer("peer", "rank", rank)?;
        let (part, own) = (self.parts[rank], self.handle.rank);
        if rank == own {
            return Ok(self.local());
        }
        if let Some(obstacle) = self.obstacle(peer) {
            let message =
                format!("peer: rank {own} cannot have a buffer of rank {rank}'s part, {obstacle}; use put and get");
            return Err(Error::blaming(ErrorKind::Unavailable, vec![rank], message));
        }
        // SAFETY: the storage retains the window, which keeps that part.
        Ok(unsafe { Buffer::within(&self.storage, part.start(), part.len) })
    }

    /// Why there can be no buffer of another rank's part.
    fn obstacle(&self, peer: c_int) -> Option<&'static str> {
        // SAFETY: queries of a retained window.
        let (maps, keeps) =
            unsafe { (sys::covey_window_reaches(self.as_raw(), peer), sys::covey_window_keeps(self.as_raw(), peer)) };
        if maps == 0 {
            Some("which is on another host, on a GPU without peer access, or in a window that cannot be shared")
        } else if keeps == 0 {
            Some("which that rank registered, and may free at any time")
        } else if !self.parts[peer as usize].start::<T>().is_aligned() {
            Some("which is not aligned to its elements")
        } else {
            None
        }
    }

    /// How many elements that rank's part has, whether or not the window reaches it.
    pub fn len_of(&self, rank: usize) -> Result<usize> {
        self.handle.peer("len_of", "rank", rank).map(|_| self.parts[rank].len)
    }

    /// Whether [`peer`](Self::peer) gives that rank's part. Loads and stores must reach it, and it must be memory that
    /// this process can keep: any of Covey's, or what a thread of this process registered from Rust or Python.
    pub fn reaches(&self, rank: usize) -> bool {
        rank == self.handle.rank || (rank < self.handle.size && self.obstacle(rank as c_int).is_none())
    }

    /// Whether all ranks map all parts. If not, threads of Covey's carry one-sided calls to the others.
    pub fn is_shared(&self) -> bool {
        // SAFETY: a query of a retained window.
        unsafe { sys::covey_window_is_shared(self.as_raw()) != 0 }
    }

    /// Its CUDA ordinal, or `None` in host memory.
    #[inline]
    pub fn device(&self) -> Option<usize> {
        self.local.device()
    }

    /// A `covey_device_window *`, for a kernel that is launched by other means. That kernel must have ended before the
    /// window is freed.
    pub fn device_handle(&self) -> Result<*mut c_void> {
        let _claim = self.handle.claim("device_handle")?;
        let mut handle = ptr::null_mut();
        // SAFETY: its communicator is claimed.
        check(unsafe { sys::covey_window_device_handle(self.as_raw(), &mut handle) }).map(|()| handle)
    }

    /// For GPU code that cannot link the device library: a new GPU buffer with the address of each rank's part, or 0
    /// where loads and stores do not reach. It waits for the window's stream.
    pub fn pointers(&self) -> Result<Buffer<u64>> {
        // SAFETY: `table` claims the communicator.
        self.table("pointers", |table| unsafe {
            sys::covey_window_device_tables(self.as_raw(), table, ptr::null_mut())
        })
    }

    /// As [`pointers`](Self::pointers), for each rank's signals, which are 64-bit counters.
    pub fn signal_pointers(&self) -> Result<Buffer<u64>> {
        // SAFETY: `table` claims the communicator.
        self.table("signal_pointers", |table| unsafe {
            sys::covey_window_device_tables(self.as_raw(), ptr::null_mut(), table)
        })
    }

    /// A copy, since the core's calls rely on its own, and later windows take its place.
    fn table(&self, name: &str, find: impl FnOnce(&mut *const c_void) -> sys::covey_status) -> Result<Buffer<u64>> {
        if graph::capturing().is_some() {
            refuse!(State, "{name}: this thread is in a capture; get the table before it");
        }
        let _claim = self.handle.claim(name)?;
        let mut table = ptr::null();
        check(find(&mut table))?;
        // SAFETY: it has an address for each rank. The claim keeps it, and `to_vec` is done with it on return.
        let table = unsafe { Buffer::<u64>::within(&self.storage, table.cast_mut().cast(), self.handle.size) };
        Buffer::from_slice(self.local.stream(), &table.to_vec()?)
    }

    /// Collective. Waits for the communicator's calls and requests, and ends the window. Its memory goes with the last
    /// buffer of it.
    ///
    /// It is refused while a [`Graph`](crate::Graph) uses the window or its memory, and the window then comes back.
    /// After a failure of the communicator it comes back freed. One that Python shares is Python's to free.
    pub fn free(self) -> Result<(), Failed<Self>> {
        self.end().map_err(|error| Failed { error, buffers: self })
    }

    fn end(&self) -> Result<()> {
        // Other values of this type may stand for it, and their graphs are not known here.
        if self.owner.get().is_some() {
            refuse!(State, "free: this window is Python's; call its free() there");
        }
        let _claim = self.handle.claim("free")?;
        require_idle("free", &[&self.storage, &self.local.storage])?;
        // SAFETY: its communicator is claimed, no replay uses it, and it stays retained.
        check(unsafe { sys::covey_window_free(self.as_raw()) })
    }

    /// `count` elements of that rank's part from `offset` on, which the caller has checked. They have no address if
    /// they are out of reach.
    #[inline]
    pub(crate) fn region(&self, rank: usize, offset: usize, count: usize, writes: bool) -> Region<'_> {
        let storage = if rank == self.handle.rank { &self.local.storage } else { &self.storage };
        let part = self.parts[rank];
        let count = if part.address == 0 { 0 } else { count };
        Region::new(part.start::<T>().wrapping_add(offset), count, writes, Origin::Storage(storage))
    }

    /// In a capture, makes the graph an owner of the window and its communicator. One of the passage's regions must be
    /// from [`region`](Self::region), which orders the work on the window's stream and keeps it from being freed.
    #[inline]
    pub(crate) fn hold(&self, passage: Passage) {
        if let Passage::Captured(_) = passage {
            graph::hold_communicator(&self.handle);
            graph::hold_window(&self.retained);
        }
    }
}

impl Part {
    #[inline]
    fn start<T>(self) -> *mut T {
        ptr::with_exposed_provenance_mut(self.address)
    }
}

impl<T: Element> fmt::Debug for Window<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Window");
        fields.field("type", &T::TYPE).field("len", &self.local.len()).field("device", &self.device()).finish()
    }
}
