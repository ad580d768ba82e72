//! Finds UCX through pkg-config, and generates the bindings from its own headers.

use std::env;
use std::error::Error;
use std::path::Path;

const HEADERS: &str = "#include <ucp/api/ucp.h>\n#include <ucs/debug/debug.h>\n";

fn main() -> Result<(), Box<dyn Error>> {
    let ucx = pkg_config::Config::new().atleast_version("1.13").probe("ucx").map_err(|cause| {
        eprintln!("{cause}");
        "UCX 1.13 or later was not found: install libucx-dev, or set PKG_CONFIG_PATH"
    })?;
    bindgen::builder()
        .header_contents("ucx.h", HEADERS)
        .clang_args(ucx.include_paths.iter().map(|path| format!("-I{}", path.display())))
        .allowlist_item("(ucp|UCP)_.*|ucs_status_string|ucs_debug_disable_signal")
        .opaque_type("_IO_FILE|sockaddr.*")
        .prepend_enum_name(false)
        .derive_default(true)
        .generate_comments(false)
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new().rerun_on_header_files(false)))
        .generate()?
        .write_to_file(Path::new(&env::var("OUT_DIR")?).join("bindings.rs"))?;
    Ok(())
}
