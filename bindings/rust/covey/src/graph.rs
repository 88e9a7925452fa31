//! CUDA graphs that own what they use.

use std::cell::{Cell, RefCell};
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::{fmt, mem};

use covey_sys as sys;

use crate::error::{check, refuse};
use crate::guard::lock;
use crate::handle::{Claim, Handle, Membership, is_in_group};
use crate::operand::Region;
use crate::passage::Passage;
use crate::storage::{Access, Storage};
use crate::stream::Lane;
use crate::window::Retained;
use crate::{AsStream, Keep, Result, Stream};

/// What replays use.
#[derive(Default)]
struct Holdings {
    memory: Vec<Captured>,
    others: Vec<Keep>,
    /// Another binding may free them all the same.
    windows: Vec<Arc<Retained>>,
    communicators: Vec<(Arc<Handle>, Option<Arc<Membership>>)>,
}

struct Captured(Arc<Storage>, Access);

impl Drop for Captured {
    fn drop(&mut self) {
        self.0.captures.fetch_sub(1, Ordering::SeqCst);
    }
}

thread_local! {
    /// Apart from the holdings, since every GPU call reads it.
    static CAPTURING: Cell<Option<Lane>> = const { Cell::new(None) };
    /// With no destructor, so that it is usable while the thread ends. It is empty outside a capture.
    static HOLDINGS: mem::ManuallyDrop<RefCell<Option<Holdings>>> = const { mem::ManuallyDrop::new(RefCell::new(None)) };
}

/// The stream on which this thread is running [`Graph::capture`].
#[inline]
pub(crate) fn capturing() -> Option<Lane> {
    CAPTURING.get()
}

fn with_holdings(change: impl FnOnce(&mut Holdings)) {
    HOLDINGS.with(|holdings| change(holdings.borrow_mut().get_or_insert_default()));
}

pub(crate) fn hold_region(name: &str, region: &Region<'_>) -> Result<()> {
    let Some(storage) = region.storage().filter(|storage| storage.home.is_some()) else {
        if region.count == 0 {
            return Ok(());
        }
        refuse!(State, "{name}: a graph cannot keep host memory; in a capture, pass only covey::Buffers on the GPU");
    };
    hold_memory(storage, region.access());
    Ok(())
}

pub(crate) fn hold_memory(storage: &Arc<Storage>, access: Access) {
    let window = lock(&storage.window).upgrade();
    window.iter().filter(|window| window.check().is_ok()).for_each(hold_window);
    with_holdings(|holdings| {
        if !holdings.memory.iter().any(|held| Arc::ptr_eq(&held.0, storage) && held.1 == access) {
            storage.captures.fetch_add(1, Ordering::SeqCst);
            holdings.memory.push(Captured(storage.clone(), access));
        }
    });
}

pub(crate) fn hold_communicator(handle: &Arc<Handle>) {
    with_holdings(|holdings| {
        if !holdings.communicators.iter().any(|(held, _)| held.raw() == handle.raw()) {
            holdings.communicators.push((handle.clone(), handle.membership()));
        }
    });
}

pub(crate) fn hold_window(window: &Arc<Retained>) {
    with_holdings(|holdings| {
        if !holdings.windows.iter().any(|held| Arc::ptr_eq(held, window)) {
            holdings.windows.push(window.clone());
        }
    });
}

pub(crate) fn hold(other: Option<Keep>) {
    with_holdings(|holdings| holdings.others.extend(other));
}

/// A capture in progress. Dropping it, as a panic does, ends the capture and keeps nothing.
struct Capture(Lane);

impl Capture {
    fn finish(lane: Lane, graph: *mut *mut sys::covey_graph) -> (Result<()>, Holdings) {
        CAPTURING.set(None);
        // SAFETY: this thread began the capture, and `graph` is null or valid.
        let outcome = check(unsafe { sys::covey_graph_end(lane.device, lane.raw, graph) });
        (outcome, HOLDINGS.with(|holdings| holdings.take()).unwrap_or_default())
    }

    fn end(self) -> Result<(NonNull<sys::covey_graph>, Holdings)> {
        let mut graph = ptr::null_mut();
        let (outcome, holdings) = Self::finish(mem::ManuallyDrop::new(self).0, &mut graph);
        outcome.map(|()| (NonNull::new(graph).expect("a capture that succeeds gives a graph"), holdings))
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        drop(Self::finish(self.0, ptr::null_mut()));
    }
}

/// GPU work that was recorded once, to be replayed at the cost of one launch.
///
/// It co-owns the [`Buffer`](crate::Buffer)s, windows and communicators that its calls use. So the caller may refill
/// its inputs between replays, give the same buffers to other graphs, or drop them.
///
/// ```
/// use covey::{Buffer, Graph, Op, Stream};
///
/// # if covey::gpu_count().is_err() { return Ok(()) }
/// covey::Config::new().device(0).spawn(2, |comm| {
///     let stream = Stream::new(0)?;
///     let mut x = Buffer::<f32>::zeros(&stream, 4)?;
///     let graph = Graph::capture(&stream, || comm.all_reduce(&mut x, Op::Sum))?;
///     for step in [1.0, 2.0] {
///         x.copy_from(&[step; 4])?;
///         graph.launch()?;
///         assert_eq!(x.to_vec()?, [2.0 * step; 4]);
///     }
///     graph.synchronize()
/// })?;
/// # Ok::<(), covey::Error>(())
/// ```
pub struct Graph {
    /// None only once it is dropped.
    raw: Option<Executable>,
    stream: Stream,
    /// The streams of its buffers, each once.
    homes: Vec<Lane>,
    holdings: Holdings,
}

