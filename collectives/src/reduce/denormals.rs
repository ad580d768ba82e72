//! TensorFlow's threads flush tiny numbers to zero, and others do not. Arithmetic here runs on either
//! kind, and its bits must not depend on which.

use std::arch::asm;

/// Does `arithmetic` as IEEE 754 has it, and then puts the thread's mode back.
pub(crate) fn kept(arithmetic: &mut dyn FnMut()) {
    struct Restore(Mode);
    impl Drop for Restore {
        fn drop(&mut self) {
            set_mode(self.0);
        }
    }
    let mode = mode();
    let _restore = (mode & FLUSHING != 0).then(|| {
        set_mode(mode & !FLUSHING);
        Restore(mode)
    });
    // Opaque, so that the compiler moves none of it across the changes of mode.
    std::hint::black_box(arithmetic)();
}

#[cfg(target_arch = "x86_64")]
use x86_64::*;
#[cfg(target_arch = "x86_64")]
mod x86_64 {
    use super::asm;

    pub(super) type Mode = u32;
    /// Flush to zero, and denormals are zero.
    pub(super) const FLUSHING: Mode = 1 << 15 | 1 << 6;

    pub(super) fn mode() -> Mode {
        let mut mode: Mode = 0;
        // SAFETY: it writes the four bytes of `mode`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut mode, options(nostack)) };
        mode
    }

    pub(super) fn set_mode(mode: Mode) {
        // SAFETY: it is the mode that Rust assumes, or the one that the thread came with.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const mode, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
use aarch64::*;
#[cfg(target_arch = "aarch64")]
mod aarch64 {
    use super::asm;

    pub(super) type Mode = u64;
    pub(super) const FLUSHING: Mode = 1 << 24;

    pub(super) fn mode() -> Mode {
        let mode;
        // SAFETY: it only reads a register.
        unsafe { asm!("mrs {}, fpcr", out(reg) mode, options(nostack)) };
        mode
    }

    pub(super) fn set_mode(mode: Mode) {
        // SAFETY: it is the mode that Rust assumes, or the one that the thread came with.
        unsafe { asm!("msr fpcr, {}", in(reg) mode, options(nostack)) };
    }
}
