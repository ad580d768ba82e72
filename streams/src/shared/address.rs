use std::fmt;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;
use std::str::FromStr;

/// Where a writer sends its slots' descriptors. It is a secret between the writer and the reader.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SlotAddress {
    /// The name of the reader's socket, which anyone on the host can see.
    pub(super) name: u64,
    /// Proves that a descriptor comes from the writer.
    pub(crate) token: u64,
}

impl SlotAddress {
    pub(super) fn socket_address(self) -> std::io::Result<SocketAddr> {
        SocketAddr::from_abstract_name(format!("tfwire-slots-{:016x}", self.name))
    }
}

impl fmt::Display for SlotAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.name, self.token)
    }
}

impl FromStr for SlotAddress {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (name, token) = text.split_once('-').ok_or(())?;
        Ok(Self { name: name.parse().map_err(drop)?, token: token.parse().map_err(drop)? })
    }
}
