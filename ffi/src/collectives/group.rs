use std::ffi::c_char;
use std::sync::Arc;

use tfwire::{Code, Result};
use tfwire_collectives::{CollectiveId, Group};

use super::tfwire_collective;
use crate::endpoint::tfwire_endpoint;
use crate::types::{array, borrow, free, guard, into_handle, output, text, tfwire_bytes, tfwire_status};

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

/// # Safety
/// `ranks` has room for `capacity`, and `count` is a place for one. Either may be null.
pub(crate) unsafe fn give_ranks(
    found: &[usize],
    ranks: *mut usize,
    capacity: usize,
    count: *mut usize,
) -> Result<()> {
    for (index, &rank) in found.iter().take(capacity).enumerate() {
        let place = if ranks.is_null() { ranks } else { ranks.wrapping_add(index) };
        // SAFETY: by the caller.
        unsafe { output(place, "ranks") }?.write(rank);
    }
    // SAFETY: by the caller.
    unsafe { output(count, "count") }?.write(found.len());
    Ok(())
}
