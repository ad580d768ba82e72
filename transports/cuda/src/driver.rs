//! Opens the CUDA driver, and turns its results into errors.

use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUresult};
use tfwire_api::{ErrorKind, Result};

/// cudarc panics on a function that is missing, so all are looked up first. They are there from CUDA 11.1.
const FUNCTIONS: &[&str] = &[
    "cuCtxPopCurrent_v2",
    "cuCtxPushCurrent_v2",
    "cuDeviceGet",
    "cuDeviceGetAttribute",
    "cuDeviceGetCount",
    "cuDeviceGetPCIBusId",
    "cuDevicePrimaryCtxGetState",
    "cuDevicePrimaryCtxRetain",
    "cuEventCreate",
    "cuEventDestroy_v2",
    "cuEventQuery",
    "cuEventRecord",
    "cuInit",
    "cuIpcCloseMemHandle",
    "cuIpcGetMemHandle",
    "cuIpcOpenMemHandle_v2",
    "cuMemAddressFree",
    "cuMemAddressReserve",
    "cuMemAlloc_v2",
    "cuMemCreate",
    "cuMemExportToShareableHandle",
    "cuMemFree_v2",
    "cuMemGetAddressRange_v2",
    "cuMemGetAllocationGranularity",
    "cuMemHostRegister_v2",
    "cuMemHostUnregister",
    "cuMemImportFromShareableHandle",
    "cuMemMap",
    "cuMemRelease",
    "cuMemRetainAllocationHandle",
    "cuMemSetAccess",
    "cuMemUnmap",
    "cuMemcpyAsync",
    "cuPointerGetAttributes",
    "cuPointerSetAttribute",
    "cuStreamAddCallback",
    "cuStreamCreate",
    "cuStreamCreateWithPriority",
    "cuStreamDestroy_v2",
    "cuStreamQuery",
    "cuStreamSynchronize",
];

/// Opens and initialises the driver, once. No other function of it is called before this has succeeded.
pub(crate) fn start() -> Result<()> {
    static STARTED: OnceLock<Result<()>> = OnceLock::new();
    let start = || {
        // SAFETY: the driver's initialisers are trusted, as they are by TensorFlow.
        if !unsafe { sys::is_culib_present() } {
            return Err(ErrorKind::Unusable.because(
                "libcuda.so.1 was not found; it comes with NVIDIA's driver, and into a container \
                 with `--gpus`",
            ));
        }
        if let Some(missing) = FUNCTIONS.iter().find(|name| !has(name)) {
            return Err(
                ErrorKind::Unusable.because(format!("NVIDIA's driver is too old: it has no {missing}"))
            );
        }
        // SAFETY: it takes no pointer.
        check(unsafe { sys::cuInit(0) }, ErrorKind::Unusable, "NVIDIA's driver does not start")
    };
    STARTED.get_or_init(start).clone()
}

/// Whether the driver, which is present, has this function.
pub(crate) fn has(function: &str) -> bool {
    // SAFETY: the symbol is not used.
    unsafe { sys::culib().get::<*const ()>(function.as_bytes()) }.is_ok()
}

pub(crate) fn check(result: CUresult, kind: ErrorKind, doing: &str) -> Result<()> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        _ => Err(kind.because(format!("{doing}: {result:?}"))),
    }
}
