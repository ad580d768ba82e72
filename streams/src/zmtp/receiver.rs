//! PULL and SUB: from a connection into the inbox.

use std::io::{self, ErrorKind, Read};
use std::sync::Arc;

use bytes::Bytes;
use tfwire::{Code, Pool, Result};

use super::codec::{Header, SocketType, answer_ping, await_frame, command, skip, write_message};
use super::heartbeat::Heartbeat;
use super::socket::{Connection, Service};
use crate::element::MAX_COMPONENTS;
use crate::inbox::{Claim, Inbox, too_large};
use crate::net::dialer::Dialer;
use crate::net::url::{Pattern, Url};

/// A topic, and a header and data for each component.
const MAX_FRAMES: usize = 1 + 2 * MAX_COMPONENTS;

/// Delivers to `inbox` from `url` until the stream stops, and returns the URL with the port that was picked.
pub(crate) fn receive(
    url: &Url,
    inbox: &Arc<Inbox>,
    dialer: &Arc<Dialer>,
    receive_buffer: Option<usize>,
) -> Result<Url> {
    let kind = if url.pattern == Pattern::Broadcast { SocketType::Sub } else { SocketType::Pull };
    let (inbox, runtime) = (inbox.clone(), dialer.connections().runtime.clone());
    let serve = move |mut connection: Connection<'_>| {
        if kind == SocketType::Sub {
            write_message(&mut connection.output, &[format!("\x01{}", connection.url.topic).into()])?;
        }
        let (counters, mut heartbeat) = (runtime.counters("zmtp"), Heartbeat::default());
        while await_frame(&mut connection.input) {
            let header = Header::read(&mut connection.input).map_err(explain)?;
            if header.is_command() {
                handle_command(header, &mut connection, &mut heartbeat)?;
                continue;
            }
            let mut claim = inbox.claim(0, || heartbeat.keep_alive(&connection)).map_err(io::Error::other)?;
            let limit = inbox.limits().message_bytes;
            let frames =
                read_message(header, &mut connection, &mut heartbeat, &mut claim, limit, runtime.pool())
                    .map_err(explain)?;
            if let Ok(frames) = &frames {
                counters.received(frames.iter().map(|it| it.len() as u64).sum());
            }
            claim.deliver(&connection.url.text, frames);
        }
        Ok(())
    };
    Service { kind, url: url.clone(), connections: dialer.connections().clone(), receive_buffer, serve }
        .open(dialer)
}

/// Reads a message to its end even if it is refused, so that the connection stays usable.
fn read_message(
    mut header: Header,
    connection: &mut Connection<'_>,
    heartbeat: &mut Heartbeat,
    claim: &mut Claim,
    limit: usize,
    pool: &Pool,
) -> io::Result<Result<Vec<Bytes>>> {
    let (mut message, mut total) = (Ok(Vec::new()), 0u64);
    loop {
        total = total.saturating_add(header.len);
        let room = message.and_then(|frames: Vec<Bytes>| {
            if total > limit as u64 {
                return Err(too_large(format_args!("at least {total}"), limit));
            }
            if frames.len() == MAX_FRAMES {
                return Err(
                    Code::ResourceExhausted.because(format!("a message has over {MAX_FRAMES} frames"))
                );
            }
            claim.grow(header.len as usize, || heartbeat.keep_alive(connection))?;
            Ok((frames, pool.take(header.len as usize)?))
        });
        message = match room {
            Ok((mut frames, mut buffer)) => {
                connection.input.read_exact(&mut buffer)?;
                frames.push(Bytes::from_owner(buffer));
                Ok(frames)
            }
            Err(refusal) => {
                skip(&mut connection.input, header.len)?;
                Err(refusal)
            }
        };
        if !header.has_more() {
            return Ok(message);
        }
        header = Header::read(&mut connection.input)?;
        while header.is_command() {
            handle_command(header, connection, heartbeat)?;
            header = Header::read(&mut connection.input)?;
        }
    }
}

fn handle_command(
    header: Header,
    connection: &mut Connection<'_>,
    heartbeat: &mut Heartbeat,
) -> io::Result<()> {
    let body = header.read_short(&mut connection.input)?;
    heartbeat.sender_pings |= command(&body, "PING").is_some();
    answer_ping(&body, &mut connection.output)
}

fn explain(cause: io::Error) -> io::Error {
    match cause.kind() {
        ErrorKind::UnexpectedEof => io::Error::other("its sender left in mid-message"),
        ErrorKind::WouldBlock => {
            io::Error::other("its sender fell silent in mid-message (TFWIRE_PEER_TIMEOUT)")
        }
        _ => cause,
    }
}
