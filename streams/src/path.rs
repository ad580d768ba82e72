use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use tfwire::{Code, Error, Result};

/// How deep lists and dicts may nest.
pub(crate) const MAX_DEPTH: usize = 32;

/// Where a tensor is in an element's lists and dicts. As text it is JSON, such as `[0,"image"]`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Path(pub Vec<Step>);

/// One level of a [`Path`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Step {
    /// Into a list.
    Index(usize),
    /// Into a dict.
    Key(String),
}

impl Path {
    /// One level further in.
    pub fn join(&self, step: Step) -> Self {
        Self(self.0.iter().cloned().chain([step]).collect())
    }

    /// What [`from_str`](Self::from_str) reads.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a path is numbers and strings")
    }

    pub(crate) fn has_keys(&self) -> bool {
        self.0.iter().any(|step| matches!(step, Step::Key(_)))
    }

    /// Prefixes an error's message with this path.
    pub(crate) fn annotate(&self, cause: Error) -> Error {
        crate::errors::within(format_args!("component {self}"), cause)
    }
}

impl From<usize> for Path {
    fn from(index: usize) -> Self {
        Self(vec![Step::Index(index)])
    }
}

impl FromStr for Path {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        serde_json::from_str(text).map_err(|why| Code::InvalidArgument.because(format!("bad path: {why}")))
    }
}

impl fmt::Display for Path {
    /// `1`, `"image"` or `0["mask"][2]`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((first, rest)) = self.0.split_first() else { return f.write_str("0") };
        write!(f, "{first}")?;
        rest.iter().try_for_each(|step| write!(f, "[{step}]"))
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Index(index) => write!(f, "{index}"),
            Self::Key(key) => write!(f, "{:?}", key.chars().take(80).collect::<String>()),
        }
    }
}
