//! The process that runs one trial: it starts the ranks, does its part of the fault, and writes down what happens.

use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context, Result};
use fastrand::Rng;
use rustix::process::{self as system, Pid, Signal, WaitId, WaitIdOptions, WaitOptions};
use serde::{Deserialize, Serialize};

use crate::census::{Census, entries};
use crate::event::{Event, Outcome, Strike, now};
use crate::lab::Lab;
use crate::rank::{CONFIRMED, LEAVE};
use crate::trial::{Fault, Platform, SILENCE, Trial};

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Record {
    pub ranks: Vec<Story>,
    pub strike: Option<Strike>,
    /// The rank at the other end of the connection that was reset.
    pub other_end: Option<usize>,
    pub abort_took: Option<f64>,
    pub has_hung: bool,
    /// Processes and files.
    pub leftovers: Vec<String>,
    /// All that the ranks printed.
    pub log: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Story {
    pub outcome: Option<Outcome>,
    pub recovery: Option<Result<Vec<usize>, String>>,
    pub censuses: Vec<Census>,
    pub leaving_took: Option<f64>,
    pub leftovers: Vec<String>,
    /// How its process ended, if not well.
    pub death: Option<String>,
    has_ended: bool,
}

enum News {
    Event(Event),
    Line(String),
    End,
}

struct Director<'a> {
    trial: &'a Trial,
    lab: Option<Lab>,
    ranks: Vec<Child>,
    record: Record,
    /// The ranks that wait for an id, and the id.
    ready: (usize, Option<String>),
    is_stopped: bool,
}

pub fn direct(trial: &Trial, is_isolated: bool) -> Result<Record> {
    system::set_child_subreaper(Some(system::getpid()))?;
    let lab = is_isolated.then(|| Lab::build(trial)).transpose()?;
    // The ranks' home, which is open to those that are not root.
    let folder = tempfile::tempdir()?;
    fs::set_permissions(&folder, std::os::unix::fs::PermissionsExt::from_mode(0o1777))?;
    let (sender, news) = mpsc::channel();
    let start = |rank| start(trial, rank, lab.as_ref(), folder.path(), &sender);
    let ranks = (0..trial.size()).map(start).collect::<Result<_>>()?;
    let record = Record { ranks: vec![Story::default(); trial.size()], ..Record::default() };
    let mut director = Director { trial, lab, ranks, record, ready: (0, None), is_stopped: false };
    let followed = director.follow(&news);
    let mut record = director.finish(&news);

    let watched = [folder.path(), Path::new("/dev/shm"), Path::new("/run")];
    let files = watched[..if is_isolated { 3 } else { 1 }].iter().flat_map(entries).map(|it| it.display().to_string());
    // The simulated GPU loads its kernels through files.
    let is_ours = |path: &String| ["/run/netns", "/run/mount"].contains(&&**path) || path.contains("/oxccl-sim-");
    record.leftovers.extend(files.filter(|path| !is_ours(path)).map(|path| format!("file {path}")));
    followed.map(|()| record)
}

