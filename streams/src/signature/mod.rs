//! What a reader expects of an element, and how a message's tensors are matched to that.

mod composite;
mod literal;
mod strings;

use std::fmt;
use std::str::FromStr;

use serde::Deserialize;
use tfwire::{Code, Error, Pool, Result};

use crate::{Component, Dtype, Element, Path, Step};

/// The tensors that a reader expects. As text it is JSON:
///
/// ```json
/// [{"path": ["image"], "position": 0, "dtype": "uint8", "shape": [null, 28, 28]},
///  {"path": ["words"], "position": 1, "dtype": "string", "kind": {"ragged": {"rank": 1, "splits": "int64"}}}]
/// ```
///
/// `position` is the leaf's place in a message without keys, and `kind` may also be `"sparse"`.
#[derive(Debug)]
pub struct Signature {
    leaves: Vec<Leaf>,
    /// The dense tensors of all the leaves, in turn.
    slots: Vec<Slot>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Leaf {
    path: Path,
    position: usize,
    dtype: Dtype,
    #[serde(default)]
    shape: Shape,
    #[serde(default)]
    kind: Kind,
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    #[default]
    Dense,
    Sparse,
    Ragged {
        rank: u8,
        splits: Dtype,
    },
}

/// The rank, and any dimension, may be unknown.
#[derive(Clone, Debug, Default, Deserialize)]
struct Shape(Option<Vec<Option<usize>>>);

#[derive(Debug)]
struct Slot {
    path: Path,
    /// Where it is if a sparse or ragged tensor was sent as a dict.
    other_path: Option<Path>,
    /// Its place in a message without keys.
    position: usize,
    dtype: Dtype,
    shape: Shape,
}

impl Signature {
    /// Checks an element, and leaves exactly the expected tensors in it, leaf by leaf.
    ///
    /// A sparse leaf is its indices, values and dense shape; a ragged one, its values and row splits.
    pub fn apply(&self, element: &mut Element, pool: &Pool) -> Result<()> {
        if let [only] = &self.slots[..] {
            strings::stack(element, only, pool)?;
        }
        let places = self.locate(element)?;
        let mut sent: Vec<_> = element.components.drain(..).map(Some).collect();
        for (slot, place) in self.slots.iter().zip(places) {
            let component =
                sent[place].take().ok_or_else(|| mismatch("the signature names a tensor twice"))?;
            element.components.push(slot.fit(component, pool).map_err(|cause| slot.path.blame(cause))?);
        }
        let mut rest = &element.components[..];
        self.leaves.iter().try_for_each(|leaf| leaf.check(&mut rest).map_err(|cause| leaf.path.blame(cause)))
    }

    /// Whether it takes nothing at or below `path`, which ends in a key.
    pub(crate) fn ignores(&self, path: &Path) -> bool {
        let paths =
            || self.slots.iter().flat_map(|slot| [Some(&slot.path), slot.other_path.as_ref()]).flatten();
        // Without keys of its own it goes by the order, and there everything counts.
        self.slots.iter().any(|slot| slot.path.has_keys())
            && !paths().any(|wanted| wanted.0.starts_with(&path.0))
    }

