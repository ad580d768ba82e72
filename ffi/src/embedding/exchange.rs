use std::num::NonZero;
use std::sync::OnceLock;
use std::thread;

use tfwire::Result;
use tfwire_embedding::{Exchange, Workers};

use crate::collectives::{joined_world, tfwire_exchange};
use crate::runtime::runtime;
use crate::types::{borrow, text};

/// # Safety
/// `exchange` is null, or its pointers are null or as their fields say.
pub(super) unsafe fn with_exchange<T>(
    exchange: *const tfwire_exchange,
    call: impl FnOnce(Exchange) -> Result<T>,
) -> Result<T> {
    // SAFETY: by the caller.
    let (given, group, name) = unsafe {
        let given = borrow(exchange, "exchange")?;
        (given, borrow(given.group, "group")?, text(given.name, "name")?)
    };
    // SAFETY: the caller vouches for its callback.
    let is_cancelled = || given.is_cancelled.is_some_and(|ask| unsafe { ask(given.context) });
    let exchange = Exchange::new(name, &group.0, runtime()?.pool(), workers()?);
    call(exchange.blocking(given.is_blocking).cancelled_by(&is_cancelled))
}

/// The ranks of a host share its cores.
pub(super) fn workers() -> Result<&'static Workers> {
    static WORKERS: OnceLock<Result<Workers>> = OnceLock::new();
    let start = || {
        let ranks = joined_world().map_or(1, |(_, world)| world.local_ranks().len().max(1));
        Workers::new(thread::available_parallelism().map_or(1, NonZero::get) / ranks)
    };
    WORKERS.get_or_init(start).as_ref().map_err(Clone::clone)
}
