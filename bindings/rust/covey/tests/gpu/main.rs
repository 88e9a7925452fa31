//! Tests on a GPU, or on the simulator. With neither they skip, unless `RUST_TESTS_NEED_GPU` is set.

mod buffer;
mod support;
mod window;