struct Executable(NonNull<sys::covey_graph>);

// SAFETY: any one thread at a time may use it, and it is not `Sync`.
unsafe impl Send for Executable {}

impl Drop for Executable {
    fn drop(&mut self) {
        // SAFETY: nothing else has it.
        unsafe { sys::covey_graph_free(self.0.as_ptr()) }
    }
}

impl Graph {
    /// Records the GPU work that `record` queues on `stream`, and does not run it. All ranks capture the same calls.
    ///
    /// Meanwhile, this thread's GPU calls go to `stream` unless they name another. They may use only memory that the
    /// graph can co-own, which a borrowed slice of cudarc's is not. Calls on host memory run at once, unrecorded.
    ///
    /// Another library's work on `stream` is recorded too. The graph owns the `Buffer`s that cudarc is given. Whatever
    /// else that work uses must outlive the replays, as in that library's own graphs: see [`keep`](Self::keep).
    pub fn capture(stream: &impl AsStream, record: impl FnOnce() -> Result<()>) -> Result<Self> {
        if capturing().is_some() || is_in_group() {
            refuse!(State, "capture: this thread is in a capture or a group; end that first");
        }
        let (stream, lane) = (stream.to_stream(), stream.lane());
        lane.require_known("capture")?;
        // SAFETY: the stream lives, and `Capture` ends what this begins.
        lane.when_reserved(|| check(unsafe { sys::covey_graph_begin(lane.device, lane.raw) }))?;
        let capture = Capture(lane);
        CAPTURING.set(Some(lane));
        record()?;
        let (raw, holdings) = capture.end()?;
        let mut homes = Vec::new();
        for home in holdings.memory.iter().filter_map(|held| held.0.home.as_ref().map(AsStream::lane)) {
            if !homes.contains(&home) {
                homes.push(home);
            }
        }
        Ok(Self { raw: Some(Executable(raw)), stream, homes, holdings })
    }

    /// Queues a replay on the stream that it was captured on. It fails at once if one of its communicators has failed.
    ///
    /// A communicator runs one collective at a time. A replay keeps to that beside calls and replays on the same stream
    /// or the same buffers; wait for any other work of the communicator first, such as its requests.
    pub fn launch(&self) -> Result<()> {
        if capturing().is_some() {
            refuse!(State, "launch: a replay cannot be captured; make the graph's calls in the capture instead");
        }
        if is_in_group() {
            refuse!(State, "launch: this thread has a group open; launch the graph before it or after it");
        }
        self.launch_claiming(&self.holdings.communicators)
    }

    /// The claims keep other owners from closing the communicators before the replay is queued.
    fn launch_claiming(&self, unclaimed: &[(Arc<Handle>, Option<Arc<Membership>>)]) -> Result<()> {
        if let [(handle, _), rest @ ..] = unclaimed {
            let _claim = Claim::new(&**handle)?;
            handle.check()?;
            return self.launch_claiming(rest);
        }
        self.holdings.windows.iter().try_for_each(|window| window.check())?;
        self.holdings.memory.iter().try_for_each(|held| held.0.admit("launch", || held.1.clone()))?;
        let (lane, homes) = (self.stream.lane(), self.homes.iter().copied());
        let graph = self.raw.as_ref().map_or(ptr::null_mut(), |raw| raw.0.as_ptr());
        let passage = Passage::join("launch", lane, homes.clone())?;
        // SAFETY: the graph holds all that it uses, and the passage orders the replay before any of that is freed.
        let outcome = check(unsafe { sys::covey_graph_launch(graph, lane.raw) });
        passage.rejoin(homes);
        outcome
    }

    /// Waits for its stream, and gives the failure of any of its communicators. Results count only once this or
    /// [`check`](crate::Communicator::check) has passed, since a replay that fails leaves NaN or anything.
    pub fn synchronize(&self) -> Result<()> {
        self.stream.synchronize()?;
        self.holdings.communicators.iter().try_for_each(|(handle, _)| handle.check().map(drop))
    }

    /// Keeps `value` until the graph is dropped and its replays have ended. It is for what another library's captured
    /// work needs, such as a module or a cuBLAS handle.
    pub fn keep(&mut self, value: impl Send + 'static) {
        self.holdings.others.push(Arc::new(Mutex::new(value)));
    }

    /// The stream of its replays.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }
}

/// Replays that are queued still run. Buffers wait for them by themselves, and so does the close of a communicator.
impl Drop for Graph {
    fn drop(&mut self) {
        self.stream.clone().drop_after_work((
            self.raw.take(),
            mem::take(&mut self.holdings.others),
            mem::take(&mut self.holdings.windows),
        ));
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Graph").field("stream", &self.stream).finish_non_exhaustive()
    }
}
