//! Makes doc tests of the `rust` blocks of the manual's pages.

#[doc = include_str!("../README.md")]
mod readme {}

#[doc = include_str!("../docs/rust.md")]
mod rust {}

#[doc = include_str!("../docs/rust-models.md")]
mod rust_models {}

#[cfg(feature = "cudarc")]
#[doc = include_str!("../docs/rust-gpu.md")]
mod rust_gpu {}
