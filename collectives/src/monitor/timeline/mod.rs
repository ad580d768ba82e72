//! One trace of the collectives of all ranks.
//!
//! The first rank of a group starts and stops it for all, and writes the file. Meanwhile a thread at every
//! rank sends it that process's events, of any group. These messages do not end with the group, so the
//! collectives that fail are in the trace too.

mod recorder;
mod trace;
mod writer;

use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Once, mpsc};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tfwire::api::fork::PerProcess;
use tfwire::api::sync::Mutex;
use tfwire::{Body, Code, Error, Incoming, Peer, Result, Settings, Tag};

use self::recorder::Recorder;
use self::trace::Event;
pub(crate) use self::trace::TraceFile;
use self::writer::Writer;
use super::Timing;
use crate::Node;
use crate::collective::Signature;
use crate::group::{Shared, wire};

/// How long a rank waits for another to start or to finish its part.
const TIMEOUT: Duration = Duration::from_secs(3);

/// Whether there is a recorder. It is all that a collective looks at while there is none.
static IS_ON: AtomicBool = AtomicBool::new(false);
static STATE: PerProcess<Mutex<State>> = PerProcess::new();

#[derive(Default)]
struct State {
    recorder: Option<Arc<Recorder>>,
    /// At the first rank.
    writer: Option<Arc<Writer>>,
}

#[derive(Serialize, Deserialize)]
enum Message {
    Start,
    Stop,
    /// The answer to `Start`, and all that follows it.
    Events {
        text: String,
        is_last: bool,
    },
}

pub(super) fn record(signature: &Signature, timing: Timing, last_rank: &str, error: Option<&Error>) {
    if !IS_ON.load(Relaxed) {
        return;
    }
    if let Some(recorder) = &STATE.get().lock().recorder {
        let error = error.map(|error| error.message.clone());
        recorder.add(Event { signature: signature.clone(), timing, last_rank: last_rank.to_owned(), error });
    }
}

/// The file of `TFWIRE_TIMELINE`, unless a timeline is being recorded. Any later one of a process gets a
/// number.
pub(crate) fn file_by_setting(settings: &Settings) -> Result<Option<TraceFile>> {
    static CREATED: AtomicUsize = AtomicUsize::new(0);
    // horovodrun sets this, and to DYNAMIC for a program that starts its timeline itself.
    let horovods = settings.variable("HOROVOD_TIMELINE").filter(|&path| path != "DYNAMIC").map(Path::new);
    let Some(path) =
        settings.timeline.as_deref().or(horovods).filter(|_| STATE.get().lock().recorder.is_none())
    else {
        return Ok(None);
    };
    let file = match CREATED.load(Relaxed) {
        0 => create_file(path)?,
        earlier => create_file(&path.with_extension(format!("{}.json", earlier + 1)))?,
    };
    CREATED.fetch_add(1, Relaxed);
    Ok(Some(file))
}

pub(crate) fn create_file(path: &Path) -> Result<TraceFile> {
    TraceFile::create(path).map_err(|cause| {
        Code::InvalidArgument.because(format!("cannot write the timeline to {}: {cause}", path.display()))
    })
}

/// Has all ranks of `group` record, without waiting for them. This is its first rank.
pub(crate) fn start(group: &Arc<Shared>, file: TraceFile) -> Result<()> {
    let peers = group.members[1..].iter().map(|member| group.node.dial(member)).collect::<Result<_>>()?;
    let writer = Arc::new(Writer::new(file, peers, group.timeline_tag()));
    let sink = {
        let writer = writer.clone();
        move |text: String, _| writer.write(&text)
    };
    start_recorder(group, sink)?;
    STATE.get().lock().writer = Some(writer.clone());
    writer.tell_all(&Message::Start);
    Ok(())
}

/// Waits until the other ranks record.
pub(crate) fn wait_for_start() {
    let writer = STATE.get().lock().writer.clone();
    if let Some(writer) = writer {
        writer.wait_for_first_events();
    }
}

