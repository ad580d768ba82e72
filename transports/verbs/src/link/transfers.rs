//! Reads and writes. Each is cut into chunks, which are spread over the rails, and completes with its last
//! chunk.

use std::collections::{HashMap, VecDeque};

use tfwire_api::{Access, Completion, Error, ErrorKind, OpId, Result, Segment};

use super::exposures::RemoteBlocks;
use super::rail::{Chunk, Outcome, Rail};
use super::wire::Key;
use crate::ibv::Rights;
use crate::memory::registration::Registrar;

/// Less than this is not worth a rail of its own.
const MIN_CHUNK: usize = 64 << 10;
/// Memory outside the pool is registered chunk by chunk, each while the earlier ones are on the wire.
const MAX_CHUNK: usize = 1 << 20;
/// Bounds the time that one call of `issue` spends on registration.
const CHUNKS_PER_CALL: usize = 8;

struct Transfer {
    access: Access,
    local: Segment,
    /// The peer's key, narrowed to this transfer. The first error replaces it, and stops further chunks.
    remote: Result<Key>,
    /// The bytes that are queued or in flight.
    outstanding: usize,
}

#[derive(Default)]
pub(crate) struct Transfers {
    open: HashMap<OpId, Transfer>,
    queue: VecDeque<Chunk>,
    blocks: RemoteBlocks,
    /// Chunks whose block the peer has not registered yet.
    parked: Vec<Chunk>,
    /// The next chunk cannot be registered until one in flight releases its locked pages.
    awaits_pages: bool,
}

impl Transfers {
    /// # Safety
    /// `local` is valid and left alone until this completes or the rails have stopped.
    pub(crate) unsafe fn post(&mut self, id: OpId, access: Access, local: Segment, remote: Option<Key>) {
        let remote = remote.ok_or_else(|| ErrorKind::Refused.because("the key does not cover these bytes"));
        self.open.insert(id, Transfer { access, local, remote, outstanding: local.len });
        self.queue.push_back(Chunk { id, offset: 0, len: local.len });
    }

    /// Changes what is known of the peer's blocks.
    pub(crate) fn update(&mut self, change: impl FnOnce(&mut RemoteBlocks)) {
        change(&mut self.blocks);
        while let Some(chunk) = self.parked.pop() {
            self.queue.push_front(chunk);
        }
    }

    /// Whether `issue` could make progress.
    pub(crate) fn has_work(&self, rails: &[Rail]) -> bool {
        !self.queue.is_empty()
            && !self.awaits_pages
            && (rails.iter().any(Rail::has_room) || rails.iter().all(|rail| rail.retirement().is_some()))
    }

    /// Posts some chunks on the least loaded rails, and returns whether it tried to.
    pub(crate) fn issue(
        &mut self,
        rails: &mut [Rail],
        registrar: &Registrar,
        completed: &mut Vec<Completion>,
    ) -> Result<bool> {
        let mut issued = 0;
        while issued < CHUNKS_PER_CALL
            && self.has_work(rails)
            && let Some(rest) = self.queue.pop_front()
        {
            issued += 1;
            if let Some(outcome) = self.issue_first_chunk(rest, rails, registrar)? {
                self.finish_chunk(rest, outcome, completed);
            }
        }
        Ok(issued > 0)
    }

