//! PUSH and PUB: from a queue into each connection.

use std::collections::{HashMap, VecDeque};
use std::net::Shutdown;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use bytes::Bytes;
use tfwire::api::sync::{Condvar, Mutex, MutexGuard};
use tfwire::{Counters, Result};

use super::codec::{Header, SocketType, answer_ping, await_frame, command, write_message};
use super::socket::{Connection, Output, Service};
use crate::net::dialer::Dialer;
use crate::net::url::Url;
use crate::outbox::{Outgoing, Sink};

/// How long closing waits for subscribers. It is bounded so that no subscriber can block a broadcast.
const LINGER: Duration = Duration::from_secs(5);
const MAX_TOPICS: usize = 1024;

type Message = Vec<Bytes>;

pub(crate) struct Sender {
    /// `None` for PUSH.
    broadcast: Option<Broadcast>,
    state: Mutex<State>,
    work: Condvar,
    reader_left: Condvar,
}

struct Broadcast {
    topic: Bytes,
    /// The most bytes that wait for one subscriber.
    cap: usize,
}

#[derive(Default)]
struct State {
    /// The queue of a PUSH socket: whichever connection is free takes the next message.
    shared: VecDeque<Message>,
    readers: HashMap<u64, PeerQueue>,
    last_reader_id: u64,
    finishing_since: Option<Instant>,
}

/// One connection's subscriptions and queue. Only PUB uses the fields.
#[derive(Default)]
struct PeerQueue {
    topics: Vec<Vec<u8>>,
    queue: VecDeque<Message>,
    queued_bytes: usize,
}

impl Sender {
    pub(crate) fn pipeline() -> Self {
        Self { broadcast: None, state: Mutex::default(), work: Condvar::new(), reader_left: Condvar::new() }
    }

    pub(crate) fn broadcast(topic: &str, cap: usize) -> Self {
        Self { broadcast: Some(Broadcast { topic: topic.to_owned().into(), cap }), ..Self::pipeline() }
    }

    fn serve(&self, mut connection: Connection<'_>, counters: &Counters) -> io::Result<()> {
        let mut state = self.state.lock();
        if state.finishing_since.is_some() {
            return Ok(());
        }
        state.last_reader_id += 1;
        let (id, output) = (state.last_reader_id, &Mutex::new(connection.output));
        state.readers.insert(id, PeerQueue::default());
        drop(state);

        thread::scope(|scope| {
            let writer = thread::Builder::new().name("tfwire-stream".into());
            let writer = writer.spawn_scoped(scope, || self.write(id, output, counters));
            let outcome = writer.and_then(|_| self.read_commands(id, &mut connection, output));
            // Also unblocks a writer that waits for the peer to read.
            let _ = connection.output.0.shutdown(Shutdown::Both);
            self.state.lock().readers.remove(&id);
            self.work.notify_all();
            self.reader_left.notify_all();
            outcome
        })
    }

    /// Takes heartbeats and subscriptions until the peer closes.
    fn read_commands(
        &self,
        id: u64,
        connection: &mut Connection<'_>,
        output: &Mutex<Output<'_>>,
    ) -> io::Result<()> {
        while await_frame(&mut connection.input) {
            let header = Header::read(&mut connection.input)?;
            let body = header.read_short(&mut connection.input)?;
            let (wanted, unwanted) = match header.is_command() {
                true => (command(&body, "SUBSCRIBE"), command(&body, "CANCEL")),
                false => (body.strip_prefix(&[1]), body.strip_prefix(&[0])),
            };
            if wanted.or(unwanted).is_none() {
                // It fails once the writer has finished, and the peer may still be reading.
                let _ = answer_ping(&body, &mut *output.lock());
            } else if let Some(PeerQueue { topics, .. }) = self.state.lock().readers.get_mut(&id) {
                topics.retain(|topic| Some(&topic[..]) != wanted.or(unwanted));
                if let Some(topic) = wanted
                    && topics.len() < MAX_TOPICS
                {
                    topics.push(topic.to_vec());
                }
            }
        }
        Ok(())
    }

    fn write(&self, id: u64, output: &Mutex<Output<'_>>, counters: &Counters) {
        let mut state = self.state.lock();
        while let State { shared, readers, finishing_since, .. } = &mut *state
            && let Some(reader) = readers.get_mut(&id)
        {
            let next = match reader.queue.pop_front() {
                Some(message) => {
                    reader.queued_bytes -= len(&message);
                    Some(message)
                }
                None => shared.pop_front(),
            };
            let Some(message) = next else {
                if finishing_since.is_some() {
                    break;
                }
                self.work.wait(&mut state);
                continue;
            };
            if MutexGuard::unlocked(&mut state, || write_message(&mut *output.lock(), &message)).is_err() {
                // The peer did not get the whole message, so another reader may take it.
                if self.broadcast.is_none() {
                    state.shared.push_front(message);
                    self.work.notify_one();
                }
                break;
            }
            counters.sent(len(&message) as u64);
        }
        drop(state);
        // The peer closes in turn once it has read everything. Closing first could reset the connection.
        let _ = output.lock().0.shutdown(Shutdown::Write);
    }
}

impl Sink for Sender {
    fn open(self: Arc<Self>, url: &Url, dialer: &Arc<Dialer>) -> Result<Url> {
        let connections = dialer.connections();
        let kind = if self.broadcast.is_some() { SocketType::Pub } else { SocketType::Push };
        let (sender, counters) = (self.clone(), connections.runtime.counters("zmtp"));
        connections.on_stop(move || sender.state.lock().shared.clear());
        let serve = move |connection: Connection<'_>| self.serve(connection, &counters);
        Service { kind, url: url.clone(), connections: connections.clone(), receive_buffer: None, serve }
            .open(dialer)
    }

    fn push(self: Arc<Self>, element: Outgoing) {
        let mut message = element.into_frames();
        let mut state = self.state.lock();
        let Some(Broadcast { topic, cap }) = &self.broadcast else {
            state.shared.push_back(message);
            self.work.notify_one();
            return;
        };
        if !topic.is_empty() {
            message.insert(0, topic.clone());
        }
        for reader in state.readers.values_mut() {
            let has_room = reader.queue.is_empty() || reader.queued_bytes + len(&message) <= *cap;
            if has_room && reader.topics.iter().any(|topic| message[0].starts_with(topic)) {
                reader.queued_bytes += len(&message);
                reader.queue.push_back(message.clone());
            }
        }
        self.work.notify_all();
    }

    fn finish(self: Arc<Self>, until: Instant) -> bool {
        let mut state = self.state.lock();
        let since = *state.finishing_since.get_or_insert_with(Instant::now);
        self.work.notify_all();
        self.reader_left.wait_while_until(&mut state, |state| !state.readers.is_empty(), until);
        state.readers.is_empty() || (self.broadcast.is_some() && since.elapsed() >= LINGER)
    }
}

fn len(message: &Message) -> usize {
    message.iter().map(Bytes::len).sum()
}
