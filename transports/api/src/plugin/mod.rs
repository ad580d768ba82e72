//! The same traits across a C boundary, for transports that are opened at run time.
//!
//! The plug-in `NAME` is a library `libtfwire_NAME.so` with one function, `tfwire_plugin_NAME`, that
//! returns its [`PluginTable`]. [`export_plugin!`](crate::export_plugin) writes that function, and
//! [`Plugin`] turns a table back into a [`Provider`](crate::Provider). A plug-in is never unloaded.

mod call;
mod export;
mod host;
mod import;
mod table;
mod unchecked;
mod versions;

pub use import::Plugin;
pub use table::*;

/// Makes a `cdylib` a plug-in: `export_plugin!(tfwire_plugin_zmq, Zmq);`
///
/// The type is a [`Provider`](crate::Provider) that is also [`Default`].
#[macro_export]
macro_rules! export_plugin {
    ($symbol:ident, $provider:ty) => {
        /// The entry point of this plug-in.
        #[unsafe(no_mangle)]
        pub extern "C" fn $symbol() -> *const $crate::plugin::PluginTable {
            static TABLE: $crate::plugin::PluginTable = $crate::plugin::PluginTable::of::<$provider>();
            &TABLE
        }
    };
}
