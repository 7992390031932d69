//! Collectives: the planner's steps, run over the mesh.

mod forward;
mod lane;
mod program;

use std::ptr;
use std::sync::{Arc, MutexGuard, PoisonError};

use oxccl_core::{Call, Collective, Result, Signature, error, log};
use oxccl_node::Pace;
use oxccl_plan::{Planner, Request, Topology};
use oxccl_reduce::Reducer;
use rustc_hash::{FxHashMap, FxHashSet};

use self::forward::Overlap;
use self::lane::{Context, Lane};
use self::program::Program;
use crate::keys::CallKeys;
use crate::mesh::{Entry, Home, Mesh, Purpose};
use crate::{Cluster, Directory, Policy};

/// With a GPU among the ranks, no piece of a call has more in its larger buffer, unless 8 bytes a rank are more.
pub const PIECE_BYTES: usize = 4 << 20;
/// A training loop has fewer different calls than this.
const MAX_PROGRAMS: usize = 1024;

/// Among which ranks a piece runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    /// All.
    World,
    /// Those with this rank's place in their hosts, which are equally large. Each has its host's rounded result as its
    /// input, and a root is a host's number. An average is scaled and divided as that of all ranks.
    Rail,
}

/// For TCP, little enough to stay in the caches.
pub fn scratch_bytes(directory: &Directory) -> usize {
    let least = if directory.has_network() { 32 << 20 } else { 8 << 20 };
    (directory.topology().ranks() * 512).max(least).next_power_of_two()
}

/// One rank's plans, and its current call.
pub struct Runner {
    world: Planner,
    /// Made when it is first needed.
    rail: Option<Planner>,
    programs: FxHashMap<(Request, Scope, Overlap), Arc<Program>>,
    reducer: Reducer,
    lanes: Vec<Lane>,
    call: Option<Entry>,
    /// Of the call's earlier pieces.
    rounds: u64,
    /// Those that the log has had.
    remarks: FxHashSet<String>,
}

impl Runner {
    pub fn new(home: &Home) -> Result<Self> {
        let world = planner(home, home.directory.topology().clone())?;
        let (programs, reducer) = (FxHashMap::default(), Reducer::new(home.settings.simd)?);
        Ok(Self {
            world,
            rail: None,
            programs,
            reducer,
            lanes: Vec::new(),
            call: None,
            rounds: 0,
            remarks: FxHashSet::default(),
        })
    }

    fn program(&mut self, home: &Home, piece: &Call, stride: usize, scope: Scope) -> Result<(Arc<Program>, &Planner)> {
        let topology = home.directory.topology();
        let (host, mut planner) = (topology.host_of(home.rank), &self.world);
        if scope == Scope::Rail {
            let rail = || self::planner(home, topology.rail());
            planner = match &mut self.rail {
                Some(rail) => rail,
                none => none.insert(rail()?),
            };
        }
        let place = if scope == Scope::Rail { host } else { home.rank };
        let (request, overlap) =
            (Request::from(piece).normalised(), Overlap::of(piece, stride, place, planner.topology().ranks()));
        if let Some(program) = self.programs.get(&(request, scope, overlap)) {
            return Ok((program.clone(), planner));
        }
        let plan = planner.plan(request)?;
        log!(Tuning, "rank {}: {request:?} takes {:?}", home.rank, plan.choice());
        if home.rank == 0 && log::enabled(log::Subsystem::Init) {
            for remark in planner.remarks(request).into_iter().filter(|remark| self.remarks.insert(remark.clone())) {
                log!(Init, "{remark}");
            }
        }
        let rank_of = |peer: usize| match scope {
            Scope::World => peer,
            Scope::Rail => topology.members(peer)[topology.local_of(home.rank)],
        };
        let program = Arc::new(Program::new(&plan, (place, rank_of), overlap, home)?);
        if self.programs.len() == MAX_PROGRAMS {
            self.programs.clear();
        }
        self.programs.insert((request, scope, overlap), program.clone());
        Ok((program, planner))
    }
}

fn planner(home: &Home, topology: Topology) -> Result<Planner> {
    Ok(Planner::new(topology, Policy::of(&home.settings)?).with_scratch(home.scratch.range().len() as u32))
}

