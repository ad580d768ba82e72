//! Chooses a test's driver, and reaches a GPU's memory without the transport under test.

use std::ffi::{CString, c_char};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};
use std::{env, ptr};

use cudarc::driver::sys::{self, CUresult::CUDA_SUCCESS};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use tfwire::api::plugin::{Plugin, PluginTable};
use tfwire::api::{MemoryKind, Segment};
use tfwire_conformance::Accelerator;
use tfwire_cuda::{Gpu, GpuMemory};

/// With this in the environment, memory comes from `cuMemAlloc` as in TensorFlow 2.21, and not from
/// `cuMemCreate`.
pub const OLD_ALLOCATOR: &str = "TFWIRE_TEST_CU_MEM_ALLOC=1";

static STAND_IN: OnceLock<Library> = OnceLock::new();

fn beside_this_program(file: &str) -> PathBuf {
    env::current_exe().unwrap().with_file_name(file)
}

/// Whether the machine has NVIDIA's driver, and this test has not asked for the stand-in.
pub fn has_real_gpu() -> bool {
    STAND_IN.get().is_none() && Path::new("/dev/nvidiactl").exists()
}

/// Makes the stand-in this process's driver. Call it before anything has looked for one.
pub fn use_stand_in() -> &'static Library {
    let path = beside_this_program("libcuda_stand_in.so");
    // SAFETY: it is this project's own.
    let open = || unsafe { Library::open(Some(path), RTLD_NOW | RTLD_GLOBAL) };
    STAND_IN.get_or_init(|| open().expect("a driver or its stand-in"))
}

/// Adds to one of the stand-in's switches or counts, and returns it.
pub fn count(name: &str, change: i64) -> i64 {
    type Count = unsafe extern "C" fn(*const c_char, i64) -> i64;
    let name = CString::new(name).unwrap();
    // SAFETY: that is its type.
    unsafe { use_stand_in().get::<Count>(b"stand_in_count").unwrap()(name.as_ptr(), change) }
}

/// The transport `name` from the plug-in `file`, opened after the stand-in so that it calls that.
pub fn plug_in(file: &str, name: &str) -> Plugin {
    use_stand_in();
    // SAFETY: it is this project's own, and stays loaded.
    unsafe {
        let library =
            Box::leak(Box::new(Library::new(beside_this_program(&format!("libtfwire_{file}.so"))).unwrap()));
        let entry =
            library.get::<extern "C" fn() -> *const PluginTable>(format!("tfwire_plugin_{name}").as_bytes());
        Plugin::new(entry.unwrap()(), name).unwrap()
    }
}

/// A GPU, reached as an application reaches it.
pub struct Card {
    context: usize,
    gpu: Gpu,
    memory: Mutex<Vec<GpuMemory>>,
}

/// GPU 0.
pub fn first_gpu() -> &'static Card {
    &cards()[0]
}

/// The last GPU, which is GPU 0 if there is only one.
pub fn last_gpu() -> &'static Card {
    cards().last().unwrap()
}

fn cards() -> &'static [Card] {
    static CARDS: OnceLock<Vec<Card>> = OnceLock::new();
    CARDS.get_or_init(|| {
        if !has_real_gpu() {
            use_stand_in();
        }
        let mut gpus = 0;
        // SAFETY: each output pointer is valid.
        unsafe {
            assert_eq!([sys::cuInit(0), sys::cuDeviceGetCount(&mut gpus)], [CUDA_SUCCESS; 2]);
            let retain = |ordinal| {
                let (mut device, mut context) = (0, ptr::null_mut());
                assert_eq!(sys::cuDeviceGet(&mut device, ordinal), CUDA_SUCCESS);
                assert_eq!(sys::cuDevicePrimaryCtxRetain(&mut context, device), CUDA_SUCCESS);
                let gpu = Gpu::in_use().unwrap()[ordinal as usize];
                Card { context: context.expose_provenance(), gpu, memory: Mutex::default() }
            };
            (0..gpus.min(2)).map(retain).collect()
        }
    })
}

impl Card {
    /// Gives the other GPUs access to the memory, as TensorFlow does.
    fn open_to_all(&self, memory: Segment) {
        for card in cards() {
            let type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
            let access = sys::CUmemAccessDesc {
                location: sys::CUmemLocation { type_, id: card.gpu.ordinal() },
                flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
            };
            // SAFETY: there is one description.
            unsafe { sys::cuMemSetAccess(memory.data.addr() as u64, memory.len, &access, 1) };
        }
    }

    /// Runs `calls` in its context, and checks what they return.
    pub fn run<const N: usize>(&self, calls: impl FnOnce() -> [sys::CUresult; N]) {
        // SAFETY: the context is retained for good.
        unsafe {
            assert_eq!(
                sys::cuCtxPushCurrent_v2(ptr::with_exposed_provenance_mut(self.context)),
                CUDA_SUCCESS
            );
            let results = calls();
            sys::cuCtxPopCurrent_v2(&mut ptr::null_mut());
            assert_eq!(results, [CUDA_SUCCESS; N]);
        }
    }
}

impl Accelerator for Card {
    fn kind(&self) -> MemoryKind {
        MemoryKind::Cuda
    }

    fn store(&self, bytes: &[u8]) -> Segment {
        let is_old = env::var_os(OLD_ALLOCATOR.trim_end_matches("=1")).is_some();
        let allocate = if is_old { GpuMemory::allocate } else { GpuMemory::create };
        let memory = allocate(self.gpu, bytes.len()).unwrap();
        let (whole, len, mut last) = (memory.segment(), bytes.len(), 0u8);
        let address = whole.data.addr() as u64;
        self.memory.lock().unwrap().push(memory);
        if !is_old {
            self.open_to_all(whole);
        }
        // SAFETY: both sides of each copy are long enough. The first may return early; the second waits for
        // it.
        self.run(|| unsafe {
            [
                sys::cuMemcpyHtoD_v2(address, bytes.as_ptr().cast(), len),
                sys::cuMemcpyDtoH_v2((&raw mut last).cast(), address + len as u64 - 1, 1),
            ]
        });
        whole.slice(0, len)
    }

    fn load(&self, memory: Segment) -> Vec<u8> {
        let mut bytes = vec![0u8; memory.len];
        let (to, from) = (bytes.as_mut_ptr().cast(), memory.data.addr() as u64);
        // SAFETY: both sides are that long.
        self.run(|| [unsafe { sys::cuMemcpyDtoH_v2(to, from, memory.len) }]);
        bytes
    }

    fn free(&self, memory: Segment) {
        let mut all = self.memory.lock().unwrap();
        let index = all.iter().position(|it| it.segment().data == memory.data).unwrap();
        drop(all.swap_remove(index));
    }
}
