//! The C ABI of Covey, a library for collective communication on GPU and host memory. Most programs want the safe
//! `covey` crate.
//!
//! ```
//! use covey_sys::*;
//!
//! let (input, mut output) = ([1.5f32, 2.5], [0f32; 2]);
//! let mut comm = std::ptr::null_mut();
//! // SAFETY: the pointers are valid for each call, and the buffers hold two floats.
//! unsafe {
//!     assert_eq!(covey_comm_create_from_environment(&COVEY_CONFIG_INIT, &mut comm), COVEY_OK);
//!     let (from, to) = (input.as_ptr().cast(), output.as_mut_ptr().cast());
//!     assert_eq!(covey_all_reduce(comm, from, to, 2, COVEY_FLOAT32, COVEY_MAX, &COVEY_OPTIONS_INIT), COVEY_OK);
//!     assert_eq!(covey_comm_close(comm), COVEY_OK);
//! }
//! assert_eq!(output, input);
//! ```
//!
//! The names are those of the four headers below. An enum is a `c_int`, flags are `u64` (a
//! profiler's flags and kinds of event `u32`), and a field named `type` is `type_`. In place of `COVEY_PLUGIN_EXPORT`, a
//! plugin's library exports a [`covey_plugin_entry_function`] as `covey_plugin_entry`.
//!
//! # Which core is called
//!
//! The default feature `link` builds the core from source, which takes a C compiler and no CUDA toolkit. With
//! `LIBCOVEY_LINK` set to `static` or `shared`, it links the installed core that pkg-config finds instead.
//!
//! The feature `adopt` adds the function of that name, by which a library such as a Python extension calls a core that
//! its process has loaded already. With both features, the linked core is used unless another was adopted before the
//! first call.
//!
//! # The headers
//!
//! They are the reference for every item here, and state what each call needs to be safe.
//!
#![doc = concat!("```c\n", include_str!("../core/libcore/include/covey.h"), "```")]
#![doc = concat!("```c\n", include_str!("../core/libcore/include/covey_models.h"), "```")]
#![doc = concat!("```c\n", include_str!("../core/libcore/include/covey_profiler.h"), "```")]
#![doc = concat!("```c\n", include_str!("../core/libcore/include/covey_plugin.h"), "```")]
#![allow(non_camel_case_types)]

#[macro_use]
mod declare;
#[cfg(feature = "adopt")]
mod adopt;
mod constants;
mod functions;
mod types;

#[cfg(feature = "adopt")]
pub use adopt::{AdoptError, adopt, has_core};
pub use constants::*;
pub use functions::*;
pub use types::*;
