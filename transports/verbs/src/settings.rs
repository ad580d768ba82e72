//! The settings of verbs: tfwire's own, and the `RDMA_*` variables of tensorflow/networking. That project's
//! code and README spell six of them differently, so both spellings are read.

use std::fmt::{self, Display};
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use tfwire_api::{Context, ErrorKind, Host, Result, Setting};

/// The most ports that one link uses.
pub(crate) const MAX_RAILS: usize = 16;

struct Variable {
    setting: Setting,
    alias: Option<&'static str>,
}

const fn variable(
    name: &'static str,
    alias: Option<&'static str>,
    default: &'static str,
    help: &'static str,
) -> Variable {
    Variable { setting: Setting::new(name, default, help), alias }
}

const DEVICE: Variable = variable(
    "RDMA_DEVICE",
    None,
    "",
    "The devices to stripe over, as NAME[:PORT],... or `all`; unset, the best port that reaches the peer.",
);
const PORT: Variable =
    variable("RDMA_DEVICE_PORT", None, "", "The port of each device, from 1; unset, its best one.");
const GID_INDEX: Variable = variable(
    "RDMA_GID_INDEX",
    None,
    "",
    "The GID of each port; unset, a routable RoCE v2 one if there is any.",
);
const PARTITION: Variable =
    variable("RDMA_PKEY", Some("RDMA_QP_PKEY_INDEX"), "0", "The index of the partition key.");
const QUEUE_DEPTH: Variable = variable(
    "RDMA_QUEUE_DEPTH",
    Some("RDMA_QP_QUEUE_DEPTH"),
    "1024",
    "The most work requests in one queue, lowered to the device's limit.",
);
const TIMEOUT: Variable = variable(
    "RDMA_TIMEOUT",
    Some("RDMA_QP_TIMEOUT"),
    "",
    "A packet is sent again after 4.096 us times two to this power; unset, the retries outlast \
     TFWIRE_PEER_TIMEOUT.",
);
const RETRIES: Variable =
    variable("RDMA_RETRY_CNT", Some("RDMA_QP_RETRY_COUNT"), "7", "How often a packet is sent again, 0 to 7.");
const SERVICE_LEVEL: Variable = variable("RDMA_SL", Some("RDMA_QP_SL"), "0", "The service level, 0 to 15.");
const MTU: Variable = variable(
    "RDMA_MTU",
    Some("RDMA_QP_MTU"),
    "",
    "The packet size: 256, 512, 1024, 2048 or 4096; unset, the port's active MTU.",
);
const TRAFFIC_CLASS: Variable =
    variable("RDMA_TRAFFIC_CLASS", None, "0", "The traffic class, 0 to 255: on RoCE v2, DSCP times four.");
const RELAXED_ORDERING: Variable = variable(
    "TFWIRE_VERBS_RELAXED_ORDERING",
    None,
    "1",
    "Let the card reorder its writes on PCI, which is faster in many virtual machines.",
);
const COPY_LIMIT: Variable = variable(
    "TFWIRE_VERBS_COPY_LIMIT",
    None,
    "",
    "Tensors up to this size are copied through registered rings; unset, 1MiB, or all where pinning \
     harms a fork.",
);
/// Declared by the core.
const PEER_TIMEOUT: Variable = variable("TFWIRE_PEER_TIMEOUT", None, "15s", "");

/// Every variable, in every spelling.
pub(crate) fn declared() -> Vec<Setting> {
    let all = [
        DEVICE,
        PORT,
        GID_INDEX,
        PARTITION,
        QUEUE_DEPTH,
        TIMEOUT,
        RETRIES,
        SERVICE_LEVEL,
        MTU,
        TRAFFIC_CLASS,
        RELAXED_ORDERING,
        COPY_LIMIT,
    ];
    let spellings = |Variable { setting, alias }| {
        let help = format!("Another name for {}.", setting.name).into();
        [Some(setting), alias.map(|name| Setting { help, ..Setting::new(name, "", "") })]
    };
    all.into_iter().flat_map(spellings).flatten().collect()
}

/// A value that can only be checked against a port, with the `NAME=VALUE` that set it, for the error.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Given<T> {
    pub value: T,
    source: String,
}

