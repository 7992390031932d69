//! A rank's process. It does the job as a careful program would, and tells the director how that went.

mod arena;
mod case;
mod faults;
mod hardships;
mod striker;
mod work;

use std::sync::Arc;
use std::sync::mpsc;
use std::time::Duration;
use std::{io, process, thread};

use anyhow::Result;
use fastrand::Rng;
use oxccl::gpu::Stream;
use oxccl::{Config, Device, UniqueId};

use self::arena::Arena;
pub use self::case::pick;
pub use self::faults::Disagreement;
use self::hardships::{Forker, Limit};
use self::striker::Striker;
use self::work::{Done, Halt, Work};
use crate::census::{self, Census};
use crate::event::{Event, Failure, Outcome, now};
use crate::trial::{Fault, Flaw, Moment, Trial};

/// The director's orders, besides an id.
pub const CONFIRMED: &str = "confirmed";
pub const LEAVE: &str = "leave";

type Orders = Box<dyn Iterator<Item = String>>;

const NOBODY: u32 = 65534;
/// How often a soak takes a census.
const CENSUSES: u64 = 200;

pub fn run(trial: &Trial, rank: usize) -> Result<()> {
    // A panic on any thread, oxccl's too, must not go unnoticed.
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |info| {
        print(info);
        process::abort()
    }));
    if let Fault::Limit { resource: crate::trial::Resource::Threads, .. } = trial.fault {
        // Threads are counted by user, so each rank is one of its own.
        hardships::become_user((1 << 20) + (trial.seed as u32 >> 12 << 4) + rank as u32);
    } else if trial.unprivileged {
        hardships::become_user(NOBODY);
    }

    let device = Device::for_local_rank(rank)?;
    let stream = if let Device::Gpu(gpu) = device { Some(Stream::new(gpu)?) } else { None };
    let (stream, striker) = (stream.as_ref(), Striker::start(trial, rank));
    let (mut orders, forker) = (listen(striker.clone()), trial.forks.then(|| Forker::start(trial.seed ^ rank as u64)));
    let (config, arenas) = (Config::new().device(device), [Arena::new(stream)?, Arena::new(stream)?]);
    let mut work = Work { trial, rank, config, striker: &striker, stream, arenas, teams: Vec::new() };
    if trial.is_soak() {
        work.arenas.iter_mut().for_each(Arena::touch);
    }
    if stream.is_some() {
        // The driver keeps what it opens for a first use, and kernels may have to be compiled.
        let rehearsal = join(&mut work, &mut orders).and_then(|()| work.barrier());
        let rehearsal =
            rehearsal.and_then(|()| if trial.is_soak() { work.join_afresh(&mut Rng::with_seed(0)) } else { Ok(()) });
        anyhow::ensure!(rehearsal.is_ok(), "the rehearsal failed: {:?}", outcome(&work, rehearsal));
        work.leave();
    }
    work.config = work.config.abort_flag(striker.abort_flag.clone());
    if trial.needs_timeout() {
        work.config = work.config.timeout(Duration::from_secs(trial.timeout));
    }

    let before = census::holdings();
    let limit = match trial.fault {
        Fault::Limit { resource, spare, on_all } if on_all || rank == trial.victim => {
            Some(Limit::impose(resource, spare))
        }
        _ => None,
    };
    forker.iter().for_each(|forker| forker.switch(true));
    let done = job(&mut work, &mut orders);
    drop(limit);
    let outcome = outcome(&work, done);
    let is_aside = matches!(outcome, Outcome::Failed(Failure { is_aside: true, .. }));
    let is_last_words = rank == trial.victim && trial.moment == Moment::Teardown;
    let recovers = trial.recovers && matches!(outcome, Outcome::Failed(_)) && trial.survivors(rank).contains(&rank);
    Event::Outcome(outcome).tell();
    if trial.lingers && !is_aside && !is_last_words {
        orders.find(|order| order == LEAVE);
    }
    if recovers {
        recover(&mut work);
    }

    striker.reach(Moment::Teardown);
    let start = now();
    work.leave();
    let took = now() - start;
    striker.await_fault();
    forker.iter().for_each(|forker| forker.switch(false));
    trial.flaw.into_iter().filter(|&flaw| trial.has_flaw(rank, flaw)).for_each(hardships::commit);
    Event::Left(took, leftovers(&before, trial)).tell();
    // Whatever it has left must not be hidden from the others by its exit.
    orders.for_each(drop);
    Ok(())
}

