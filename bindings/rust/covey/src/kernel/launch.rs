//! Launching the caller's kernels.

use std::ffi::c_void;
use std::{fmt, ptr};

use covey_sys as sys;

use super::arguments::Described;
use crate::error::{c_number, check, refuse};
use crate::passage::Passage;
use crate::{AsStream, Communicator, Kernel, KernelArguments, Result, background, graph};

/// The sides of a grid or a block: a number, or an array of two or three.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dimensions([u32; 3]);

impl From<usize> for Dimensions {
    #[inline]
    fn from(x: usize) -> Self {
        [x, 1, 1].into()
    }
}

impl From<[usize; 2]> for Dimensions {
    #[inline]
    fn from([x, y]: [usize; 2]) -> Self {
        [x, y, 1].into()
    }
}

impl From<[usize; 3]> for Dimensions {
    #[inline]
    fn from(sides: [usize; 3]) -> Self {
        Self(sides.map(|side| side.try_into().unwrap_or(u32::MAX))) // which the core refuses
    }
}

/// How a [`Kernel`] is launched.
#[derive(Clone, Copy)]
#[must_use = "it only holds options; launch a kernel with it"]
pub struct LaunchConfig<'s> {
    grid: Dimensions,
    block: Dimensions,
    shared_bytes: usize,
    stream: Option<&'s dyn AsStream>,
    device: Option<usize>,
    oversubscribe: bool,
    early: bool,
}

impl<'s> LaunchConfig<'s> {
    /// A grid of so many blocks, of so many threads each.
    #[inline]
    pub fn new(grid: impl Into<Dimensions>, block: impl Into<Dimensions>) -> Self {
        let (grid, block) = (grid.into(), block.into());
        Self { grid, block, shared_bytes: 0, stream: None, device: None, oversubscribe: false, early: false }
    }

    /// The bytes of dynamic shared memory for each block.
    #[inline]
    pub fn shared(self, shared_bytes: usize) -> Self {
        Self { shared_bytes, ..self }
    }

    /// The stream, in place of that of the first buffer, window or flow. With none of those it is the default stream.
    #[inline]
    pub fn stream(self, stream: &'s impl AsStream) -> Self {
        Self { stream: Some(stream), ..self }
    }

    /// The GPU, for a launch whose stream and arguments do not tell it.
    #[inline]
    pub fn device(self, device: usize) -> Self {
        Self { device: Some(device), ..self }
    }

    /// Whether a kernel that can wait may have a grid that is not all resident. Its blocks must then wait only for
    /// blocks that start no later.
    #[inline]
    pub fn oversubscribe(self, oversubscribe: bool) -> Self {
        Self { oversubscribe, ..self }
    }

    /// Whether the launch may overlap the end of the kernel before it. Every thread must then call
    /// `covey_device_follow_stream` before it touches memory.
    #[inline]
    pub fn early(self, early: bool) -> Self {
        Self { early, ..self }
    }

    /// As the core takes it. As for any call, only this crate's captures can keep the arguments.
    fn raw(&self, name: &str, passage: Passage) -> Result<sys::covey_launch_config> {
        let asked = self.device.map(|device| c_number("the device", device)).transpose()?;
        let lane = passage.lane();
        if let Some((asked, lane)) = asked.zip(lane).filter(|(asked, lane)| *asked != lane.device) {
            let device = lane.device;
            refuse!(
                Argument,
                "{name}: it asks for GPU {asked}, but its stream is on GPU {device}; leave the device out"
            );
        }
        let flag = |is_set: bool, flag| if is_set { flag } else { 0 };
        Ok(sys::covey_launch_config {
            grid: self.grid.0,
            block: self.block.0,
            shared_bytes: self.shared_bytes,
            stream: lane.map_or(ptr::null_mut(), |lane| lane.raw),
            device: lane.map(|lane| lane.device).or(asked).unwrap_or(sys::COVEY_DEVICE_AUTO),
            flags: flag(self.oversubscribe, sys::COVEY_LAUNCH_OVERSUBSCRIBE)
                | flag(self.early, sys::COVEY_LAUNCH_EARLY)
                | flag(!matches!(passage, Passage::Captured(_)), sys::COVEY_LAUNCH_NO_CAPTURE),
            ..sys::COVEY_LAUNCH_CONFIG_INIT
        })
    }
}

