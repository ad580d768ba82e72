//! The DMA functions of libveio, which run on the VE.
//!
//! AVEO has wrappers for two of them, but each call of those leaks its arguments, and polling makes many.

use std::ffi::{CStr, c_int};
use std::rc::Rc;
use std::thread;

use tfwire_api::Result;

use super::library::{DmaFunctions, DmaHandle};
use super::process::VeProcess;
use super::status::{check, failed};

const VEO_INTENT_INOUT: c_int = 1;
const FAULTS: [(i32, &str); 5] = [
    (0x8000, "memory protection"),
    (0x4000, "missing page"),
    (0x2000, "missing space"),
    (0x1000, "memory access"),
    (0x0800, "I/O access"),
];

pub(super) struct VeDma {
    process: Rc<VeProcess>,
    functions: DmaFunctions,
    /// The addresses of `ve_dma_post` and `ve_dma_poll`.
    post: u64,
    poll: u64,
}

impl VeDma {
    pub(super) fn load(process: &Rc<VeProcess>, functions: DmaFunctions) -> Result<Self> {
        // SAFETY: the process is alive, and the name is a C string.
        let library = unsafe { (functions.veo_load_library)(process.handle, c"libveio.so".as_ptr()) };
        let find = |name: &CStr| {
            // SAFETY: as above, and the library is loaded.
            let look_up = || unsafe { (functions.veo_get_sym)(process.handle, library, name.as_ptr()) };
            let found = (library != 0).then(look_up).filter(|&address| address != 0);
            found.ok_or_else(|| {
                failed("loading libveio.so on the VE", "install it, or set VE_LD_LIBRARY_PATH")
            })
        };
        let (init, post, poll) = (find(c"ve_dma_init")?, find(c"ve_dma_post")?, find(c"ve_dma_poll")?);
        let loaded = Self { process: process.clone(), functions, post, poll };
        check("ve_dma_init", loaded.call(init, &[], None)?)?;
        Ok(loaded)
    }

    /// The addresses are the engine's own.
    pub(super) fn post(&self, from: u64, to: u64, len: usize) -> Result<DmaHandle> {
        let mut transfer = DmaHandle::default();
        let code = self.call_until_done(self.post, &[to, from, len as u64], &mut transfer)?;
        check("ve_dma_post", code)?;
        Ok(transfer)
    }

    pub(super) fn wait(&self, mut transfer: DmaHandle) -> Result<()> {
        let code = self.call_until_done(self.poll, &[], &mut transfer)?;
        match FAULTS.iter().find(|(bit, _)| code > 0 && code & bit != 0) {
            Some((_, name)) => Err(failed("DMA", format!("{name} exception ({code:#x})"))),
            None => check("ve_dma_poll", code),
        }
    }

    /// Repeats a call for as long as it returns EAGAIN. The engine cannot interrupt the host, so it must be
    /// polled.
    fn call_until_done(&self, function: u64, numbers: &[u64], transfer: &mut DmaHandle) -> Result<i32> {
        loop {
            match self.call(function, numbers, Some(transfer))? {
                code if code == -libc::EAGAIN => thread::yield_now(),
                code => return Ok(code),
            }
        }
    }

    /// Calls a function that takes `numbers`, and then the address of `transfer`.
    fn call(&self, function: u64, numbers: &[u64], transfer: Option<&mut DmaHandle>) -> Result<i32> {
        let DmaFunctions { veo_args_alloc, veo_args_set_u64, veo_args_set_stack, veo_call_sync, .. } =
            self.functions;
        // SAFETY: the process is alive, the arguments are used only until they are freed, and the
        // transfer outlives the call, which copies it to the VE and back.
        unsafe {
            let (arguments, mut result) = (veo_args_alloc(), 0);
            if arguments.is_null() {
                return Err(failed("veo_args_alloc", "no memory"));
            }
            let mut set = 0;
            for (index, &number) in (0..).zip(numbers) {
                set |= veo_args_set_u64(arguments, index, number);
            }
            if let Some(transfer) = transfer {
                let last = numbers.len() as c_int;
                set |=
                    veo_args_set_stack(arguments, VEO_INTENT_INOUT, last, transfer, size_of::<DmaHandle>());
            }
            let called = check("veo_args_set", set).and_then(|()| {
                check("veo_call_sync", veo_call_sync(self.process.handle, function, arguments, &mut result))
            });
            (self.functions.veo_args_free)(arguments);
            called.map(|()| result as i32)
        }
    }
}
