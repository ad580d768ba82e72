use std::ffi::c_char;
use std::sync::Arc;

use tfwire::{Code, Result};
use tfwire_collectives::{CollectiveId, Group, Listing};

use crate::pointer::{array, borrow, free, into_handle, output, text};
use crate::world::give_ranks;
use crate::{guard, tfwire_bytes, tfwire_collective, tfwire_endpoint, tfwire_exchange, tfwire_status};

/// A reference to ranks that do collectives together.
pub struct tfwire_group(pub(crate) Arc<Group>);

/// Takes the endpoint's place in a group.
///
/// `members` has a line from `tfwire_endpoint_member` for each rank, in order. Each of them makes this
/// call, at any time, with the same `members` and the same `id`, which has no spaces and which none has
/// used before.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_group_form(
    endpoint: *const tfwire_endpoint,
    id: *const c_char,
    members: *const c_char,
    group: *mut *mut tfwire_group,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a live handle, strings and a place for the result, or null.
        let (endpoint, id, members, out) = unsafe {
            (
                borrow(endpoint, "endpoint")?,
                text(id, "id")?,
                text(members, "members")?,
                output(group, "group")?,
            )
        };
        let members = members.lines().map(str::parse).collect::<Result<_>>()?;
        out.write(into_handle(tfwire_group(Arc::new(Group::form(&endpoint.node, id, members)?))));
        Ok(())
    })
}

/// Starts all of `collectives` or none. Small ones that start together share their packets.
///
/// Their ids count up from `first_id`. Their callbacks must not wait, and may run inside any call on a
/// group, this one too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_group_start(
    group: *const tfwire_group,
    collectives: *const tfwire_collective,
    count: usize,
    first_id: *mut u64,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes that many collectives, a live handle and a place for the result, or
        // null. All are read before anything else can fail, so that each is released.
        let (collectives, group, out) = unsafe {
            let given = array(collectives, count, "collectives")?;
            let all: Vec<_> = given.iter().map(|it| it.read_with_callback()).collect();
            (all.into_iter().collect::<Result<_>>()?, borrow(group, "group")?, output(first_id, "first_id")?)
        };
        // A reference of our own, because a callback may free the handle before this returns.
        out.write(group.0.clone().start_all(collectives)?.0);
        Ok(())
    })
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

/// Has a collective fail soon with `TFWIRE_CANCELLED`, unless every rank has started it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_group_cancel(group: *const tfwire_group, id: u64) -> tfwire_status {
    // SAFETY: the caller passes a live handle, or null. It is cloned as in `tfwire_group_start`.
    guard(|| unsafe { borrow(group, "group") }.map(|group| group.0.clone().cancel(CollectiveId(id))))
}

/// Fails every collective of the group with this cause, at every rank, now and from now on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_group_abort(
    group: *const tfwire_group,
    status: tfwire_status,
    message: tfwire_bytes,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a live handle and bytes, or null.
        let (group, message) = unsafe { (borrow(group, "group")?.0.clone(), message.get("message")?) };
        group.abort(Code::from_grpc(status).because(String::from_utf8_lossy(message)));
        Ok(())
    })
}

/// As `tfwire_world_lost_ranks`, by their places in this group. There are none until it has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_group_lost_ranks(
    group: *const tfwire_group,
    ranks: *mut usize,
    capacity: usize,
    count: *mut usize,
) -> tfwire_status {
    // SAFETY: the caller passes a live handle, room for that many ranks and a place for the result, or null.
    guard(|| unsafe { give_ranks(&borrow(group, "group")?.0.lost_ranks(), ranks, capacity, count) })
}

/// Frees a reference, which may be null. With the last one this rank leaves, which ends the group.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_group_free(group: *mut tfwire_group) {
    // SAFETY: the caller gives the handle up.
    unsafe { free(group) }
}
