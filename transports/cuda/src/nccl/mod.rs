//! NVIDIA's library of collectives, opened at run time.

mod communicator;
mod sys;

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{mem, ptr};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use tfwire_api::{ErrorKind, Result, fork};

pub use self::communicator::{Arithmetic, Communicator, Number, Operator, Step};

const SONAME: &str = "libnccl.so.2";
/// In older releases, a non-blocking communicator could not be aborted at every point.
const OLDEST: i32 = 21800;

/// The library. It stays loaded when this is dropped.
pub struct Nccl {
    functions: sys::Functions,
    version: i32,
}

impl Nccl {
    /// Opens the file `chosen`. Without one it takes the copy that the process has loaded, or else the one
    /// that pip has installed beside tfwire, or else the one that the loader finds.
    pub fn open(chosen: Option<&Path>) -> Result<Self> {
        let _forks = fork::postpone();
        // SAFETY: NCCL's initialisers are trusted, as they are by TensorFlow.
        let open = |path: &Path, flags| unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL | flags) };
        let library = match chosen {
            Some(path) => open(path, 0).map_err(|cause| format!("cannot open TFWIRE_NCCL_LIBRARY: {cause}")),
            None => open(SONAME.as_ref(), libc::RTLD_NOLOAD)
                .or_else(|_| open(&from_pip().unwrap_or(SONAME.into()), 0))
                .map_err(|cause| format!("{cause}; NCCL comes with `pip install nvidia-nccl-cu12`")),
        };
        let library = mem::ManuallyDrop::new(library.map_err(|why| ErrorKind::Unusable.because(why))?);
        // SAFETY: it is never closed.
        let functions = unsafe { sys::Functions::find(&library) }
            .map_err(|cause| ErrorKind::Unusable.because(format!("NCCL lacks a function: {cause}")))?;
        let mut nccl = Self { functions, version: 0 };
        // SAFETY: the output pointer is valid.
        let asked = unsafe { (nccl.functions.ncclGetVersion)(&mut nccl.version) };
        nccl.check(asked, "giving its version")?;
        if nccl.version < OLDEST {
            return Err(ErrorKind::Unusable.because(format!("NCCL {} is older than 2.18", nccl.version())));
        }
        Ok(nccl)
    }

    /// Such as `2.30.7`.
    pub fn version(&self) -> String {
        format!("{}.{}.{}", self.version / 10000, self.version / 100 % 100, self.version % 100)
    }

    /// The file that it was loaded from.
    pub fn path(&self) -> Option<PathBuf> {
        file_of(self.functions.ncclGetVersion as *const ())
    }

    /// Names a new communicator. This process then listens for its ranks.
    pub fn unique_id(&self) -> Result<Vec<u8>> {
        let mut id = sys::ncclUniqueId { internal: [0; 128] };
        // SAFETY: the output pointer is valid.
        self.check(unsafe { (self.functions.ncclGetUniqueId)(&mut id) }, "making an id")?;
        Ok(id.internal.to_vec())
    }

    /// An error of the network or of another rank is [`ErrorKind::Unreachable`].
    fn check(&self, result: sys::ncclResult_t, doing: &str) -> Result<()> {
        let kind = match result {
            sys::ncclSuccess | sys::ncclInProgress => return Ok(()),
            sys::ncclSystemError | sys::ncclRemoteError => ErrorKind::Unreachable,
            _ => ErrorKind::Broken,
        };
        // SAFETY: both give terminated, static strings. The second does not use its argument.
        let [name, detail] = unsafe {
            [(self.functions.ncclGetErrorString)(result), (self.functions.ncclGetLastError)(ptr::null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        let detail = if detail.trim().is_empty() { String::new() } else { format!(": {}", detail.trim()) };
        Err(kind.because(format!("NCCL failed in {doing}: {name}{detail}")))
    }
}

/// libtfwire is in `site-packages/tfwire/_native`.
fn from_pip() -> Option<PathBuf> {
    let packages = file_of(from_pip as *const ())?.ancestors().nth(3)?.to_owned();
    Some(packages.join("nvidia/nccl/lib").join(SONAME)).filter(|path| path.exists())
}

fn file_of(function: *const ()) -> Option<PathBuf> {
    // SAFETY: the structure is plain data. The name is a terminated string of the loader's, if it is set.
    unsafe {
        let mut found: libc::Dl_info = mem::zeroed();
        libc::dladdr(function.cast(), &mut found);
        (!found.dli_fname.is_null())
            .then(|| OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes()).into())
    }
}
