//! Hands collectives on a GPU to [their thread](crate::gpu), and takes them back.

use std::sync::PoisonError;

use tfwire::Result;

use super::{Protocol, State};
use crate::gpu::Job;
use crate::network::Network;
use crate::network::control::Launch;
use crate::{CollectiveId, Outcome};

impl<N: Network> Protocol<N> {
    pub(super) fn launch(&mut self, id: CollectiveId, launch: Launch) {
        let Some(pending) = self.pending.get_mut(&id) else { return };
        let Some(memory) = pending.collective.on_gpu.take() else { return };
        let memory = memory.into_inner().unwrap_or_else(PoisonError::into_inner);
        pending.state = State::Launched;
        pending.last_start = self.clock.stamp(self.network.now(), launch.last);
        self.launched.push(Job::new(id, pending.collective.signature.clone(), memory, launch, self.view));
    }

    /// Nothing touches its memory any more. Without a result, it fails with the group, which has ended.
    pub(crate) fn finish_launched(&mut self, id: CollectiveId, result: Option<Result<Outcome>>) {
        if let Some(result) = result {
            return self.complete_with(id, result);
        }
        if let Some(pending) = self.pending.get_mut(&id) {
            pending.state = State::Queued;
        }
        self.fail(id);
    }
}
