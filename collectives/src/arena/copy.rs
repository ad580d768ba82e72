//! Copying into memory that another core has just read.
//!
//! An ordinary store must first take its line from the reader's cache. Between cores that share no cache,
//! that takes longer than writing to main memory. Threads move between cores, so both ways are timed.

use std::ptr;
use std::time::Instant;

/// A shorter copy is not worth timing.
const LEAST_TIMED: usize = 32 << 10;
/// One copy in so many tries the way that was slower.
const PROBE_EVERY: usize = 64;

#[derive(Default)]
pub(super) struct Copier {
    copies: usize,
    /// Nanoseconds for a KiB, or zero if that way has not been tried.
    cached: u64,
    streamed: u64,
}

impl Copier {
    /// # Safety
    /// `to` is writable for the length of `from`, and does not overlap it. Unless `from` fits in a cache
    /// line, `to` is aligned to 16 bytes.
    pub(super) unsafe fn copy(&mut self, from: &[u8], to: *mut u8) {
        if from.len() < LEAST_TIMED || !cfg!(target_arch = "x86_64") {
            // SAFETY: by the caller.
            return unsafe { ptr::copy_nonoverlapping(from.as_ptr(), to, from.len()) };
        }
        let (streams, start) = (self.should_stream(), Instant::now());
        // SAFETY: by the caller.
        unsafe {
            if streams { stream(from, to) } else { ptr::copy_nonoverlapping(from.as_ptr(), to, from.len()) }
        }
        self.record(streams, start.elapsed().as_nanos() as u64 / (from.len() as u64 >> 10));
    }

    fn should_stream(&self) -> bool {
        // With a margin, since the reader then has further to go.
        let is_faster = 3 * self.streamed < 2 * self.cached;
        is_faster != (self.copies % PROBE_EVERY == PROBE_EVERY - 1)
    }

    fn record(&mut self, has_streamed: bool, time: u64) {
        self.copies += 1;
        let estimate = if has_streamed { &mut self.streamed } else { &mut self.cached };
        // It rises slowly, since a thread may have been interrupted.
        *estimate = if *estimate == 0 { time } else { time.min(*estimate + *estimate / 4 + 1) };
    }
}

/// Copies past the caches.
///
/// # Safety
/// As for [`Copier::copy`].
unsafe fn stream(from: &[u8], to: *mut u8) {
    let in_vectors = if cfg!(target_arch = "x86_64") { from.len() - from.len() % 16 } else { 0 };
    #[cfg(target_arch = "x86_64")]
    // SAFETY: by the caller. The fence orders these stores before any later one.
    unsafe {
        use std::arch::x86_64::{_mm_loadu_si128, _mm_sfence, _mm_stream_si128};
        for at in (0..in_vectors).step_by(16) {
            _mm_stream_si128(to.add(at).cast(), _mm_loadu_si128(from.as_ptr().add(at).cast()));
        }
        _mm_sfence();
    }
    let rest = &from[in_vectors..];
    // SAFETY: by the caller.
    unsafe { ptr::copy_nonoverlapping(rest.as_ptr(), to.add(in_vectors), rest.len()) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ways_copy_every_byte_and_no_more() {
        let from: Vec<u8> = (0..LEAST_TIMED + 40).map(|at| (at % 251) as u8 + 1).collect();
        let mut copier = Copier::default();
        for skipped in (0..40).cycle().take(2 * PROBE_EVERY) {
            let (from, mut to) = (&from[skipped..], vec![0u128; from.len() / 16 + 1]);
            // SAFETY: the vector is aligned, and longer.
            unsafe { copier.copy(from, to.as_mut_ptr().cast()) };
            let (copied, rest) = bytemuck::cast_slice::<_, u8>(&to).split_at(from.len());
            assert!(copied == from && rest.iter().all(|byte| *byte == 0));
        }
    }

    #[test]
    fn it_follows_the_faster_way_when_that_changes() {
        let mut copier = Copier::default();
        for (cached, streamed, most_are_streamed) in [(30, 50, false), (170, 50, true), (30, 50, false)] {
            let mut count = 0;
            for _ in 0..10 * PROBE_EVERY {
                let streams = copier.should_stream();
                copier.record(streams, if streams { streamed } else { cached });
                count += usize::from(streams);
            }
            assert_eq!(count > 8 * PROBE_EVERY, most_are_streamed);
            assert_eq!(count < 2 * PROBE_EVERY, !most_are_streamed);
        }
    }
}
