//! The arguments of a call that all ranks of a group make and wait for.

use std::ffi::{c_char, c_void};

use tfwire_collectives::Listing;

use super::tfwire_group;
use crate::types::{borrow, guard, text, tfwire_status};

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

/// Fails at every rank, with `TFWIRE_FAILED_PRECONDITION`, unless all have the same `items`, which are lines.
///
/// It is enough if they have the same `aliases` instead. The error starts with `complaint`, and names the
/// items that differ. While all agree, it costs one small all-reduce.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_group_compare(
    exchange: *const tfwire_exchange,
    items: *const c_char,
    aliases: *const c_char,
    complaint: *const c_char,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes an exchange and strings, or null.
        let (exchange, group, listing) = unsafe {
            let exchange = borrow(exchange, "exchange")?;
            let listing = Listing {
                name: text(exchange.name, "name")?,
                items: text(items, "items")?,
                aliases: text(aliases, "aliases")?,
                complaint: text(complaint, "complaint")?,
                is_blocking: exchange.is_blocking,
            };
            (exchange, borrow(exchange.group, "group")?, listing)
        };
        // SAFETY: the caller vouches for its callback.
        group
            .0
            .compare(listing, &|| exchange.is_cancelled.is_some_and(|ask| unsafe { ask(exchange.context) }))
    })
}
