//! Pool memory for a caller's own allocator, which is given back only an address.

use std::collections::BTreeMap;
use std::ffi::c_void;

use tfwire::api::fork;
use tfwire::api::sync::Mutex;
use tfwire::{Buffer, Code};

use crate::runtime::runtime;
use crate::types::{guard, output, tfwire_status};

/// Below this, `malloc` reuses its pages anyway. From it on, a buffer starts on a page.
const SMALLEST: usize = 128 << 10;
const PAGE: usize = 4096;

/// A forked child needs its parent's entries, to tell these buffers from `malloc`'s.
fn with_lent<T>(action: impl FnOnce(&mut BTreeMap<usize, Buffer>) -> T) -> T {
    static LENT: Mutex<BTreeMap<usize, Buffer>> = Mutex::new(BTreeMap::new());
    let _forks = fork::postpone();
    action(&mut LENT.lock())
}

/// Gives whether `TFWIRE_ALLOCATOR` asks for `tfwire_allocate` to be used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_wants_to_allocate(is_wanted: *mut bool) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a place for the result, or null.
        let (out, settings) = (unsafe { output(is_wanted, "is_wanted")? }, runtime()?.settings());
        out.write(settings.allocator && !settings.disable);
        Ok(())
    })
}

/// Gives `len` bytes from the pool, aligned to 4096. They hold whatever they held last.
///
/// It gives null if they are too few for that to pay.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_allocate(len: usize, data: *mut *mut c_void) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a place for the result, or null.
        let out = unsafe { output(data, "data")? };
        if len < SMALLEST {
            out.write(std::ptr::null_mut());
            return Ok(());
        }
        let buffer = runtime()?.pool().take(len)?;
        let start = buffer.segment().data;
        if !start.addr().is_multiple_of(PAGE) {
            return Err(Code::Internal.because("a large buffer does not start on a page"));
        }
        with_lent(|lent| lent.insert(start.addr(), buffer));
        out.write(start.cast());
        Ok(())
    })
}

/// Takes back what `tfwire_allocate` gave. For any other address it does nothing, and returns false.
#[unsafe(no_mangle)]
pub extern "C" fn tfwire_deallocate(data: *mut c_void) -> bool {
    let mut was_lent = false;
    if data.addr().is_multiple_of(PAGE) {
        guard(|| {
            let buffer = with_lent(|lent| lent.remove(&data.addr()));
            was_lent = buffer.is_some();
            Ok(())
        });
    }
    was_lent
}
