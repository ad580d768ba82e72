//! Compiled programs, with their constants. Their kernels cannot run.
//!
//! A launch is an error. With the switch "kernels do nothing" it succeeds, for tests that look at no value.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::slice;

use cudarc::driver::sys::CUresult::{self, *};
use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};

use crate::memory::{cuMemAlloc_v2, cuMemFree_v2, cuMemcpyHtoD_v2};
use crate::{driver, is_on, outcome, require};

/// The address and the size of each variable, by its name.
#[derive(Default)]
pub(crate) struct Module(BTreeMap<String, (u64, usize)>);

/// An ELF file ends with its table of sections, or with that of its segments.
///
/// # Safety
/// `image` is a whole 64-bit ELF file.
unsafe fn whole_file<'a>(image: *const u8) -> &'a [u8] {
    // SAFETY: by the caller.
    unsafe {
        let end = |start: usize, entry: usize| {
            let [size, count] = image.add(entry).cast::<[u16; 2]>().read_unaligned().map(usize::from);
            image.add(start).cast::<usize>().read_unaligned() + size * count
        };
        slice::from_raw_parts(image, end(0x20, 0x36).max(end(0x28, 0x3A)))
    }
}

driver! {
    fn cuModuleLoadData(module: *mut *mut Module, image: *const u8) {
        module.write(Box::into_raw(Box::default()));
        // TensorFlow's own programs come in another format, and have no constants.
        if slice::from_raw_parts(image, 4) != b"\x7fELF" {
            return Ok(());
        }
        let file = object::File::parse(whole_file(image)).map_err(|_| CUDA_ERROR_INVALID_IMAGE)?;
        for symbol in file.symbols().filter(|it| it.size() > 0 && it.kind() != SymbolKind::Text) {
            let Some(section) = symbol.section_index() else { continue };
            let (mut address, len) = (0, symbol.size() as usize);
            outcome(cuMemAlloc_v2(&mut address, len))?;
            let data = file.section_by_index(section).and_then(|it| it.data()).unwrap();
            if let Some(initial) = data.get(symbol.address() as usize..).and_then(|it| it.get(..len)) {
                outcome(cuMemcpyHtoD_v2(address, initial.as_ptr(), len))?;
            }
            (**module).0.insert(symbol.name().unwrap().into(), (address, len));
        }
        Ok(())
    }

    fn cuModuleGetGlobal_v2(address: *mut u64, len: *mut usize, module: &Module, name: *const c_char) {
        let found = module.0.get(&*CStr::from_ptr(name).to_string_lossy()).ok_or(CUDA_ERROR_NOT_FOUND)?;
        address.write(found.0);
        len.write(found.1);
        Ok(())
    }

    fn cuModuleGetFunction(function: *mut usize) {
        function.write(1);
        Ok(())
    }

    fn cuFuncGetAttribute(value: *mut u32) {
        value.write(0);
        Ok(())
    }

    fn cuLaunchKernel() {
        require(is_on("kernels do nothing"), CUDA_ERROR_NOT_SUPPORTED)
    }

    fn cudaLaunchKernel() {
        outcome(cuLaunchKernel())
    }

    fn __cudaPushCallConfiguration() {
        Ok(())
    }

    fn __cudaPopCallConfiguration() {
        Ok(())
    }

    fn cuModuleUnload(module: *mut Module) {
        Box::from_raw(module).0.values().try_for_each(|&(address, _)| outcome(cuMemFree_v2(address)))
    }
}