fn start(trial: &Trial, rank: usize, lab: Option<&Lab>, folder: &Path, news: &Sender<(usize, News)>) -> Result<Child> {
    let (program, platform) = (env::current_exe()?, trial.platform);
    let mut command = lab.map_or_else(|| Command::new(&program), |lab| lab.command(trial.hosts[rank], &program));
    command.args(["rank", &trial.to_json(), &rank.to_string()]).current_dir(folder);
    command.envs(["HOME", "TMPDIR", "XDG_RUNTIME_DIR", "XDG_CACHE_HOME"].map(|name| (name, folder)));
    command.env("OXCCL_DEVICE", if platform.has_gpu() { "cuda" } else { "cpu" }).env("CUDA_CACHE_DISABLE", "1");
    command.env("OXCCL_CACHE_DIR", env::var_os("OXCCL_CACHE_DIR").map_or_else(|| kernels(&program), PathBuf::from));
    if platform.has_hosts() {
        command.env("NCCL_HOSTID", format!("host-{}", trial.hosts[rank]));
    }
    command.env("NCCL_SOCKET_IFNAME", if platform == Platform::Switch { "=eth0" } else { "=lo" });
    command.env("NCCL_NET", if platform == Platform::Roce { "IB" } else { "Socket" });
    if platform == Platform::Roce {
        command.env("NCCL_IB_HCA", "=rxe0,rxe1");
    }
    if platform == Platform::Switch {
        command.env("OXCCL_SILENCE_TIMEOUT", SILENCE.to_string()).env("NCCL_SOCKET_FAMILY", "AF_INET");
    }
    if platform.is_simulated() {
        command.envs(["OXCCL_CUDA_LIBRARY", "OXCCL_NVRTC_LIBRARY"].map(|name| (name, oxccl_sim::library())));
        command.env("OXCCL_SIM_GPUS", if trial.seed.is_multiple_of(2) { "1" } else { "8" });
    }
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    relay(rank, child.stdout.take().expect("it is piped"), news.clone(), Some(News::End));
    relay(rank, child.stderr.take().expect("it is piped"), news.clone(), None);
    Ok(child)
}

/// Where Cargo's tests keep theirs.
fn kernels(program: &Path) -> PathBuf {
    program.ancestors().nth(2).unwrap_or(program).join("tmp/kernels")
}

fn relay(rank: usize, output: impl Read + Send + 'static, sender: Sender<(usize, News)>, last: Option<News>) {
    let parse = |line: String| serde_json::from_str(&line).map_or(News::Line(line), News::Event);
    let news = BufReader::new(output).lines().map_while(Result::ok).map(parse).chain(last);
    thread::spawn(move || news.into_iter().try_for_each(|news| sender.send((rank, news))));
}

