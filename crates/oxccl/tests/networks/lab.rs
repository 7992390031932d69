//! The director's side: hosts on a switch, and ranks on those hosts.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;
use std::{env, fs, thread};

use crate::{ROLE, run};

/// Far more than any answer needs: it only turns a hang into a failure.
const HANG: Duration = Duration::from_secs(120);

/// The director is the first process of its PID namespace, so its end is that of all the ranks.
pub fn direct(test: fn()) {
    sh("mount -t tmpfs none /run; ip link add name switch up type bridge mcast_snooping 0");
    test();
}

#[track_caller]
pub fn sh(script: &str) {
    run(Command::new("sh").args(["-ec", script])).unwrap_or_else(|printed| panic!("{script}: {printed}"));
}

/// A network namespace, whose `eth0` is plugged into the switch.
pub struct Host {
    number: usize,
}

/// One for each list of addresses.
pub fn hosts<const N: usize>(addresses: [&str; N]) -> [Host; N] {
    std::array::from_fn(|number| {
        sh(&format!("ip netns add host{number}"));
        let host = Host { number };
        host.sh("ip link set lo up; echo 0 > /proc/sys/net/ipv6/conf/default/accept_dad");
        host.add_interface("eth0", addresses[number]);
        sh(&format!("ip link set eth0-{number} master switch"));
        host
    })
}

impl Host {
    /// Its cable leads nowhere.
    pub fn add_interface(&self, name: &str, addresses: &str) {
        let number = self.number;
        sh(&format!("ip link add name {name}-{number} up type veth peer name {name} netns host{number}"));
        let add = addresses.split_whitespace().map(|address| format!("ip address add {address} dev {name}; "));
        self.sh(&format!("{}ip link set {name} up", add.collect::<String>()));
    }

    /// Neither side is told: packets just stop coming.
    pub fn cut_off(&self) {
        sh(&format!("ip link set eth0-{} nomaster", self.number));
    }

    pub fn reconnect(&self) {
        sh(&format!("ip link set eth0-{} master switch", self.number));
    }

    #[track_caller]
    pub fn sh(&self, script: &str) {
        sh(&format!("ip netns exec host{} sh -ec '{script}'", self.number));
    }

    /// A process that counts as being on this host. `settings` are `NAME=value` words.
    pub fn start(&self, settings: &str) -> Rank {
        self.start_under(&format!("NCCL_HOSTID=host{} {settings}", self.number))
    }

    /// `words` are those of `env`, and may end in a command.
    pub fn start_under(&self, words: &str) -> Rank {
        let mut command = Command::new("ip");
        command.args(["netns", "exec", &format!("host{}", self.number), "env", "OXCCL_DEVICE=cpu"]);
        command.args(words.split_whitespace()).arg(env::current_exe().unwrap()).env(ROLE, "rank");
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (lines, (sender, answers)) = (BufReader::new(process.stdout.take().unwrap()).lines(), mpsc::channel());
        thread::spawn(move || lines.map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Rank { process, answers, host: self.number }
    }
}

/// A process that does as it is told: see [`crate::rank`].
pub struct Rank {
    process: Child,
    answers: Receiver<String>,
    pub host: usize,
}

impl Rank {
    pub fn tell(&self, order: &str) -> &Self {
        writeln!(self.process.stdin.as_ref().unwrap(), "{order}").unwrap();
        self
    }

    #[track_caller]
    pub fn answer(&self) -> String {
        self.answers.recv_timeout(HANG).expect("a rank hung or ended")
    }

    /// Asserts that the answer has all of `parts`.
    #[track_caller]
    pub fn says(&self, parts: &[&str]) -> String {
        let answer = self.answer();
        assert!(parts.iter().all(|part| answer.contains(part)), "{answer:?} lacks one of {parts:?}");
        answer
    }

    pub fn is_waiting(&self) -> bool {
        self.answers.try_recv() == Err(mpsc::TryRecvError::Empty)
    }

    pub fn signal(&self, signal: i32) {
        // SAFETY: it is our own child.
        assert_eq!(unsafe { libc::kill(self.process.id() as i32, signal) }, 0);
    }

    /// One of its host's TCP counters.
    pub fn tcp_counter(&self, name: &str) -> u64 {
        let table = fs::read_to_string(format!("/proc/{}/net/snmp", self.process.id())).unwrap();
        let rows: Vec<_> = table.lines().filter(|line| line.starts_with("Tcp:")).collect();
        rows[0].split(' ').zip(rows[1].split(' ')).find(|column| column.0 == name).unwrap().1.parse().unwrap()
    }

    pub fn sockets(&self) -> usize {
        let files = fs::read_dir(format!("/proc/{}/fd", self.process.id())).unwrap();
        let targets = files.filter_map(|file| fs::read_link(file.ok()?.path()).ok());
        targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count()
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// Gives each rank its order, and asserts that all succeed.
#[track_caller]
pub fn all_do(ranks: &[Rank], order: impl Fn(usize) -> String) {
    ranks.iter().enumerate().for_each(|(number, rank)| _ = rank.tell(&order(number)));
    for (number, rank) in ranks.iter().enumerate() {
        assert_eq!(rank.answer(), "done", "rank {number}");
    }
}

/// With an id that the first makes.
#[track_caller]
pub fn join(ranks: &[Rank]) {
    let id = ranks[0].tell("make").answer();
    all_do(ranks, |rank| format!("join {id} {rank} {}", ranks.len()));
}

/// The order to sum `count` elements, and to compare the bits with the reference's for these ranks' hosts.
pub fn sum(ranks: &[Rank], count: usize) -> String {
    format!("sum {count} {}", ranks.iter().map(|rank| rank.host.to_string()).collect::<Vec<_>>().join(" "))
}

#[track_caller]
pub fn check_sums(ranks: &[Rank]) {
    for order in [7, 300_007].map(|count| sum(ranks, count)) {
        all_do(ranks, |_| order.clone());
    }
}

#[track_caller]
pub fn join_and_sum(ranks: &[Rank]) {
    join(ranks);
    check_sums(ranks);
}
