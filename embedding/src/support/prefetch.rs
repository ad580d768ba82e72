//! Prefetching, since a table is far larger than the cache and is read at random.

const CACHE_LINE: usize = 64;
/// The hardware prefetcher follows a longer row by itself.
const MAX_BYTES: usize = 512;

/// How many rows ahead to prefetch to keep the memory busy.
pub(crate) const AHEAD: usize = 20;

#[inline(always)]
pub(crate) fn prefetch<T>(values: &[T]) {
    let bytes = values.as_ptr().cast::<i8>();
    for at in (0..size_of_val(values).min(MAX_BYTES)).step_by(CACHE_LINE) {
        prefetch_line(bytes.wrapping_add(at));
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn prefetch_line(address: *const i8) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    // SAFETY: it is only a hint, which every x86-64 has, and which no address makes fault.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address) }
}

#[cfg(target_arch = "aarch64")]
#[inline(always)]
fn prefetch_line(address: *const i8) {
    // SAFETY: it is only a hint, which no address makes fault.
    unsafe { std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly)) }
}
