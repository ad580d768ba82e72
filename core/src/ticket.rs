use std::fmt;
use std::str::FromStr;

use crate::address::{join, parse_host_and_port};
use crate::{Code, Error, Result};

/// The secret that an endpoint serves nobody without.
pub(crate) type Token = [u8; 16];

/// All that it takes to reach one life of one endpoint, and to be let in.
///
/// As text it is `tfwire://HOST:PORT/INCARNATION/TOKEN/NAME`. Keep that as secret as the tensors.
#[derive(Clone, PartialEq, Eq)]
pub struct Ticket {
    pub(crate) host: String,
    pub(crate) port: u16,
    pub(crate) incarnation: u64,
    pub(crate) token: Token,
    pub(crate) name: String,
}

impl Ticket {
    /// A ticket for a new life, with a new token.
    pub(crate) fn issue(name: String, host: String, port: u16) -> Result<Self> {
        let mut token = Token::default();
        let incarnation = getrandom::fill(&mut token).and_then(|()| getrandom::u64());
        let incarnation =
            incarnation.map_err(|cause| Code::Internal.because(format!("no random token: {cause}")))?;
        Ok(Self { host, port, incarnation, token, name })
    }

    /// The ticket of any [public](crate::Options::public) endpoint at this address. No other admits it.
    pub fn public(host: &str, port: u16) -> Self {
        Self::without_secrets(join(host, port), host.to_owned(), port)
    }

    pub(crate) fn without_secrets(name: String, host: String, port: u16) -> Self {
        Self { host, port, incarnation: 0, token: Token::default(), name }
    }

    /// The name that the endpoint gave itself.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The data port, as `HOST:PORT`.
    pub fn address(&self) -> String {
        join(&self.host, self.port)
    }

    fn parse(text: &str) -> Option<Self> {
        let mut parts = text.strip_prefix("tfwire://")?.splitn(4, '/');
        let (host, port) = parse_host_and_port(parts.next()?).ok()?;
        let incarnation = u64::from_str_radix(parts.next()?, 16).ok()?;
        let token = hex::FromHex::from_hex(parts.next()?).ok()?;
        Some(Self { host, port: port?, incarnation, token, name: parts.next()?.to_owned() })
    }
}

impl FromStr for Ticket {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        // The text is not quoted: it may be a damaged ticket with a good token.
        let expected = "expected a ticket: tfwire://HOST:PORT/INCARNATION/TOKEN/NAME";
        Self::parse(text).ok_or_else(|| Code::InvalidArgument.because(expected))
    }
}

impl fmt::Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "tfwire://{}/{:016x}/{}/{}",
            self.address(),
            self.incarnation,
            hex::encode(self.token),
            self.name
        )
    }
}

impl fmt::Debug for Ticket {
    /// Leaves the token out.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}", self.name, self.address())
    }
}
