//! Checks that the ranks have the same list of something, and names what differs if they have not.

use std::collections::BTreeMap;

use tfwire::{Code, Error, Result};
use twox_hash::XxHash3_64;

use super::Group;
use crate::member::enumerate;
use crate::{Collective, DType, Operation, Outcome, Reduction};

/// One rank's list, for [`Group::compare`].
#[derive(Clone, Copy, Debug)]
pub struct Listing<'a> {
    /// It is matched as a collective of this name is.
    pub name: &'a str,
    /// A line for each item.
    pub items: &'a str,
    /// The same items under other names. It is enough for the ranks to agree on either.
    pub aliases: &'a str,
    /// What the error starts with.
    pub complaint: &'a str,
    /// As [`Collective::blocking`].
    pub is_blocking: bool,
}

impl Group {
    /// Fails at every rank, with [`Code::FailedPrecondition`], unless all have the same list.
    ///
    /// That costs one small all-reduce. It waits as [`run_unless`](Self::run_unless) does.
    pub fn compare(&self, listing: Listing<'_>, is_cancelled: &dyn Fn() -> bool) -> Result<()> {
        let run = |collective: Collective| {
            self.run_unless(
                if listing.is_blocking { collective.blocking() } else { collective },
                is_cancelled,
            )
        };
        // With a count, since ranks that have joined give nothing.
        let own = [1, hash(listing.items), hash(listing.aliases)];
        let sum = Collective::new(listing.name, Operation::AllReduce(Reduction::Sum));
        let totals = run(sum.tensor(DType::U64, [own.len()], bytemuck::bytes_of(&own).to_vec()))?;
        let [count, items, aliases]: [u64; 3] = bytemuck::pod_read_unaligned(&totals.data);
        if items == count.wrapping_mul(own[1]) || aliases == count.wrapping_mul(own[2]) {
            return Ok(());
        }

        let text = format!("{}\n{}", self.shared.node.member().ticket.name(), listing.items).into_bytes();
        let gather = Collective::new(format!("{}: the lists", listing.name), Operation::AllGather);
        Err(difference(listing.complaint, &run(gather.tensor(DType::U8, [text.len()], text))?))
    }
}

fn hash(text: &str) -> u64 {
    XxHash3_64::oneshot(text.as_bytes())
}

/// Each rank has given its name, and then its items.
fn difference(complaint: &str, gathered: &Outcome) -> Error {
    let (mut rest, mut ranks) = (&gathered.data[..], Vec::new());
    let mut holders = BTreeMap::<String, Vec<String>>::new();
    for &len in gathered.counts.iter().filter(|&&len| len > 0) {
        let text = String::from_utf8_lossy(&rest[..len]);
        rest = &rest[len..];
        let (rank, items) = text.split_once('\n').unwrap_or((&text, ""));
        items.lines().for_each(|item| holders.entry(item.into()).or_default().push(rank.into()));
        ranks.push(rank.to_owned());
    }
    let mut odd_items = BTreeMap::<Vec<String>, Vec<String>>::new();
    for (item, holders) in holders.into_iter().filter(|(_, holders)| *holders != ranks) {
        odd_items.entry(holders).or_default().push(item);
    }
    let describe = |(holders, items)| format!("{} only on {}", enumerate(items), enumerate(holders));
    let differences: Vec<_> = odd_items.into_iter().take(4).map(describe).collect();
    let differences =
        if differences.is_empty() { "their order differs".into() } else { differences.join("; ") };
    Code::FailedPrecondition.because(format!("{complaint}: {differences}"))
}