impl<T> Display for Given<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.source)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Devices {
    All,
    /// Names, each perhaps with a port.
    Listed(Vec<(String, Option<u8>)>),
}

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub devices: Option<Given<Devices>>,
    pub port: Option<Given<u8>>,
    pub gid_index: Option<Given<u8>>,
    pub partition: Given<u16>,
    pub mtu: Option<Given<u16>>,
    pub queue_depth: u32,
    pub timeout: u8,
    pub retries: u8,
    pub service_level: u8,
    pub traffic_class: u8,
    pub is_relaxed: bool,
    pub copy_limit: Option<usize>,
    pub peer_timeout: Duration,
}

impl Settings {
    pub(crate) fn read(host: &dyn Host) -> Result<Self> {
        let peer_timeout = PEER_TIMEOUT.read(host, |text| Ok(Setting::parse_duration(text)?))?;
        let (peer_timeout, retries) = (peer_timeout.unwrap_or_default().value, RETRIES.number(host, 0..=7)?);
        let is_relaxed = RELAXED_ORDERING.read(host, |text| Ok(Setting::parse_switch(text)?))?;
        Ok(Self {
            devices: DEVICE.read(host, devices)?,
            port: PORT.read(host, within(1..=u8::MAX))?,
            gid_index: GID_INDEX.read(host, within(0..=u8::MAX))?,
            partition: PARTITION.read(host, within(0..=u16::MAX))?.unwrap_or_default(),
            mtu: MTU.read(host, mtu)?,
            queue_depth: QUEUE_DEPTH.number(host, 4..=u32::MAX)?,
            timeout: TIMEOUT
                .read(host, within(0..=31))?
                .map_or(outlasting(peer_timeout, retries), |it| it.value),
            retries,
            service_level: SERVICE_LEVEL.number(host, 0..=15)?,
            traffic_class: TRAFFIC_CLASS.number(host, 0..=u8::MAX)?,
            is_relaxed: is_relaxed.unwrap_or_default().value,
            copy_limit: COPY_LIMIT.read(host, |text| Ok(Setting::parse_size(text)?))?.map(|it| it.value),
            peer_timeout,
        })
    }
}

/// The least `RDMA_TIMEOUT` at which the last of `retries` comes after `time`.
fn outlasting(time: Duration, retries: u8) -> u8 {
    let last_retry = |power: u8| Duration::from_nanos(4096 << power) * retries.max(1).into();
    (1..31).find(|&power| last_retry(power) >= time).unwrap_or(31)
}

type Parsed<T> = std::result::Result<T, String>;

impl Variable {
    /// The value under either name, or the default.
    fn read<T: PartialEq>(
        &self,
        host: &dyn Host,
        parse: impl Fn(&str) -> Parsed<T>,
    ) -> Result<Option<Given<T>>> {
        let Setting { name, default, .. } = &self.setting;
        let given = |name: &str, text: &str| {
            let source = format!("{name}={text}");
            Ok(Given { value: parse(text.trim()).context(ErrorKind::Unusable, &source)?, source })
        };
        let set = |name: &str| host.setting(name).map(|text| given(name, &text));
        match (set(name).transpose()?, self.alias.and_then(set).transpose()?) {
            (Some(one), Some(other)) if one.value != other.value => {
                Err(ErrorKind::Unusable.because(format!("{one} contradicts {other}; set only one of them")))
            }
            (None, None) => (!default.is_empty()).then(|| given(name, default)).transpose(),
            (one, other) => Ok(one.or(other)),
        }
    }

    /// The value of a variable that has a default.
    fn number<T: FromStr + PartialOrd + Display + Default>(
        &self,
        host: &dyn Host,
        range: RangeInclusive<T>,
    ) -> Result<T> {
        Ok(self.read(host, within(range))?.unwrap_or_default().value)
    }
}

fn within<T: FromStr + PartialOrd + Display>(range: RangeInclusive<T>) -> impl Fn(&str) -> Parsed<T> {
    move |text| {
        let number = text.parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| format!("expected a number from {} to {}", range.start(), range.end()))
    }
}

/// Whether verbs has a packet size of `bytes`.
pub(crate) fn is_mtu(bytes: u16) -> bool {
    matches!(bytes, 256 | 512 | 1024 | 2048 | 4096)
}

