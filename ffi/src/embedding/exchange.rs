use std::ffi::{c_char, c_void};
use std::num::NonZero;
use std::sync::OnceLock;
use std::thread;

use tfwire::Result;
use tfwire_embedding::{Exchange, Workers};

use crate::pointer::{borrow, text};
use crate::runtime::runtime;
use crate::tfwire_group;
use crate::world::joined_world;

/// One rank's part in a call that all ranks of a group make: on tables, or `tfwire_group_compare`.
///
/// Such a call waits for the others, so a callback must not make it. What is wrong with one rank's
/// tables, ids or files is an error at every rank.
#[repr(C)]
pub struct tfwire_exchange {
    /// The ranks that make the call.
    pub group: *const tfwire_group,
    /// It is matched with the other ranks' calls of this name: each rank's oldest first.
    pub name: *const c_char,
    /// Says that this rank starts nothing else meanwhile, so that a deadlock is reported sooner.
    pub is_blocking: bool,
    /// Asked every 50 ms until all ranks have come. If it says so, the call fails. It may be null.
    pub is_cancelled: Option<unsafe extern "C" fn(context: *mut c_void) -> bool>,
    /// For `is_cancelled`.
    pub context: *mut c_void,
}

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
