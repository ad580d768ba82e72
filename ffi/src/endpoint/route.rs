//! Whether a framework's calls to one task go over tfwire, found out once for all of them.
//!
//! A call that has been sent cannot be taken back and sent by another path. So calls wait until a fetch, the
//! *probe*, has shown that the connection works. They are then released in order.

use std::collections::VecDeque;
use std::ffi::{c_char, c_void};
use std::sync::Arc;
use std::{mem, thread};

use tfwire::api::sync::{Mutex, MutexGuard};
use tfwire::{Bytes, Code, Fetch, Peer, Result};

use super::discovery::{Task, ask_callback, found_callback};
use super::{tfwire_answer, tfwire_ask_ticket, tfwire_endpoint, tfwire_found};
use crate::types::{
    borrow, free, guard, into_handle, output, text, tfwire_bytes, tfwire_result, tfwire_status, with_result,
};

/// How calls reach one task. That is found out for the first call, and again after the task was lost.
pub struct tfwire_route(Arc<Route>);

struct Route {
    task: Arc<Task>,
    probe: Bytes,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    last: Option<Outcome>,
    /// From the start of a search until all who wait have been called.
    is_searching: bool,
    waiting: VecDeque<Found>,
}

type Found = Box<dyn FnOnce(&tfwire_result, Option<Peer>) + Send>;

#[derive(Clone)]
struct Outcome {
    /// The description in the reply to the probe.
    meta: Result<Bytes>,
    peer: Option<Peer>,
}

impl Outcome {
    fn still_holds(&self) -> bool {
        match &self.meta {
            Ok(_) => self.peer.as_ref().is_some_and(|peer| peer.failure().is_none()),
            Err(error) => error.code == Code::NoRoute,
        }
    }

    fn report(self, found: impl FnOnce(&tfwire_result, Option<Peer>)) {
        match self.meta {
            Ok(meta) => {
                found(&tfwire_result { meta: tfwire_bytes::lend(&meta), ..tfwire_result::empty() }, self.peer)
            }
            Err(cause) => with_result(Err(cause), None, |result| found(result, self.peer)),
        }
    }
}

impl Route {
    /// There is none while earlier calls still wait, which a new one must not overtake.
    fn known(&self) -> Option<Outcome> {
        let state = self.state.lock();
        state.last.clone().filter(|last| !state.is_searching && last.still_holds())
    }

    fn find(self: Arc<Self>, ask: impl FnOnce(u64, *mut tfwire_answer), found: Found) {
        let mut state = self.state.lock();
        state.waiting.push_back(found);
        let was_searching = mem::replace(&mut state.is_searching, true);
        drop(state);
        if !was_searching {
            self.task.clone().resolve(ask, |peer| match peer {
                Ok(peer) => self.send_probe(peer),
                Err(cause) => self.finish(Outcome { meta: Err(cause), peer: None }),
            });
        }
    }

    fn send_probe(self: Arc<Self>, peer: Peer) {
        let (route, probed) = (self.clone(), Some(peer.clone()));
        let started = peer.fetch(Fetch::new(self.probe.clone()), move |reply| {
            route.finish(Outcome { meta: reply.map(|reply| reply.meta), peer: probed });
        });
        if let Err(cause) = started {
            self.finish(Outcome { meta: Err(cause), peer: None });
        }
    }

    /// The callbacks may block, so they get a thread of their own if one can be started.
    fn finish(self: Arc<Self>, outcome: Outcome) {
        let release = move || self.release_waiting(&outcome);
        if thread::Builder::new().name("tfwire-route".into()).spawn(release.clone()).is_err() {
            release();
        }
    }

    fn release_waiting(&self, outcome: &Outcome) {
        let mut state = self.state.lock();
        while let Some(found) = state.waiting.pop_front() {
            MutexGuard::unlocked(&mut state, || outcome.clone().report(found));
        }
        state.last = Some(outcome.clone());
        state.is_searching = false;
    }
}

/// Makes a route to a task, which is named as for `tfwire_endpoint_resolve`. The task must answer a fetch of
/// the key `probe`, and may describe itself in the reply's `meta`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_route_new(
    endpoint: *const tfwire_endpoint,
    task: *const c_char,
    incarnation: u64,
    probe: tfwire_bytes,
    route: *mut *mut tfwire_route,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a live handle, a string, bytes and a place for the result, or null.
        let (endpoint, name, probe, out) = unsafe {
            (borrow(endpoint, "endpoint")?, text(task, "task")?, probe.get("probe")?, output(route, "route")?)
        };
        let task = Arc::new(Task::new(endpoint, name, incarnation));
        let route = Route { task, probe: Bytes::copy_from_slice(probe), state: Mutex::default() };
        out.write(into_handle(tfwire_route(Arc::new(route))));
        Ok(())
    })
}

/// Calls `found` inside this call, with what the last search has found. The status is `TFWIRE_NOT_FOUND`
/// instead if a search is needed, or is under way.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_route_get(
    route: *const tfwire_route,
    found: tfwire_found,
    context: *mut c_void,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a live handle, or null.
        let (route, found) = (unsafe { borrow(route, "route")? }, found_callback(found, context)?);
        route.0.known().ok_or_else(|| Code::NotFound.because("the route is not known"))?.report(found);
        Ok(())
    })
}

/// Starts a search, or joins the one that is under way. `ask` is as for `tfwire_endpoint_resolve`.
///
/// If this succeeds, `found` is called exactly once, with the probe's `meta`. That is on a thread that may
/// block, and in the order of the calls to this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_route_find(
    route: *const tfwire_route,
    ask: tfwire_ask_ticket,
    found: tfwire_found,
    context: *mut c_void,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a live handle, or null.
        let route = unsafe { borrow(route, "route")? }.0.clone();
        route.find(ask_callback(ask, context)?, Box::new(found_callback(found, context)?));
        Ok(())
    })
}

/// Frees a route, which may be null. A search that is under way goes on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_route_free(route: *mut tfwire_route) {
    // SAFETY: the caller gives the handle up.
    unsafe { free(route) }
}