impl Director<'_> {
    /// Until all ranks have left or ended.
    fn follow(&mut self, news: &Receiver<(usize, News)>) -> Result<()> {
        let (victim, mut may_leave) = (self.trial.victim, false);
        loop {
            let is_done = |story: &Story| story.leaving_took.is_some() || story.has_ended;
            let others = || self.record.ranks.iter().enumerate().filter(|it| !self.is_stopped || it.0 != victim);
            let all_have_left = others().all(|(_, story)| is_done(story));
            let all_have_outcomes = others().all(|(_, story)| story.outcome.is_some() || story.has_ended);
            let has_no_id = self.ready.0 > 0 && self.record.ranks[self.trial.maker].outcome.is_some();
            if all_have_outcomes && !std::mem::replace(&mut may_leave, true) {
                self.tell_all(LEAVE);
            }
            if has_no_id || all_have_left && !self.is_stopped {
                return Ok(());
            }
            if all_have_left {
                self.resume()?;
            }
            match news.recv_timeout(Duration::from_secs(self.trial.hang)) {
                Ok((rank, news)) => self.hear(rank, news)?,
                Err(_) => {
                    self.record.has_hung = true;
                    return Ok(());
                }
            }
        }
    }

    fn hear(&mut self, rank: usize, news: News) -> Result<()> {
        let story = &mut self.record.ranks[rank];
        match news {
            News::Line(line) => self.record.log.push(format!("rank {rank}: {line}")),
            News::End => story.has_ended = true,
            News::Event(Event::Progress(census)) => story.censuses.push(census),
            News::Event(Event::Recovered(recovery)) => story.recovery = Some(recovery),
            News::Event(Event::Aborted(took)) => self.record.abort_took = Some(took),
            News::Event(Event::Outcome(_)) if matches!(story.outcome, Some(Outcome::Wrong(_))) => {}
            News::Event(Event::Outcome(outcome)) => story.outcome = Some(outcome),
            News::Event(Event::Left(took, leftovers)) => {
                (story.leaving_took, story.leftovers) = (Some(took), leftovers)
            }
            News::Event(Event::Ready(id)) => {
                self.ready = (self.ready.0 + 1, self.ready.1.take().or(id));
                if self.ready.0 == self.trial.size() {
                    let id = std::mem::take(&mut self.ready).1.context("no rank has made an id")?;
                    self.tell_all(&id);
                }
            }
            News::Event(Event::Struck(strike)) => self.strike(strike)?,
        }
        Ok(())
    }

    fn strike(&mut self, mut strike: Strike) -> Result<()> {
        let Trial { victim, ref hosts, fault, seed, .. } = *self.trial;
        let lab = || self.lab.as_ref().context("this fault needs namespaces");
        match fault {
            Fault::Cut => lab()?.cut(hosts[victim])?,
            Fault::Sever(other) => lab()?.sever([hosts[victim], hosts[other]])?,
            Fault::Reset => {
                let peer = lab()?.reset(self.ranks[victim].id(), &mut Rng::with_seed(seed))?;
                self.record.other_end = self.ranks.iter().position(|rank| Some(rank.id()) == peer);
            }
            Fault::Stop | Fault::Pause(_) => {
                let options = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
                system::waitid(WaitId::Pid(Pid::from_child(&self.ranks[victim])), options)?;
                self.is_stopped = true;
            }
            _ => {}
        }
        if let Fault::Pause(milliseconds) = fault {
            thread::sleep(Duration::from_millis(milliseconds));
            self.resume()?;
        }
        // A reset acts at once, at some time since the victim spoke.
        if matches!(fault, Fault::Cut | Fault::Sever(_)) {
            strike.at = now();
        }
        self.record.strike = Some(strike);
        self.tell_all(CONFIRMED);
        Ok(())
    }

    fn resume(&mut self) -> Result<()> {
        self.is_stopped = false;
        Ok(system::kill_process(Pid::from_child(&self.ranks[self.trial.victim]), Signal::CONT)?)
    }

    fn tell_all(&mut self, order: &str) {
        // Some may have ended.
        self.ranks
            .iter_mut()
            .flat_map(|rank| &mut rank.stdin)
            .for_each(|input| _ = input.write_all(format!("{order}\n").as_bytes()));
    }

    /// Sees every process end, or ends it.
    fn finish(mut self, news: &Receiver<(usize, News)>) -> Record {
        let deadline = now() + if self.record.has_hung { 0.0 } else { self.trial.hang as f64 };
        self.ranks.iter_mut().for_each(|rank| rank.stdin = None);
        for (rank, story) in self.ranks.iter_mut().zip(&mut self.record.ranks) {
            if !within(deadline, || rank.try_wait().is_ok_and(|status| status.is_some())) {
                self.record.has_hung = true;
                let _ = rank.kill();
            }
            story.death = rank.wait().ok().filter(|status| !status.success()).map(|status| status.to_string());
        }
        // Their orphans are now this process's children.
        let reap =
            || std::iter::repeat_with(|| system::wait(WaitOptions::NOHANG)).find(|it| !matches!(it, Ok(Some(_))));
        if !within(deadline.max(now() + 1.0), || matches!(reap(), Some(Err(_)))) {
            let children = fs::read_to_string("/proc/thread-self/children").unwrap_or_default();
            for child in children.split_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)) {
                let _ = system::kill_process(child, Signal::KILL);
            }
            self.record.leftovers.push(format!("process {}", children.trim()));
        }
        for (rank, news) in news.try_iter().filter(|(_, news)| matches!(news, News::Line(_))) {
            let _ = self.hear(rank, news);
        }
        self.record
    }
}

fn within(deadline: f64, mut holds: impl FnMut() -> bool) -> bool {
    while !holds() {
        if now() > deadline {
            return false;
        }
        thread::sleep(Duration::from_millis(3));
    }
    true
}
