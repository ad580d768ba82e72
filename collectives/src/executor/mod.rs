//! Carries a collective out: an [`Attempt`] has one or more [runs](run) of schedules, which get their
//! messages from the [`Inbox`].

mod attempt;
mod inbox;
mod run;

pub(crate) use self::attempt::{Attempt, CollectiveRef};
pub(crate) use self::inbox::Inbox;
pub(crate) use self::run::{Context, Event};
