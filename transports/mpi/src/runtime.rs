//! Initialises and finalises MPI, and ensures that no call comes after finalisation.

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Once, OnceLock};
use std::time::{Duration, Instant};
use std::{mem, ptr, thread};

use mpi::ffi;
use mpi::topology::{Communicator, SimpleCommunicator};
use tfwire_api::fork::Origin;
use tfwire_api::sync::{Condvar, Mutex, RwLock, RwLockReadGuard};
use tfwire_api::{Context, ErrorKind, Result};

use crate::launcher::Job;

/// Every thread holds it for reading while it calls MPI.
static CALLS: RwLock<()> = RwLock::new(());
static IS_ENDING: AtomicBool = AtomicBool::new(false);
/// The process that first asked for MPI. Its forked children must neither use nor finalise it.
static ORIGIN: OnceLock<Origin> = OnceLock::new();

/// Proof that MPI is initialised. Finalisation waits until it is dropped.
pub(crate) struct CallGuard(#[expect(dead_code, reason = "it is only held")] RwLockReadGuard<'static, ()>);

/// Must precede every call of MPI, since the process may exit, or mpi4py finalise, while links are in use.
pub(crate) fn enter() -> Result<CallGuard> {
    let guard = CALLS.try_read().filter(|_| !IS_ENDING.load(Ordering::SeqCst));
    guard.map(CallGuard).ok_or_else(|| ErrorKind::Broken.because("MPI has been finalised"))
}

pub(crate) struct Runtime {
    pub(crate) job: String,
    pub(crate) rank: i32,
    pub(crate) size: i32,
    pub(crate) max_tag: i32,
    pub(crate) knows_cuda: bool,
}

impl Runtime {
    /// `MPI_Init` waits for every rank, without a timeout. So it runs on a thread of its own, and a later
    /// call may succeed after this one has timed out.
    pub(crate) fn get(job: Job, timeout: Duration) -> Result<&'static Self> {
        static STARTED: Once = Once::new();
        static RUNTIME: OnceLock<Result<Runtime>> = OnceLock::new();
        static DONE: (Mutex<()>, Condvar) = (Mutex::new(()), Condvar::new());

        fn finish(runtime: Result<Runtime>) {
            RUNTIME.get_or_init(|| runtime);
            let _waiters_are_asleep = DONE.0.lock();
            DONE.1.notify_all();
        }

        if ORIGIN.get_or_init(Origin::here).is_inherited() {
            return Err(ErrorKind::Unusable.because("MPI does not work in a forked child of a rank"));
        }
        STARTED.call_once(|| {
            let spawned =
                thread::Builder::new().name("tfwire-mpi-init".into()).spawn(|| finish(Self::start(job)));
            if let Err(error) = spawned.context(ErrorKind::Unusable, "starting a thread") {
                finish(Err(error));
            }
        });
        DONE.1.wait_while_for(&mut DONE.0.lock(), |()| RUNTIME.get().is_none(), timeout);
        let runtime = RUNTIME.get().ok_or_else(|| {
            ErrorKind::Unusable.because(format!(
                "MPI did not start within {timeout:?}: every rank must open this transport or initialise MPI \
                 itself; TFWIRE_MPI_INIT_TIMEOUT allows more time"
            ))
        })?;
        check_program()?;
        runtime.as_ref().map_err(Clone::clone)
    }

    fn start(job: Job) -> Result<Self> {
        if !mpi::environment::is_initialized() {
            initialise()?;
        }
        check_program()?;
        watch_finalisation()?;
        let world = SimpleCommunicator::world();
        let (rank, size, max_tag) = (world.rank(), world.size(), max_tag()?);
        if let Some(launched) = job.size.filter(|&launched| launched != size) {
            return Err(ErrorKind::Unusable.because(format!(
                "{launched} ranks were launched, but MPI sees {size}: use the launcher of the MPI that this \
                 plug-in was built for, or build it again with MPICC set"
            )));
        }
        Ok(Self { job: job.name, rank, size, max_tag, knows_cuda: knows_cuda() })
    }
}

/// The standard has no such query, but Open MPI and MPICH 4 both have this function.
fn knows_cuda() -> bool {
    // SAFETY: the function has that type wherever it exists, and MPI runs.
    unsafe {
        let query = libc::dlsym(libc::RTLD_DEFAULT, c"MPIX_Query_cuda_support".as_ptr());
        mem::transmute::<*mut c_void, Option<unsafe extern "C" fn() -> c_int>>(query)
            .is_some_and(|query| query() == 1)
    }
}

