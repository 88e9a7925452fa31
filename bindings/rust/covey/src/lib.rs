//! Collective communication among threads, processes and hosts, on GPU and host memory.
//!
//! ```
//! use covey::Op;
//!
//! let results = covey::spawn(4, |comm| {
//!     let mut x = vec![comm.rank() as f32 + 1.0; 4];
//!     comm.all_reduce(&mut x, Op::Sum)?;
//!     Ok(x)
//! })?;
//! assert_eq!(results, [[10.0; 4]; 4]);
//! # Ok::<(), covey::Error>(())
//! ```
//!
//! Start at [`Communicator`]. Its calls take slices, [`Buffer`]s and more (see [`Input`]), and come as blocking calls,
//! as [`Request`]s, which are futures, and in a [`group`]. A [`Graph`] records GPU work for replay.
//!
//! The core's log goes to `tracing`, with the target `covey`, or to stderr while there is no subscriber. Events
//! have the fields `subsystem` and `rank`, and a warning of a fallback that costs speed has `slow`.

#![warn(missing_docs, missing_debug_implementations)]

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("Covey runs on 64-bit Linux. On another system, use WSL2 or a container.");

mod anchored;
mod argument;
mod background;
mod buffer;
mod call;
mod calls;
mod communicator;
mod config;
#[cfg(feature = "cudarc")]
mod cudarc_operand;
#[cfg(feature = "cudarc")]
mod cudarc_view;
mod custom_op;
mod elastic;
mod element;
mod error;
mod flow;
mod graph;
mod group;
mod guard;
mod handle;
mod kernel;
mod log;
mod machine;
#[cfg(doctest)]
mod manual;
mod models;
mod one_sided;
mod op;
mod operand;
mod passage;
#[cfg(feature = "pyo3")]
pub mod python;
mod registration;
mod request;
pub mod settings;
mod spawn;
mod storage;
mod stream;
mod suspend;
pub mod tools;
pub mod trace;
mod unique_id;
mod values;
mod verb;
mod window;

pub use buffer::{Buffer, View, ViewMut};
pub use call::Call;
pub use communicator::{AbortHandle, Communicator};
pub use config::Config;
/// The C ABI, unchecked.
pub use covey_sys as sys;
/// The version of cudarc whose types this crate takes.
#[cfg(feature = "cudarc")]
pub use cudarc;
#[cfg(feature = "cudarc")]
pub use cudarc_view::{CudarcView, CudarcViewMut};
pub use custom_op::{
    CustomOp, CustomOpBuilder, OpArguments, OpSource, Parameters, PerInput, PerInputMut, PerOutput, PerOutputMut,
    Table, WithArguments,
};
pub use elastic::Shrink;
pub use element::{Bool, Element, Type};
pub use error::{Error, ErrorKind, Failed, Fault, Result};
pub use flow::{Flow, FlowConfig, Protocol};
pub use graph::Graph;
pub use group::{Group, Member, group};
pub use half::{bf16, f16};
pub use kernel::{
    ByValue, DeviceLibrary, Dimensions, Kernel, KernelArgument, KernelArguments, KernelBuilder, LaunchConfig, Null,
};
pub use machine::{add_library_path, gpu_count, version};
pub use models::{ListEntry, Quantization, Routing, Scales, Sharding, Wire};
pub use one_sided::{AtomicElement, Signal, WindowCall};
pub use op::{Op, PremulSum, PremulSumBy, Reduction};
pub use operand::{Input, Output};
pub use registration::Registration;
pub use request::{Request, Start, start};
pub use spawn::{spawn, try_spawn};
pub use stream::{AsStream, Host, Place, Stream};
pub use suspend::MemoryStats;
pub use unique_id::UniqueId;
pub use window::Window;

/// Something that is held only so that it is not dropped yet.
type Keep = std::sync::Arc<dyn Send + Sync>;
