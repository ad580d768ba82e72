//! Finding and opening plug-in libraries.

use std::collections::BTreeMap;
use std::ffi::{CStr, OsStr};
use std::mem::{self, MaybeUninit};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use tfwire_api::Provider;
use tfwire_api::plugin::{Plugin, PluginTable};

use super::elf;

/// The plug-ins in `folders` and then beside this library, by name. The first of a name wins.
pub(crate) fn find(folders: &[PathBuf]) -> BTreeMap<String, PathBuf> {
    let mut found = BTreeMap::new();
    for folder in folders.iter().cloned().chain(own_folder()) {
        for file in fs::read_dir(folder).into_iter().flatten().flatten() {
            let file_name = file.file_name();
            if let Some(name) =
                file_name.to_str().and_then(|it| it.strip_prefix("libtfwire_")?.strip_suffix(".so"))
            {
                found.entry(name.to_owned()).or_insert_with(|| file.path());
            }
        }
    }
    found
}

/// The folder of the library or program that this code is linked into.
fn own_folder() -> Option<PathBuf> {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: on success `info` is filled in, with a name that the loader keeps.
    let name = unsafe {
        let found = libc::dladdr(own_folder as *const _, info.as_mut_ptr()) != 0;
        found.then(|| CStr::from_ptr(info.assume_init().dli_fname))?
    };
    // For a program this is how it was called, which names no folder if it came from the PATH.
    let folder =
        Path::new(OsStr::from_bytes(name.to_bytes())).parent().filter(|it| !it.as_os_str().is_empty());
    folder.map(Path::to_owned).or_else(|| Some(env::current_exe().ok()?.parent()?.to_owned()))
}

/// Why a plug-in was not loaded.
pub(crate) enum Failure {
    /// The loader failed, usually for want of a library that the plug-in links.
    Loader(String),
    /// It is not a plug-in for this tfwire.
    Foreign(String),
}

/// Opens the plug-in `name` for good.
pub(crate) fn load(name: &str, path: &Path) -> Result<Plugin, Failure> {
    let origin = path.display().to_string();
    elf::check(path).map_err(|problem| Failure::Foreign(format!("{origin} {problem}")))?;
    // SAFETY: whoever put a plug-in on the path trusts its code.
    let library = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) };
    let library = library.map_err(|cause| Failure::Loader(cause.to_string()))?;
    // SAFETY: the entry point has this type in every version of the ABI.
    let table = unsafe {
        let entry =
            library.get::<extern "C" fn() -> *const PluginTable>(format!("tfwire_plugin_{name}").as_bytes());
        entry.map(|entry| entry())
    };
    // Its threads and exit handlers may outlive any use of it.
    mem::forget(library);
    let table =
        table.map_err(|_| Failure::Foreign(format!("{origin} has no function tfwire_plugin_{name}")))?;
    // SAFETY: the entry point returned the table, and the library stays.
    let plugin = unsafe { Plugin::new(table, &origin) }.map_err(|error| Failure::Foreign(error.message))?;
    if plugin.name() != name {
        return Err(Failure::Foreign(format!("{origin} calls itself {:?}", plugin.name())));
    }
    Ok(plugin)
}
