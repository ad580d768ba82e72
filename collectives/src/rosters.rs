//! Groups for a framework that knows their ranks by names of its own, and has algorithms of its own.
//!
//! Every rank must choose alike between those and ours, so the first chooses alone. It asks each of the
//! others for its line of the roster, which that gives only if it can ask the first in turn. The others
//! ask for the roster. One rank that tfwire does not reach, either way round, leaves the group to the
//! framework.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;

use futures::channel::oneshot;
use futures::future::{BoxFuture, FutureExt, join_all};
use tfwire::api::sync::Mutex;
use tfwire::{Code, Error, Request, Result};

use crate::done::Done;
use crate::{Group, Node, Rank, task};

const MEMBER: &str = "member";
const MEMBER_IF_MUTUAL: &str = "member if mutual";
const ROSTER: &str = "roster ";

/// A node's groups, each known by a number that all its ranks use.
///
/// The framework carries the questions: it fetches each from the rank that it is for, and there passes
/// it to [`serve`](Self::serve).
pub struct Rosters {
    node: Arc<Node>,
    state: Mutex<State>,
}

/// Who runs a group's collectives.
#[derive(Clone)]
pub enum Decision {
    /// This group does.
    Ours(Arc<Group>),
    /// The framework does.
    Theirs,
}

/// Takes what a rank has answered. To drop it says that tfwire does not reach that rank.
pub struct Answer(oneshot::Sender<Result<String>>);

#[derive(Default)]
struct State {
    /// With the roster: an id and then the members, a line each, or else nothing.
    decided: HashMap<i64, (Decision, String)>,
    /// Requests for rosters that are not decided yet.
    waiting: HashMap<i64, Vec<Request>>,
    failure: Option<Error>,
}

impl Answer {
    /// Passes on the answer, or the reason why there is none.
    pub fn give(self, answer: Result<String>) {
        let _ = self.0.send(answer);
    }
}

impl Rosters {
    /// Rosters with no group yet.
    pub fn new(node: Arc<Node>) -> Arc<Self> {
        Arc::new(Self { node, state: Mutex::default() })
    }

    /// What was decided for a group, if anything has been.
    pub fn find(&self, key: i64) -> Option<Decision> {
        self.state.lock().decided.get(&key).map(|(decision, _)| decision.clone())
    }

    /// Sees to it that a group is decided, in which this node has `rank`. One of a single rank is theirs.
    ///
    /// Each call asks for itself, so that none fails because another was cancelled. `ask` must not wait.
    pub fn decide(
        self: &Arc<Self>,
        key: i64,
        (rank, size): (Rank, usize),
        mut ask: impl FnMut(Rank, &str, Answer),
        done: impl FnOnce(Result<()>) + Send + 'static,
    ) {
        if size < 2 || self.find(key).is_some() {
            return done(self.settle(key, String::new()));
        }
        if rank >= size {
            return done(Err(Code::InvalidArgument.because(format!("a group of {size} has no rank {rank}"))));
        }
        let answers: Vec<_> = match rank {
            0 => (1..size).map(|other| answer_to(|it| ask(other, MEMBER_IF_MUTUAL, it))).collect(),
            _ => vec![answer_to(|it| ask(0, &format!("{ROSTER}{key}"), it))],
        };
        let (this, mut done) = (self.clone(), Done::new(done));
        task::spawn(async move {
            // Even after a failure: the caller may free what its questions use once it is told.
            let heard: Result<Vec<_>> = join_all(answers).await.into_iter().collect();
            let roster = heard.and_then(|it| if rank == 0 { this.draw_up(&it) } else { Ok(it.concat()) });
            done.call(roster.and_then(|roster| this.settle(key, roster)));
        });
    }

    /// Answers another rank's `question`, now or later. `ask_back` puts one to that rank.
    pub fn serve(&self, request: Request, question: &str, ask_back: impl FnOnce(&str, Answer)) {
        let own = self.node.member().to_string();
        match (question, question.strip_prefix(ROSTER).and_then(|key| key.parse().ok())) {
            (MEMBER, _) => reply(request, Ok(own)),
            (MEMBER_IF_MUTUAL, _) => {
                let theirs = answer_to(|it| ask_back(MEMBER, it));
                task::spawn(async move {
                    reply(request, theirs.await.map(|theirs| if theirs.is_empty() { theirs } else { own }));
                });
            }
            (_, Some(key)) => {
                let State { decided, waiting, failure } = &mut *self.state.lock();
                match (decided.get(&key), failure) {
                    (Some((_, roster)), _) => reply(request, Ok(roster.clone())),
                    (None, Some(cause)) => request.fail(cause.clone()),
                    (None, None) => waiting.entry(key).or_default().push(request),
                }
            }
            _ => request
                .fail(Code::InvalidArgument.because(format!("{question:?} is no question of a rank's"))),
        }
    }

    /// Fails every group and every decision, now and from now on. The first cause sticks.
    pub fn abort(&self, cause: Error) {
        let mut state = self.state.lock();
        let cause = state.failure.get_or_insert(cause).clone();
        let (decided, waiting) = (state.decided.clone(), mem::take(&mut state.waiting));
        // A group may call back.
        drop(state);
        for (decision, _) in decided.into_values() {
            if let Decision::Ours(group) = decision {
                group.abort(cause.clone());
            }
        }
        waiting.into_values().flatten().for_each(|request| request.fail(cause.clone()));
    }

    fn draw_up(&self, others: &[String]) -> Result<String> {
        if others.iter().any(String::is_empty) {
            return Ok(String::new());
        }
        let id =
            getrandom::u64().map_err(|cause| Code::Internal.because(format!("no random id: {cause}")))?;
        Ok(format!("roster-{id:x}\n{}\n{}", self.node.member(), others.join("\n")))
    }

    /// The first roster of a group is the one that counts.
    fn settle(&self, key: i64, roster: String) -> Result<()> {
        let mut state = self.state.lock();
        if state.failure.is_some() || state.decided.contains_key(&key) {
            return state.failure.clone().map_or(Ok(()), Err);
        }
        let decision = match roster.split_once('\n') {
            None => Decision::Theirs,
            Some((id, members)) => {
                let members = members.lines().map(str::parse).collect::<Result<_>>()?;
                // The framework has timeouts of its own.
                Decision::Ours(Arc::new(Group::form_without_timeout(&self.node, id, members)?))
            }
        };
        state.waiting.remove(&key).into_iter().flatten().for_each(|it| reply(it, Ok(roster.clone())));
        state.decided.insert(key, (decision, roster));
        Ok(())
    }
}

/// Asks at once. The answer is empty if the rank is out of reach.
fn answer_to(ask: impl FnOnce(Answer)) -> BoxFuture<'static, Result<String>> {
    let (sender, receiver) = oneshot::channel();
    ask(Answer(sender));
    receiver.map(|answer| answer.unwrap_or(Ok(String::new()))).boxed()
}

fn reply(request: Request, answer: Result<String>) {
    match answer {
        Ok(text) => request.reply("", text),
        Err(cause) => request.fail(cause),
    }
}
