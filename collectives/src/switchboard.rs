//! Where a peer's request meets the task that will answer it. Either may come first.

use std::mem;

use futures::channel::oneshot;
use rustc_hash::FxHashMap;
use tfwire::api::sync::Mutex;
use tfwire::{Bytes, Code, Error, Request, Result};

/// A key is this, a group's id, a space, and whatever the group likes.
const PREFIX: &str = "tfwire/group ";

pub(crate) fn key(group: &str, rest: std::fmt::Arguments<'_>) -> Bytes {
    format!("{PREFIX}{group} {rest}").into()
}

fn group_of(key: &[u8]) -> Option<&[u8]> {
    key.strip_prefix(PREFIX.as_bytes())?.split(|&byte| byte == b' ').next()
}

/// The requests for all the groups of an endpoint, including those that are yet to be formed here.
#[derive(Default)]
pub(crate) struct Switchboard(Mutex<FxHashMap<Vec<u8>, Board>>);

#[derive(Default)]
struct Board {
    lines: FxHashMap<Bytes, Line>,
    is_formed: bool,
    /// Why the group has closed. It is kept for the peers that are yet to ask.
    closed: Option<Error>,
}

enum Line {
    Asked(Request),
    Awaited(oneshot::Sender<Result<Request>>),
}

impl Switchboard {
    /// Takes a request that is for a group, and hands back any other.
    pub(crate) fn serve(&self, request: Request) -> Option<Request> {
        if group_of(request.key()).is_none() {
            return Some(request);
        }
        self.connect(request.key().clone(), Line::Asked(request));
        None
    }

    /// The request for a key that was made by [`key`], once it has come.
    pub(crate) async fn request(&self, key: Bytes) -> Result<Request> {
        let (sender, receiver) = oneshot::channel();
        self.connect(key, Line::Awaited(sender));
        receiver.await.unwrap_or_else(|_| Err(Code::Internal.because("a key was awaited twice")))
    }

    /// Claims an id, which is good for one group ever.
    pub(crate) fn form(&self, group: &str) -> Result<()> {
        if group.is_empty() || group.len() > 256 || group.contains(' ') {
            return Err(Code::InvalidArgument.because("a group's id has 1 to 256 bytes, and no space"));
        }
        match self.with(group.as_bytes(), |board| mem::replace(&mut board.is_formed, true)) {
            true => Err(Code::AlreadyExists.because(format!("the group {group:?} has been formed before"))),
            false => Ok(()),
        }
    }

    /// Fails a group's requests and the tasks that wait for some, now and from now on.
    pub(crate) fn close(&self, group: &str, cause: Error) {
        let (lines, cause) = self
            .with(group.as_bytes(), |it| (mem::take(&mut it.lines), it.closed.get_or_insert(cause).clone()));
        lines.into_values().for_each(|line| line.fail(cause.clone()));
    }

    fn connect(&self, key: Bytes, line: Line) {
        let group = key.slice_ref(group_of(&key).unwrap_or_default());
        let outcome = self.with(&group, |board| match (&board.closed, board.lines.remove(&key)) {
            (Some(cause), _) => Some((line, Err(cause.clone()))),
            (None, Some(other)) => Some((line, Ok(other))),
            (None, None) => board.lines.insert(key, line).and(None),
        });
        match outcome {
            Some((Line::Asked(request), Ok(Line::Awaited(task))))
            | Some((Line::Awaited(task), Ok(Line::Asked(request)))) => drop(task.send(Ok(request))),
            Some((line, Err(cause))) => line.fail(cause),
            // Two of a kind fail by being dropped.
            Some((_, Ok(_))) | None => {}
        }
    }

    fn with<T>(&self, group: &[u8], action: impl FnOnce(&mut Board) -> T) -> T {
        let mut boards = self.0.lock();
        match boards.get_mut(group) {
            Some(board) => action(board),
            None => action(boards.entry(group.to_owned()).or_default()),
        }
    }
}

impl Line {
    fn fail(self, cause: Error) {
        match self {
            // In the details, the first cause travels from rank to rank without growing.
            Self::Asked(request) => request.fail(Error { details: cause.message.clone().into(), ..cause }),
            Self::Awaited(task) => drop(task.send(Err(cause))),
        }
    }
}
