//! Forms groups for a framework that has collectives of its own, as TensorFlow has.
//!
//! All ranks of a group must make the same choice between the framework's algorithms and tfwire's, so rank 0
//! makes it alone. It asks each other rank for its [`Member`](crate::Member), which that rank gives only if
//! it can reach rank 0 too. The other ranks ask rank 0 for the resulting list, the *roster*. If tfwire does
//! not reach some rank, in either direction, the group is left to the framework.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;

use tfwire::api::sync::Mutex;
use tfwire::{Code, Error, Request, Result};

use crate::collective::Done;
use crate::monitor::timeline;
use crate::{Group, Node, Rank};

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
pub struct Answer(Mutex<Option<OnAnswer>>);

type OnAnswer = Box<dyn FnOnce(Result<String>) + Send>;

#[derive(Default)]
struct State {
    /// With the roster: an id and then the members, a line each, or else nothing.
    decided: HashMap<i64, (Decision, String)>,
    /// Requests for rosters that are not decided yet.
    waiting: HashMap<i64, Vec<Request>>,
    failure: Option<Error>,
}

impl Answer {
    fn new(take: impl FnOnce(Result<String>) + Send + 'static) -> Self {
        Self(Mutex::new(Some(Box::new(take))))
    }

    /// Passes on the answer, or the reason why there is none.
    pub fn give(self, answer: Result<String>) {
        self.pass_on(answer);
    }

    fn pass_on(&self, answer: Result<String>) {
        let take = self.0.lock().take();
        if let Some(take) = take {
            take(answer);
        }
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        self.pass_on(Ok(String::new()));
    }
}

/// The answers for one decision, which is made when the last reference goes.
///
/// So that is after every answer, even after a failure: the caller may then free what its questions use.
struct Answers {
    rosters: Arc<Rosters>,
    key: i64,
    rank: Rank,
    answers: Mutex<Vec<Result<String>>>,
    done: Mutex<Done<()>>,
}

impl Drop for Answers {
    fn drop(&mut self) {
        let answers: Result<Vec<_>> = mem::take(&mut *self.answers.lock()).into_iter().collect();
        let roster = answers
            .and_then(|it| if self.rank == 0 { self.rosters.build_roster(&it) } else { Ok(it.concat()) });
        self.done.lock().complete(roster.and_then(|roster| self.rosters.record(self.key, roster)));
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

    /// Makes sure that a group is decided, in which this node has `rank`. One of a single rank is theirs.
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
            return done(self.record(key, String::new()));
        }
        if rank >= size {
            return done(Err(Code::InvalidArgument.because(format!("a group of {size} has no rank {rank}"))));
        }
        let (asked, question) = match rank {
            0 => (1..size, MEMBER_IF_MUTUAL.to_owned()),
            _ => (0..1, format!("{ROSTER}{key}")),
        };
        let (answers, done) = (Mutex::new(vec![Ok(String::new()); asked.len()]), Mutex::new(Done::new(done)));
        let all = Arc::new(Answers { rosters: self.clone(), key, rank, answers, done });
        for (index, other) in asked.enumerate() {
            let all = all.clone();
            ask(other, &question, Answer::new(move |answer| all.answers.lock()[index] = answer));
        }
    }

    /// Answers another rank's `question`, now or later. `ask_back` puts one to that rank.
    pub fn serve(&self, request: Request, question: &str, ask_back: impl FnOnce(&str, Answer)) {
        let own = self.node.member().to_string();
        match (question, question.strip_prefix(ROSTER).and_then(|key| key.parse().ok())) {
            (MEMBER, _) => reply(request, Ok(own)),
            (MEMBER_IF_MUTUAL, _) => {
                let if_mutual = move |theirs: String| if theirs.is_empty() { theirs } else { own };
                ask_back(MEMBER, Answer::new(move |theirs| reply(request, theirs.map(if_mutual))));
            }
            (_, Some(key)) => {
                let State { decided, waiting, failure } = &mut *self.state.lock();
                match (decided.get(&key), failure) {
                    (Some((_, roster)), _) => reply(request, Ok(roster.clone())),
                    (None, Some(cause)) => request.fail(cause.clone()),
                    (None, None) => waiting.entry(key).or_default().push(request),
                }
            }
            _ => request.fail(
                Code::InvalidArgument.because(format!("{question:?} is not a request that a rank makes")),
            ),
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

    fn build_roster(&self, others: &[String]) -> Result<String> {
        if others.iter().any(String::is_empty) {
            return Ok(String::new());
        }
        let id =
            getrandom::u64().map_err(|cause| Code::Internal.because(format!("no random id: {cause}")))?;
        Ok(format!("roster-{id:x}\n{}\n{}", self.node.member(), others.join("\n")))
    }

    /// The first roster of a group is the one that counts.
    fn record(&self, key: i64, roster: String) -> Result<()> {
        let mut state = self.state.lock();
        if state.failure.is_some() || state.decided.contains_key(&key) {
            return state.failure.clone().map_or(Ok(()), Err);
        }
        let decision = match roster.split_once('\n') {
            None => Decision::Theirs,
            Some((id, members)) => {
                let members = members.lines().map(str::parse).collect::<Result<_>>()?;
                // The framework has timeouts of its own.
                let group = Group::form_without_timeout(&self.node, id, members)?;
                if let Err(cause) = self.start_timeline(&group) {
                    tracing::warn!("{cause}");
                }
                Decision::Ours(Arc::new(group))
            }
        };
        state.waiting.remove(&key).into_iter().flatten().for_each(|it| reply(it, Ok(roster.clone())));
        state.decided.insert(key, (decision, roster));
        Ok(())
    }

    fn start_timeline(&self, group: &Group) -> Result<()> {
        if group.rank() == 0
            && let Some(file) = timeline::file_by_setting(self.node.runtime.settings())?
        {
            group.write_timeline(file)?;
        }
        Ok(())
    }
}

fn reply(request: Request, answer: Result<String>) {
    match answer {
        Ok(text) => request.reply("", text),
        Err(cause) => request.fail(cause),
    }
}
