//! Names the library, so that Python and the shim get one copy of it whatever path each loads.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libtfwire.so");
    // Its threads may outlive a dlclose.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
