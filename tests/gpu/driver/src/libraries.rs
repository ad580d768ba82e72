//! Replaces a few functions of libibverbs, UCX and MPI, for plug-ins that are opened later.
//!
//! Each checks a GPU address as the real function would, and passes on the host address that backs it. So the
//! real library still carries the bytes.

use std::collections::BTreeSet;
use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::Ordering;
use std::{mem, ptr};

use parking_lot::Mutex;

use crate::context::current;
use crate::memory::{RangeKind, on_gpu};
use crate::{count, is_on};

type Pointer = *mut c_void;

/// # Safety
/// The function has the type `F`.
unsafe fn real<F>(library: &CStr, function: &CStr) -> F {
    // SAFETY: the caller of the function that this stands in for has loaded the library.
    unsafe {
        let found = libc::dlsym(
            libc::dlopen(library.as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD),
            function.as_ptr(),
        );
        assert!(!found.is_null(), "{library:?} has no {function:?}");
        mem::transmute_copy(&found)
    }
}

const VERBS: &CStr = c"libibverbs.so.1";
static GPU_REGIONS: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());

/// Registers the bytes behind a GPU's `address`, under the name `iova`.
unsafe fn register(
    way: &str,
    domain: Pointer,
    address: usize,
    len: usize,
    iova: u64,
    access: c_int,
) -> Pointer {
    let range = on_gpu(address).expect("it is a GPU's memory");
    let is_mapped = matches!(range.kind, RangeKind::Mapped(_));
    assert!(is_mapped || range.has_synchronous_copies.load(Ordering::Relaxed), "GPUDirect needs SYNC_MEMOPS");
    // SAFETY: the types are those of <infiniband/verbs.h>.
    unsafe {
        let Some(backing) = range.backing(address, len).ok().filter(|_| is_on(way)) else {
            libc::__errno_location().write(libc::EFAULT);
            return ptr::null_mut();
        };
        type Register = unsafe extern "C" fn(Pointer, *mut u8, usize, u64, c_int) -> Pointer;
        let region = real::<Register>(VERBS, c"ibv_reg_mr_iova2")(domain, backing, len, iova, access);
        if !region.is_null() {
            GPU_REGIONS.lock().insert(region.addr());
            count(&format!("registrations by {way}"), 1);
            count("regions", 1);
        }
        region
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_iova2(
    domain: Pointer,
    data: Pointer,
    len: usize,
    iova: u64,
    access: c_int,
) -> Pointer {
    type Register = unsafe extern "C" fn(Pointer, Pointer, usize, u64, c_int) -> Pointer;
    // SAFETY: the arguments are passed on.
    unsafe {
        match on_gpu(data.addr()) {
            Ok(_) => register("peer memory", domain, data.addr(), len, iova, access),
            Err(_) => real::<Register>(VERBS, c"ibv_reg_mr_iova2")(domain, data, len, iova, access),
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_dmabuf_mr(
    domain: Pointer,
    offset: u64,
    len: usize,
    iova: u64,
    fd: c_int,
    access: c_int,
) -> Pointer {
    let mut exported = [0u64; 2];
    // SAFETY: the array has room, and the arguments are passed on.
    unsafe {
        assert_eq!(libc::pread(fd, exported.as_mut_ptr().cast(), 16, 0), 16, "it is no dma-buf");
        assert!(offset + len as u64 <= exported[1] && iova % 4096 == offset % 4096);
        register("dma-buf", domain, (exported[0] + offset) as usize, len, iova, access)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dereg_mr(region: Pointer) -> c_int {
    count("regions", -i64::from(GPU_REGIONS.lock().remove(&region.addr())));
    // SAFETY: the argument is passed on.
    unsafe { real::<unsafe extern "C" fn(Pointer) -> c_int>(VERBS, c"ibv_dereg_mr")(region) }
}

/// The address at which a CUDA-aware library would find `data`. Any other library uses it as host memory.
fn for_library(data: Pointer, len: usize) -> Pointer {
    let Some(range) = on_gpu(data.addr()).ok().filter(|_| is_on("aware libraries")) else { return data };
    let is_mapped = matches!(range.kind, RangeKind::Mapped(_));
    if is_on("CUDA support is off") || (is_mapped && is_on("libraries predate cuMemCreate")) {
        return data;
    }
    current().expect("a library needs a context for GPU memory");
    count("bytes through libraries", len as i64);
    range.backing(data.addr(), len).expect("it lies in one allocation").cast()
}

const UCP: &CStr = c"libucp.so.0";
const UCS_MEMORY_TYPE_CUDA: u32 = 1;

/// `ucp_request_param_t`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Request {
    before: [u64; 6],
    memory_type: u32,
    after: [u64; 2],
}

impl Request {
    fn for_library(&self, data: Pointer, len: usize) -> (Pointer, Self) {
        assert_eq!(
            self.memory_type == UCS_MEMORY_TYPE_CUDA,
            on_gpu(data.addr()).is_ok(),
            "UCX is told the wrong type"
        );
        (for_library(data, len), Self { memory_type: 0, ..*self })
    }
}

/// The fourth word of `attributes` is the set of memory types.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_context_query(context: Pointer, attributes: *mut u64) -> i8 {
    // SAFETY: the arguments are passed on.
    unsafe {
        let status = real::<unsafe extern "C" fn(Pointer, *mut u64) -> i8>(UCP, c"ucp_context_query")(
            context, attributes,
        );
        *attributes.add(3) |= u64::from(is_on("aware libraries")) << UCS_MEMORY_TYPE_CUDA;
        status
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_send_nbx(
    to: Pointer,
    data: Pointer,
    len: usize,
    tag: u64,
    request: &Request,
) -> Pointer {
    type Send = unsafe extern "C" fn(Pointer, Pointer, usize, u64, &Request) -> Pointer;
    let (data, request) = request.for_library(data, len);
    // SAFETY: the arguments are passed on.
    unsafe { real::<Send>(UCP, c"ucp_tag_send_nbx")(to, data, len, tag, &request) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_recv_nbx(
    worker: Pointer,
    data: Pointer,
    len: usize,
    tag: u64,
    mask: u64,
    request: &Request,
) -> Pointer {
    type Receive = unsafe extern "C" fn(Pointer, Pointer, usize, u64, u64, &Request) -> Pointer;
    let (data, request) = request.for_library(data, len);
    // SAFETY: the arguments are passed on.
    unsafe { real::<Receive>(UCP, c"ucp_tag_recv_nbx")(worker, data, len, tag, mask, &request) }
}

const OPEN_MPI: &CStr = c"libmpi.so.40";

#[unsafe(no_mangle)]
extern "C" fn MPIX_Query_cuda_support() -> c_int {
    match is_on("aware libraries") {
        true => 1,
        // SAFETY: that is its type.
        false => unsafe { real::<unsafe extern "C" fn() -> c_int>(OPEN_MPI, c"MPIX_Query_cuda_support")() },
    }
}

macro_rules! transfers {
    ($($name:ident => $real:literal),*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(data: Pointer, len: c_int, of: Pointer, peer: c_int, tag: c_int, within: Pointer, request: Pointer) -> c_int {
            type Transfer = unsafe extern "C" fn(Pointer, c_int, Pointer, c_int, c_int, Pointer, Pointer) -> c_int;
            // SAFETY: the arguments are passed on.
            unsafe { real::<Transfer>(OPEN_MPI, $real)(for_library(data, len as usize), len, of, peer, tag, within, request) }
        }
    )*};
}
transfers!(MPI_Issend => c"PMPI_Issend", MPI_Irecv => c"PMPI_Irecv");
