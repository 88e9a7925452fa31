//! The caller's kernels: what they are made of, and their code. `launch` runs them.

mod arguments;
mod launch;

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs, ptr, slice};

use covey_sys as sys;

pub use self::arguments::{ByValue, KernelArgument, KernelArguments, Null};
pub use self::launch::{Dimensions, LaunchConfig};
use crate::error::{c_number, c_text, check, refuse};
use crate::{Result, background, machine};

/// A `__global__` function of the caller's, linked with the device library, `covey_device.h`.
///
/// It is compiled when it is first needed, and cached by content. Any thread may use it, for any GPU, and clones are
/// the same kernel. Launches in flight and graphs keep what they need of it.
///
/// ```
/// use covey::{Buffer, Kernel, LaunchConfig, Stream};
///
/// let source = r#"
///     #include "covey_device.h"
///     __global__ void number(covey_device_comm *comm, int *out, int step) {
///         out[threadIdx.x] = covey_device_rank(comm) + step * threadIdx.x;
///     }"#;
/// let kernel = Kernel::new(source, "number")?;
/// # if covey::gpu_count().is_err() { return Ok(()) }
/// let results = covey::Config::new().device(0).spawn(2, |comm| {
///     let mut out = Buffer::<i32>::zeros(&Stream::new(0)?, 3)?;
///     // SAFETY: each thread writes one element.
///     unsafe { kernel.launch(LaunchConfig::new(1, out.len()), (comm, &mut out, 10)) }?;
///     out.to_vec()
/// })?;
/// assert_eq!(results, [[0, 10, 20], [1, 11, 21]]);
/// # Ok::<(), covey::Error>(())
/// ```
#[derive(Clone)]
pub struct Kernel(Arc<Shared>);

struct Shared {
    raw: Raw,
    name: String,
    /// What errors call a launch.
    launch_name: String,
}

#[derive(Clone, Copy)]
struct Raw(*mut sys::covey_kernel);

// SAFETY: any thread may use a kernel at any time.
unsafe impl Send for Raw {}
// SAFETY: likewise.
unsafe impl Sync for Raw {}

impl Drop for Shared {
    fn drop(&mut self) {
        let raw = self.raw;
        // SAFETY: nothing else has it. Unloading it waits for the GPU.
        background::queue(move || unsafe { sys::covey_kernel_free({ raw }.0) });
    }
}

impl Kernel {
    /// The function `name` of this CUDA C++. A C++ name or a template's instance will do.
    pub fn new(source: &str, name: &str) -> Result<Self> {
        Self::builder(name).source(source).build()
    }

    /// Begins a kernel of several pieces of code, of other kinds, or with options.
    pub fn builder(name: &str) -> KernelBuilder {
        KernelBuilder { name: name.into(), pieces: Vec::new(), options: Vec::new(), checked: false, inline: false }
    }

    /// The name of its function.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The core's handle, for [`sys`] and for C code. It stays this kernel's.
    #[inline]
    pub fn as_raw(&self) -> *mut sys::covey_kernel {
        self.0.raw.0
    }

    /// Compiles and links for an architecture, such as 90, or finds the result in the cache. It needs no GPU. An error
    /// of the kind [`Compile`](crate::ErrorKind::Compile) has the compiler's log.
    pub fn compile(&self, arch: usize) -> Result<()> {
        let arch = architecture(arch)?;
        // SAFETY: the kernel is valid.
        check(unsafe { sys::covey_kernel_compile(self.as_raw(), arch) })
    }

    /// Its linked machine code. It needs no GPU.
    pub fn cubin(&self, arch: usize) -> Result<&[u8]> {
        self.code(arch, sys::COVEY_CODE_CUBIN)
    }

    /// Its linked PTX. It needs no GPU.
    pub fn ptx(&self, arch: usize) -> Result<String> {
        Ok(String::from_utf8_lossy(self.code(arch, sys::COVEY_CODE_PTX)?).trim_end_matches('\0').into())
    }

    /// The LTO-IR of a kernel of one source, before linking, which later releases can link. It needs no GPU.
    pub fn ir(&self, arch: usize) -> Result<&[u8]> {
        self.code(arch, sys::COVEY_CODE_LTO_IR)
    }

    fn code(&self, arch: usize, kind: sys::covey_code_kind) -> Result<&[u8]> {
        let (arch, mut bytes, mut size) = (architecture(arch)?, ptr::null(), 0);
        // SAFETY: the kernel and the pointers are valid.
        check(unsafe { sys::covey_kernel_code(self.as_raw(), arch, kind, &mut bytes, &mut size) })?;
        // SAFETY: the bytes stay as they are until the kernel is freed.
        Ok(if size == 0 { &[] } else { unsafe { slice::from_raw_parts(bytes.cast(), size) } })
    }

