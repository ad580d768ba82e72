use std::borrow::Cow;
use std::fmt::Display;
use std::net::IpAddr;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use crate::{Context, ErrorKind, Result, Segment};

/// What the core does for a transport, which therefore needs no threads, pool or logger of its own.
pub trait Host: Send + Sync {
    /// The address that the endpoint listens on. A transport that listens uses the same.
    fn address(&self) -> IpAddr;

    /// The value of a setting. An empty one counts as unset.
    fn setting(&self, name: &str) -> Option<String>;

    /// Writes a line to the user's log.
    fn log(&self, level: Level, message: &str);

    /// How many [`spawn`](Self::spawn)ed jobs can run at once. With none, do the work in `progress`.
    fn helpers(&self) -> usize;

    /// Runs `job` on a helper thread, perhaps much later. It may copy for long, but never waits.
    fn spawn(&self, job: Box<dyn FnOnce() + Send>);

    /// Takes initialised host memory from the pool, aligned to 64 bytes. Prefer [`Staging`].
    fn allocate(&self, len: usize) -> Result<Segment>;

    /// Gives memory back to the pool.
    ///
    /// # Safety
    /// `memory` is what [`allocate`](Self::allocate) returned, and is not used again.
    unsafe fn free(&self, memory: Segment);

    /// The pool allocation that `memory` lies in, if the host will report its end through
    /// [`Transport::forget`](crate::Transport::forget). Only then may a registration be cached.
    fn allocation(&self, memory: Segment) -> Option<Allocation>;
}

/// A mapping that the pool made, and reuses for one buffer after another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Allocation {
    /// Never used again in this process, though the address may be.
    pub id: u64,
    /// All of it.
    pub memory: Segment,
}

/// How much a log line matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Level {
    /// The user should act.
    Warn = 0,
    /// The user may want to know.
    Info = 1,
    /// For whoever looks for a fault.
    Debug = 2,
}

/// A setting, declared once and printed by `tfwire info`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setting {
    /// The environment variable.
    pub name: Cow<'static, str>,
    /// The value if it is unset. Where that is empty, `help` says what happens.
    pub default: Cow<'static, str>,
    /// One sentence.
    pub help: Cow<'static, str>,
}

impl Setting {
    /// Declares a setting.
    pub const fn new(name: &'static str, default: &'static str, help: &'static str) -> Self {
        Self { name: Cow::Borrowed(name), default: Cow::Borrowed(default), help: Cow::Borrowed(help) }
    }

    /// The value or the default, if there is either. A bad value is an error that names it.
    pub fn get<T: FromStr<Err: Display>>(&self, host: &dyn Host) -> Result<Option<T>> {
        let value = host.setting(&self.name).unwrap_or_else(|| self.default.to_string());
        let parsed = (!value.is_empty()).then(|| value.parse()).transpose();
        parsed.context(ErrorKind::Unusable, &format!("{}={value}", self.name))
    }

    /// Whether a switch is on.
    pub fn is_on(&self, host: &dyn Host) -> Result<bool> {
        let value = self.get::<String>(host)?.unwrap_or_default();
        Self::parse_switch(&value).context(ErrorKind::Unusable, &format!("{}={value}", self.name))
    }

    /// Reads a switch as people write it.
    pub fn parse_switch(value: &str) -> std::result::Result<bool, &'static str> {
        match value.to_ascii_lowercase().as_str() {
            "1" | "true" | "yes" | "on" => Ok(true),
            "" | "0" | "false" | "no" | "off" => Ok(false),
            _ => Err("expected 1 or 0"),
        }
    }

    /// Reads a number of bytes, with or without a unit. All units are powers of 1024.
    pub fn parse_size(value: &str) -> std::result::Result<usize, &'static str> {
        let bytes = quantity(value).and_then(|(number, unit)| {
            let prefix = unit.trim_end_matches('b').trim_end_matches('i');
            let power = ["", "k", "m", "g", "t"].iter().position(|&known| known == prefix)?;
            Some((number * 1024f64.powi(power as i32)) as usize)
        });
        bytes.ok_or("expected a size such as 65536, 64KiB or 2GiB")
    }

    /// Reads a time, in seconds or with a unit.
    pub fn parse_duration(value: &str) -> std::result::Result<Duration, &'static str> {
        const YEAR: f64 = 365.0 * 86400.0;
        let seconds = quantity(value).and_then(|(number, unit)| match unit.as_str() {
            "us" | "µs" => Some(number / 1e6),
            "ms" => Some(number / 1e3),
            "" | "s" => Some(number),
            "m" | "min" => Some(number * 60.0),
            "h" => Some(number * 3600.0),
            _ => None,
        });
        // Capped, so that adding it to the time of day cannot overflow.
        Ok(Duration::from_secs_f64(seconds.ok_or("expected a time such as 50us, 500ms or 20s")?.min(YEAR)))
    }
}

/// A number that is not negative, and the unit after it in lower case.
fn quantity(value: &str) -> Option<(f64, String)> {
    let (number, unit) =
        value.split_at(value.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(value.len()));
    Some((number.parse().ok()?, unit.trim().to_lowercase()))
}

/// Pool memory that a transport holds, and gives back by dropping it.
pub struct Staging {
    host: Arc<dyn Host>,
    memory: Segment,
}

impl Staging {
    /// Takes `len` bytes from the host's pool.
    pub fn new(host: &Arc<dyn Host>, len: usize) -> Result<Self> {
        Ok(Self { memory: host.allocate(len)?, host: host.clone() })
    }

    /// The memory, valid until this is dropped.
    pub fn segment(&self) -> Segment {
        self.memory
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // SAFETY: `new` took it from this host, and nothing else frees it.
        unsafe { self.host.free(self.memory) }
    }
}
