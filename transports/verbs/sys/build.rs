//! Finds libibverbs through pkg-config, and generates the bindings from its own header.

use std::env;
use std::error::Error;
use std::path::PathBuf;

/// That of rdma-core 35, which brought `ibv_is_fork_initialized`.
const OLDEST: &str = "1.13";

/// Only these, since each inline function that is listed is compiled.
const FUNCTIONS: &[&str] = &[
    "___ibv_query_port",
    "ibv_(alloc|dealloc)_pd",
    "ibv_(create|destroy)_(comp_channel|cq|qp)",
    "ibv_(get|free)_device_list",
    "ibv_(open|close|query)_device",
    "ibv_(get|ack)_async_event",
    "ibv_reg_mr_iova2|ibv_(reg|reg_dmabuf|dereg)_mr",
    "ibv_(poll|req_notify)_cq|ibv_get_cq_event|ibv_ack_cq_events|ibv_wc_status_str",
    "ibv_fork_init|ibv_is_fork_initialized",
    "ibv_modify_qp|ibv_post_(send|recv)",
    "ibv_query_gid_table",
];
const FLAGS: &str = "ibv_(access_flags|qp_attr_mask|send_flags)";

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let header = PathBuf::from(env::var("CARGO_MANIFEST_DIR")?).join("src/verbs.h");
    let inline_functions = out.join("inline_functions.c");
    let mut search = pkg_config::Config::new();
    let verbs =
        search.atleast_version(OLDEST).cargo_metadata(false).probe("libibverbs").map_err(|cause| {
            eprintln!("{cause}");
            "rdma-core 35 or later was not found: install libibverbs-dev, or set PKG_CONFIG_PATH"
        })?;

    bindgen::builder()
        .header(header.to_string_lossy())
        .clang_args(verbs.include_paths.iter().map(|path| format!("-I{}", path.display())))
        .allowlist_function(FUNCTIONS.join("|"))
        .allowlist_type(format!("{FLAGS}|ibv_gid_type|ib_uverbs_query_port_flags"))
        .allowlist_var("IBV_LINK_LAYER_.*")
        .bitfield_enum(FLAGS)
        // Constants, since a driver may report a number that the header does not list.
        .constified_enum_module(
            "ibv_(event_type|gid_type|mtu|port_state|qp_state|qp_type|transport_type|wc_status|wr_opcode)",
        )
        .prepend_enum_name(false)
        .generate_comments(false)
        // The calls that move data are inline in the header, so the library has no symbols for them.
        .wrap_static_fns(true)
        .wrap_static_fns_path(&inline_functions)
        .wrap_static_fns_suffix("_for_tfwire")
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()))
        .generate()?
        .write_to_file(out.join("bindings.rs"))?;
    cc::Build::new()
        .file(inline_functions)
        .includes(&verbs.include_paths)
        .try_compile("tfwire_verbs_inline")?;

    // Last, since the linker must see the library after the code that calls it.
    search.cargo_metadata(true).probe("libibverbs")?;
    Ok(())
}
