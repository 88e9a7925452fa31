//! Writes the table of GPU sources. It is the one that cmake/embed.cmake writes, so all builds share a kernel cache.

use std::fmt::Write;
use std::fs;

use crate::link::{Result, entries};

const BYTES_PER_LINE: usize = 28;

/// A C file whose table `covey_embedded_files` holds the text of each source under its base name.
pub fn gpu_sources() -> Result<String> {
    let mut paths = [entries("core/kernels")?, entries("core/bindings/ir")?].concat();
    paths.retain(|path| path.is_file());
    paths.extend(["core/libcore/base/type_table.h".into(), "core/libcore/comm/signature.h".into()]);

    let mut source = String::from(
        "#include <stddef.h>\n\nconst struct covey_embedded_file { const char *name; const char *text; size_t size; } \
         covey_embedded_files[] = {\n",
    );
    for path in paths {
        let text = fs::read(&path)?;
        write!(source, "    {{\"{}\",\n     \"", path.file_name().unwrap_or_default().display())?;
        for (index, byte) in text.iter().enumerate() {
            write!(source, "\\x{byte:02x}")?;
            if (index + 1) % BYTES_PER_LINE == 0 {
                source.push_str("\"\n     \"");
            }
        }
        writeln!(source, "\",\n     {}}},", text.len())?;
    }
    source.push_str("    {NULL, NULL, 0}};\n");
    Ok(source)
}
