//! What a rank's process may have to put up with: no privileges, low limits, forks, and flaws of its own.

use std::fs::{self, File};
use std::process::{self, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{mem, ptr, thread};

use fastrand::Rng;
use oxccl::HostBuffer;
use rustix::process::{self as system, DumpableBehavior, Rlimit, getrlimit, setrlimit};

use crate::census;
use crate::event::{Event, Outcome};
use crate::trial::{Flaw, Resource};

/// Does nothing unless the process is the machine's own root.
pub fn become_user(user: u32) {
    // SAFETY: the list of groups is empty, and the rest take no pointers.
    let has_changed =
        unsafe { libc::setgroups(0, ptr::null()) == 0 && libc::setgid(user) == 0 && libc::setuid(user) == 0 };
    if has_changed {
        // Or it could not list its own descriptors.
        system::set_dumpable_behavior(DumpableBehavior::Dumpable).expect("a process can be dumpable");
    }
}

/// Holds until it is dropped.
pub struct Limit(system::Resource, Rlimit);

impl Limit {
    pub fn impose(resource: Resource, spare: u64) -> Self {
        let (resource, used) = match resource {
            Resource::Descriptors => (system::Resource::Nofile, census::descriptors().len() as u64),
            Resource::AddressSpace => (system::Resource::As, census::status("VmSize:") * 1024),
            Resource::Threads => (system::Resource::Nproc, census::status("Threads:")),
            Resource::FileSize => (system::Resource::Fsize, 0),
        };
        let before = getrlimit(resource);
        setrlimit(resource, Rlimit { current: Some(used + spare), ..before }).expect("a limit can be lowered");
        Self(resource, before)
    }
}

impl Drop for Limit {
    fn drop(&mut self) {
        setrlimit(self.0, self.1).expect("a limit can be raised again");
    }
}

/// A thread that keeps forking while it is switched on.
#[derive(Clone, Default)]
pub struct Forker(Arc<(AtomicBool, Mutex<()>)>);

impl Forker {
    /// The first children last as long as the trial, with whatever they have inherited.
    const LINGERERS: usize = 4;

    pub fn start(seed: u64) -> Self {
        let (forker, mut random) = (Self::default(), Rng::with_seed(seed));
        let shared = forker.0.clone();
        super::spawn_for_good(move || {
            let mut forks = 0;
            loop {
                thread::sleep(Duration::from_micros(random.u64(..500 << forks.min(8))));
                let _turn = shared.1.lock();
                if shared.0.load(Ordering::Relaxed) {
                    let done = if forks < Self::LINGERERS || random.bool() { fork(forks) } else { fork_and_exec() };
                    done.unwrap_or_else(|what| Event::Outcome(Outcome::Wrong(what)).tell());
                    forks += 1;
                }
            }
        });
        forker
    }

    /// No fork is under way once it has been switched off.
    pub fn switch(&self, is_on: bool) {
        self.0.0.store(is_on, Ordering::Relaxed);
        drop(self.0.1.lock());
    }
}

fn fork(number: usize) -> Result<(), String> {
    // SAFETY: a lingerer makes only system calls. The others use oxccl, whose promise that is, and `malloc`, which the
    // C library keeps usable.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            (1..3).for_each(|output| _ = libc::close(output));
            if number < Forker::LINGERERS {
                // Until the director closes the rank's input.
                libc::poll(&mut libc::pollfd { fd: 0, events: 0, revents: 0 }, 1, -1);
                libc::_exit(0);
            }
            libc::_exit(if start_afresh().is_ok_and(|sum| sum == [3]) { 0 } else { 1 });
        }
        let mut status = 0;
        if child < 0 || number >= Forker::LINGERERS && (libc::waitpid(child, &mut status, 0) < 0 || status != 0) {
            return Err(format!("a forked child could not use a communicator of its own: status {status}"));
        }
    }
    Ok(())
}

/// What a forked child does: it makes two ranks of its own, and has them add.
fn start_afresh() -> oxccl::Result<[u8; 1]> {
    let ranks = oxccl::Communicator::local(2, &oxccl::Config::new().device(oxccl::Device::Cpu))?;
    let (group, mut values) = (oxccl::Group::new(), [[1], [2]]);
    for (comm, value) in ranks.iter().zip(&mut values) {
        group.with(comm).all_reduce_in_place(value, oxccl::ReduceOp::Sum)?;
    }
    group.run().map(|()| values[0])
}

/// The new program must not have inherited a descriptor.
fn fork_and_exec() -> Result<(), String> {
    let output = Command::new("ls").args(["-l", "/proc/self/fd"]).stdin(Stdio::null()).output();
    let listing = String::from_utf8_lossy(&output.map_err(|cause| cause.to_string())?.stdout).into_owned();
    let is_inherited = |line: &&str| ["socket:", "memfd:", "anon_inode:"].iter().any(|kind| line.contains(kind));
    listing.lines().find(is_inherited).map_or(Ok(()), |line| Err(format!("a new program inherited {line}")))
}

/// The flaws that need nothing of the job.
#[expect(clippy::zombie_processes, reason = "that is the flaw")]
pub fn commit(flaw: Flaw) {
    match flaw {
        Flaw::Hang => thread::sleep(Duration::MAX),
        Flaw::Crash => process::exit(3),
        Flaw::Descriptor => mem::forget(File::open("/dev/null")),
        Flaw::Thread => super::spawn_for_good(|| {}),
        Flaw::Mapping => mem::forget(HostBuffer::<u8>::zeroed(1)),
        Flaw::File => fs::write(std::env::temp_dir().join("flaw"), "").expect("the folder is the trial's own"),
        Flaw::Process => _ = Command::new("sleep").arg("600").spawn().expect("there is such a program"),
        Flaw::Memory => mem::forget(std::hint::black_box(vec![1u8; 64 << 10])),
        Flaw::WrongResult | Flaw::NoError | Flaw::WrongName => {}
    }
}
