//! The hosts of the run. All lie in a sandbox with no way out, which vanishes with the run.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::Command;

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
    /// Its namespace, which is also its cable's name, and the bridge that this is plugged into.
    apart: Option<(String, String)>,
}

impl Host {
    pub(crate) fn on_loopback(cluster: u64, index: usize) -> Self {
        Self { address: "127.0.0.1".into(), port: PORT + 10 * cluster + index as u64, apart: None }
    }

    pub(crate) fn apart(cluster: u64, index: usize) -> Self {
        let (name, bridge) = (format!("host{cluster}-{index}"), format!("bridge{cluster}"));
        let address = format!("10.7.{cluster}.{}", index + 1);
        if index == 0 {
            run(&format!("ip link add name {bridge} up type bridge"));
        }
        run(&format!("ip netns add {name}"));
        run(&format!("ip link add name {name} up master {bridge} type veth peer name eth0 netns {name}"));
        for step in [&format!("address add {address}/24 dev eth0"), "link set eth0 up", "link set lo up"] {
            run(&format!("ip -n {name} {step}"));
        }
        Self { address, port: PORT, apart: Some((name, bridge)) }
    }

    /// This program, to be run there.
    pub(crate) fn command(&self) -> Command {
        let program = env::current_exe().unwrap();
        let Some((name, _)) = &self.apart else { return Command::new(program) };
        let mut command = Command::new("ip");
        command.args(["netns", "exec", name]).arg(program);
        command
    }

    /// Unplugged, its packets vanish, and nobody is told.
    pub(crate) fn plug(&self, is_in: bool) {
        let (name, bridge) = self.apart.as_ref().expect("the loopback device has no cable");
        run(&format!(
            "ip link set {name} {}",
            if is_in { format!("master {bridge}") } else { "nomaster".into() }
        ));
    }
}

fn run(line: &str) {
    let words: Vec<_> = line.split(' ').collect();
    assert!(Command::new(words[0]).args(&words[1..]).status().is_ok_and(|it| it.success()), "{line} failed");
}