    /// Compiles and loads for a GPU, as the first launch there would. Loading waits for all kernels that run on it in
    /// this process, so load first any kernel that another will wait for.
    pub fn load(&self, device: usize) -> Result<()> {
        let device = c_number("the device", device)?;
        // SAFETY: the kernel is valid.
        check(unsafe { sys::covey_kernel_load(self.as_raw(), device) }).inspect(|()| background::note_gpu_use())
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Kernel").field("name", &self.name()).finish()
    }
}

fn architecture(arch: usize) -> Result<std::ffi::c_int> {
    c_number("the architecture", arch)
}

/// Describes a [`Kernel`]. All its pieces of code are linked together.
#[derive(Clone)]
#[must_use = "it makes a kernel only with `build`"]
pub struct KernelBuilder {
    name: String,
    pieces: Vec<Piece>,
    options: Vec<String>,
    checked: bool,
    inline: bool,
}

#[derive(Clone)]
enum Piece {
    Given(sys::covey_code_kind, Vec<u8>),
    File(PathBuf),
}

impl KernelBuilder {
    fn add(mut self, piece: Piece) -> Self {
        self.pieces.push(piece);
        self
    }

    /// Adds CUDA C++.
    pub fn source(self, source: &str) -> Self {
        self.add(Piece::Given(sys::COVEY_CODE_SOURCE, source.into()))
    }

    /// Adds PTX.
    pub fn ptx(self, ptx: &str) -> Self {
        self.add(Piece::Given(sys::COVEY_CODE_PTX, ptx.into()))
    }

    /// Adds LTO-IR, such as [`Kernel::ir`] gives.
    pub fn ir(self, ir: &[u8]) -> Self {
        self.add(Piece::Given(sys::COVEY_CODE_LTO_IR, ir.into()))
    }

    /// Adds a file, which `build` reads: PTX if its name ends in `.ptx`, LTO-IR for `.ltoir`, and otherwise CUDA C++,
    /// which finds the headers beside it.
    pub fn file(self, path: impl Into<PathBuf>) -> Self {
        self.add(Piece::File(path.into()))
    }

    /// Adds an option for NVRTC, such as `-DTILE=4` or `-I/some/folder`.
    pub fn option(mut self, option: &str) -> Self {
        self.options.push(option.into());
        self
    }

    /// Whether the device library checks ranks, offsets, indices and handles, and fails the communicator with what it
    /// found. Develop with it.
    pub fn checked(self, checked: bool) -> Self {
        Self { checked, ..self }
    }

    /// Whether the device library is compiled as part of the source, which must be the only piece.
    pub fn inline(self, inline: bool) -> Self {
        Self { inline, ..self }
    }

    /// Makes the kernel, and compiles nothing yet.
    pub fn build(self) -> Result<Kernel> {
        machine::prepare();
        let name = c_text("the kernel's name", self.name.as_str())?;
        let mut options: Vec<_> =
            self.options.into_iter().map(|text| c_text("an option", text)).collect::<Result<_>>()?;
        let pieces: Vec<_> =
            self.pieces.into_iter().map(|piece| Code::of(piece, &mut options)).collect::<Result<_>>()?;
        let code: Vec<_> = pieces.iter().map(Code::raw).collect();
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).chain([ptr::null()]).collect();
        let flag = |is_set: bool, flag| if is_set { flag } else { 0 };
        let config = sys::covey_kernel_config {
            name: name.as_ptr(),
            code: code.as_ptr(),
            code_count: code.len(),
            options: options.as_ptr(),
            flags: flag(self.checked, sys::COVEY_BUILD_CHECKED) | flag(self.inline, sys::COVEY_BUILD_INLINE),
            ..sys::COVEY_KERNEL_CONFIG_INIT
        };
        let mut raw = Raw(ptr::null_mut());
        // SAFETY: the core copies the config, all of which is valid.
        check(unsafe { sys::covey_kernel_create(&config, &mut raw.0) })?;
        Ok(Kernel(Arc::new(Shared { raw, launch_name: format!("launch of {}", self.name), name: self.name })))
    }
}

impl fmt::Debug for KernelBuilder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("KernelBuilder").field("name", &self.name).finish_non_exhaustive()
    }
}