    /// The index in the message of each slot's tensor.
    fn locate(&self, element: &Element) -> Result<Vec<usize>> {
        let sent = &element.components;
        if sent.iter().any(|component| component.path.has_keys()) {
            let find = |slot: &Slot| {
                sent.iter().position(|it| it.path == slot.path || Some(&it.path) == slot.other_path.as_ref())
            };
            let found: Vec<_> = self.slots.iter().map(find).collect();
            let Some(missing) = found.iter().position(Option::is_none) else {
                return Ok(found.into_iter().flatten().collect());
            };
            // The order of a dict means nothing, and neither does that of a list that is partly named alike.
            let has_order = element.is_list || (sent.len() == 1 && !self.slots[0].path.has_keys());
            if !has_order || found.iter().any(Option::is_some) {
                let paths: Vec<_> = sent.iter().take(16).map(|it| it.path.to_string()).collect();
                let problem = format!("it is missing from the message, which has {}", paths.join(", "));
                return Err(self.slots[missing].path.blame(mismatch(problem)));
            }
        }
        if sent.len() != self.slots.len() {
            let (sent, expected) = (sent.len(), self.slots.len());
            return Err(mismatch(format!(
                "the message has {sent} component(s), and the signature {expected}"
            )));
        }
        Ok(self.slots.iter().map(|slot| slot.position).collect())
    }
}

impl FromStr for Signature {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let leaves: Vec<Leaf> =
            serde_json::from_str(text).map_err(|why| crate::bad_json("signature", &why))?;
        if leaves.is_empty() {
            return Err(mismatch("a signature needs at least one tensor"));
        }
        let mut slots: Vec<_> = leaves.iter().flat_map(Leaf::slots).collect();
        let mut in_message: Vec<_> = slots.iter_mut().collect();
        in_message.sort_by_key(|slot| slot.position);
        in_message.into_iter().enumerate().for_each(|(position, slot)| slot.position = position);
        Ok(Self { leaves, slots })
    }
}

impl Leaf {
    /// Its slots, each with the leaf's own position.
    fn slots(&self) -> Vec<Slot> {
        let Self { path, position, dtype, shape, kind } = self;
        let parts = match *kind {
            Kind::Dense => {
                let (path, shape) = (path.clone(), shape.clone());
                return vec![Slot { path, other_path: None, position: *position, dtype: *dtype, shape }];
            }
            Kind::Sparse => composite::sparse_parts(*dtype, shape),
            Kind::Ragged { rank, splits } => composite::ragged_parts(*dtype, shape, rank.into(), splits),
        };
        let slot = |(index, (name, dtype, shape)): (usize, (&str, _, _))| Slot {
            path: path.join(Step::Index(index)),
            other_path: Some(path.join(Step::Key(name.into()))).filter(|_| !name.is_empty()),
            position: *position,
            dtype,
            shape,
        };
        parts.into_iter().enumerate().map(slot).collect()
    }

    /// Takes its tensors off the front of `rest`, and checks that they make a whole.
    fn check(&self, rest: &mut &[Component]) -> Result<()> {
        let mut take = |count: usize| rest.split_off(..count).expect("each slot has a component");
        match self.kind {
            Kind::Dense => _ = take(1),
            Kind::Sparse => composite::check_sparse(take(3), &self.shape)?,
            Kind::Ragged { rank, .. } => composite::check_ragged(take(1 + usize::from(rank)), &self.shape)?,
        }
        Ok(())
    }
}

impl Slot {
    fn fit(&self, mut component: Component, pool: &Pool) -> Result<Component> {
        component.check_sent()?;
        if component.is_literal && component.dtype != self.dtype {
            literal::convert(&mut component, self.dtype, pool)?;
        }
        if component.dtype != self.dtype {
            return Err(mismatch(format!(
                "it is {}, and the signature says {}",
                component.dtype, self.dtype
            )));
        }
        self.shape.check(&component.shape)?;
        Ok(component)
    }
}

impl Shape {
    fn check(&self, shape: &[usize]) -> Result<()> {
        let fits = |known: &Vec<Option<usize>>| {
            known.len() == shape.len()
                && known.iter().zip(shape).all(|(known, &len)| known.unwrap_or(len) == len)
        };
        if self.0.as_ref().is_none_or(fits) {
            return Ok(());
        }
        Err(mismatch(format!("its shape is {shape:?}, and the signature says {self}")))
    }

    fn dimension(&self, axis: usize) -> Option<usize> {
        *self.0.as_ref()?.get(axis)?
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lens = self.0.iter().flatten().map(|len| len.map_or("None".into(), |len| len.to_string()));
        write!(f, "[{}]", lens.collect::<Vec<_>>().join(", "))
    }
}

fn mismatch(why: impl Into<String>) -> Error {
    Code::InvalidArgument.because(why)
}
