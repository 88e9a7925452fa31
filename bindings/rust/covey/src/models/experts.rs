//! Expert dispatch and combine, and the all-to-all whose counts lie with its data.

use std::{fmt, ptr};

use covey_sys as sys;

use super::{Gauge, Issue, Job, address};
use crate::error::{c_number, refuse};
use crate::operand::Region;
use crate::{Element, Input, Output, Result, Type};

/// Where tokens go. Its buffers lie in the same kind of memory as the tokens, and all ranks pass the same numbers.
#[derive(Debug)]
pub struct Routing<E, R> {
    /// The `top_k` choices of each of this rank's tokens, as `i32` or `i64`. A negative one is dropped.
    pub experts: E,
    /// `size * max_tokens * top_k` of `i32`, which `dispatch` writes and `combine` reads: the row that each rank's each
    /// choice has on this rank, or -1.
    pub rows: R,
    /// The choices of a token.
    pub top_k: usize,
    /// A multiple of the ranks, which hold equal runs of experts, in order.
    pub expert_count: usize,
    /// The most tokens that any rank has.
    pub max_tokens: usize,
}

/// The scales of a float8 payload, which travel with its rows.
pub struct Scales<'a> {
    input: Region<'a>,
    output: Region<'a>,
}

impl<'a> Scales<'a> {
    /// Equally many for each row of the dispatch's input, and of its output.
    pub fn new(
        input: &'a (impl Input<Element = f32> + ?Sized),
        output: &'a mut (impl Output<Element = f32> + ?Sized),
    ) -> Self {
        Self { input: input.region(), output: output.region_mut() }
    }
}

impl fmt::Debug for Scales<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Scales").finish_non_exhaustive()
    }
}

