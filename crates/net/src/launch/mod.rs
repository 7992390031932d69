//! What a launcher tells the processes that it starts, and how they get one unique id from that.

pub mod pmi;
mod pmix;
mod variables;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError, mpsc};

use oxccl_core::settings::{Endpoint, SocketSettings};
use oxccl_core::{Patience, Result, Settings, error, log};

pub(crate) use self::variables::{Launcher, Variables};
use crate::contact::digest;
use crate::message::Missing;
use crate::socket::TICK;
use crate::wait::SetUpWait;
use crate::{UniqueId, Watch};

/// Where a job's port is chosen: below those that the kernel hands out, and below PyTorch's usual one.
const PORTS: std::ops::Range<u16> = 20000..29000;

/// This process's place in its job.
#[derive(Debug, PartialEq)]
pub struct Launch {
    /// Among all of the job's processes.
    pub rank: usize,
    /// How many there are.
    pub size: usize,
    /// Among those on this host.
    pub local_rank: usize,
    pub(crate) way: Way,
}

/// How the processes come by the same id.
#[derive(Debug, PartialEq)]
pub(crate) enum Way {
    Given(UniqueId),
    /// From the job's name. They meet at the endpoint, or else are all on this host.
    WorkedOut(String, Option<Endpoint>),
    /// Rank 0 makes it, and the launcher passes it on.
    Through(Launcher),
}

impl Launch {
    /// Reads the environment.
    pub fn detect(settings: &Settings) -> Result<Self> {
        Self::read(&Variables(&|name| std::env::var(name).ok()), &settings.socket)
    }

    /// The id of the job's next communicator.
    pub fn next_id(&self, settings: &Settings, watch: &Watch) -> Result<UniqueId> {
        static LAUNCHED: AtomicU64 = AtomicU64::new(0);
        let id = match &self.way {
            Way::Given(id) => *id,
            Way::WorkedOut(job, endpoint) => UniqueId::for_job(job, endpoint.as_ref(), &settings.socket)?,
            Way::Through(launcher) => self.passed_on(*launcher, settings, watch)?,
        };
        Ok(id.for_launch(LAUNCHED.fetch_add(1, Ordering::Relaxed)))
    }

    pub(crate) fn read(vars: &Variables, settings: &SocketSettings) -> Result<Self> {
        let launcher = Launcher::of(vars)?;
        let (rank, size, local_rank) = launcher.seat(vars)?;
        let job = launcher.job(vars);
        let way = if let Some(id) = vars.parsed("OXCCL_ID")? {
            Way::Given(id)
        } else if settings.comm_id.is_some() {
            Way::WorkedOut(job, settings.comm_id.clone())
        } else if size == 1 || launcher.is_on_one_host(vars, size)? {
            // Hydra names no job, and two of its jobs may have inherited one `MASTER_PORT` that neither uses.
            let is_nameless = job.is_empty() || launcher == Launcher::Hydra;
            Way::WorkedOut(if is_nameless { format!("child of {}", starter(vars)) } else { job }, None)
        } else if let Some(host) = launcher.first_host(vars)? {
            let port = PORTS.start + u16::from_le_bytes(digest(job.as_bytes())) % PORTS.len() as u16;
            Way::WorkedOut(job, Some(Endpoint { host, port }))
        } else if matches!(launcher, Launcher::OpenMpi | Launcher::Hydra) {
            Way::Through(launcher)
        } else {
            return Err(error!(InvalidUsage, "the ranks cannot find each other: {ADVICE}"));
        };
        log!(Bootstrap, "rank {rank} of {size}, and {local_rank} on its host, by the variables of {launcher:?}");
        Ok(Self { rank, size, local_rank, way })
    }

    /// A launcher is asked once. Its calls cannot be interrupted, so they get a thread of their own.
    fn passed_on(&self, launcher: Launcher, settings: &Settings, watch: &Watch) -> Result<UniqueId> {
        static PASSED: Mutex<Option<Result<UniqueId>>> = Mutex::new(None);
        let ask = || {
            let ours = (self.rank == 0).then(|| UniqueId::made_with(&settings.socket)).transpose()?;
            let broadcast = if launcher == Launcher::OpenMpi { pmix::broadcast } else { pmi::broadcast };
            let (sender, receiver) = mpsc::channel();
            let work = move || sender.send(broadcast(ours.map(|id| id.to_string())));
            oxccl_core::spawn("oxccl-launch", work)?;
            let mut wait = SetUpWait::new(self.rank, Patience::new(settings), watch);
            loop {
                match receiver.recv_timeout(TICK) {
                    Ok(Ok(text)) => return text.parse(),
                    Ok(Err(cause)) => return Err(error!(InvalidUsage, "mpirun cannot pass an id: {cause}; {ADVICE}")),
                    Err(mpsc::RecvTimeoutError::Disconnected) => return Err(error!(Internal, "a thread panicked")),
                    Err(_) => wait.check(&[], &Missing::default(), Some("mpirun has not heard from every rank"))?,
                }
            }
        };
        PASSED.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert_with(ask).clone()
    }
}

const ADVICE: &str = "set NCCL_COMM_ID to an address and a free port of rank 0's host";

/// The process that started this host's ranks. Hydra's connection leads there even from within a wrapping script.
fn starter(vars: &Variables) -> i32 {
    let connection = vars.parsed("PMI_FD").ok().flatten().and_then(|fd| pmi::connection(fd).ok());
    let peer = connection.and_then(|socket| rustix::net::sockopt::socket_peercred(socket).ok());
    rustix::process::Pid::as_raw(peer.map(|peer| peer.pid).or_else(rustix::process::getppid))
}
