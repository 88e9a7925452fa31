//! Builds the core as CMakeLists.txt does, or finds an installed one.

use std::env;
use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};

pub type Result<T> = std::result::Result<T, Box<dyn Error>>;

pub fn link() -> Result<()> {
    println!("cargo::rerun-if-env-changed=LIBCOVEY_LINK");
    if env::var("CARGO_CFG_TARGET_OS")? != "linux" {
        return Err("Covey runs on Linux. On another system, use WSL2 or a container.".into());
    }
    match env::var_os("LIBCOVEY_LINK").unwrap_or_default().to_string_lossy().as_ref() {
        "" | "source" => build_from_source(),
        "static" => link_installed(true),
        "shared" => link_installed(false),
        other => Err(format!("LIBCOVEY_LINK is \"{other}\". Set it to source (the default), static or shared.").into()),
    }
}

/// The files in a folder that are not hidden, in the order of CMake's globs.
pub fn entries(folder: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
    let folder = folder.as_ref();
    let listing = fs::read_dir(folder).map_err(|error| {
        format!("cannot read {}: {error}. A checkout of Covey needs its symbolic links.", folder.display())
    })?;
    let mut paths = Vec::new();
    for entry in listing {
        let entry = entry?;
        if !entry.file_name().as_encoded_bytes().starts_with(b".") {
            paths.push(entry.path());
        }
    }
    paths.sort();
    Ok(paths)
}

fn build_from_source() -> Result<()> {
    println!("cargo::rerun-if-changed=core");
    let embedded = Path::new(&env::var_os("OUT_DIR").ok_or("cargo has not set OUT_DIR")?).join("embedded.c");
    fs::write(&embedded, crate::embed::gpu_sources()?)?;

    let mut build = cc::Build::new();
    for layer in entries("core/libcore")?.iter().filter(|path| path.is_dir()) {
        build.files(entries(layer)?.iter().filter(|path| path.extension().is_some_and(|end| end == "c")));
    }
    build
        .file(embedded)
        .std("c11")
        .define("_GNU_SOURCE", None)
        .define("NDEBUG", None)
        .includes(["core/libcore", "core/libcore/include", "core/bindings/ir", "core"])
        // The same bits as every other build of the core.
        .flag("-ffp-contract=off")
        .flag("-fno-semantic-interposition")
        // In every profile: the reduction loops are templates, which are slow in every way unless they are folded.
        .opt_level(2)
        .debug(false)
        .pic(true)
        .warnings(false)
        .try_compile("covey")
        .map_err(|error| format!("cannot compile Covey's core, which needs a C11 compiler: {error}"))?;
    for library in ["pthread", "dl", "m"] {
        println!("cargo::rustc-link-lib={library}");
    }
    println!("cargo::metadata=include={}", env::current_dir()?.join("core/libcore/include").display());
    Ok(())
}

fn link_installed(statically: bool) -> Result<()> {
    // Later releases of one major version only add to the ABI.
    let oldest = env!("CARGO_PKG_VERSION");
    let too_new = (env!("CARGO_PKG_VERSION_MAJOR").parse::<u32>()? + 1).to_string();
    let found = pkg_config::Config::new()
        .range_version(oldest..too_new.as_str())
        .statik(statically)
        .cargo_metadata(false)
        .probe("covey")
        .map_err(|error| {
            format!(
                "LIBCOVEY_LINK asks for an installed Covey, but pkg-config finds none of version {oldest} or a \
                 compatible later one. Add the folder that holds covey.pc to PKG_CONFIG_PATH, or unset LIBCOVEY_LINK \
                 to build the core from source.\n{error}"
            )
        })?;
    // The pkg-config crate's own lines would take the shared library whenever it lies under /usr.
    for folder in &found.link_paths {
        println!("cargo::rustc-link-search=native={}", folder.display());
    }
    for library in &found.libs {
        let kind = if statically && library == "covey" { "static" } else { "dylib" };
        println!("cargo::rustc-link-lib={kind}={library}");
    }
    if let Some(folder) = found.include_paths.first() {
        println!("cargo::metadata=include={}", folder.display());
    }
    // The archive is copied into this crate's, so a new installation must rebuild it.
    let archives = found.link_paths.iter().map(|folder| folder.join("libcovey.a"));
    for archive in archives.filter(|archive| statically && archive.exists()) {
        println!("cargo::rerun-if-changed={}", archive.display());
    }
    Ok(())
}