/// `ends` are the rank's own tokens and its experts' rows, each with its role.
fn describe(
    gauge: Gauge,
    [experts, rows]: [&Region<'_>; 2],
    index: Type,
    [top_k, expert_count, max_tokens]: [usize; 3],
    [own, routed]: [(&str, &Region<'_>); 2],
    hidden: usize,
) -> Result<sys::covey_routing> {
    if !expert_count.is_multiple_of(gauge.size) {
        refuse!(
            Argument,
            "{}: expert_count is {expert_count}; pass a multiple of the {} ranks",
            gauge.name,
            gauge.size
        );
    }
    let tokens = gauge.rows("routing.experts", experts, top_k)?;
    gauge.expect(own.0, own.1, &[tokens, hidden], "a row for each token of the routing")?;
    gauge.expect("routing.rows", rows, &[gauge.size, max_tokens, top_k], "size * max_tokens * top_k")?;
    Ok(sys::covey_routing {
        experts: address(experts),
        rows: address(rows),
        tokens: tokens as u64,
        max_tokens: max_tokens as u64,
        capacity: gauge.rows(routed.0, routed.1, hidden)? as u64,
        top_k: c_number("top_k", top_k)?,
        expert_count: c_number("expert_count", expert_count)?,
        index_type: index.raw(),
        ..sys::COVEY_ROUTING_INIT
    })
}

/// The scales of the experts' rows.
fn scales_of(gauge: Gauge, region: &Region<'_>, routing: &sys::covey_routing) -> Result<sys::covey_scales> {
    let capacity = routing.capacity as usize;
    let count = region.count.checked_div(capacity).unwrap_or(0);
    gauge.expect("the experts' scales", region, &[capacity, count], "equally many for each row")?;
    Ok(sys::covey_scales { count: count as u64, ..sys::COVEY_SCALES_INIT })
}

pub(super) fn dispatch<'a, E: Input, R: Output>(
    gauge: Gauge,
    [input, output, counts]: [Region<'a>; 3],
    element: Type,
    hidden: usize,
    routing: &'a mut Routing<E, R>,
    scales: Option<Scales<'a>>,
) -> Result<Job<[Region<'a>; 7], impl Issue + use<E, R>>> {
    let numbers = [routing.top_k, routing.expert_count, routing.max_tokens];
    let (experts, rows) = (routing.experts.region(), routing.rows.region_mut());
    let ends = [("the input", &input), ("the output", &output)];
    let raw = describe(gauge, [&experts, &rows], E::Element::TYPE, numbers, ends, hidden)?;
    gauge.expect("counts", &counts, &[numbers[1] / gauge.size], "one for each of this rank's experts")?;
    let mut scaled = None;
    if let Some(Scales { input, output }) = &scales {
        let found = scales_of(gauge, output, &raw)?;
        gauge.expect(
            "the tokens' scales",
            input,
            &[raw.tokens as usize, found.count as usize],
            "as many a row as the experts' have",
        )?;
        scaled = Some(sys::covey_scales { input: address(input), output: address(output), ..found });
    }
    let (source, target, tally) = (address(&input), address(&output), address(&counts));
    let issue = move |comm, options: &sys::covey_options| {
        let scaled = scaled.as_ref().map_or(ptr::null(), ptr::from_ref);
        // SAFETY: see `Job`.
        unsafe { sys::covey_dispatch(comm, source, target, tally, hidden as u64, element.raw(), &raw, scaled, options) }
    };
    let [sent, received] = scales.map(|scales| [scales.input, scales.output]).unwrap_or_default();
    Ok(Job { regions: [input, output, counts, experts, rows, sent, received], issue })
}

pub(super) fn combine<'a, E: Input, R: Input>(
    gauge: Gauge,
    [input, output]: [Region<'a>; 2],
    types: [Type; 2],
    hidden: usize,
    routing: &'a Routing<E, R>,
    [weights, scales]: [Option<Region<'a>>; 2],
) -> Result<Job<[Region<'a>; 6], impl Issue + use<E, R>>> {
    let numbers = [routing.top_k, routing.expert_count, routing.max_tokens];
    let (experts, rows) = (routing.experts.region(), routing.rows.region());
    let ends = [("the output", &output), ("the input", &input)];
    let raw = describe(gauge, [&experts, &rows], E::Element::TYPE, numbers, ends, hidden)?;
    if let Some(weights) = &weights {
        gauge.expect("weights", weights, &[experts.count], "one for each choice")?;
    }
    let scaled = match &scales {
        Some(scales) => Some(sys::covey_scales { input: address(scales), ..scales_of(gauge, scales, &raw)? }),
        None => None,
    };
    let (weights, [from, to]) = (weights.unwrap_or_default(), types.map(Type::raw));
    let (source, target, factors) = (address(&input), address(&output), address(&weights));
    let issue = move |comm, options: &sys::covey_options| {
        let scaled = scaled.as_ref().map_or(ptr::null(), ptr::from_ref);
        // SAFETY: see `Job`. It only reads the rows.
        unsafe { sys::covey_combine(comm, source, target, factors, hidden as u64, from, to, &raw, scaled, options) }
    };
    Ok(Job { regions: [input, output, weights, experts, rows, scales.unwrap_or_default()], issue })
}

pub(super) fn all_to_all(
    gauge: Gauge,
    regions: [Region<'_>; 4],
    element: Type,
    width: usize,
) -> Result<Job<[Region<'_>; 4], impl Issue + use<>>> {
    let [input, send_counts, output, recv_counts] = &regions;
    let rows = gauge.rows("the input", input, width)? as u64;
    let capacity = gauge.rows("the output", output, width)? as u64;
    gauge.expect("send_counts", send_counts, &[gauge.size], "one for each rank")?;
    gauge.expect("recv_counts", recv_counts, &[gauge.size], "one for each rank")?;
    let (source, sent, target, received) =
        (address(input), address(send_counts), address(output), address(recv_counts));
    let issue = move |comm, options: &sys::covey_options| {
        let (width, element) = (width as u64, element.raw());
        // SAFETY: see `Job`. The core checks the counts against the rows and the capacity.
        unsafe {
            sys::covey_all_to_all_dynamic(comm, source, rows, sent, target, capacity, received, width, element, options)
        }
    };
    Ok(Job { regions, issue })
}
