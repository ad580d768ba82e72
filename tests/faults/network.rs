//! The hosts of the run. All lie in a sandbox with no way out, which vanishes with the run.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, fs};

use crate::paths::Network;

const INSIDE: &str = "TFWIRE_FAULTS_SANDBOX";
const PORT: u64 = 7000;

/// Starts this program again in network and mount namespaces of its own, unless it has.
pub(crate) fn enter_sandbox() {
    if env::var_os(INSIDE).is_some() {
        // `ip netns` keeps its names there, and UCX looks for devices here.
        run("mount -t tmpfs tmpfs /run");
        run("mount -t sysfs sysfs /sys");
        return run("ip link set lo up");
    }
    let as_root = if rustix::process::geteuid().is_root() { None } else { Some("--map-root-user") };
    let mut command = Command::new("unshare");
    command
        .args(["--net", "--mount"])
        .args(as_root)
        .arg(env::current_exe().unwrap())
        .args(env::args().skip(1));
    let path = env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin";
    panic!("cannot run unshare: {}", command.env(INSIDE, "1").env("PATH", path).exec());
}

pub(crate) struct Host {
    pub(crate) address: String,
    /// The data port, in every life.
    pub(crate) port: u64,
    namespace: Option<String>,
    pub(crate) cables: Vec<Cable>,
}

impl Host {
    pub(crate) fn new(network: Network, cluster: u64, index: usize) -> Self {
        if network.cables() == 0 {
            let port = PORT + 10 * cluster + index as u64;
            return Self { address: "127.0.0.1".into(), port, namespace: None, cables: Vec::new() };
        }
        let namespace = format!("host{cluster}-{index}");
        let address = |cable: usize| format!("10.{}.{cluster}.{}", 7 + cable, index + 1);
        run(&format!("ip netns add {namespace}"));
        run(&format!("ip -n {namespace} link set lo up"));
        let lay = |number| {
            let (name, bridge) = (format!("{namespace}-{number}"), format!("bridge{cluster}-{number}"));
            if index == 0 {
                run(&format!("ip link add name {bridge} up type bridge"));
            }
            let far_end = format!("peer name eth{number} netns {namespace}");
            run(&format!("ip link add name {name} up master {bridge} type veth {far_end}"));
            run(&format!("ip -n {namespace} address add {}/24 dev eth{number}", address(number)));
            run(&format!("ip -n {namespace} link set eth{number} up"));
            Cable { name, bridge }
        };
        let cables = (0..network.cables()).map(lay).collect();
        Self { address: address(0), port: PORT, namespace: Some(namespace), cables }
    }

    /// This program, to be run there.
    pub(crate) fn command(&self) -> Command {
        let program = env::current_exe().unwrap();
        let Some(name) = &self.namespace else { return Command::new(program) };
        let mut command = Command::new("ip");
        command.args(["netns", "exec", name]).arg(program);
        command
    }

    pub(crate) fn plug(&self, is_in: bool) {
        self.cables.iter().for_each(|cable| cable.plug(is_in));
    }
}

/// From a host to a bridge.
pub(crate) struct Cable {
    name: String,
    bridge: String,
}

impl Cable {
    /// Unplugged, its packets vanish, and nobody is told.
    pub(crate) fn plug(&self, is_in: bool) {
        let master = if is_in { format!("master {}", self.bridge) } else { "nomaster".into() };
        run(&format!("ip link set {} {master}", self.name));
    }

    pub(crate) fn bytes_delivered(&self) -> u64 {
        let counter = format!("/sys/class/net/{}/statistics/tx_bytes", self.name);
        fs::read_to_string(counter).unwrap().trim().parse().unwrap()
    }
}

fn run(line: &str) {
    let words: Vec<_> = line.split(' ').collect();
    assert!(Command::new(words[0]).args(&words[1..]).status().is_ok_and(|it| it.success()), "{line} failed");
}