    /// Posts the first chunk of `rest` and queues the remainder. Returns an outcome if all of `rest` ends
    /// here.
    fn issue_first_chunk(
        &mut self,
        rest: Chunk,
        rails: &mut [Rail],
        registrar: &Registrar,
    ) -> Result<Option<Outcome>> {
        let Transfer { access, local, remote, .. } = &self.open[&rest.id];
        let remote = match remote {
            Ok(_) if rest.len == 0 => return Ok(Some(Outcome::Transferred)),
            Ok(remote) => remote,
            Err(error) => return Ok(Some(Outcome::Failed(error.clone()))),
        };
        let address = remote.address + rest.offset as u64;
        let (keys, reach) = match self.blocks.find(&remote.regions, address) {
            Ok(Some(found)) if found.0.len() == rails.len() => found,
            Ok(Some(_)) => {
                return Ok(Some(Outcome::Failed(
                    ErrorKind::Refused.because("the key belongs to another link"),
                )));
            }
            Ok(None) => {
                self.parked.push(rest);
                return Ok(None);
            }
            Err(error) => return Ok(Some(Outcome::Failed(error))),
        };
        let ready = rails.iter().filter(|rail| rail.is_ready()).count();
        let is_busy = rails.iter().any(|rail| rail.load() > 0);
        let with_room = rails.iter_mut().enumerate().filter(|(_, rail)| rail.has_room());
        let Some((index, rail)) = with_room.min_by_key(|(_, rail)| rail.load()) else {
            return Ok(Some(Outcome::Failed(no_rail_left())));
        };

        let max_len = chunk_len(local.len, ready, rail.port.selected.port.limits.message);
        let wanted = local.slice(rest.offset, rest.len.min(max_len).min(reach as usize));
        let rights = if *access == Access::Read { Rights::LocalWrite } else { Rights::None };
        // SAFETY: `post` was promised the memory.
        let region = match unsafe { registrar.local(&rail.port.domain, wanted, rights) } {
            Ok(region) => region,
            Err(_) if is_busy => {
                self.awaits_pages = true;
                self.queue.push_front(rest);
                return Ok(None);
            }
            Err(refusal) => {
                registrar.warn_of_staging(wanted, &refusal);
                return Ok(Some(Outcome::Failed(refusal)));
            }
        };
        let memory = region.clip(wanted);
        let remote = (address, keys[index]);
        // SAFETY: `post` was promised the memory, and the transfer completes only after this chunk.
        unsafe { rail.issue(Chunk { len: memory.len, ..rest }, *access, (region, memory), remote) }?;
        if memory.len < rest.len {
            self.queue.push_front(Chunk {
                offset: rest.offset + memory.len,
                len: rest.len - memory.len,
                ..rest
            });
        }
        Ok(None)
    }

    /// Records the outcome of a chunk that is not in flight.
    pub(crate) fn finish_chunk(&mut self, chunk: Chunk, outcome: Outcome, completed: &mut Vec<Completion>) {
        self.awaits_pages = false;
        let Some(transfer) = self.open.get_mut(&chunk.id) else { return };
        match outcome {
            Outcome::Retry => return self.queue.push_front(chunk),
            Outcome::Failed(error) if transfer.remote.is_ok() => transfer.remote = Err(error),
            Outcome::Failed(_) | Outcome::Transferred => {}
        }
        transfer.outstanding -= chunk.len;
        if transfer.outstanding == 0
            && let Some(Transfer { local, remote, .. }) = self.open.remove(&chunk.id)
        {
            completed.push(Completion { id: chunk.id, result: remote.map(|_| local.len) });
        }
    }
}

fn no_rail_left() -> Error {
    ErrorKind::Refused.because("no port carries reads and writes to this peer any more")
}

/// The size of the chunks in which `len` bytes go over `rails`, on a device whose longest request is `limit`.
fn chunk_len(len: usize, rails: usize, limit: usize) -> usize {
    len.div_ceil(rails).clamp(MIN_CHUNK, MAX_CHUNK).min(limit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_are_shared_out_within_the_limit_of_the_device() {
        assert_eq!(chunk_len(5 << 30, 1, 1 << 30), MAX_CHUNK);
        assert_eq!(chunk_len(1 << 20, 4, 1 << 30), 256 << 10);
        assert_eq!(chunk_len(100 << 10, 4, 1 << 30), MIN_CHUNK);
        assert_eq!(chunk_len(1 << 20, 1, 4096), 4096);
    }
}
