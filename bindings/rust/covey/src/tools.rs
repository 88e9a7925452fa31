//! What the `covey` command does, for a program that ships without Python.

use std::ffi::c_char;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;

use covey_sys as sys;

use crate::error::{c_number, c_text, check, text};
use crate::{Result, machine};

/// The most that the core writes in a description.
const DESCRIPTION_BYTES: usize = 64 << 10;

/// The names of the built-in kernels, such as `sum_bfloat16`.
pub fn kernel_names() -> Result<Vec<String>> {
    machine::prepare();
    // SAFETY: any index is allowed, and the names are static.
    let names = (0..).map(|index| unsafe { text(sys::covey_kernel_name(index)) });
    Ok(names.take_while(|name| !name.is_empty()).collect())
}

/// Compiles a built-in kernel for `arch` (90 for sm_90) into `folder`, or else into the writable cache, so that a
/// container image need not compile as it starts. It needs NVRTC and nvJitLink, but no GPU.
pub fn precompile(kernel: &str, arch: usize, folder: Option<&Path>) -> Result<()> {
    machine::prepare();
    let (kernel, arch) = (c_text("the kernel's name", kernel)?, c_number("the architecture", arch)?);
    let folder = folder.map(|folder| c_text("the folder", folder.as_os_str().as_bytes())).transpose()?;
    let folder = folder.as_ref().map_or(ptr::null(), |folder| folder.as_ptr());
    // SAFETY: the strings outlast the call.
    check(unsafe { sys::covey_kernel_precompile(kernel.as_ptr(), arch, folder) })
}

fn describe(write: impl FnOnce(*mut c_char, usize) -> sys::covey_status) -> Result<String> {
    machine::prepare();
    let mut description = vec![0; DESCRIPTION_BYTES];
    check(write(description.as_mut_ptr(), DESCRIPTION_BYTES))?;
    // SAFETY: the core has written a string.
    Ok(unsafe { text(description.as_ptr()) })
}

/// This host's GPUs and NICs, as a topology file holds them.
pub fn topology() -> Result<String> {
    // SAFETY: `describe` passes that much room.
    describe(|text, room| unsafe { sys::covey_topology_describe(text, room) })
}

/// How a collective would cross hosts, and why. `bytes` is the size of its larger buffer, and `hosts` places the ranks
/// as `COVEY_PRETEND_HOSTS` does. It sends nothing.
///
/// ```
/// let plan = covey::tools::plan("all_reduce", 1 << 20, false, 4, "0,0,1,1")?;
/// assert!(plan.contains("2 hosts"), "{plan}");
/// # Ok::<(), covey::Error>(())
/// ```
pub fn plan(collective: &str, bytes: usize, on_gpu: bool, size: usize, hosts: &str) -> Result<String> {
    let (collective, hosts) = (c_text("the collective", collective)?, c_text("the list of hosts", hosts)?);
    let size = c_number("the size", size)?;
    // SAFETY: the strings outlast the call, and `describe` passes that much room.
    describe(|text, room| unsafe {
        sys::covey_plan_describe(collective.as_ptr(), bytes as u64, on_gpu.into(), size, hosts.as_ptr(), text, room)
    })
}
