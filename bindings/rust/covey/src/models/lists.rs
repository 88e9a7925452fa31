//! All-gather and reduce-scatter over lists of buffers.

use std::fmt;

use covey_sys as sys;

use super::{Issue, Job, address};
use crate::operand::Region;
use crate::{Element, Input, Op, Output, Type};

/// One all-gather or reduce-scatter of a list. Its input is converted to its output's type: they are the same, or `f32`
/// and a float of 16 bits.
pub struct ListEntry<'a> {
    regions: [Region<'a>; 2],
    types: [Type; 2],
    count: Option<usize>,
}

impl<'a> ListEntry<'a> {
    /// One of the two is this rank's piece, and the other has a piece for each rank.
    pub fn new<T: Element, U: Element>(
        input: &'a (impl Input<Element = T> + ?Sized),
        output: &'a mut (impl Output<Element = U> + ?Sized),
    ) -> Self {
        Self { regions: [input.region(), output.region_mut()], types: [T::TYPE, U::TYPE], count: None }
    }

    /// The elements of a piece, on which all ranks agree, in place of the length of this rank's. An input that is then
    /// too short is padded with zeros, and an output that is too short drops the rest.
    pub fn count(self, count: usize) -> Self {
        Self { count: Some(count), ..self }
    }
}

impl fmt::Debug for ListEntry<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("ListEntry").field("types", &self.types).finish_non_exhaustive()
    }
}

/// With an op it is a reduce-scatter.
pub(super) fn job(entries: Vec<ListEntry<'_>>, op: Option<Op>) -> Job<Vec<Region<'_>>, impl Issue + use<>> {
    let describe = |ListEntry { regions: [input, output], types, count }: &ListEntry<'_>| sys::covey_list_entry {
        input: address(input),
        output: address(output),
        count: count.unwrap_or(if op.is_some() { output.count } else { input.count }) as u64,
        input_count: input.count as u64,
        output_count: output.count as u64,
        input_type: types[0].raw(),
        output_type: types[1].raw(),
        ..sys::COVEY_LIST_ENTRY_INIT
    };
    let raw = Vec::from_iter(entries.iter().map(describe));
    // SAFETY: see `Job`. The core is told each buffer's length.
    let issue = move |comm, options: &sys::covey_options| unsafe {
        match op {
            None => sys::covey_all_gather_list(comm, raw.as_ptr(), raw.len(), options),
            Some(op) => sys::covey_reduce_scatter_list(comm, raw.as_ptr(), raw.len(), op as sys::covey_op, options),
        }
    };
    Job { regions: entries.into_iter().flat_map(|entry| entry.regions).collect(), issue }
}