/// A piece that has been read. It is never empty, which the core would take for text that ends with a NUL.
struct Code {
    kind: sys::covey_code_kind,
    file: Option<CString>,
    bytes: Vec<u8>,
}

impl Code {
    /// It adds the options that the piece needs.
    fn of(piece: Piece, options: &mut Vec<CString>) -> Result<Self> {
        let (kind, path, mut bytes) = match piece {
            Piece::Given(kind, bytes) => (kind, None, bytes),
            Piece::File(path) => match fs::read(&path) {
                Ok(bytes) => (Self::kind_of(&path), Some(path), bytes),
                Err(error) => refuse!(Argument, "the kernel's file {} cannot be read: {error}", path.display()),
            },
        };
        if kind != sys::COVEY_CODE_LTO_IR {
            // nvcc takes a byte order mark, but NVRTC does not.
            let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
            bytes = c_text("the kernel's text", text.strip_suffix(&[0]).unwrap_or(text))?.into_bytes();
        }
        if bytes.is_empty() {
            refuse!(Argument, "a piece of the kernel's code is empty; leave it out");
        }
        let source_file = path.as_deref().filter(|_| kind == sys::COVEY_CODE_SOURCE);
        if let Some(folder) = source_file.and_then(|file| folder_of_headers(file, &bytes)) {
            options.push(c_text("the file's folder", [b"-I", folder.as_os_str().as_bytes()].concat())?);
        }
        let file = path.map(|path| c_text("the file's name", path.as_os_str().as_bytes())).transpose()?;
        Ok(Self { kind, file, bytes })
    }

    fn kind_of(file: &Path) -> sys::covey_code_kind {
        match file.extension().map(OsStrExt::as_bytes) {
            Some(b"ptx") => sys::COVEY_CODE_PTX,
            Some(b"ltoir") => sys::COVEY_CODE_LTO_IR,
            _ => sys::COVEY_CODE_SOURCE,
        }
    }

    fn raw(&self) -> sys::covey_code {
        let name = self.file.as_ref().map_or(ptr::null(), |file| file.as_ptr());
        sys::covey_code { kind: self.kind, name, bytes: self.bytes.as_ptr().cast(), size: self.bytes.len() }
    }
}

/// The file's folder, if the file includes a header from there. Otherwise its place need not be part of its cache key.
fn folder_of_headers(file: &Path, source: &[u8]) -> Option<PathBuf> {
    fn included(line: &str) -> Option<&str> {
        let rest = line.trim_start().strip_prefix('#')?.trim_start().strip_prefix("include")?;
        rest.trim_start().strip_prefix('"')?.split('"').next()
    }
    let folder = std::path::absolute(file).ok()?.parent()?.to_owned();
    String::from_utf8_lossy(source)
        .lines()
        .filter_map(included)
        .any(|name| folder.join(name).exists())
        .then_some(folder)
}

/// The forms in which other toolchains take the device library.
///
/// ```
/// let path = std::env::temp_dir().join(format!("covey_device_{}.cu", std::process::id()));
/// covey::DeviceLibrary::Source.write(&path, 90)?;
/// # std::fs::remove_file(path).unwrap();
/// # Ok::<(), covey::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(i32)]
pub enum DeviceLibrary {
    /// One file of CUDA C++.
    Source = sys::COVEY_CODE_SOURCE,
    /// LTO-IR, for nvJitLink and nvcc.
    LtoIr = sys::COVEY_CODE_LTO_IR,
    /// PTX.
    Ptx = sys::COVEY_CODE_PTX,
    /// LLVM's bitcode, which needs clang.
    Bitcode = sys::COVEY_CODE_BITCODE,
}

impl DeviceLibrary {
    /// Writes the library for an architecture, such as 90, to a file. It needs no GPU.
    pub fn write(self, path: impl AsRef<Path>, arch: usize) -> Result<()> {
        self.write_with(path.as_ref(), arch, 0)
    }

    /// As [`write`](Self::write), for the [checked](KernelBuilder::checked) build.
    pub fn write_checked(self, path: impl AsRef<Path>, arch: usize) -> Result<()> {
        self.write_with(path.as_ref(), arch, sys::COVEY_BUILD_CHECKED)
    }

    fn write_with(self, path: &Path, arch: usize, flags: u64) -> Result<()> {
        machine::prepare();
        let (arch, path) = (architecture(arch)?, c_text("the path", path.as_os_str().as_bytes())?);
        // SAFETY: the string is valid.
        check(unsafe { sys::covey_device_library_write(arch, self as sys::covey_code_kind, flags, path.as_ptr()) })
    }
}
