//! Resharding.

use std::ops::Range;
use std::ptr;

use covey_sys as sys;

use super::{Gauge, Issue, Job, address};
use crate::error::{c_number, check, refuse};
use crate::operand::Region;
use crate::{Result, Type, machine};

/// How a tensor lies on a mesh of ranks. Each axis of the mesh splits one of the tensor's dimensions, or replicates.
///
/// ```
/// // Two copies, each cut into two blocks of rows.
/// let sharding = covey::Sharding::new(0..4).replicate(2).split(2, 0);
/// assert_eq!(sharding.locate(&[5, 8], 3)?, Some(vec![3..5, 0..8]));
/// # Ok::<(), covey::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sharding {
    ranks: Vec<usize>,
    axes: Vec<Axis>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Axis {
    length: usize,
    dimension: Option<usize>,
    counts: Option<Vec<usize>>,
}

/// As the core takes it. It points into the sharding.
struct Raw {
    ranks: Vec<i32>,
    axes: Vec<sys::covey_mesh_axis>,
}

impl Raw {
    fn describe(&self) -> sys::covey_sharding {
        let (ranks, axes) = (self.ranks.as_ptr(), self.axes.as_ptr());
        sys::covey_sharding { ranks, axes, axis_count: self.axes.len(), ..sys::COVEY_SHARDING_INIT }
    }
}

impl Sharding {
    /// The mesh's ranks, in row-major order. Its axes follow, the outermost first.
    pub fn new(ranks: impl IntoIterator<Item = usize>) -> Self {
        Self { ranks: ranks.into_iter().collect(), axes: Vec::new() }
    }

    /// Adds an axis whose `length` ranks hold the same.
    #[must_use]
    pub fn replicate(self, length: usize) -> Self {
        self.with(Axis { length, dimension: None, counts: None })
    }

    /// Adds an axis that cuts a dimension into `length` equal parts, of which the last may be shorter or empty.
    #[must_use]
    pub fn split(self, length: usize, dimension: usize) -> Self {
        self.with(Axis { length, dimension: Some(dimension), counts: None })
    }

    /// Adds an axis that cuts a dimension into parts of these extents.
    #[must_use]
    pub fn split_uneven(self, counts: &[usize], dimension: usize) -> Self {
        self.with(Axis { length: counts.len(), dimension: Some(dimension), counts: Some(counts.to_vec()) })
    }

    /// The indices of that rank's shard in each dimension, or `None` if it is not in the mesh.
    pub fn locate(&self, shape: &[usize], rank: usize) -> Result<Option<Vec<Range<usize>>>> {
        machine::prepare();
        let (raw, number) = (self.raw()?, c_number("rank", rank)?);
        let (mut starts, mut extents) = (vec![0; shape.len()], vec![0; shape.len()]);
        // SAFETY: `raw` has a rank for each place of the mesh, and the three arrays have one length.
        check(unsafe {
            let (starts, extents) = (starts.as_mut_ptr(), extents.as_mut_ptr());
            sys::covey_sharding_locate(&raw.describe(), shape.as_ptr().cast(), shape.len(), number, starts, extents)
        })?;
        let ranges = starts.into_iter().zip(extents).map(|(start, extent)| start as usize..(start + extent) as usize);
        Ok(self.ranks.contains(&rank).then(|| ranges.collect()))
    }

    fn with(mut self, axis: Axis) -> Self {
        self.axes.push(axis);
        self
    }

    fn raw(&self) -> Result<Raw> {
        let places = self.axes.iter().fold(1, |places: usize, axis| places.saturating_mul(axis.length));
        if places != self.ranks.len() {
            refuse!(Argument, "a sharding has {} ranks, but its axes make a mesh of {places}", self.ranks.len());
        }
        let describe = |axis: &Axis| {
            Ok(sys::covey_mesh_axis {
                length: c_number("the length of an axis", axis.length)?,
                dimension: axis.dimension.map_or(Ok(sys::COVEY_REPLICATE), |each| c_number("a dimension", each))?,
                counts: axis.counts.as_ref().map_or(ptr::null(), |counts| counts.as_ptr().cast()),
            })
        };
        let ranks = self.ranks.iter().map(|&rank| c_number("a rank of a mesh", rank)).collect::<Result<_>>()?;
        Ok(Raw { ranks, axes: self.axes.iter().map(describe).collect::<Result<_>>()? })
    }
}

pub(super) fn job<'a, 's>(
    gauge: Gauge,
    regions: [Region<'a>; 2],
    element: Type,
    shape: &'s [usize],
    shardings: [&'s Sharding; 2],
) -> Result<Job<[Region<'a>; 2], impl Issue + use<'s>>> {
    for ((role, region), sharding) in ["the input", "the output"].into_iter().zip(&regions).zip(shardings) {
        let shard = sharding.locate(shape, gauge.rank)?;
        let extents = shard.map_or(vec![0], |ranges| ranges.iter().map(Range::len).collect());
        gauge.expect(role, region, &extents, "as this rank's shard has")?;
    }
    let (source, target) = (shardings[0].raw()?, shardings[1].raw()?);
    let [input, output] = regions.each_ref().map(address);
    let issue = move |comm, options: &sys::covey_options| {
        let (extents, source, target) = (shape.as_ptr().cast(), &source.describe(), &target.describe());
        // SAFETY: see `Job`.
        unsafe { sys::covey_reshard(comm, input, output, extents, shape.len(), element.raw(), source, target, options) }
    };
    Ok(Job { regions, issue })
}
