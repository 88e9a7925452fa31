//! The tables of this crate against the headers. This file reads them through its own macros, and the C compiler judges.

#[macro_use]
mod describe;
#[path = "../../src/constants.rs"]
mod constants;
#[path = "../../src/functions.rs"]
mod functions;
mod names;
#[path = "../../src/types.rs"]
mod types;

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs};

use covey_sys::*;
use describe::Tables;

/// All public headers as one text, each after those that it includes.
fn headers() -> String {
    const NAMES: [&str; 4] = ["covey.h", "covey_models.h", "covey_profiler.h", "covey_plugin.h"];
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("core/libcore/include");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), NAMES.len(), "the crate does not know a new header");
    let text = NAMES.map(|name| fs::read_to_string(folder.join(name)).unwrap()).concat();
    text.split_inclusive('\n').filter(|line| !line.starts_with("#include \"")).collect()
}

fn tables() -> Tables {
    let mut tables = Tables::default();
    for describe in [
        constants::constants,
        constants::initializers,
        types::aliases,
        types::handles,
        types::structs,
        functions::functions,
    ] {
        describe(&mut tables);
    }
    tables
}

/// Compiles and runs the tables' checks behind `header`, and gives what the compiler or the program complained of.
fn run_checks(header: &str, tables: &Tables, program: &Path) -> Result<(), String> {
    let source = format!(
        "{header}\n#include <stdio.h>\n\
         #define SAME(a, b) __builtin_types_compatible_p(a, b)\n\
         #define CHECK(what, holds) if (!(holds)) puts(what);\n\
         int main(void)\n{{\n{}}}\n",
        tables.checks
    );
    let mut compiler = Command::new("cc")
        .args(["-std=gnu11", "-x", "c", "-", "-o"])
        .arg(program)
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("this test needs a C compiler named cc");
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    let compiled = compiler.wait_with_output().unwrap();
    if !compiled.status.success() {
        return Err(String::from_utf8_lossy(&compiled.stderr).into());
    }
    let ran = Command::new(program).output().unwrap();
    fs::remove_file(program).unwrap();
    if ran.status.success() && ran.stdout.is_empty() {
        Ok(())
    } else {
        Err(String::from_utf8_lossy(&ran.stdout).into())
    }
}

fn compare(header: &str, test: &str) -> Result<(), String> {
    let tables = tables();
    let declared = names::declared_in(header);
    let only = |here: &BTreeSet<String>, there| Vec::from_iter(here.difference(there).cloned());
    if declared != tables.names {
        let (missing, extra) = (only(&declared, &tables.names), only(&tables.names, &declared));
        return Err(format!("only in the header: {missing:?}; only in the crate: {extra:?}"));
    }
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("header-{test}-{}", std::process::id()));
    run_checks(header, &tables, &program)
}

#[test]
fn the_crate_declares_what_the_headers_do() {
    if let Err(differences) = compare(&headers(), "same") {
        panic!("covey-sys and the headers differ:\n{differences}");
    }
}

#[test]
fn each_kind_of_change_to_the_header_is_noticed() {
    let version = "int covey_version(void);";
    let added = |declaration| format!("{version}\n{declaration}");
    let changes = [
        (version, added("void covey_novel(int x);"), "covey_novel"),
        (version, added("#define COVEY_NOVEL 1"), "COVEY_NOVEL"),
        (version, added("typedef struct covey_novel covey_novel;"), "covey_novel"),
        (version, String::new(), "covey_version"),
        (version, "size_t covey_version(void);".into(), "covey_version"),
        ("COVEY_XOR = 8,", "COVEY_XOR = 8, COVEY_NOVEL,".into(), "COVEY_NOVEL"),
        ("COVEY_XOR = 8,", "COVEY_XOR = 9,".into(), "COVEY_XOR"),
        // This field would lie in padding, and change no size or offset.
        ("int32_t device; /* a CUDA ordinal, or COVEY_DEVICE_AUTO for", "int32_t device, novel; /*".into(), "novel"),
        ("int32_t input_type, output_type;", "int32_t output_type, input_type;".into(), "covey_op_config.input_type"),
        ("int32_t slot_bytes;", "uint32_t slot_bytes;".into(), "covey_flow_config.slot_bytes"),
        ("covey_comm_rank(const covey_comm", "covey_comm_rank(covey_comm".into(), "covey_comm_rank"),
        ("int color, int key", "int key, int color".into(), "covey_comm_split"),
        ("uint64_t first, uint64_t count", "uint32_t first, uint64_t count".into(), "covey_host_map"),
        ("1, 4, 32768}", "1, 8, 32768}".into(), "COVEY_FLOW_CONFIG_INIT.slots"),
        ("COVEY_EVENT_ALL = 511", "COVEY_EVENT_ALL = 1023".into(), "COVEY_EVENT_ALL"),
        ("uint64_t *scratch;", "uint64_t *scratch, novel;".into(), "covey_profiler_event.novel"),
        ("const char *covey_plugin_name(int index);", String::new(), "covey_plugin_name"),
        ("void *sender, const void *data", "void *sender, void *data".into(), "covey_transport_provider.send"),
    ];
    let header = headers();
    for (before, after, culprit) in changes {
        assert!(header.contains(before), "the header no longer has {before}");
        let differences = compare(&header.replacen(before, &after, 1), "changed").expect_err(&after);
        assert!(differences.contains(culprit), "{differences}");
    }
}

#[test]
fn the_crate_has_the_version_of_the_header() {
    assert_eq!(env!("CARGO_PKG_VERSION"), format!("{COVEY_VERSION_MAJOR}.{COVEY_VERSION_MINOR}.{COVEY_VERSION_PATCH}"));
}