fn job(work: &mut Work, orders: &mut Orders) -> Done {
    let (trial, striker) = (work.trial, work.striker);
    let id = await_id(work, orders)?;
    thread::sleep(Duration::from_micros(Rng::with_seed(trial.seed ^ work.rank as u64).u64(..=trial.stagger_us)));
    striker.reach(Moment::SetUp);
    work.join(&id, (0..trial.size()).collect())?;
    for step in 0..trial.steps {
        // The rest are left for the others to meet the fault in.
        if step == trial.steps * 3 / 4 {
            striker.await_fault();
        }
        striker.reach(Moment::Step(step));
        let is_due = trial.moment == Moment::Step(step);
        if is_due && work.rank == trial.victim && matches!(trial.fault, Fault::Mismatch(_) | Fault::Deadlock(_)) {
            striker.announce();
        }
        match trial.fault {
            Fault::Mismatch(field) if is_due => work.disagree(field)?,
            Fault::Deadlock(cycle) if is_due => work.deadlock(cycle)?,
            _ => work.step(step)?,
        }
        if trial.is_soak() && (step + 1) % (trial.steps / CENSUSES) == 0 {
            if trial.has_flaw(work.rank, Flaw::Memory) {
                hardships::commit(Flaw::Memory);
            }
            Event::Progress(Census::take(step + 1)).tell();
        }
    }
    work.barrier()
}

fn recover(work: &mut Work) {
    work.striker.relent();
    let (is_doomed, delay) = (work.trial.second_victim == Some(work.rank), 8 * work.trial.delay_us);
    if is_doomed {
        spawn_for_good(move || (thread::sleep(Duration::from_micros(delay)), striker::die()).0);
    }
    let await_death = || thread::sleep(if is_doomed { Duration::MAX } else { Duration::ZERO });
    Event::Recovered(work.recover(await_death)).tell();
    await_death();
}

fn join(work: &mut Work, orders: &mut Orders) -> Done {
    let id = await_id(work, orders)?;
    work.join(&id, (0..work.trial.size()).collect())
}

fn await_id(work: &Work, orders: &mut Orders) -> Result<UniqueId, Halt> {
    let made = (work.rank == work.trial.maker).then(UniqueId::new).transpose()?;
    Event::Ready(made.map(|id| id.to_string())).tell();
    // There is none if the maker has failed.
    Ok(orders.next().unwrap_or_else(|| process::exit(0)).parse()?)
}

fn outcome(work: &Work, done: Done) -> Outcome {
    let (trial, rank) = (work.trial, work.rank);
    match done {
        Err(Halt::Wrong(what)) => Outcome::Wrong(what),
        Err(Halt::Error(error, at)) if !trial.has_flaw(rank, Flaw::NoError) => {
            let (mut message, (moment, since)) = (error.to_string(), work.striker.moment());
            if trial.has_flaw(rank, Flaw::WrongName) {
                message = message.replace(&format!("rank {}", trial.victim), &format!("rank {}", trial.victim + 10));
            }
            Outcome::Failed(Failure {
                at,
                moment,
                since,
                kind: format!("{:?}", error.kind()),
                message,
                members: work.teams.last().map_or_else(|| (0..trial.size()).collect(), |team| team.members.clone()),
                is_aside: work.teams.len() > 1 || work.teams.iter().any(|team| team.comm.check().is_ok()),
            })
        }
        _ => Outcome::Finished,
    }
}

/// A thread is still listed for a moment after it has been joined, and a driver may finish its work later.
fn leftovers(before: &[String], trial: &Trial) -> Vec<String> {
    let deadline = now() + (trial.hang as f64 / 4.0).min(3.0);
    loop {
        let mut surplus = census::surplus(before);
        // The simulated GPU keeps a pool.
        surplus.retain(|held| !(trial.platform.is_simulated() && held.starts_with("thread cuda")));
        if surplus.is_empty() || now() > deadline {
            return surplus;
        }
        thread::sleep(Duration::from_millis(50));
    }
}

/// Only a victim reads on a thread of its own. Such a thread could end a deadlock, which could then not be proven.
fn listen(striker: Arc<Striker>) -> Orders {
    let lines = || io::stdin().lines().map_while(Result::ok);
    if !striker.is_armed() {
        return Box::new(lines().filter(|order| order != CONFIRMED));
    }
    let (sender, orders) = mpsc::channel();
    spawn_for_good(move || {
        for order in lines() {
            if order == CONFIRMED { striker.confirmed.call_once(|| {}) } else { drop(sender.send(order)) }
        }
    });
    Box::new(orders.into_iter())
}

/// The thread has begun by the time that this returns, and never ends, so a census always finds it.
fn spawn_for_good(work: impl FnOnce() + Send + 'static) {
    let (report, begun) = mpsc::channel();
    thread::spawn(move || {
        // The C library gives a thread its heap when it first allocates.
        let _ = report.send(Box::new(0u8));
        work();
        loop {
            thread::park();
        }
    });
    let _ = begun.recv();
}
