//! The committed headers are what cbindgen makes of the source. `make headers` rewrites them.

use std::{env, fs};

fn check(config: &str, source: &str, header: &str) {
    let config = cbindgen::Config::from_file(config).unwrap();
    let bindings = cbindgen::Builder::new().with_config(config).with_src(source).generate().unwrap();
    if env::var_os("UPDATE_HEADERS").is_some() {
        bindings.write_to_file(header);
    }
    let mut generated = Vec::new();
    bindings.write(&mut generated);
    assert!(fs::read(header).unwrap() == generated, "{header} is out of date: run `make headers`");
}

#[test]
fn the_library_header_is_current() {
    check("cbindgen.toml", "src/lib.rs", "include/tfwire.h");
}

#[test]
fn the_plugin_header_is_current() {
    check("plugin.cbindgen.toml", "../transports/api/src/lib.rs", "include/tfwire_plugin.h");
}