impl fmt::Debug for LaunchConfig<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("LaunchConfig")
            .field("grid", &self.grid)
            .field("block", &self.block)
            .finish_non_exhaustive()
    }
}

impl Kernel {
    /// Queues the kernel, in order with all other uses of its buffers, windows and flows, which may then be dropped.
    ///
    /// The number and the types of the [arguments](crate::KernelArgument) are checked against its parameters, and if it
    /// can wait for peers, so is that its grid fits on the GPU. The launch counts as a call of each communicator that
    /// it is given, by itself or through a window or flow. In a capture, the graph becomes an owner of the kernel and
    /// the arguments.
    ///
    /// # Safety
    /// With this grid, this block and these arguments, the kernel's code has no undefined behaviour. In particular it
    /// stays within its arrays, writes none that was passed as `&x`, and keeps the rules of `covey_device.h`. Memory
    /// that it reaches by a raw pointer or handle stays valid until it has ended, and in a capture, until all replays
    /// have.
    #[inline]
    pub unsafe fn launch(&self, config: LaunchConfig<'_>, mut arguments: impl KernelArguments) -> Result<()> {
        arguments.pass(|described, raw| {
            // SAFETY: as the caller promises, under the claims.
            let mut launch = || unsafe { self.launch_claimed(&config, described, raw) };
            with_claims(&self.0.launch_name, described, &mut launch)
        })
    }

    /// # Safety
    /// As for `launch`, and the arguments' communicators are claimed and open.
    unsafe fn launch_claimed(
        &self,
        config: &LaunchConfig<'_>,
        arguments: &[Described<'_>],
        raw: &[sys::covey_argument],
    ) -> Result<()> {
        let (name, regions) = (&self.0.launch_name, arguments.iter().map(|argument| &argument.region));
        if let Some(index) = regions.clone().position(|region| region.home().is_none() && region.count > 0) {
            refuse!(
                Argument,
                "{name}: argument {} is in host memory; pass GPU memory, or a number by value",
                index + 1
            );
        }
        let has_home = regions.clone().any(|region| region.home().is_some());
        let chosen = config.stream.map(AsStream::lane).or(graph::capturing().filter(|_| !has_home));
        let passage = Passage::open(name, regions.clone(), chosen, true)?;
        if let Passage::Captured(_) = passage {
            graph::hold(Some(self.0.clone()));
            arguments.iter().filter_map(|argument| argument.comm).for_each(graph::hold_communicator);
            arguments.iter().filter_map(|argument| argument.window).for_each(graph::hold_window);
        }
        let outcome = config.raw(name, passage).and_then(|config| {
            // SAFETY: as the caller promises. The arguments are borrowed until the passage is closed.
            check(unsafe { sys::covey_kernel_launch(self.as_raw(), &config, raw.as_ptr(), raw.len()) })
        });
        passage.close(regions);
        outcome.inspect(|()| background::note_gpu_use())
    }
}

/// Runs `work` with each of the arguments' communicators claimed, once. They are checked too, since closing one frees
/// its flows.
fn with_claims(name: &str, arguments: &[Described<'_>], work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
    for (index, argument) in arguments.iter().enumerate() {
        let rest = &arguments[index + 1..];
        let Some(handle) = argument.comm else { continue };
        if rest.iter().filter_map(|later| later.comm).all(|later| later.raw() != handle.raw()) {
            let _claim = handle.claim(name)?;
            handle.check()?;
            return with_claims(name, rest, work);
        }
    }
    work()
}

impl Communicator {
    /// A `covey_device_comm *`, for a kernel that is launched by other means. That kernel must have ended before the
    /// communicator closes. The first time, this waits until every rank has a GPU.
    pub fn device_handle(&self) -> Result<*mut c_void> {
        let claim = self.handle().claim("device_handle")?;
        let mut handle = ptr::null_mut();
        // SAFETY: it is claimed.
        check(unsafe { sys::covey_comm_device_handle(claim.raw(), &mut handle) }).map(|()| handle)
    }
}
