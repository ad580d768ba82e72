//! What a reader expects of an element, and how a message's tensors are matched to that.

mod composite;
mod literal;
mod shape;
mod strings;

use std::str::FromStr;

use serde::Deserialize;
use tfwire::{Error, Pool, Result};

use self::shape::{Shape, mismatch};
use crate::{Component, Dtype, Element, Path, Step};

/// The tensors that a reader expects. As text it is JSON:
///
/// ```json
/// [{"path": ["image"], "position": 0, "dtype": "uint8", "shape": [null, 28, 28]},
///  {"path": ["words"], "position": 1, "dtype": "string", "kind": {"ragged": {"rank": 1, "splits":
/// "int64"}}}] ```
///
/// `position` is the leaf's place in a message without keys, and `kind` may also be `"sparse"`.
#[derive(Debug)]
pub struct Signature {
    leaves: Vec<Leaf>,
    /// The dense tensors of all the leaves, in order.
    specs: Vec<DenseSpec>,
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

#[derive(Debug)]
struct DenseSpec {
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
        if let [only] = &self.specs[..] {
            strings::stack(element, only.dtype, &only.shape, pool)?;
        }
        let places = self.locate(element)?;
        let mut sent: Vec<_> = element.components.drain(..).map(Some).collect();
        for (spec, place) in self.specs.iter().zip(places) {
            let component =
                sent[place].take().ok_or_else(|| mismatch("the signature names a tensor twice"))?;
            element.components.push(spec.fit(component, pool).map_err(|cause| spec.path.annotate(cause))?);
        }
        let mut rest = &element.components[..];
        self.leaves
            .iter()
            .try_for_each(|leaf| leaf.check(&mut rest).map_err(|cause| leaf.path.annotate(cause)))
    }

    /// Whether the signature asks for nothing at or below `path`, which ends in a key.
    pub(crate) fn ignores(&self, path: &Path) -> bool {
        let paths =
            || self.specs.iter().flat_map(|spec| [Some(&spec.path), spec.other_path.as_ref()]).flatten();
        // A signature without keys matches by position, so it ignores nothing.
        self.specs.iter().any(|spec| spec.path.has_keys())
            && !paths().any(|wanted| wanted.0.starts_with(&path.0))
    }

    /// The index in the message of each expected tensor.
    fn locate(&self, element: &Element) -> Result<Vec<usize>> {
        let sent = &element.components;
        if sent.iter().any(|component| component.path.has_keys()) {
            let find = |spec: &DenseSpec| {
                sent.iter().position(|it| it.path == spec.path || Some(&it.path) == spec.other_path.as_ref())
            };
            let found: Vec<_> = self.specs.iter().map(find).collect();
            let Some(missing) = found.iter().position(Option::is_none) else {
                return Ok(found.into_iter().flatten().collect());
            };
            // Fall back to matching by position only for a list, and only if none of its names matched.
            let has_order = element.is_list || (sent.len() == 1 && !self.specs[0].path.has_keys());
            if !has_order || found.iter().any(Option::is_some) {
                let paths: Vec<_> = sent.iter().take(16).map(|it| it.path.to_string()).collect();
                let problem = format!("it is missing from the message, which has {}", paths.join(", "));
                return Err(self.specs[missing].path.annotate(mismatch(problem)));
            }
        }
        if sent.len() != self.specs.len() {
            let (sent, expected) = (sent.len(), self.specs.len());
            return Err(mismatch(format!(
                "the message has {sent} component(s), and the signature {expected}"
            )));
        }
        Ok(self.specs.iter().map(|spec| spec.position).collect())
    }
}

impl FromStr for Signature {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let leaves: Vec<Leaf> =
            serde_json::from_str(text).map_err(|why| crate::errors::bad_json("signature", &why))?;
        if leaves.is_empty() {
            return Err(mismatch("a signature needs at least one tensor"));
        }
        let mut specs: Vec<_> = leaves.iter().flat_map(Leaf::specs).collect();
        let mut in_message: Vec<_> = specs.iter_mut().collect();
        in_message.sort_by_key(|spec| spec.position);
        for (position, spec) in in_message.into_iter().enumerate() {
            spec.position = position;
        }
        Ok(Self { leaves, specs })
    }
}

impl Leaf {
    /// The dense tensors of this leaf, each with the leaf's own position.
    fn specs(&self) -> Vec<DenseSpec> {
        let Self { path, position, dtype, shape, kind } = self;
        let components = match *kind {
            Kind::Dense => {
                let (path, shape) = (path.clone(), shape.clone());
                return vec![DenseSpec { path, other_path: None, position: *position, dtype: *dtype, shape }];
            }
            Kind::Sparse => composite::sparse_components(*dtype, shape),
            Kind::Ragged { rank, splits } => composite::ragged_components(*dtype, shape, rank.into(), splits),
        };
        let spec = |(index, (name, dtype, shape)): (usize, (&str, _, _))| DenseSpec {
            path: path.join(Step::Index(index)),
            other_path: Some(path.join(Step::Key(name.into()))).filter(|_| !name.is_empty()),
            position: *position,
            dtype,
            shape,
        };
        components.into_iter().enumerate().map(spec).collect()
    }

    /// Takes this leaf's tensors off the front of `rest`, and checks that they are consistent with each
    /// other.
    fn check(&self, rest: &mut &[Component]) -> Result<()> {
        let mut take = |count: usize| rest.split_off(..count).expect("each spec has a component");
        match self.kind {
            Kind::Dense => _ = take(1),
            Kind::Sparse => composite::check_sparse(take(3), &self.shape)?,
            Kind::Ragged { rank, .. } => composite::check_ragged(take(1 + usize::from(rank)), &self.shape)?,
        }
        Ok(())
    }
}

impl DenseSpec {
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
