//! The all-to-all rounds of one call. A rank that fails still takes part, and sends its error. So all ranks
//! fail in the same round, and none is left waiting.

pub(crate) mod messages;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tfwire::{Code, Pool, Result};
use tfwire_collectives::{Collective, Group};

use self::messages::Messages;
use crate::rows::placement::Place;
use crate::support::workers::Workers;

/// One rank's side of a call that all ranks of a group make. Its methods wait for the other ranks.
#[derive(Clone, Copy)]
pub struct Exchange<'a> {
    name: &'a str,
    group: &'a Group,
    pub(crate) pool: &'a Pool,
    pub(crate) workers: &'a Workers,
    is_blocking: bool,
    is_cancelled: &'a dyn Fn() -> bool,
}

impl<'a> Exchange<'a> {
    /// The call is matched with the other ranks' calls of the same `name`, each rank's oldest first.
    pub fn new(name: &'a str, group: &'a Group, pool: &'a Pool, workers: &'a Workers) -> Self {
        Self { name, group, pool, workers, is_blocking: false, is_cancelled: &|| false }
    }

    /// As [`Collective::blocking`](tfwire_collectives::Collective::blocking).
    pub fn blocking(self, is_blocking: bool) -> Self {
        Self { is_blocking, ..self }
    }

    /// Makes the call fail soon after `is_cancelled` returns true, unless every rank has already started it.
    pub fn cancelled_by(self, is_cancelled: &'a dyn Fn() -> bool) -> Self {
        Self { is_cancelled, ..self }
    }

    /// The same call without cancellation, for the rounds after the first, in which the others rely on this
    /// rank.
    pub(crate) fn committed(self) -> Self {
        self.cancelled_by(&|| false)
    }

    pub(crate) fn place(&self) -> Place {
        Place { rank: self.group.rank(), size: self.group.size() }
    }

    /// Sends each rank its message from `pack`, and returns the messages received, with the other result of
    /// `pack`.
    pub(crate) fn all_to_all<T>(
        &self,
        round: &str,
        pack: impl FnOnce() -> Result<(Messages, T)>,
    ) -> Result<(Messages, T)> {
        let (collective, kept) = self.prepare(round, pack)?;
        Ok((Messages::open(self.group.run_unless(collective, self.is_cancelled)?)?, kept?))
    }

    /// As [`all_to_all`](Self::all_to_all), and calls `work` while the messages are in flight. It cannot be
    /// cancelled.
    pub(crate) fn all_to_all_during<T>(
        &self,
        round: &str,
        pack: impl FnOnce() -> Result<(Messages, T)>,
        work: impl FnOnce(&mut T),
    ) -> Result<(Messages, T)> {
        let (collective, mut kept) = self.prepare(round, pack)?;
        let request = self.group.submit([collective], Some(Duration::ZERO))?;
        if let Ok(kept) = &mut kept {
            work(kept);
        }
        request.wait(None);
        Ok((Messages::open(request.take(0)?)?, kept?))
    }

    /// The collective that carries what `pack` makes, or else its error.
    fn prepare<T>(
        &self,
        round: &str,
        pack: impl FnOnce() -> Result<(Messages, T)>,
    ) -> Result<(Collective, Result<T>)> {
        let packed = catch_unwind(AssertUnwindSafe(pack));
        let (messages, kept) = match packed.unwrap_or_else(|_| Err(Code::Internal.because("tfwire panicked")))
        {
            Ok((messages, kept)) => (messages, Ok(kept)),
            Err(error) => match Messages::of_error(self.pool, &error, self.group.size()) {
                Ok(messages) => (messages, Err(error)),
                Err(no_memory) => {
                    self.group.abort(error);
                    return Err(no_memory);
                }
            },
        };
        let collective = messages.into_collective(format!("{}: {round}", self.name));
        Ok((if self.is_blocking { collective.blocking() } else { collective }, kept))
    }

    /// Sends every rank the first result of `work`. Returns what all ranks sent, with its second result.
    pub(crate) fn all_gather<M: Serialize + DeserializeOwned, T>(
        &self,
        round: &str,
        work: impl FnOnce() -> Result<(M, T)>,
    ) -> Result<(Vec<M>, T)> {
        let (messages, kept) = self.all_to_all(round, || {
            let (message, kept) = work()?;
            Ok((Messages::of(self.pool, (0..self.group.size()).map(|_| &message))?, kept))
        })?;
        Ok((messages.decode()?, kept))
    }

    /// Succeeds if `work` does at every rank.
    pub(crate) fn all_succeed<T>(&self, round: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        Ok(self.all_gather(round, || Ok(((), work()?)))?.1)
    }

    /// Fails, at every rank alike, unless all have given the same description of their call.
    pub(crate) fn check_agreement<'b>(&self, descriptions: impl Iterator<Item = &'b String>) -> Result<()> {
        let descriptions: Vec<_> = descriptions.collect();
        let Some(odd) = descriptions.iter().position(|it| *it != descriptions[0]) else { return Ok(()) };
        Err(Code::FailedPrecondition.because(format!(
            "the ranks disagree about {:?}: rank 0 has {}, and rank {odd} has {}",
            self.name, descriptions[0], descriptions[odd]
        )))
    }
}
