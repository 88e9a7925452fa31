//! Links a core, in the way that `LIBCOVEY_LINK` chooses.

#[cfg(feature = "link")]
mod embed;
#[cfg(feature = "link")]
mod link;

fn main() {
    println!("cargo::rerun-if-changed=build");
    #[cfg(feature = "link")]
    if let Err(error) = link::link() {
        for line in error.to_string().lines() {
            println!("cargo::error={line}");
        }
    }
}
