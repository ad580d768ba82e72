//! PyTorch's variables, as torchrun and Kubeflow's PyTorchJob set them.

use tfwire::Settings;
use tfwire::address::parse_host_and_port;

use super::{FirstHost, Found, joined, numbers, port};

const AGENTS_RUN: &str = "TORCHELASTIC_RUN_ID";

/// Only under torchrun itself.
pub(super) fn read_agent(settings: &Settings) -> Found {
    if settings.variable(AGENTS_RUN).is_some() { read(settings) } else { Ok(None) }
}

pub(super) fn read(settings: &Settings) -> Found {
    // RANK alone may mean anything.
    if settings.variable("WORLD_SIZE").is_none() {
        return Ok(None);
    }
    let Some(mut hints) = numbers(settings, "RANK", "WORLD_SIZE")? else { return Ok(None) };
    hints.job = joined(settings, &["MASTER_PORT", AGENTS_RUN]);
    if let Some(address) = settings.variable("MASTER_ADDR") {
        let (host, _) =
            parse_host_and_port(address).map_err(|why| format!("MASTER_ADDR={address}: {why}"))?;
        hints.first_host = FirstHost::Named(host);
    }
    // torchrun's own store listens there.
    if settings.variable(AGENTS_RUN).is_none() {
        hints.first_port = port(settings, "MASTER_PORT")?;
    }
    Ok(Some(hints.local_if_all_are(settings, "LOCAL_WORLD_SIZE")))
}
