//! The victim's thread that brings the fault about, wherever the rank has got to by then.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Once, Weak};
use std::thread;
use std::time::Duration;

use oxccl::Communicator;
use rustix::process::{Signal, getpid, kill_process};

use crate::event::{Event, Strike, now};
use crate::trial::{Fault, Moment, Trial};

type Blow = fn(&Communicator);

pub struct Striker {
    /// Where the rank is, and since when.
    moment: Mutex<(Moment, f64)>,
    /// Its moment, if this rank is the victim.
    trigger: Option<Moment>,
    triggered: Once,
    /// The director has seen the fault, and done its own part.
    pub confirmed: Once,
    pub abort_flag: Arc<AtomicBool>,
    /// The rank's communicators, and what has been done to all of them.
    comms: Mutex<(Vec<Weak<Communicator>>, Option<Blow>)>,
}

impl Striker {
    pub fn start(trial: &Trial, rank: usize) -> Arc<Self> {
        let strikes = rank == trial.victim
            && !matches!(trial.fault, Fault::None | Fault::Mismatch(_) | Fault::Deadlock(_) | Fault::Limit { .. });
        let striker = Arc::new(Self {
            moment: Mutex::new((Moment::SetUp, now())),
            trigger: strikes.then_some(trial.moment),
            triggered: Once::new(),
            confirmed: Once::new(),
            abort_flag: Arc::default(),
            comms: Mutex::default(),
        });
        let (own, fault, delay) = (striker.clone(), trial.fault, Duration::from_micros(trial.delay_us));
        super::spawn_for_good(move || {
            own.triggered.wait();
            thread::sleep(delay);
            own.strike(fault);
        });
        striker
    }

    pub fn is_armed(&self) -> bool {
        self.trigger.is_some()
    }

    /// Notes where the rank is.
    pub fn reach(&self, moment: Moment) {
        *self.moment.lock().unwrap() = (moment, now());
        if self.trigger == Some(moment) {
            self.triggered.call_once(|| {});
        }
    }

    pub fn moment(&self) -> (Moment, f64) {
        *self.moment.lock().unwrap()
    }

    /// Waits for the fault, if it has been triggered.
    pub fn await_fault(&self) {
        if self.triggered.is_completed() {
            self.confirmed.wait();
            // The director may have heard of it before it was done.
            drop(self.comms.lock());
        }
    }

    /// Makes `comm` a target of an abort or a revoke, even one that has been.
    pub fn expose(&self, comm: &Arc<Communicator>) {
        let (comms, blow) = &mut *self.comms.lock().unwrap();
        comms.retain(|comm| comm.strong_count() > 0);
        comms.push(Arc::downgrade(comm));
        blow.inspect(|blow| blow(comm));
    }

    /// Communicators that are made from now on are left alone.
    pub fn relent(&self) {
        self.await_fault();
        self.comms.lock().unwrap().1 = None;
    }

    pub fn announce(&self) {
        Event::Struck(Strike { at: now(), moment: self.moment().0 }).tell();
    }

    fn strike(&self, fault: Fault) {
        // Held from before the director can confirm.
        let (comms, blow) = &mut *self.comms.lock().unwrap();
        self.announce();
        match fault {
            Fault::Kill => die(),
            Fault::Pause(_) | Fault::Stop => kill_process(getpid(), Signal::STOP).expect("a process can stop itself"),
            Fault::Abort | Fault::Revoke => {
                let (start, comms) = (now(), Vec::from_iter(comms.iter().filter_map(Weak::upgrade)));
                let blow = blow.insert(if fault == Fault::Abort { Communicator::abort } else { Communicator::revoke });
                self.abort_flag.store(fault == Fault::Abort, Ordering::Relaxed);
                comms.iter().for_each(|comm| blow(comm));
                Event::Aborted(now() - start).tell();
            }
            _ => {}
        }
    }
}

pub fn die() {
    kill_process(getpid(), Signal::KILL).expect("a process can kill itself");
}