/// Ends this process's part, and waits until it has been sent. The first rank also ends the others' parts.
pub(crate) fn stop() {
    let state = STATE.get().lock();
    let (recorder, writer) = (state.recorder.clone(), state.writer.clone());
    drop(state);
    if let Some(writer) = &writer {
        writer.tell_all(&Message::Stop);
    }
    if let Some(recorder) = recorder {
        recorder.stop();
        recorder.join();
    }
    if let Some(writer) = writer {
        writer.finish();
        STATE.get().lock().writer = None;
    }
}

/// As [`stop`], if the timeline needs this node, which is about to close.
pub(crate) fn stop_for(node: &Arc<Node>) {
    let recorder = STATE.get().lock().recorder.clone();
    if recorder.is_some_and(|recorder| Arc::ptr_eq(&recorder.group.node, node)) {
        stop();
    }
}

/// Takes a message with a [timeline's tag](Shared::timeline_tag). There is no `group` if that has closed.
pub(crate) fn receive(Incoming { peer, tag, body, .. }: Incoming, group: Option<Arc<Shared>>) {
    let handle = move |bytes: &[u8]| {
        let (recorder, writer) = {
            let state = STATE.get().lock();
            (state.recorder.clone(), state.writer.clone())
        };
        match (postcard::from_bytes(bytes), group) {
            (Ok(Message::Start), Some(group)) => answer_start(&group, peer),
            (Ok(Message::Stop), _) => recorder.iter().for_each(|recorder| recorder.stop()),
            (Ok(Message::Events { text, is_last }), _) => {
                writer.iter().for_each(|writer| writer.receive(wire::parse(tag).0, &text, is_last));
            }
            _ => {}
        }
    };
    match body {
        Body::Data(data) => handle(&data),
        // It fails only with the connection, and then the writer stops waiting.
        Body::Offer(offer) => {
            let _ = offer.receive(move |data| {
                if let Ok(data) = data {
                    handle(&data);
                }
            });
        }
    }
}

fn answer_start(group: &Arc<Shared>, writer: Peer) {
    let tag = group.timeline_tag();
    let sink = move |text: String, is_last| {
        if is_last || !text.is_empty() {
            // One at a time, so that they arrive in order.
            let _ = send(&writer, tag, &Message::Events { text, is_last }).recv_timeout(TIMEOUT);
        }
    };
    if let Err(cause) = start_recorder(group, sink) {
        tracing::warn!("this rank is left out of the timeline: {cause}");
    }
}

/// The receiver is disconnected once the message has left.
fn send(peer: &Peer, tag: Tag, message: &Message) -> mpsc::Receiver<()> {
    let (sender, sent) = mpsc::channel();
    // A peer that is lost needs nothing more.
    let _ = peer.send(tag, postcard::to_stdvec(message).expect("it is plain data"), move || drop(sender));
    sent
}

fn start_recorder(group: &Arc<Shared>, sink: impl FnMut(String, bool) + Send + 'static) -> Result<()> {
    extern "C" fn stop_at_exit() {
        stop();
    }
    static REGISTER: Once = Once::new();
    // SAFETY: the handler touches only this process's own timeline.
    REGISTER.call_once(|| _ = unsafe { libc::atexit(stop_at_exit) });

    let mut state = STATE.get().lock();
    if let Some(earlier) = state.recorder.replace(Recorder::start(group.clone(), sink)?) {
        earlier.stop();
    }
    IS_ON.store(true, Relaxed);
    Ok(())
}

/// Gives a recorder no more events.
fn detach(recorder: &Arc<Recorder>) {
    let mut state = STATE.get().lock();
    state.recorder.take_if(|current| Arc::ptr_eq(current, recorder));
    IS_ON.store(state.recorder.is_some(), Relaxed);
}
