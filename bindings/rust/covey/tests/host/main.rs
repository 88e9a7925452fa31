//! Tests of the crate on host memory. They share one binary, since each binary costs a link.

mod custom_op;
mod support;
mod window;
mod window_lifetime;
