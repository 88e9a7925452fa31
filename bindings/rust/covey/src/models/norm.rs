//! All-reduce, residual and RMSNorm.

use std::{fmt, ptr};

use covey_sys as sys;

use super::{Gauge, Issue, Job, address};
use crate::error::refuse;
use crate::operand::Region;
use crate::{Input, Output, Result, Type};

/// How a norm becomes float8: it is divided by a scale, and saturates.
pub struct Quantization<'a> {
    /// Written if there is one for each token.
    scale: Option<Region<'a>>,
}

impl<'a> Quantization<'a> {
    /// The scale is 1.
    pub fn unscaled() -> Self {
        Self { scale: None }
    }

    /// One scale for all, in the call's kind of memory.
    pub fn scale(scale: &'a (impl Input<Element = f32> + ?Sized)) -> Self {
        Self { scale: Some(scale.region()) }
    }

    /// The call computes a scale for each token, and stores it here.
    pub fn token_scales(scales: &'a mut (impl Output<Element = f32> + ?Sized)) -> Self {
        Self { scale: Some(scales.region_mut()) }
    }
}

impl fmt::Debug for Quantization<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Quantization").finish_non_exhaustive()
    }
}

/// With no `input` it is in place.
pub(super) fn job<'a>(
    gauge: Gauge,
    input: Option<Region<'a>>,
    [output, residual, weight]: [Region<'a>; 3],
    [element, result]: [Type; 2],
    eps: f32,
    quantization: Option<Quantization<'a>>,
) -> Result<Job<[Region<'a>; 5], impl Issue + use<>>> {
    let hidden = weight.count;
    let tokens = gauge.rows("the residual", &residual, hidden)?;
    gauge.expect(
        if input.is_some() { "the output" } else { "x" },
        &output,
        &[tokens, hidden],
        "as the residual has",
    )?;
    let source = input.as_ref().unwrap_or(&output);
    gauge.expect("the input", source, &[tokens, hidden], "as the residual has")?;
    if quantization.is_none() && element != result {
        refuse!(Argument, "{}: the input holds {element} and the output {result}; pass a Quantization", gauge.name);
    }
    let mut raw =
        quantization.as_ref().map(|_| sys::covey_quantization { type_: result.raw(), ..sys::COVEY_QUANTIZATION_INIT });
    let scale = quantization.and_then(|quantization| quantization.scale);
    if let (Some(raw), Some(scale)) = (&mut raw, &scale) {
        if scale.writes {
            gauge.expect("token_scales", scale, &[tokens], "one for each token")?;
            raw.token_scales = address(scale);
        } else {
            gauge.expect("the scale", scale, &[1], "for all tokens")?;
            raw.scale = address(scale);
        }
    }
    let [source, sum, factors, target] = [source, &residual, &weight, &output].map(address);
    let issue = move |comm, options: &sys::covey_options| {
        let (tokens, hidden, raw) = (tokens as u64, hidden as u64, raw.as_ref().map_or(ptr::null(), ptr::from_ref));
        // SAFETY: see `Job`. The core refuses a quantization to anything but a float8.
        unsafe {
            sys::covey_all_reduce_rms_norm(
                comm,
                source,
                sum,
                factors,
                target,
                tokens,
                hidden,
                element.raw(),
                eps,
                raw,
                options,
            )
        }
    };
    Ok(Job { regions: [input.unwrap_or_default(), output, residual, weight, scale.unwrap_or_default()], issue })
}