fn mtu(text: &str) -> Parsed<u16> {
    text.parse()
        .ok()
        .filter(|&bytes| is_mtu(bytes))
        .ok_or_else(|| "expected 256, 512, 1024, 2048 or 4096".into())
}

fn devices(text: &str) -> Parsed<Devices> {
    if text.eq_ignore_ascii_case("all") {
        return Ok(Devices::All);
    }
    let entry = |entry: &str| {
        let (name, port) = entry.split_once(':').map_or((entry, None), |(name, port)| (name, Some(port)));
        match (name, port.map(within(1..=u8::MAX)).transpose()) {
            ("", _) | (_, Err(_)) => Err("expected NAME[:PORT],... with ports from 1, or `all`".to_owned()),
            (name, Ok(port)) => Ok((name.to_owned(), port)),
        }
    };
    let listed = text.split(',').map(str::trim).map(entry).collect::<Parsed<Vec<_>>>()?;
    if listed.len() > MAX_RAILS {
        return Err(format!("expected at most {MAX_RAILS} ports"));
    }
    Ok(Devices::Listed(listed))
}

#[cfg(test)]
pub(crate) mod tests {
    use tfwire_conformance::Rig;

    use super::*;
    use crate::Verbs;

    /// Reads `NAME=VALUE` words, whatever the environment says.
    pub(crate) fn read(words: &str) -> Result<Settings> {
        let unset = declared().iter().fold(Rig::new(Verbs), |rig, setting| rig.setting(&setting.name, ""));
        let pairs = words.split_whitespace().map(|word| word.split_once('=').unwrap());
        Settings::read(&*pairs.fold(unset, |rig, (name, value)| rig.setting(name, value)).host())
    }

    fn numbers(words: &str) -> (u16, u32, u8, u8, u8, Option<u16>) {
        let it = read(words).unwrap();
        (
            it.partition.value,
            it.queue_depth,
            it.timeout,
            it.retries,
            it.service_level,
            it.mtu.map(|it| it.value),
        )
    }

    #[test]
    fn the_defaults_are_those_of_tensorflow_networking_but_for_the_timeout() {
        assert_eq!(numbers(""), (0, 1024, 19, 7, 0, None));
        for (words, timeout) in [("", 22), ("RDMA_RETRY_CNT=1", 25), ("RDMA_TIMEOUT=14", 14)] {
            assert_eq!(numbers(&format!("TFWIRE_PEER_TIMEOUT=2min {words}")).2, timeout);
        }
    }

    #[test]
    fn both_spellings_are_read() {
        for words in [
            "RDMA_PKEY=1 RDMA_QUEUE_DEPTH=64 RDMA_TIMEOUT=20 RDMA_RETRY_CNT=3 RDMA_SL=5 RDMA_MTU=512",
            "RDMA_QP_PKEY_INDEX=1 RDMA_QP_QUEUE_DEPTH=64 RDMA_QP_TIMEOUT=20 RDMA_QP_RETRY_COUNT=3 \
             RDMA_QP_SL=5 RDMA_QP_MTU=512",
        ] {
            assert_eq!(numbers(words), (1, 64, 20, 3, 5, Some(512)));
        }
    }

    #[test]
    fn two_spellings_must_agree() {
        assert_eq!(read("RDMA_SL=1 RDMA_QP_SL=01").unwrap().service_level, 1);
        let error = read("RDMA_SL=1 RDMA_QP_SL=2").unwrap_err();
        assert!(error.message.starts_with("RDMA_SL=1 contradicts RDMA_QP_SL=2"), "{error}");
    }

    #[test]
    fn a_bad_value_is_named_as_it_was_spelled() {
        let nonsense = declared().into_iter().map(|setting| format!("{}=:-1", setting.name));
        let out_of_range = "RDMA_DEVICE=a,,b RDMA_DEVICE=a:0 RDMA_DEVICE_PORT=0 RDMA_GID_INDEX=256 \
                            RDMA_MTU=1500 RDMA_QUEUE_DEPTH=3 RDMA_QP_TIMEOUT=32 RDMA_RETRY_CNT=8 RDMA_SL=16";
        for word in nonsense.chain(out_of_range.split_whitespace().map(String::from)) {
            let error = read(&word).unwrap_err();
            assert_eq!(error.kind, ErrorKind::Unusable);
            assert!(error.message.starts_with(&format!("{word}: expected ")), "{error}");
        }
    }
}
