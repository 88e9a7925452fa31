//! What surrounds every use of memory: choosing its stream, ordering that with the buffers' own streams as `storage`
//! requires, and in a capture, giving the buffers to the graph.

use std::sync::Arc;

use covey_sys as sys;

use crate::error::refuse;
use crate::handle::Handle;
use crate::operand::Region;
use crate::stream::Lane;
use crate::{Keep, Result, graph};

#[derive(Clone, Copy, PartialEq, Eq)]
#[must_use = "once the work is queued, the passage must be closed"]
pub(crate) enum Passage {
    Host,
    Eager(Lane),
    Captured(Lane),
}

impl Passage {
    /// Prepares work on these regions. It is GPU work if one of them is on a GPU, or with `on_gpu` if there is a
    /// stream. The stream is `chosen`, or else the one that this thread is capturing, or else the first region's.
    #[inline]
    pub(crate) fn open<'r, 'a: 'r>(
        name: &str,
        regions: impl Iterator<Item = &'r Region<'a>> + Clone,
        chosen: Option<Lane>,
        on_gpu: bool,
    ) -> Result<Self> {
        regions.clone().try_for_each(|region| region.admit(name))?;
        let Some(home) = regions.clone().find_map(Region::home).or(chosen.filter(|_| on_gpu)) else {
            return Ok(Self::Host);
        };
        let capturing = graph::capturing();
        let lane = chosen.or(capturing.filter(|lane| lane.device == home.device)).unwrap_or(home);
        if capturing == Some(lane) {
            for region in regions {
                Self::require_device(name, region.home(), lane)?;
                graph::hold_region(name, region)?;
            }
            return Ok(Self::Captured(lane));
        }
        Self::join(name, lane, regions.filter_map(Region::home))
    }

    /// What `open` would give, where that is plain at a glance and there is nothing to join or hold: both regions have
    /// one home, which is the stream and is not being captured. Most calls are like that. The caller admits the regions,
    /// and announces them in place of `close`.
    #[inline(always)]
    pub(crate) fn direct(first: &Region<'_>, second: &Region<'_>, chosen: Option<Lane>) -> Option<Self> {
        let home = match (first.home(), second.home()) {
            (None, home) if first.count == 0 => home,
            (home, None) if second.count == 0 => home,
            (home, other) if home == other => home,
            _ => return None,
        };
        match home {
            None => chosen.is_none().then_some(Self::Host),
            Some(Lane::UNKNOWN) => None,
            Some(home) => (chosen.unwrap_or(home) == home && graph::capturing().is_none()).then_some(Self::Eager(home)),
        }
    }

    /// Makes `lane` wait for the homes of the memory that it is about to use.
    #[inline]
    pub(crate) fn join(name: &str, lane: Lane, homes: impl Iterator<Item = Lane>) -> Result<Self> {
        lane.require_known(name)?;
        for home in homes {
            home.require_known(name)?;
            Self::require_device(name, Some(home), lane)?;
            lane.follow(home)?;
        }
        Ok(Self::Eager(lane))
    }

    #[inline]
    fn require_device(name: &str, home: Option<Lane>, lane: Lane) -> Result<()> {
        if let Some(Lane { device, .. }) = home.filter(|home| home.device != lane.device) {
            let stream = lane.device;
            refuse!(
                Argument,
                "{name}: a buffer is on GPU {device}, and the call's stream on GPU {stream}; use one GPU"
            );
        }
        Ok(())
    }

    /// Refuses a mix of host and GPU memory, for work that takes one kind. An empty host buffer is of both.
    #[inline]
    pub(crate) fn require_one_kind<'r, 'a: 'r>(
        name: &str,
        mut regions: impl Iterator<Item = &'r Region<'a>> + Clone,
    ) -> Result<()> {
        if regions.clone().any(|region| region.home().is_some())
            && regions.any(|region| region.home().is_none() && region.count > 0)
        {
            refuse!(
                Argument,
                "{name}: one buffer is in host memory and another on a GPU; copy one to the other's kind"
            );
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn lane(self) -> Option<Lane> {
        match self {
            Self::Host => None,
            Self::Eager(lane) | Self::Captured(lane) => Some(lane),
        }
    }

    /// A capture that this crate did not begin would not keep the buffers, so the core is told to refuse one.
    #[inline]
    pub(crate) fn describe(self, options: &mut sys::covey_options) {
        options.memory = if self == Self::Host { sys::COVEY_MEMORY_HOST } else { sys::COVEY_MEMORY_GPU };
        options.stream = self.lane().map_or(std::ptr::null_mut(), |lane| lane.raw);
        if let Self::Eager(_) = self {
            options.flags |= sys::COVEY_CALL_NO_CAPTURE;
        }
    }

    /// In a capture, makes the graph an owner of the communicator.
    #[inline]
    pub(crate) fn hold_communicator(self, handle: &Arc<Handle>) {
        if let Self::Captured(_) = self {
            graph::hold_communicator(handle);
        }
    }

    /// In a capture, makes the graph an owner of anything else that its replays use.
    #[inline]
    pub(crate) fn hold(self, other: impl FnOnce() -> Option<Keep>) {
        if let Self::Captured(_) = self {
            graph::hold(other());
        }
    }

    /// Follows the call into the core, even a failed one, which may have queued work.
    #[inline]
    pub(crate) fn close<'r, 'a: 'r>(self, regions: impl Iterator<Item = &'r Region<'a>> + Clone) {
        if let Self::Eager(_) = self {
            self.rejoin(regions.clone().filter_map(Region::home));
            regions.for_each(Region::announce);
        }
    }

    /// Makes the homes wait for the work. If one cannot, this thread waits in its place.
    #[inline]
    pub(crate) fn rejoin(self, mut homes: impl Iterator<Item = Lane>) {
        if let Self::Eager(lane) = self
            && homes.any(|home| home.follow(lane).is_err())
        {
            _ = lane.synchronize(); // it fails only if no work can run there
        }
    }
}
