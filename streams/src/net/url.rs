//! Where a stream is, and which of its two sides listens.

use std::fmt;
use std::sync::Arc;

use tfwire::{Code, Result};

use super::braces;
use crate::errors::within;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Reader,
    Publisher,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pattern {
    Wire,
    /// ZeroMQ's PUSH and PULL: each message goes to one reader.
    Pipeline,
    /// ZeroMQ's PUB and SUB: each message goes to every reader that keeps up.
    Broadcast,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Address {
    Tcp(String, u16),
    /// A path or, after `@`, a name in the abstract namespace.
    Ipc(String),
}

#[derive(Clone, Debug)]
pub(crate) struct Url {
    pub(crate) text: Arc<str>,
    pub(crate) pattern: Pattern,
    pub(crate) address: Address,
    pub(crate) binds: bool,
    pub(crate) topic: String,
}

/// tensorcom's schemes: who uses each, whether it binds, and the scheme of the other side.
const SCHEMES: [(&str, Role, Pattern, bool, &str); 8] = [
    ("zpush", Role::Publisher, Pattern::Pipeline, false, "zpull"),
    ("zpull", Role::Reader, Pattern::Pipeline, true, "zpush"),
    ("zrpush", Role::Publisher, Pattern::Pipeline, true, "zrpull"),
    ("zrpull", Role::Reader, Pattern::Pipeline, false, "zrpush"),
    ("zpub", Role::Publisher, Pattern::Broadcast, true, "zsub"),
    ("zsub", Role::Reader, Pattern::Broadcast, false, "zpub"),
    ("zrpub", Role::Publisher, Pattern::Broadcast, false, "zrsub"),
    ("zrsub", Role::Reader, Pattern::Broadcast, true, "zrpub"),
];

impl Url {
    /// Expands and reads a list of at least one.
    pub(crate) fn parse_all(texts: &[String], role: Role, bind: Option<bool>) -> Result<Vec<Self>> {
        let mut urls = Vec::new();
        for text in texts {
            let refuse = |why| within(format_args!("bad URL {text:?}"), Code::InvalidArgument.because(why));
            for text in braces::expand(text.trim()).map_err(refuse)? {
                urls.push(Self::parse(&text, role, bind).map_err(refuse)?);
            }
        }
        if urls.is_empty() { Err(Code::InvalidArgument.because("a stream needs a URL")) } else { Ok(urls) }
    }

    fn parse(text: &str, role: Role, bind: Option<bool>) -> std::result::Result<Self, String> {
        let unknown = || {
            let own = SCHEMES.iter().filter(|scheme| scheme.1 == role).map(|scheme| scheme.0);
            format!(
                "expected SCHEME://HOST:PORT, with wire, tcp, ipc, {}",
                own.collect::<Vec<_>>().join(", ")
            )
        };
        let (scheme, rest) = text.split_once("://").ok_or_else(unknown)?;
        let scheme = scheme.to_lowercase();
        let usual = bind.unwrap_or(role == Role::Reader);
        let (pattern, transport, binds) = match &*scheme {
            "wire" => (Pattern::Wire, "tcp", usual),
            "tcp" | "ipc" => (Pattern::Pipeline, &*scheme, usual),
            _ => {
                let (name, transport) = scheme.split_once('+').unwrap_or((&scheme, "tcp"));
                let &(_, user, pattern, binds, other) =
                    SCHEMES.iter().find(|it| it.0 == name).ok_or_else(unknown)?;
                if user != role {
                    return Err(format!("{name} is the other side's scheme; this side's is {other}"));
                }
                if bind.is_some_and(|bind| bind != binds) {
                    let verb = if binds { "binds" } else { "connects" };
                    return Err(format!("{name} always {verb}, and bind= says otherwise"));
                }
                (pattern, transport, binds)
            }
        };
        let split = rest.split_once('#').filter(|_| pattern == Pattern::Broadcast);
        let (place, topic) = split.unwrap_or((rest, ""));
        let address = match transport {
            "tcp" => tcp_address(place, binds)?,
            "ipc" if place.is_empty() => return Err("it has no path".into()),
            "ipc" => Address::Ipc(place.to_owned()),
            _ => return Err(format!("ZeroMQ's transport {transport:?} is not supported; tcp and ipc are")),
        };
        Ok(Self { text: text.into(), pattern, address, binds, topic: topic.to_owned() })
    }

    /// This URL with the port that the system has picked, if its port was 0.
    pub(crate) fn bound_to(&self, port: u16) -> Self {
        let (Address::Tcp(host, 0), Some((scheme, _))) = (&self.address, self.text.split_once("://")) else {
            return self.clone();
        };
        let (address, mark) =
            (Address::Tcp(host.clone(), port), if self.topic.is_empty() { "" } else { "#" });
        let host = if host.contains(':') { format!("[{host}]") } else { host.clone() };
        Self { text: format!("{scheme}://{host}:{port}{mark}{}", self.topic).into(), address, ..self.clone() }
    }
}

impl PartialEq for Url {
    /// Compares what the URLs mean, not how they are spelled.
    fn eq(&self, other: &Self) -> bool {
        (self.pattern, &self.address, self.binds, &self.topic)
            == (other.pattern, &other.address, other.binds, &other.topic)
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// Names a list of URLs in a message.
pub(crate) fn summary(urls: &[Url]) -> String {
    match urls {
        [first, rest @ ..] if rest.len() > 2 => format!("{first} and {} more", rest.len()),
        _ => urls.iter().map(Url::to_string).collect::<Vec<_>>().join(", "),
    }
}

fn tcp_address(place: &str, binds: bool) -> std::result::Result<Address, String> {
    // tensorcom ignores a path.
    let place = place.split('/').next().unwrap_or_default();
    let (host, port) = place.rsplit_once(':').filter(|_| !place.ends_with(']')).ok_or("it has no port")?;
    let port = if port == "*" { 0 } else { port.parse().map_err(|_| format!("{port:?} is not a port"))? };
    let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    if !binds && (host == "*" || port == 0) {
        return Err("this side connects, so it needs the other side's host and port".into());
    }
    let is_host = !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "._-:%".contains(c));
    match host {
        "*" => Ok(Address::Tcp("0.0.0.0".into(), port)),
        _ if is_host => Ok(Address::Tcp(host.to_owned(), port)),
        _ => Err(format!("{host:?} is not a host; * is every address of this machine")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str, role: Role, bind: Option<bool>) -> Result<Url> {
        Ok(Url::parse_all(&[text.into()], role, bind)?.remove(0))
    }

    #[test]
    fn a_url_says_where_and_who_listens() {
        let (tcp, ipc) =
            (|host: &str, port| Address::Tcp(host.into(), port), |it: &str| Address::Ipc(it.into()));
        for (text, role, bind, expected) in [
            ("wire://a:1", Role::Reader, None, (Pattern::Wire, tcp("a", 1), true)),
            (" WIRE://[::1]:1/ ", Role::Publisher, None, (Pattern::Wire, tcp("::1", 1), false)),
            ("wire://*:0", Role::Publisher, Some(true), (Pattern::Wire, tcp("0.0.0.0", 0), true)),
            ("tcp://a:1", Role::Reader, Some(false), (Pattern::Pipeline, tcp("a", 1), false)),
            ("ipc://@a#b", Role::Reader, None, (Pattern::Pipeline, ipc("@a#b"), true)),
            ("zrpull+ipc:///a/b", Role::Reader, None, (Pattern::Pipeline, ipc("/a/b"), false)),
            ("zpub+tcp://a:1#topic", Role::Publisher, Some(true), (Pattern::Broadcast, tcp("a", 1), true)),
        ] {
            let url = parse(text, role, bind).unwrap();
            assert_eq!((url.pattern, url.address, url.binds), expected, "{text}");
        }
    }

    #[test]
    fn a_bad_url_is_named_with_its_fault() {
        for (text, bind, fault) in [
            ("localhost:8089", None, "expected SCHEME://"),
            ("http://a:1", None, "zpull, zrpull, zsub, zrsub"),
            ("zpush://a:1", None, "this side's is zpull"),
            ("zpull://a:1", Some(false), "zpull always binds"),
            ("zpull+pgm://a:1", None, "\"pgm\" is not supported"),
            ("wire://a", None, "no port"),
            ("wire://[::1]", None, "no port"),
            ("wire://a:65536", None, "not a port"),
            ("wire://:1", None, "not a host"),
            ("zsub://*:1", None, "this side connects"),
            ("ipc://", None, "no path"),
            ("wire://a:{1,2", None, "not balanced"),
        ] {
            let error = parse(text, Role::Reader, bind).unwrap_err();
            assert!(error.message.contains(text) && error.message.contains(fault), "{error}");
        }
    }
}
