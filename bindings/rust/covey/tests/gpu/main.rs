//! Tests on a GPU, or on the simulator. With neither they skip, unless `RUST_TESTS_NEED_GPU` is set.

#[path = "../host/support/allocator.rs"]
mod allocator;
mod buffer;
mod collectives;
mod custom_op;
mod driver;
mod elastic;
mod failure;
mod flow;
mod graph;
mod kernel;
mod models;
mod request;
mod support;
mod window;
#[cfg(feature = "cudarc")]
mod with_cublas;
#[cfg(feature = "cudarc")]
mod with_cudarc;
