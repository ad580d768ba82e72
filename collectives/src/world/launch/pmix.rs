//! Asks Open MPI's daemon where rank 0 is, by PMIx. No variable says so, and it need not be with mpirun.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::{fs, ptr};

use libloading::Library;

const SUCCESS: c_int = 0;
const STRING: u16 = 3;

/// `pmix_proc_t`.
#[repr(C)]
struct Process {
    namespace: [c_char; 256],
    rank: u32,
}

/// The start of a `pmix_value_t`, if it is a string.
#[repr(C)]
struct Value {
    kind: u16,
    string: *const c_char,
}

type Init = unsafe extern "C" fn(*mut Process, *const c_void, usize) -> c_int;
type Get =
    unsafe extern "C" fn(*const Process, *const c_char, *const c_void, usize, *mut *const Value) -> c_int;
type Finalize = unsafe extern "C" fn(*const c_void, usize) -> c_int;

pub(super) fn first_host() -> Option<String> {
    static HOST: std::sync::OnceLock<Option<String>> = std::sync::OnceLock::new();
    let find = || {
        let asked =
            launchers_library().ok_or("the launcher has no libpmix".into()).and_then(|path| ask(&path));
        asked.inspect_err(|cause| tracing::debug!("cannot ask the launcher for rank 0: {cause}")).ok()
    };
    HOST.get_or_init(find).clone()
}

/// The library that the daemon has loaded. Any other of that name would be in the way of this process's MPI.
fn launchers_library() -> Option<String> {
    let mut process = std::os::unix::process::parent_id().to_string();
    loop {
        let maps = fs::read_to_string(format!("/proc/{process}/maps")).unwrap_or_default();
        let mut paths = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
        if let Some(path) = paths.find(|path| path.contains("/libpmix.so")) {
            return Some(path.to_owned());
        }
        let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        process = status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().to_owned();
    }
}

fn ask(path: &str) -> Result<String, Box<dyn std::error::Error>> {
    // SAFETY: the types and the order of the calls are the PMIx standard's, the same since version 2. The
    // library counts its initializations, so an MPI in this process is not disturbed. The value is leaked,
    // since only later versions have a function to free it.
    unsafe {
        let library = Library::new(path)?;
        let init = *library.get::<Init>(b"PMIx_Init")?;
        let get = *library.get::<Get>(b"PMIx_Get")?;
        let finalize = *library.get::<Finalize>(b"PMIx_Finalize")?;

        let mut process = Process { namespace: [0; 256], rank: 0 };
        let status = init(&mut process, ptr::null(), 0);
        if status != SUCCESS {
            // It may have started a thread.
            std::mem::forget(library);
            return Err(format!("PMIx_Init gives {status}").into());
        }
        process.rank = 0;
        let mut value = ptr::null();
        let status = get(&process, c"pmix.hname".as_ptr(), ptr::null(), 0, &mut value);
        let host = value.as_ref().filter(|it| status == SUCCESS && it.kind == STRING && !it.string.is_null());
        let host = host.map(|it| CStr::from_ptr(it.string).to_string_lossy().into_owned());
        finalize(ptr::null(), 0);
        Ok(host.ok_or(format!("PMIx_Get gives {status}"))?)
    }
}
