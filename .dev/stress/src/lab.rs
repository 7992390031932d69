//! A trial's own machine: namespaces that no packet leaves and nothing outlives, and hosts on a switch within them.

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::{env, path::Path};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;

use crate::trial::{Platform, Trial};

/// Why trials cannot have namespaces here, if they cannot.
pub fn obstacle() -> Option<&'static str> {
    static OBSTACLE: OnceLock<Option<String>> = OnceLock::new();
    let attempt = || run(unshare().args(["ip", "link", "add", "type", "veth"]), "").err();
    OBSTACLE
        .get_or_init(|| attempt().map(|cause| format!("it needs iproute2, and root or user namespaces: {cause:#}")))
        .as_deref()
}

/// A command that runs the rest of its arguments in new namespaces.
pub fn unshare() -> Command {
    let mut command = tool("unshare");
    if !rustix::process::geteuid().is_root() {
        command.arg("--map-root-user");
    }
    command.args(["--net", "--mount", "--pid", "--kill-child", "--mount-proc"]);
    command
}

/// Only a director that has namespaces of its own gets one.
pub struct Lab {
    has_switch: bool,
}

impl Lab {
    pub fn build(trial: &Trial) -> Result<Self> {
        for folder in ["/dev/shm", "/run"] {
            run(tool("mount").args(["-t", "tmpfs", "-o", "size=1m", "none", folder]), "")?;
        }
        let lab = Self { has_switch: trial.platform == Platform::Switch };
        if !lab.has_switch {
            return lab.ip(0, "link set lo up").map(|()| lab);
        }
        let hosts = 0..=trial.hosts.iter().copied().max().unwrap_or(0);
        let plug = |host| {
            format!(
                "netns add host{host}\nlink add port{host} up master switch type veth peer name eth0 netns host{host}\n"
            )
        };
        let script = format!("link add name switch up type bridge\n{}", hosts.clone().map(plug).collect::<String>());
        run(tool("ip").args(["-batch", "-"]), &script)?;
        for host in hosts {
            lab.ip(host, &format!("link set lo up\naddress add {}/24 dev eth0\nlink set eth0 up", address(host)))?;
        }
        Ok(lab)
    }

    /// Runs `program` on `host`.
    pub fn command(&self, host: usize, program: &Path) -> Command {
        if !self.has_switch {
            return tool(program);
        }
        let mut command = tool("nsenter");
        command.arg(format!("--net=/run/netns/host{host}")).arg(program);
        command
    }

    /// Neither side is told: packets just stop coming.
    pub fn cut(&self, host: usize) -> Result<()> {
        run(tool("ip").args(["link", "set", &format!("port{host}"), "nomaster"]), "").map(drop)
    }

    /// Each sends the other's packets to a card that is not there.
    pub fn sever(&self, hosts: [usize; 2]) -> Result<()> {
        let mislead = |host, other| {
            self.ip(host, &format!("neighbour replace {} lladdr 02:00:00:00:00:01 dev eth0", address(other)))
        };
        mislead(hosts[0], hosts[1]).and_then(|()| mislead(hosts[1], hosts[0]))
    }

    /// Resets one TCP connection between `pid` and another process, if it has one, and returns that process.
    pub fn reset(&self, pid: u32, random: &mut Rng) -> Result<Option<u32>> {
        let listing = run(tool("ss").args(["-tnpH", "state", "established"]), "")?;
        let port = |address: &str| address.rsplit(':').next()?.parse::<u16>().ok();
        let end = |line: &str| {
            let words: Vec<_> = line.split_whitespace().collect();
            let owner = words.get(4)?.split("pid=").nth(1)?.split(',').next()?.parse::<u32>().ok()?;
            Some((owner, port(words[2])?, port(words[3])?))
        };
        let ends: Vec<_> = listing.lines().filter_map(end).collect();
        let with_peer = |&(_, ours, theirs): &(u32, u16, u16)| {
            ends.iter().find(|end| (end.1, end.2) == (theirs, ours)).map(|end| (end.0, ours, theirs))
        };
        let connections: Vec<_> = ends.iter().filter(|end| end.0 == pid).filter_map(with_peer).collect();
        let Some((peer, ours, theirs)) = random.choice(connections) else { return Ok(None) };
        run(tool("ss").args(["-KtnH", &format!("sport = {ours} and dport = {theirs}")]), "").map(|_| Some(peer))
    }

    fn ip(&self, host: usize, script: &str) -> Result<()> {
        run(self.command(host, Path::new("ip")).args(["-batch", "-"]), &format!("{script}\n")).map(drop)
    }
}

fn address(host: usize) -> String {
    format!("10.0.0.{}", host + 1)
}

fn tool(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(program.as_ref());
    command.env("PATH", env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin");
    command
}

/// Returns its output.
fn run(command: &mut Command, input: &str) -> Result<String> {
    let started = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = started.with_context(|| format!("cannot run {}", command.get_program().display()))?;
    child.stdin.take().expect("it is piped").write_all(input.as_bytes())?;
    let output = child.wait_with_output()?;
    ensure!(
        output.status.success(),
        "{}: {}",
        command.get_program().display(),
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
