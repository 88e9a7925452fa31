//! Makes doc tests of the `rust` blocks of the manual's pages.

#[doc = include_str!("../README.md")]
mod readme {}