impl Cluster {
    /// Does `call`. The future must be polled to its end. An error fails the communicator.
    ///
    /// # Safety
    /// `call` has passed [`Call::validate`] and is not empty, and its buffers are host memory that nothing else uses
    /// meanwhile.
    pub async unsafe fn run(&self, call: &Call, pace: Pace<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            self.run_as(call, Signature::of(call), pace).await?;
            if call.norm.is_some() {
                self.runner().reducer.normalize_in_place(call);
            }
        }
        Ok(())
    }

    /// The most elements in a piece of `call`, or in each of its parts. All ranks cut a call at the same bytes, from
    /// its start, even if they move them as different types.
    pub fn piece_len(&self, call: &Call) -> usize {
        let directory = &self.home.directory;
        let parts = if call.collective.has_parts() { directory.topology().ranks() } else { 1 };
        if directory.has_gpus() { (PIECE_BYTES / parts / 8).max(1) * 8 / call.dtype.size() } else { usize::MAX }
    }

    /// Starts the call with this signature, whose pieces follow, and then [`Self::end`].
    pub fn begin(&self, signature: Signature) -> Result<()> {
        let (mut runner, mut mesh) = (self.runner(), self.mesh()?);
        if mesh.ledger.begun != mesh.ledger.finished {
            let rank = self.home.rank;
            return Err(
                mesh.fail(error!(InvalidUsage, "rank {rank} changed its communicator while a graph replayed a call"))
            );
        }
        (runner.call, runner.rounds) = (Some(mesh.ledger.begin(signature)), 0);
        Ok(())
    }

    /// Does the next piece of the current call, which is given as a call of its own. Otherwise it is as [`Self::run`].
    ///
    /// # Safety
    /// As for [`Self::run`], with the ranks of `scope`.
    pub async unsafe fn run_piece(&self, piece: &Call, scope: Scope, pace: Pace<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.run_strided(piece, piece.count, scope, pace).await }
    }

    /// The current call has had its last piece.
    pub fn end(&self) -> Result<()> {
        self.mesh().map(|mut mesh| mesh.ledger.finished = mesh.ledger.begun)
    }

    /// # Safety
    /// As for [`Self::run`].
    pub(crate) async unsafe fn run_as(&self, call: &Call, signature: Signature, pace: Pace<'_>) -> Result<()> {
        self.begin(signature)?;
        let len = self.piece_len(call);
        for first in (0..call.count.max(1)).step_by(len) {
            let (mut piece, offset) = (*call, first * call.dtype.size());
            piece.count = if call.collective == Collective::Barrier { 0 } else { len.min(call.count - first) };
            (piece.send, piece.recv) = (call.send.wrapping_add(offset), call.recv.wrapping_add(offset));
            piece.bias = if call.bias.is_null() { ptr::null() } else { call.bias.wrapping_add(offset) };
            // SAFETY: the caller's promise, and the piece lies within the call.
            unsafe { self.run_strided(&piece, call.count, Scope::World, pace).await? };
            if call.collective == Collective::Barrier {
                break;
            }
        }
        self.end()
    }

    /// The parts of `piece` lie `stride` elements apart.
    ///
    /// # Safety
    /// As for [`Self::run_piece`].
    #[expect(clippy::await_holding_lock, reason = "a communicator makes one call at a time")]
    async unsafe fn run_strided(&self, piece: &Call, stride: usize, scope: Scope, pace: Pace<'_>) -> Result<()> {
        let (home, mut runner, mut mesh) = (&*self.home, self.runner(), self.mesh()?);
        let (call, first_round, reducer) = (runner.call.expect("a call has begun"), runner.rounds, runner.reducer);
        let mut lanes = std::mem::take(&mut runner.lanes);
        let (program, planner) = runner.program(home, piece, stride, scope).map_err(|error| mesh.fail(error))?;
        let plan = planner.resume(program.recipe);
        let plan = plan.with_stride(stride * piece.dtype.size() / plan.request().dtype.size());
        let context = Context {
            plan,
            program: &program,
            call: piece,
            keys: CallKeys::new(call.turn, call.signature),
            first_round,
            // SAFETY: the scalar is in host memory, like the buffers.
            scale: piece.scale.map(|scale| unsafe { scale.read(piece.dtype) }),
            scratch: home.scratch.as_ptr(),
            average: (home.directory.topology().ranks(), Request::from(piece).headroom(home.directory.topology())),
            reducer,
        };
        let count = plan.choice().lanes;
        lanes.resize_with(count.max(lanes.len()), Lane::default);
        lanes[..count].iter_mut().enumerate().for_each(|(index, lane)| lane.start(index));
        let advance = |mesh: &mut Mesh| {
            // SAFETY: the caller's promise. The channels are dropped if the wait fails.
            lanes[..count]
                .iter_mut()
                .try_fold(true, |is_done, lane| Ok(unsafe { lane.advance(&context, mesh)? } && is_done))
        };
        let needs_all = scope == Scope::World && !piece.collective.has_root();
        mesh.drive(pace, Purpose::Collective { call: &call, needs_all }, advance).await?;
        let rounds = plan.rounds() as u64;
        (runner.lanes, runner.rounds) = (lanes, first_round + rounds);
        Ok(())
    }

    fn runner(&self) -> MutexGuard<'_, Runner> {
        // A panic here has poisoned the mesh too.
        self.runner.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
