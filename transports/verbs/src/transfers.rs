//! Reads and writes: cut into pieces, dealt to the rails, and completed when every piece has ended.

use std::collections::{HashMap, VecDeque};

use tfwire_api::{Access, Completion, Error, ErrorKind, OpId, Result, Segment};

use crate::exposures::RemoteBlocks;
use crate::ibv::Rights;
use crate::rail::{Outcome, Piece, Rail};
use crate::registration::Registrar;
use crate::wire::Key;

/// Less than this is not worth a rail of its own.
const MIN_PIECE: usize = 64 << 10;
/// Borrowed memory is registered piece by piece, each while those before it are on the wire.
const MAX_PIECE: usize = 1 << 20;
/// Bounds the time that one turn spends on registering.
const PIECES_PER_TURN: usize = 8;

struct Transfer {
    access: Access,
    local: Segment,
    /// Narrowed to this transfer. An error takes its place, and stops further pieces.
    remote: Result<Key>,
    /// The bytes that are queued or under way.
    unsettled: usize,
}

#[derive(Default)]
pub(crate) struct Transfers {
    open: HashMap<OpId, Transfer>,
    queue: VecDeque<Piece>,
    blocks: RemoteBlocks,
    /// Pieces whose block the peer has yet to register.
    parked: Vec<Piece>,
    /// The next piece cannot be registered until one under way gives its pages back.
    awaits_pages: bool,
}

impl Transfers {
    /// # Safety
    /// `local` is valid and left alone until this completes or the rails have stopped.
    pub(crate) unsafe fn post(&mut self, id: OpId, access: Access, local: Segment, remote: Option<Key>) {
        let remote = remote.ok_or_else(|| ErrorKind::Refused.because("the key does not cover these bytes"));
        self.open.insert(id, Transfer { access, local, remote, unsettled: local.len });
        self.queue.push_back(Piece { id, offset: 0, len: local.len });
    }

    /// Changes what is known of the peer's blocks.
    pub(crate) fn update(&mut self, change: impl FnOnce(&mut RemoteBlocks)) {
        change(&mut self.blocks);
        while let Some(piece) = self.parked.pop() {
            self.queue.push_front(piece);
        }
    }

    /// Whether `issue` would get anywhere.
    pub(crate) fn has_work(&self, rails: &[Rail]) -> bool {
        !self.queue.is_empty()
            && !self.awaits_pages
            && (rails.iter().any(Rail::has_room) || rails.iter().all(|rail| rail.retirement().is_some()))
    }

    /// Gives some pieces to the rails that have the least to do, and says whether it tried to.
    pub(crate) fn issue(
        &mut self,
        rails: &mut [Rail],
        registrar: &Registrar,
        completed: &mut Vec<Completion>,
    ) -> Result<bool> {
        let mut turns = 0;
        while turns < PIECES_PER_TURN
            && self.has_work(rails)
            && let Some(rest) = self.queue.pop_front()
        {
            turns += 1;
            if let Some(outcome) = self.issue_start_of(rest, rails, registrar)? {
                self.settle(rest, outcome, completed);
            }
        }
        Ok(turns > 0)
    }

    /// Issues a piece and queues what is left, or else says what has become of all of `rest`.
    fn issue_start_of(
        &mut self,
        rest: Piece,
        rails: &mut [Rail],
        registrar: &Registrar,
    ) -> Result<Option<Outcome>> {
        let Transfer { access, local, remote, .. } = &self.open[&rest.id];
        let remote = match remote {
            Ok(_) if rest.len == 0 => return Ok(Some(Outcome::Moved)),
            Ok(remote) => remote,
            Err(error) => return Ok(Some(Outcome::Failed(error.clone()))),
        };
        let address = remote.address + rest.offset as u64;
        let (keys, reach) = match self.blocks.find(&remote.regions, address) {
            Ok(Some(found)) if found.0.len() == rails.len() => found,
            Ok(Some(_)) => {
                return Ok(Some(Outcome::Failed(ErrorKind::Refused.because("the key is another link's"))));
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

        let most = piece_len(local.len, ready, rail.port.choice.port.limits.message);
        let wanted = local.slice(rest.offset, rest.len.min(most).min(reach as usize));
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
        let there = (address, keys[index]);
        // SAFETY: `post` was promised the memory, and completes only after this piece.
        unsafe { rail.issue(Piece { len: memory.len, ..rest }, *access, (region, memory), there) }?;
        if memory.len < rest.len {
            self.queue.push_front(Piece {
                offset: rest.offset + memory.len,
                len: rest.len - memory.len,
                ..rest
            });
        }
        Ok(None)
    }

    /// Accounts for a piece that no rail holds.
    pub(crate) fn settle(&mut self, piece: Piece, outcome: Outcome, completed: &mut Vec<Completion>) {
        self.awaits_pages = false;
        let Some(transfer) = self.open.get_mut(&piece.id) else { return };
        match outcome {
            Outcome::Returned => return self.queue.push_front(piece),
            Outcome::Failed(error) if transfer.remote.is_ok() => transfer.remote = Err(error),
            Outcome::Failed(_) | Outcome::Moved => {}
        }
        transfer.unsettled -= piece.len;
        if transfer.unsettled == 0
            && let Some(Transfer { local, remote, .. }) = self.open.remove(&piece.id)
        {
            completed.push(Completion { id: piece.id, result: remote.map(|_| local.len) });
        }
    }
}

fn no_rail_left() -> Error {
    ErrorKind::Refused.because("no port carries reads and writes to this peer any more")
}

/// The size of the pieces in which `len` bytes go over `rails`, on a device with this `limit`.
fn piece_len(len: usize, rails: usize, limit: usize) -> usize {
    len.div_ceil(rails).clamp(MIN_PIECE, MAX_PIECE).min(limit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_are_shared_out_within_the_limit_of_the_device() {
        assert_eq!(piece_len(5 << 30, 1, 1 << 30), MAX_PIECE);
        assert_eq!(piece_len(1 << 20, 4, 1 << 30), 256 << 10);
        assert_eq!(piece_len(100 << 10, 4, 1 << 30), MIN_PIECE);
        assert_eq!(piece_len(1 << 20, 1, 4096), 4096);
    }
}
