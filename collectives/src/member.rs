use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use tfwire::{Code, Error, Ticket};

use crate::Rank;

/// Changes with the messages, the algorithms or their thresholds: ranks must share all three.
const VERSION: &str = "tfwire-collectives/5";
const SHARED: &str = "shared";
const APART: &str = "apart";

/// What the others must know of a rank. As text it holds the ticket, so keep it as secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    pub(crate) ticket: Ticket,
    /// Ranks with the same one reduce from each other's memory. It has no spaces.
    pub(crate) host: String,
    /// Whether it has a transport that shares memory.
    pub(crate) may_share_memory: bool,
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sharing = if self.may_share_memory { SHARED } else { APART };
        write!(f, "{VERSION} {} {sharing} {}", self.host, self.ticket)
    }
}

impl FromStr for Member {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.splitn(4, ' ').collect::<Vec<_>>()[..] {
            [VERSION, host, sharing @ (SHARED | APART), ticket] => Ok(Self {
                ticket: ticket.parse()?,
                host: host.to_owned(),
                may_share_memory: sharing == SHARED,
            }),
            [version, _, _, ..] if version != VERSION && version.starts_with("tfwire-collectives/") => {
                Err(Code::FailedPrecondition
                    .because(format!("a rank speaks {version}, and this one {VERSION}")))
            }
            _ => {
                Err(Code::InvalidArgument
                    .because(format!("expected a member: {VERSION} HOST SHARING TICKET")))
            }
        }
    }
}

/// The names of a group's ranks, for errors.
#[derive(Clone)]
pub(crate) struct Names(pub(crate) Arc<[String]>);

impl Names {
    pub(crate) fn of(members: &[Member]) -> Self {
        Self(members.iter().map(|member| member.ticket.name().to_owned()).collect())
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// "rank 1, rank 4 and rank 5", cut short if they are many.
    pub(crate) fn list(&self, ranks: impl IntoIterator<Item = Rank>) -> String {
        enumerate(ranks.into_iter().map(|rank| self.0[rank].clone()).collect())
    }

    /// "this on rank 0 and rank 2; that on rank 1", from what each rank has.
    pub(crate) fn contrast(&self, things: impl IntoIterator<Item = (Rank, String)>) -> String {
        let mut groups: Vec<(String, Vec<Rank>)> = Vec::new();
        for (rank, thing) in things {
            match groups.iter_mut().find(|group| group.0 == thing) {
                Some(group) => group.1.push(rank),
                None => groups.push((thing, vec![rank])),
            }
        }
        let describe = |(thing, ranks): (String, Vec<Rank>)| format!("{thing} on {}", self.list(ranks));
        groups.into_iter().take(MOST_LISTED).map(describe).collect::<Vec<_>>().join("; ")
    }
}

const MOST_LISTED: usize = 8;

/// "a, b and c", or "a, b and 20 more".
pub(crate) fn enumerate(mut items: Vec<String>) -> String {
    if items.len() > MOST_LISTED + 1 {
        let more = items.split_off(MOST_LISTED).len();
        items.push(format!("{more} more"));
    }
    match items.split_last() {
        Some((last, others)) if !others.is_empty() => format!("{} and {last}", others.join(", ")),
        _ => items.concat(),
    }
}