fn max_tag() -> Result<i32> {
    let mut value: *const c_int = ptr::null();
    // SAFETY: MPI runs, and this attribute is a pointer to an integer that lives as long.
    unsafe {
        let code = ffi::MPI_Comm_get_attr(
            ffi::RSMPI_COMM_WORLD,
            ffi::MPI_TAG_UB as _,
            (&raw mut value).cast(),
            &mut 0,
        );
        check(code, ErrorKind::Unusable, "asking for MPI's largest tag")?;
        Ok(value.as_ref().copied().unwrap_or(i16::MAX.into()))
    }
}

/// Fails if the program has finalised MPI, or has initialised it with too low a thread level.
pub(crate) fn check_program() -> Result<()> {
    let _guard = enter().ok().filter(|_| !mpi::environment::is_finalized()).ok_or_else(|| {
        ErrorKind::Unusable.because("the program has finalised MPI, which cannot be started again")
    })?;
    if !mpi::environment::is_initialized() {
        return Ok(());
    }
    match mpi::environment::threading_support() {
        mpi::Threading::Multiple => Ok(()),
        level => Err(ErrorKind::Unusable.because(format!(
            "MPI runs at thread level {level:?}, but tfwire calls it from threads of its own: initialise it \
             with MPI_THREAD_MULTIPLE (in mpi4py, leave mpi4py.rc.thread_level at \"multiple\")"
        ))),
    }
}

fn initialise() -> Result<()> {
    unsafe extern "C" {
        /// glibc's `atexit`, which also tells the status.
        fn on_exit(function: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }

    // SAFETY: this runs once, before any other call; the plug-in is never unloaded.
    unsafe {
        let code = ffi::MPI_Init_thread(ptr::null_mut(), ptr::null_mut(), ffi::RSMPI_THREAD_MULTIPLE, &mut 0);
        check(code, ErrorKind::Unusable, "initialising MPI")?;
        for communicator in [ffi::RSMPI_COMM_WORLD, ffi::RSMPI_COMM_SELF] {
            ffi::MPI_Comm_set_errhandler(communicator, ffi::RSMPI_ERRORS_RETURN);
        }
        on_exit(finalise_at_exit, ptr::null_mut());
    }
    Ok(())
}

/// A launcher fails the job if a rank leaves without finalising. But finalising waits for all the
/// others, so a rank that has failed skips it, and the launcher ends them.
extern "C" fn finalise_at_exit(status: c_int, _: *mut c_void) {
    if ORIGIN.get().is_some_and(|origin| origin.is_inherited()) {
        return;
    }
    forbid_calls();
    if status == 0 && !mpi::environment::is_finalized() {
        // SAFETY: MPI runs, and no thread of ours is inside it.
        unsafe { ffi::MPI_Finalize() };
    }
}

/// Arranges for `forbid_calls` to run whoever finalises MPI: its first step is to delete the attributes of
/// `MPI_COMM_SELF`.
fn watch_finalisation() -> Result<()> {
    type Any = *mut c_void;
    unsafe extern "C" fn copy(
        _: ffi::MPI_Comm,
        _: c_int,
        _: Any,
        _: Any,
        _: Any,
        is_copied: *mut c_int,
    ) -> c_int {
        // SAFETY: MPI passes a place for the answer.
        unsafe { is_copied.write(0) };
        ffi::MPI_SUCCESS as c_int
    }
    extern "C" fn delete(_: ffi::MPI_Comm, _: c_int, _: Any, _: Any) -> c_int {
        forbid_calls();
        ffi::MPI_SUCCESS as c_int
    }

    let (mut key, checked) = (0, |code| check(code, ErrorKind::Unusable, "watching for the end of MPI"));
    // SAFETY: MPI runs, and the plug-in is never unloaded.
    unsafe {
        checked(ffi::MPI_Comm_create_keyval(Some(copy), Some(delete), &mut key, ptr::null_mut()))?;
        checked(ffi::MPI_Comm_set_attr(ffi::RSMPI_COMM_SELF, key, ptr::null_mut()))
    }
}

fn forbid_calls() {
    if !IS_ENDING.swap(true, Ordering::SeqCst) {
        // Only a thread that is creating a communicator stays in MPI for long, and that must not block an
        // exit.
        let deadline = Instant::now() + Duration::from_secs(5);
        while CALLS.try_write().is_none() && Instant::now() < deadline {
            thread::sleep(Duration::from_micros(100));
        }
    }
}

pub(crate) fn check(code: c_int, kind: ErrorKind, doing: &str) -> Result<()> {
    if code == ffi::MPI_SUCCESS as c_int {
        return Ok(());
    }
    let mut text = [0u8; ffi::MPI_MAX_ERROR_STRING as usize + 1];
    // SAFETY: the text has the room that MPI asks for.
    unsafe { ffi::MPI_Error_string(code, text.as_mut_ptr().cast(), &mut 0) };
    let cause = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy();
    Err(kind.because(format!("{doing}: {cause}")))
}
