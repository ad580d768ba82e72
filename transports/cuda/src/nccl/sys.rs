//! The part of nccl.h that is used here. tests/test_gpu_wheel.py compares it with the real header.
#![expect(non_camel_case_types, non_snake_case, non_upper_case_globals, reason = "these are the names in C")]

use std::ffi::{c_char, c_int, c_uint, c_void};

use libloading::os::unix::Library;

pub(super) type ncclComm_t = *mut c_void;
pub(super) type cudaStream_t = *mut c_void;
pub(super) type ncclResult_t = c_uint;
pub(super) type ncclDataType_t = c_uint;
pub(super) type ncclRedOp_t = c_uint;

pub(super) const ncclSuccess: ncclResult_t = 0;
pub(super) const ncclSystemError: ncclResult_t = 2;
pub(super) const ncclRemoteError: ncclResult_t = 6;
pub(super) const ncclInProgress: ncclResult_t = 7;

pub(super) const ncclSum: ncclRedOp_t = 0;
pub(super) const ncclProd: ncclRedOp_t = 1;
pub(super) const ncclMax: ncclRedOp_t = 2;
pub(super) const ncclMin: ncclRedOp_t = 3;
pub(super) const ncclAvg: ncclRedOp_t = 4;

pub(super) const ncclInt8: ncclDataType_t = 0;
pub(super) const ncclUint8: ncclDataType_t = 1;
pub(super) const ncclInt32: ncclDataType_t = 2;
pub(super) const ncclUint32: ncclDataType_t = 3;
pub(super) const ncclInt64: ncclDataType_t = 4;
pub(super) const ncclUint64: ncclDataType_t = 5;
pub(super) const ncclFloat16: ncclDataType_t = 6;
pub(super) const ncclFloat32: ncclDataType_t = 7;
pub(super) const ncclFloat64: ncclDataType_t = 8;
pub(super) const ncclBfloat16: ncclDataType_t = 9;

pub(super) const NCCL_API_MAGIC: c_uint = 0xcafebeef;
pub(super) const NCCL_CONFIG_UNDEF_INT: c_int = -2147483648;

#[repr(C)]
pub(super) struct ncclUniqueId {
    pub(super) internal: [u8; 128],
}

/// Its first fields. NCCL reads `size` bytes, and takes its defaults for the rest.
#[repr(C)]
pub(super) struct ncclConfig_t {
    pub(super) size: usize,
    pub(super) magic: c_uint,
    pub(super) version: c_uint,
    pub(super) blocking: c_int,
    pub(super) cgaClusterSize: c_int,
}

macro_rules! functions {
    ($(fn $name:ident($($argument:ty),* $(,)?) -> $result:ty;)*) => {
        pub(super) struct Functions {
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Functions {
            /// # Safety
            /// `library` is NCCL, and is never closed.
            pub(super) unsafe fn find(library: &Library) -> Result<Self, libloading::Error> {
                // SAFETY: by the caller, and the types are those of its header.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?,)* }) }
            }
        }
    };
}

functions! {
    fn ncclGetVersion(*mut c_int) -> ncclResult_t;
    fn ncclGetErrorString(ncclResult_t) -> *const c_char;
    fn ncclGetLastError(ncclComm_t) -> *const c_char;
    fn ncclGetUniqueId(*mut ncclUniqueId) -> ncclResult_t;
    fn ncclCommInitRankConfig(*mut ncclComm_t, c_int, ncclUniqueId, c_int, *mut ncclConfig_t) -> ncclResult_t;
    fn ncclCommGetAsyncError(ncclComm_t, *mut ncclResult_t) -> ncclResult_t;
    fn ncclCommAbort(ncclComm_t) -> ncclResult_t;
    fn ncclGroupStart() -> ncclResult_t;
    fn ncclGroupEnd() -> ncclResult_t;
    fn ncclAllReduce(
        *const c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, cudaStream_t,
    ) -> ncclResult_t;
    fn ncclReduceScatter(
        *const c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, cudaStream_t,
    ) -> ncclResult_t;
    fn ncclReduce(
        *const c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, c_int, ncclComm_t, cudaStream_t,
    ) -> ncclResult_t;
    fn ncclBroadcast(
        *const c_void, *mut c_void, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t,
    ) -> ncclResult_t;
    fn ncclAllGather(
        *const c_void, *mut c_void, usize, ncclDataType_t, ncclComm_t, cudaStream_t,
    ) -> ncclResult_t;
    fn ncclSend(*const c_void, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t) -> ncclResult_t;
    fn ncclRecv(*mut c_void, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t) -> ncclResult_t;
}
