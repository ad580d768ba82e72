//! The card's DMA engine, and the two windows (staging buffers) that it copies between.
//!
//! The engine can access only memory that was registered with it: huge pages on the host, and whole pages of
//! 64 MiB on the VE. So one window is set up on each side, and tensors pass through them.

use std::ffi::c_void;
use std::rc::Rc;
use std::{io, ptr};

use tfwire_api::{ErrorKind, MemoryKind, Result};

use super::huge_pages::HugePages;
use super::library::{DmaFunctions, DmaHandle};
use super::process::VeProcess;
use super::status::{check, failed};
use super::vedma::VeDma;

const VE_PAGE: usize = 64 << 20;

pub(crate) struct DmaEngine {
    process: Rc<VeProcess>,
    functions: DmaFunctions,
    pages: HugePages,
    dma: VeDma,
    /// The bits that turn an address into an `hmem` pointer.
    tag: u64,
    /// The address of the VE's window.
    window: u64,
    /// The engine's addresses of the two windows.
    on_host: u64,
    on_ve: u64,
    /// For `veo_shmdt` and `veo_free_hmem`.
    attachment: Option<*mut c_void>,
    allocation: Option<*mut c_void>,
}

impl DmaEngine {
    /// Sets up two windows of at least `len` bytes.
    pub(crate) fn new(process: &Rc<VeProcess>, len: usize) -> Result<Self> {
        let functions = process.library.dma.map_err(|name| {
            ErrorKind::Unusable.because(format!("libveo has no {name}; install AVEO 2.10 or later"))
        })?;
        let mut engine = Self {
            process: process.clone(),
            functions,
            pages: HugePages::new(len)?,
            dma: VeDma::load(process, functions)?,
            tag: 0,
            window: 0,
            on_host: 0,
            on_ve: u64::MAX,
            attachment: None,
            allocation: None,
        };
        engine.attach_host()?;
        engine.register_ve()?;
        Ok(engine)
    }

    pub(crate) fn host_window(&self) -> &HugePages {
        &self.pages
    }

    pub(crate) fn ve_window(&self) -> u64 {
        self.window
    }

    /// Starts to copy `len` bytes at `offset` of one window to the same place in that of `target`.
    ///
    /// Both numbers are multiples of 4, and `len` is under 128 MB.
    pub(crate) fn post(&self, target: MemoryKind, offset: usize, len: usize) -> Result<DmaHandle> {
        assert!(offset + len <= self.pages.len(), "a transfer lies inside the windows");
        let (host, ve) = (self.on_host + offset as u64, self.on_ve + offset as u64);
        let (from, to) = if target == MemoryKind::Host { (ve, host) } else { (host, ve) };
        self.dma.post(from, to, len)
    }

    pub(crate) fn wait(&self, transfer: DmaHandle) -> Result<()> {
        self.dma.wait(transfer)
    }

    /// Copies within the VE's memory, and waits for the copy.
    pub(crate) fn copy_on_ve(&self, from: u64, to: u64, len: usize) -> Result<()> {
        // SAFETY: both pointers carry the tag, so neither is taken for the host's.
        check("veo_hmemcpy", unsafe { (self.functions.veo_hmemcpy)(self.tagged(to), self.tagged(from), len) })
    }

    fn tagged(&self, address: u64) -> *mut c_void {
        ptr::without_provenance_mut((self.tag | address) as usize)
    }

    fn attach_host(&mut self) -> Result<()> {
        let (process, mut on_host) = (self.process.handle, ptr::null_mut());
        // SAFETY: the process and the segment are alive, and the output pointer is valid.
        let attachment =
            unsafe { (self.functions.veo_shmat)(process, self.pages.id(), ptr::null(), 0, &mut on_host) };
        if attachment.addr() == usize::MAX {
            return Err(failed("veo_shmat", io::Error::last_os_error()));
        }
        self.attachment = Some(attachment);
        self.on_host = on_host.addr() as u64;
        Ok(())
    }

    fn register_ve(&mut self) -> Result<()> {
        let (len, mut allocation) = (self.pages.len().next_multiple_of(VE_PAGE), ptr::null_mut());
        // SAFETY: the process is alive, and the output pointer is valid.
        let code =
            unsafe { (self.functions.veo_alloc_hmem)(self.process.handle, &mut allocation, len + VE_PAGE) };
        check("veo_alloc_hmem", code)?;
        self.allocation = Some(allocation);
        // SAFETY: it only clears the tag.
        let address = unsafe { (self.functions.veo_get_hmem_addr)(allocation) }.addr() as u64;
        self.tag = allocation.addr() as u64 ^ address;
        self.window = address.next_multiple_of(VE_PAGE as u64);
        // SAFETY: these are whole pages inside the allocation.
        self.on_ve = unsafe { (self.functions.veo_register_mem_to_dmaatb)(self.tagged(self.window), len) };
        if self.on_ve == u64::MAX {
            return Err(failed("veo_register_mem_to_dmaatb", io::Error::last_os_error()));
        }
        Ok(())
    }
}

impl Drop for DmaEngine {
    fn drop(&mut self) {
        let (functions, process) = (self.functions, self.process.handle);
        // SAFETY: the process is alive, and each of these undoes a step that succeeded.
        unsafe {
            if self.on_ve != u64::MAX {
                (functions.veo_unregister_mem_from_dmaatb)(process, self.on_ve);
            }
            if let Some(allocation) = self.allocation {
                (functions.veo_free_hmem)(allocation);
            }
            if let Some(attachment) = self.attachment {
                (functions.veo_shmdt)(process, attachment);
            }
        }
    }
}
