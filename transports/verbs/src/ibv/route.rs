use std::net::Ipv6Addr;

/// What is needed to connect a queue pair, apart from the peer's queue pair number and first packet number.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Route {
    pub lid: u16,
    pub global: Option<GlobalRoute>,
    pub mtu: u16,
    pub service_level: u8,
    pub timeout: u8,
    pub retries: u8,
    pub reads_issued: u8,
    pub reads_served: u8,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct GlobalRoute {
    pub source_index: u8,
    pub destination: Ipv6Addr,
    pub traffic_class: u8,
}
