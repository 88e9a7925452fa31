//! Flows. The core frees one when its communicator closes, so each use first checks, under a claim, that it has not.

use std::ffi::c_void;
use std::sync::Arc;
use std::{fmt, ptr};

use covey_sys as sys;

use crate::error::{c_number, check, refuse};
use crate::handle::Handle;
use crate::operand::{Origin, Region};
use crate::registration::require_idle;
use crate::storage::Storage;
use crate::{AsStream, Communicator, ErrorKind, Failed, Result};

/// How a [`Flow`] tells that data has arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(i32)]
pub enum Protocol {
    /// Data, a fence, and then a flag: the most bandwidth.
    Bulk = sys::COVEY_FLOW_BULK,
    /// Flags in every 16 bytes, half of which are data: the least latency.
    Line16 = sys::COVEY_FLOW_LINE16,
    /// A flag in every 128 bytes. That is safe only within a GPU and over NVLink; elsewhere `Line16` stands in.
    Line128 = sys::COVEY_FLOW_LINE128,
}

/// The shape of a [`Flow`], which is the same on all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "it only holds options; make a flow with it"]
pub struct FlowConfig {
    protocol: Protocol,
    channels: usize,
    slots: usize,
    slot_bytes: usize,
}

impl FlowConfig {
    /// One channel, whose rings have 4 slots of 32 KiB.
    pub fn new(protocol: Protocol) -> Self {
        let sys::covey_flow_config { channels, slots, slot_bytes, .. } = sys::COVEY_FLOW_CONFIG_INIT;
        Self { protocol, channels: channels as usize, slots: slots as usize, slot_bytes: slot_bytes as usize }
    }

    /// How many channels there are, each for one thread block on every rank.
    pub fn channels(self, channels: usize) -> Self {
        Self { channels, ..self }
    }

    /// How many slots a ring has: a power of two, at least 2.
    pub fn slots(self, slots: usize) -> Self {
        Self { slots, ..self }
    }

    /// How many bytes of data a slot holds: a multiple of 16.
    pub fn slot_bytes(self, slot_bytes: usize) -> Self {
        Self { slot_bytes, ..self }
    }
}

/// GPU memory for [kernels](crate::Kernel) that stream data to each other. Each of its channels has a ring of slots
/// from every rank to every other.
///
/// It has a stream, as a buffer does: its launches run there by default, and one after another on any stream.
///
/// ```
/// use covey::{FlowConfig, Protocol, Stream};
///
/// # if covey::gpu_count().is_err() { return Ok(()) }
/// covey::Config::new().device(0).spawn(2, |comm| {
///     let flow = comm.flow(&Stream::new(0)?, FlowConfig::new(Protocol::Line16).channels(8))?;
///     assert_eq!(flow.protocol(), Protocol::Line16); // `&flow` is the argument for a `covey_device_flow *`
///     Ok(flow.free()?)
/// })?;
/// # Ok::<(), covey::Error>(())
/// ```
///
/// # Dropping
/// Dropping it involves no other rank. The memory then lasts until the communicator closes; [`free`](Self::free) ends
/// it sooner. After that close, its uses are refused.
pub struct Flow {
    pub(crate) handle: Arc<Handle>,
    /// Null once it is freed.
    raw: *mut sys::covey_flow,
    protocol: Protocol,
    /// It keeps no memory, but orders the launches, and counts the graphs.
    storage: Arc<Storage>,
}

// SAFETY: it is used only under a claim on its communicator.
unsafe impl Send for Flow {}
// SAFETY: likewise.
unsafe impl Sync for Flow {}

impl Communicator {
    /// Collective. A flow among ranks whose GPUs all reach each other by load and store. `stream` is on this rank's
    /// GPU.
    pub fn flow(&self, stream: &impl AsStream, config: FlowConfig) -> Result<Flow> {
        let (home, rank) = (stream.to_stream(), self.rank());
        let config = sys::covey_flow_config {
            protocol: config.protocol as sys::covey_flow_protocol,
            channels: c_number("channels", config.channels)?,
            slots: c_number("slots", config.slots)?,
            slot_bytes: c_number("slot_bytes", config.slot_bytes)?,
            ..sys::COVEY_FLOW_CONFIG_INIT
        };
        let claim = self.handle().claim("flow")?;
        match (self.device(), home.device()) {
            (None, _) => refuse!(State, "flow: rank {rank} has no GPU yet; give it one with Config::device"),
            (Some(own), other) if own != other => {
                refuse!(Argument, "flow: the stream is on GPU {other}, but rank {rank} uses GPU {own}; pass one there")
            }
            _ => {}
        }
        let mut raw = ptr::null_mut();
        // SAFETY: it is claimed.
        check(unsafe { sys::covey_flow_create(claim.raw(), &config, &mut raw) })?;
        // SAFETY: the flow is new, and the claim keeps it.
        let protocol = match unsafe { sys::covey_flow_protocol_in_use(raw) } {
            sys::COVEY_FLOW_LINE16 => Protocol::Line16,
            sys::COVEY_FLOW_LINE128 => Protocol::Line128,
            _ => Protocol::Bulk,
        };
        Ok(Flow { handle: self.handle().clone(), raw, protocol, storage: Storage::new(Some(home), Arc::new(())) })
    }
}

impl Flow {
    /// The protocol in use.
    pub fn protocol(&self) -> Protocol {
        self.protocol
    }

    /// The core's handle, for [`sys`] and for C code. It stays this flow's, and ends when the communicator closes.
    #[inline]
    pub fn as_raw(&self) -> *mut sys::covey_flow {
        self.raw
    }

    /// A `covey_device_flow *`, for a kernel that is launched by other means. That kernel must have ended before the
    /// flow is freed.
    pub fn device_handle(&self) -> Result<*mut c_void> {
        let _claim = self.handle.claim("device_handle")?;
        self.handle.check()?;
        let mut handle = ptr::null_mut();
        // SAFETY: its communicator is claimed and open.
        check(unsafe { sys::covey_flow_device_handle(self.raw, &mut handle) }).map(|()| handle)
    }

    /// Collective. Waits for the communicator's calls and launches, and ends the flow.
    ///
    /// It is refused while a [`Graph`](crate::Graph) uses the flow, which then comes back. After a failure of the
    /// communicator it comes back freed.
    pub fn free(mut self) -> Result<(), Failed<Self>> {
        self.end().map_err(|error| Failed { error, buffers: self })
    }

    fn end(&mut self) -> Result<()> {
        let is_refusal = |outcome: &Result<_>| outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::State);
        let _claim = self.handle.claim("free")?;
        let health = self.handle.check().map(drop);
        if is_refusal(&health) {
            return health; // it is closed
        }
        require_idle("free", &[&self.storage])?;
        // SAFETY: its communicator is claimed and open, and no replay uses it.
        let outcome = check(unsafe { sys::covey_flow_free(self.raw) });
        if !is_refusal(&outcome) {
            self.raw = ptr::null_mut();
        }
        outcome
    }

    /// No elements, but what gives a passage the flow's stream.
    #[inline]
    pub(crate) fn region(&self) -> Region<'_> {
        Region::new(ptr::null_mut::<u8>(), 0, true, Origin::Storage(&self.storage))
    }
}

impl fmt::Debug for Flow {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Flow").field("protocol", &self.protocol).finish_non_exhaustive()
    }
}
