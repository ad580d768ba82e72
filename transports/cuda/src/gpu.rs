//! A device and its primary context.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::marker::PhantomData;
use std::ptr;

use cudarc::driver::sys::{self, CUdevice_attribute};
use tfwire_api::sync::Mutex;
use tfwire_api::{ErrorKind, Result};

use crate::driver::{self, check};

/// One of the GPUs that this process sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Gpu(sys::CUdevice);

/// Keeps a GPU's context current on this thread. Dropping it restores the thread's previous context.
pub struct Entered(PhantomData<*const ()>);

impl Gpu {
    /// The GPUs that this process has begun to use or, if it has not, all that it sees.
    pub fn in_use() -> Result<Vec<Self>> {
        driver::start()?;
        let mut count = 0;
        // SAFETY: the output pointer is valid.
        check(unsafe { sys::cuDeviceGetCount(&mut count) }, ErrorKind::Unusable, "counting the GPUs")?;
        let all = (0..count).map(Self::numbered).collect::<Result<Vec<_>>>()?;
        let active: Vec<_> = all.iter().copied().filter(|gpu| gpu.is_active()).collect();
        Ok(if active.is_empty() { all } else { active })
    }

    pub(crate) fn numbered(ordinal: i32) -> Result<Self> {
        let mut device = 0;
        // SAFETY: the output pointer is valid.
        check(unsafe { sys::cuDeviceGet(&mut device, ordinal) }, ErrorKind::Refused, "finding a GPU")?;
        Ok(Self(device))
    }

    /// Its number among those that this process sees.
    pub fn ordinal(self) -> i32 {
        self.0
    }

    /// Its name under `/sys/bus/pci/devices`.
    pub fn pci_address(self) -> Result<String> {
        let mut text = [0u8; 32];
        // SAFETY: the length is the array's.
        let asked = unsafe { sys::cuDeviceGetPCIBusId(text.as_mut_ptr().cast(), text.len() as i32, self.0) };
        check(asked, ErrorKind::Unusable, "asking for a GPU's PCI address")?;
        Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().to_ascii_lowercase())
    }

    /// Makes its context current, for a call that needs one.
    pub fn enter(self) -> Result<Entered> {
        // SAFETY: the context is retained for good.
        let pushed = unsafe { sys::cuCtxPushCurrent_v2(self.context()?) };
        check(pushed, ErrorKind::Broken, "entering a GPU's context").map(|()| Entered(PhantomData))
    }

    pub(crate) fn exports_dma_bufs(self) -> bool {
        let (mut value, attribute) = (0, CUdevice_attribute::CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED);
        // SAFETY: the output pointer is valid. A driver that does not know the attribute leaves it alone.
        unsafe { sys::cuDeviceGetAttribute(&mut value, attribute, self.0) };
        value != 0 && driver::has("cuMemGetHandleForAddressRange")
    }

    pub(crate) fn is_active(self) -> bool {
        let mut is_active = 0;
        // SAFETY: both output pointers are valid.
        unsafe { sys::cuDevicePrimaryCtxGetState(self.0, &mut 0, &mut is_active) };
        is_active != 0
    }

    /// The primary context. It is never released, since that could destroy it while pinned memory still needs
    /// it.
    fn context(self) -> Result<sys::CUcontext> {
        static RETAINED: Mutex<BTreeMap<Gpu, usize>> = Mutex::new(BTreeMap::new());
        let mut retained = RETAINED.lock();
        if let Some(&context) = retained.get(&self) {
            return Ok(ptr::with_exposed_provenance_mut(context));
        }
        let mut context = ptr::null_mut();
        // SAFETY: the output pointer is valid.
        let result = unsafe { sys::cuDevicePrimaryCtxRetain(&mut context, self.0) };
        check(result, ErrorKind::Broken, "retaining a GPU's context")?;
        retained.insert(self, context.expose_provenance());
        Ok(context)
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: `enter` pushed a context on this thread.
        unsafe { sys::cuCtxPopCurrent_v2(&mut ptr::null_mut()) };
    }
}
