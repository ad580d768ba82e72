//! Every setting of the core, each declared once with its default and help text.

use std::collections::HashMap;
use std::num::NonZero;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;
use std::{env, thread};

use tfwire_api::Setting;
use tracing::level_filters::LevelFilter;

use crate::address::{parse_host, parse_host_and_port};
use crate::limits::{MAX_CHUNK, MAX_INLINE, MAX_STREAMS};
use crate::{Code, Result, Secret};

type Parsed<T> = std::result::Result<T, String>;

macro_rules! settings {
    ($($field:ident: $type:ty = $parse:expr, $name:literal, $default:literal, $help:literal;)*) => {
        /// The settings of a [`Runtime`](crate::Runtime), checked.
        #[derive(Clone)]
        pub struct Settings {
            $(#[doc = $help] pub $field: $type,)*
            variables: HashMap<String, String>,
        }

        impl Settings {
            pub(crate) const DECLARED: &[Setting] = &[$(Setting::new($name, $default, $help)),*];

            /// Reads settings from these variables alone. A bad value is an error that names it.
            pub fn from_variables<S: Into<String>>(variables: impl IntoIterator<Item = (S, S)>) -> Result<Self> {
                let trimmed = variables.into_iter().map(|(name, value)| (name.into(), value.into().trim().to_owned()));
                let mut variables: HashMap<String, String> = trimmed.filter(|(_, value)| !value.is_empty()).collect();
                $(
                    let value = variables.get($name).map_or($default, String::as_str);
                    let parsed: Parsed<$type> = $parse(value);
                    let $field = parsed.map_err(|why| Code::InvalidArgument.because(format!("{}={value}: {why}", $name)))?;
                )*
                variables.entry("TFWIRE_SECRET".into()).and_modify(|value| *value = "(hidden)".into());
                Ok(Self { $($field,)* variables })
            }
        }
    };
}

settings! {
    disable: bool = switch, "TFWIRE_DISABLE", "0",
        "Put every protocol back on plain gRPC.";
    transports: Vec<String> = names, "TFWIRE_TRANSPORTS", "shm,verbs,tcp",
        "The transports that grpc+wire tries for each peer, best first.";
    plugin_path: Vec<PathBuf> = folders, "TFWIRE_PLUGIN_PATH", "",
        "Folders to search for plug-ins before the library's own, separated by colons.";
    address: Option<String> = optional(parse_host), "TFWIRE_ADDRESS", "",
        "The address or name that the data port listens on, if not the task's own.";
    ports: RangeInclusive<u16> = ports, "TFWIRE_PORT", "0",
        "The data port, or a range such as 7000-7015 for several tasks on a host. 0 is any.";
    public_address: Option<(String, Option<u16>)> = optional(parse_host_and_port), "TFWIRE_PUBLIC_ADDRESS", "",
        "HOST or HOST:PORT at which peers reach the data port, if that differs, as behind NAT.";
    connect_timeout: Duration = timeout, "TFWIRE_CONNECT_TIMEOUT", "15s",
        "How long each step of connecting to a peer may take.";
    peer_timeout: Duration = timeout, "TFWIRE_PEER_TIMEOUT", "15s",
        "How long a peer may miss its heartbeats before it counts as lost.";
    secret: Secret = |text| Ok(Secret::new(text)), "TFWIRE_SECRET", "",
        "Only processes with the same one are let in. `tfwire run` makes one for each job.";
    checksum: bool = switch, "TFWIRE_CHECKSUM", "0",
        "Check every tensor that this process receives against its sender's checksum.";
    pool_cap: usize = size(0..=usize::MAX), "TFWIRE_POOL_CAP", "1GiB",
        "The most memory that the pool keeps in idle and staging buffers.";
    pool_idle: Duration = duration, "TFWIRE_POOL_IDLE", "10s",
        "How long an unused buffer is kept.";
    allocator: bool = switch, "TFWIRE_ALLOCATOR", "0",
        "Put TensorFlow's own large tensors in the pool too. Register tfwire before the first op.";
    inline: usize = size(0..=MAX_INLINE), "TFWIRE_INLINE", "32KiB",
        "Tensors up to this size ride in batches, with no further round trip. At most 96KiB.";
    chunk: usize = size(4096..=MAX_CHUNK), "TFWIRE_CHUNK", "2MiB",
        "The size of the chunks that a larger tensor is sent in.";
    window: usize = size(4096..=usize::MAX), "TFWIRE_WINDOW", "8MiB",
        "The bytes that may be in flight from one peer at first. It grows with bandwidth and round trip.";
    tcp_streams: RangeInclusive<usize> = streams, "TFWIRE_TCP_STREAMS", "1-16",
        "The sockets that tcp opens to a peer for bulk data: a number, or a range to pick the fastest from.";
    tcp_interfaces: Vec<String> = interfaces, "TFWIRE_TCP_INTERFACES", "",
        "The interfaces or addresses that tcp spreads those sockets over, separated by commas.";
    max_pending: usize = count, "TFWIRE_MAX_PENDING", "1000000",
        "The most requests that one peer may have waiting here.";
    max_tensor: usize = size(0..=usize::MAX), "TFWIRE_MAX_TENSOR", "64GiB",
        "The largest tensor that this process finds memory for when a peer sends it.";
    gpu_direct: bool = switch, "TFWIRE_GPU_DIRECT", "1",
        "Let transports move GPU memory themselves. With 0, it is staged through the host.";
    uses_nccl: Option<bool> = gpu_collectives, "TFWIRE_GPU_COLLECTIVES", "auto",
        "How collectives move GPU memory: nccl, staged, or auto, which is nccl if every rank can.";
    nccl_library: Option<PathBuf> = optional(|path| Ok(path.into())), "TFWIRE_NCCL_LIBRARY", "",
        "NCCL's library, if not the libnccl.so.2 that is loaded, from pip, or on the loader's path.";
    nccl_timeout: Duration = timeout, "TFWIRE_NCCL_TIMEOUT", "2min",
        "How long NCCL may take to connect a group and pass its first all-reduce.";
    helpers: usize = helpers, "TFWIRE_HELPERS", "",
        "Threads that help to move and reduce large tensors. The default is one less than the cores, up to 7.";
    spin: Duration = duration, "TFWIRE_SPIN", "50us",
        "How long a link is polled after it last moved, before its thread sleeps.";
    coordinator: Option<(String, Option<u16>)> = optional(parse_host_and_port), "TFWIRE_COORDINATOR", "",
        "HOST or HOST:PORT of rank 0, where the ranks of a group meet, if not where the launcher says.";
    init_timeout: Duration = timeout, "TFWIRE_INIT_TIMEOUT", "10min",
        "How long the ranks of a group wait for each other to start.";
    min_ranks: usize = count, "TFWIRE_MIN_RANKS", "1",
        "The fewest ranks that an elastic job goes on with. Below that it waits for newcomers.";
    elastic_timeout: Duration = timeout, "TFWIRE_ELASTIC_TIMEOUT", "10min",
        "How long the ranks of an elastic job wait for their next group, and a newcomer to be let in.";
    host_id: Option<String> = optional(|id| Ok(id.into())), "TFWIRE_HOST_ID", "",
        "Ranks with the same one count as being on one host. The default is the host's name.";
    stall_warning: Duration = duration, "TFWIRE_STALL_WARNING", "30s",
        "How often a collective that waits names the missing ranks. 0 is never.";
    stall_timeout: Duration = duration, "TFWIRE_STALL_TIMEOUT", "30min",
        "How long a collective waits for a living rank before the group fails. 0 is for ever.";
    deadlock_timeout: Duration = duration, "TFWIRE_DEADLOCK_TIMEOUT", "60s",
        "How long all ranks may wait for different collectives before those fail. 0 is for ever.";
    straggler_warning: Duration = duration, "TFWIRE_STRAGGLER_WARNING", "5min",
        "How often the log names a rank that keeps the others waiting. 0 is never.";
    timeline: Option<PathBuf> = optional(|path| Ok(path.into())), "TFWIRE_TIMELINE", "",
        "A file to which rank 0 writes a Chrome trace of the collectives of all ranks.";
    launcher: Option<String> = optional(|name| Ok(name.to_lowercase())), "TFWIRE_LAUNCHER", "",
        "Whose variables give the ranks, if not those that are found first. With none, a process is alone.";
    check_sync: bool = switch, "TFWIRE_CHECK_SYNC", "1",
        "Have the Keras callbacks check that the ranks' weights and optimizers stay equal.";
    stream_warn_after: Duration = timeout, "TFWIRE_STREAM_WARN_AFTER", "10s",
        "How long a stream's reader or publisher waits before it says what for.";
    log: LevelFilter = level, "TFWIRE_LOG", "info",
        "What is logged to standard error: off, error, warn, info or debug.";
    cache_dir: Option<PathBuf> = optional(|path| Ok(path.into())), "TFWIRE_CACHE_DIR", "",
        "Where compiled shims are kept, if not in tfwire under the user's cache folder.";
}

impl Settings {
    /// Reads settings from the environment.
    pub fn from_env() -> Result<Self> {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        Self::from_variables(env::vars_os().map(|(name, value)| (text(name), text(value))))
    }

    /// A variable as it was given, which may be a transport's. An empty one counts as unset.
    /// Of `TFWIRE_SECRET` it shows only that it is set.
    pub fn variable(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(String::as_str)
    }
}

fn optional<T>(parse: impl Fn(&str) -> Parsed<T>) -> impl Fn(&str) -> Parsed<Option<T>> {
    move |value| (!value.is_empty()).then(|| parse(value)).transpose()
}

fn switch(value: &str) -> Parsed<bool> {
    Ok(Setting::parse_switch(value)?)
}

fn names(value: &str) -> Parsed<Vec<String>> {
    let names: Vec<_> =
        value.split([',', ' ']).filter(|name| !name.is_empty()).map(str::to_lowercase).collect();
    if names.is_empty() { Err("expected names such as shm,tcp".into()) } else { Ok(names) }
}

fn folders(value: &str) -> Parsed<Vec<PathBuf>> {
    Ok(value.split(':').filter(|folder| !folder.is_empty()).map(PathBuf::from).collect())
}

/// `FIRST-LAST`, or one number for both.
fn range<T: FromStr + PartialOrd>(value: &str) -> Option<RangeInclusive<T>> {
    let (first, last) = value.split_once('-').unwrap_or((value, value));
    Some(first.trim().parse().ok()?..=last.trim().parse().ok()?).filter(|range| !range.is_empty())
}

fn ports(value: &str) -> Parsed<RangeInclusive<u16>> {
    range(value).ok_or_else(|| "expected a port up to 65535, or a range such as 7000-7015".into())
}

fn streams(value: &str) -> Parsed<RangeInclusive<usize>> {
    let streams = range(value).filter(|range| *range.end() <= MAX_STREAMS);
    streams.ok_or_else(|| format!("expected a number up to {MAX_STREAMS}, or a range such as 1-16"))
}

fn interfaces(value: &str) -> Parsed<Vec<String>> {
    Ok(value.split([',', ' ']).filter(|name| !name.is_empty()).map(str::to_owned).collect())
}

fn gpu_collectives(value: &str) -> Parsed<Option<bool>> {
    match value.to_lowercase().as_str() {
        "auto" => Ok(None),
        "nccl" => Ok(Some(true)),
        "staged" => Ok(Some(false)),
        _ => Err("expected auto, nccl or staged".into()),
    }
}

fn count(value: &str) -> Parsed<usize> {
    value.parse().map_err(|_| "expected a whole number".into())
}

fn helpers(value: &str) -> Parsed<usize> {
    let spare_cores = || thread::available_parallelism().map_or(1, NonZero::get) - 1;
    Ok(optional(count)(value)?.unwrap_or_else(|| spare_cores().min(7)))
}

fn level(value: &str) -> Parsed<LevelFilter> {
    let value = if value.eq_ignore_ascii_case("warning") { "warn" } else { value };
    value.parse().map_err(|_| "expected off, error, warn, info or debug".into())
}

fn size(allowed: RangeInclusive<usize>) -> impl Fn(&str) -> Parsed<usize> {
    move |value| match Setting::parse_size(value)? {
        bytes if bytes < *allowed.start() => Err(format!("the least is {} bytes", allowed.start())),
        bytes if bytes > *allowed.end() => Err(format!("the most is {} bytes", allowed.end())),
        bytes => Ok(bytes),
    }
}

fn duration(value: &str) -> Parsed<Duration> {
    Ok(Setting::parse_duration(value)?)
}

fn timeout(value: &str) -> Parsed<Duration> {
    Some(duration(value)?).filter(|&time| time >= Duration::from_millis(10)).ok_or("the least is 10ms".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Settings> {
        Settings::from_variables([(name, value)])
    }

    #[test]
    fn values_are_read_as_people_write_them() {
        for value in ["1572864", "1.5MiB", "1.5 MB", " 1536k ", "1.5Mi"] {
            assert_eq!(with("TFWIRE_POOL_CAP", value).unwrap().pool_cap, 3 << 19, "{value}");
        }
        for value in ["90", "90s", "1.5min", "90000 ms"] {
            assert_eq!(with("TFWIRE_PEER_TIMEOUT", value).unwrap().peer_timeout.as_secs(), 90, "{value}");
        }
        assert!(with("TFWIRE_DISABLE", "True").unwrap().disable);
        assert_eq!(with("TFWIRE_PORT", "7000 - 7003").unwrap().ports, 7000..=7003);
        assert_eq!(with("TFWIRE_TRANSPORTS", "TCP, shm,").unwrap().transports, ["tcp", "shm"]);
        assert_eq!(with("TFWIRE_CHUNK", "").unwrap().chunk, 2 << 20);
    }

    #[test]
    fn a_bad_value_is_named() {
        for (name, value) in [
            ("TFWIRE_POOL_CAP", "-1"),
            ("TFWIRE_POOL_CAP", "1,5G"),
            ("TFWIRE_INLINE", "1MiB"),
            ("TFWIRE_CHUNK", "0"),
            ("TFWIRE_PORT", "70000"),
            ("TFWIRE_PORT", "9-8"),
            ("TFWIRE_TCP_STREAMS", "1-65"),
            ("TFWIRE_TCP_STREAMS", "many"),
            ("TFWIRE_PEER_TIMEOUT", "0"),
            ("TFWIRE_DISABLE", "maybe"),
            ("TFWIRE_GPU_COLLECTIVES", "gloo"),
            ("TFWIRE_TRANSPORTS", ","),
            ("TFWIRE_ADDRESS", "localhost:7000"),
        ] {
            let error = with(name, value).err().expect(value);
            assert!(error.message.starts_with(&format!("{name}={value}: ")), "{error}");
        }
    }
}
