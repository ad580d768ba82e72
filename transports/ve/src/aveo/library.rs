//! Finds libveo and binds its functions.

use std::ffi::{CString, c_char, c_int, c_void};
use std::fmt;
use std::mem::ManuallyDrop;

use tfwire_api::{ErrorKind, Result};

use crate::settings::Node;

const DEFAULT_PATHS: [&str; 2] = ["libveo.so.1", "/opt/nec/ve/veos/lib64/libveo.so.1"];

/// A `veo_proc_handle`, a `veo_thr_ctxt` or a `veo_args`.
pub(super) type Handle = *mut c_void;

/// A DMA in progress: a `ve_dma_handle_t`.
#[must_use = "the engine uses the memory until the transfer has been waited for"]
#[derive(Default)]
#[repr(C)]
pub(crate) struct DmaHandle {
    status: c_int,
    index: c_int,
}

macro_rules! functions {
    ($(#[$doc:meta])* $table:ident { $($name:ident($($argument:ty),*) $(-> $result:ty)?;)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub(super) struct $table {
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl $table {
            /// Fails with the name of the first that is missing.
            fn bind(library: &libloading::Library) -> std::result::Result<Self, &'static str> {
                // SAFETY: the types are those in AVEO's headers, and the library is never closed.
                Ok(unsafe { Self {
                    $($name: *library.get(stringify!($name).as_bytes()).map_err(|_| stringify!($name))?,)*
                } })
            }
        }
    };
}

functions! {
    /// The functions that every libveo has.
    Functions {
        veo_api_version() -> c_int;
        veo_proc_create(c_int) -> Handle;
        veo_proc_create_static(c_int, *const c_char) -> Handle;
        veo_proc_destroy(Handle) -> c_int;
        veo_context_open(Handle) -> Handle;
        veo_alloc_mem(Handle, *mut u64, usize) -> c_int;
        veo_free_mem(Handle, u64) -> c_int;
        veo_async_read_mem(Handle, *mut u8, u64, usize) -> u64;
        veo_async_write_mem(Handle, u64, *const u8, usize) -> u64;
        veo_call_wait_result(Handle, u64, *mut u64) -> c_int;
    }
}

functions! {
    /// The functions that AVEO has from 2.10 on, which allow DMA without code of ours on the VE. An `hmem`
    /// pointer is an address with the process's tag in its top bits.
    DmaFunctions {
        veo_shmat(Handle, c_int, *const c_void, c_int, *mut *mut c_void) -> *mut c_void;
        veo_shmdt(Handle, *const c_void) -> c_int;
        veo_register_mem_to_dmaatb(*mut c_void, usize) -> u64;
        veo_unregister_mem_from_dmaatb(Handle, u64) -> c_int;
        veo_alloc_hmem(Handle, *mut *mut c_void, usize) -> c_int;
        veo_free_hmem(*mut c_void) -> c_int;
        veo_get_hmem_addr(*mut c_void) -> *mut c_void;
        veo_hmemcpy(*mut c_void, *const c_void, usize) -> c_int;
        veo_load_library(Handle, *const c_char) -> u64;
        veo_get_sym(Handle, u64, *const c_char) -> u64;
        veo_args_alloc() -> Handle;
        veo_args_free(Handle);
        veo_args_set_u64(Handle, c_int, u64) -> c_int;
        veo_args_set_stack(Handle, c_int, c_int, *mut DmaHandle, usize) -> c_int;
        veo_call_sync(Handle, u64, Handle, *mut u64) -> c_int;
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Library {
    pub(super) functions: Functions,
    /// The error is the name of a missing function.
    pub(super) dma: std::result::Result<DmaFunctions, &'static str>,
}

impl Library {
    /// Opens `path`, or looks in the usual places.
    pub(crate) fn load(path: Option<&str>) -> Result<Self> {
        // SAFETY: libveo's initialisers ask nothing of their process.
        let open = |place: &str| unsafe { libloading::Library::new(place) };
        let opened = match path {
            Some(path) => open(path),
            None => open(DEFAULT_PATHS[0]).or_else(|first| open(DEFAULT_PATHS[1]).map_err(|_| first)),
        };
        let library = ManuallyDrop::new(opened.map_err(|cause| {
            ErrorKind::Unusable.because(format!(
                "cannot load libveo: {cause}; install NEC's veoffload-aveo, or set TFWIRE_VE_LIBRARY"
            ))
        })?);
        let functions = Functions::bind(&library).map_err(|name| {
            ErrorKind::Unusable
                .because(format!("{} is not a libveo: it has no {name}", path.unwrap_or(DEFAULT_PATHS[0])))
        })?;
        Ok(Self { functions, dma: DmaFunctions::bind(&library) })
    }

    /// Checks that the card's device file exists. This starts nothing on the card.
    pub(crate) fn find_card(&self, node: Node) -> Result<()> {
        let file = format!("/dev/veslot{}", node.number);
        let path = CString::new(file.as_str()).unwrap_or_default();
        // SAFETY: the path is a C string.
        if unsafe { libc::access(path.as_ptr(), libc::F_OK) } == 0 {
            return Ok(());
        }
        Err(ErrorKind::Unusable.because(format!(
            "{self} finds no card: there is no {file}; check the ve_drv driver and VE_NODE_NUMBER"
        )))
    }
}

impl fmt::Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: it returns a constant.
        let version = unsafe { (self.functions.veo_api_version)() };
        write!(f, "libveo (API {version}, {} DMA)", if self.dma.is_ok() { "with" } else { "without" })
    }
}
