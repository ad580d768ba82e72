//! The command line.

use std::time::Duration;

use crate::paths::{Network, PATHS, Path, is_guest};

pub(crate) struct Options {
    pub(crate) faults: u64,
    pub(crate) seed: u64,
    pub(crate) timeout: Duration,
    /// At least one, each with its place in `PATHS`.
    pub(crate) paths: Vec<(u64, &'static Path)>,
}

impl Options {
    pub(crate) fn parse(mut arguments: impl Iterator<Item = String>) -> Result<Self, String> {
        let mut paths: Vec<_> =
            (0..).zip(PATHS).filter(|(_, path)| (path.network == Network::Guest) == is_guest()).collect();
        let (mut faults, mut seed, mut timeout, mut names) = (5 * paths.len() as u64, 1, 3, Vec::new());
        while let Some(argument) = arguments.next() {
            let mut number = || {
                let number = arguments.next().and_then(|it| it.parse().ok());
                number.ok_or_else(|| format!("{argument} takes a whole number"))
            };
            match &*argument {
                "--faults" => faults = number()?,
                "--seed" => seed = number()?,
                "--timeout" => timeout = number()?,
                // Cargo gives every test program the options of the usual harness.
                "--test-threads" => _ = number()?,
                "--nocapture" | "--no-capture" | "--show-output" | "--include-ignored" | "--quiet" | "-q" => {
                }
                _ if argument.starts_with('-') => return Err(format!("there is no option {argument}")),
                _ => names.push(argument),
            }
        }

        for name in &names {
            if !paths.iter().any(|(_, path)| path.name.contains(name)) {
                let known: Vec<_> = paths.iter().map(|(_, path)| path.name).collect();
                return Err(format!("no path has {name:?} in its name; here there are {}", known.join(", ")));
            }
        }
        if !names.is_empty() {
            paths.retain(|(_, path)| names.iter().any(|name| path.name.contains(name)));
        }
        Ok(Self { faults, seed, timeout: Duration::from_secs(timeout), paths })
    }
}
