//! Large collectives whose traffic within a host stays on its GPUs.
//!
//! *Rail* j is the j-th rank of every host. With L ranks on a host:
//!
//! - An all-reduce is a reduce-scatter within each host, an all-reduce of shard j along rail j, and an all-gather
//!   within each host. Of S bytes, S/L pass through each rank's relay, each way.
//! - A reduce-scatter first reduces, within each host, the parts of each rail's ranks onto that rail's own rank there,
//!   a stretch at a time, and then scatters along the rails. An all-gather is the reverse.
//!
//! A host's result is rounded to the element type, as it is when the proxy adds, so both ways give the same bits. The
//! call opens with an empty portion, which proves that all ranks agree before any waits in a kernel of its own choice.

use std::ptr;

use oxccl_core::tuning::{Key, Scope};
use oxccl_core::{Call, Collective, DataType, ReduceOp, Result, Scalar, Shards, Signature};

use super::{Phase, Portion};
use crate::GpuEngine;
use crate::collective::Turn;
use crate::layout::{Launch, ROLE_PHASE};
use crate::plan::{LINE_BYTES, Planner};

/// The end of the staging buffers is set aside for the host's results in a reduce-scatter.
const PARTIAL_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Rails {
    hosts: usize,
    /// What a rank's number grows by from one host to the next, and from one rail to the next, if it is that regular.
    numbering: Option<(usize, usize)>,
    planner: Planner,
    partials: usize,
    least_phase: usize,
}

impl GpuEngine {
    /// Lets collectives use the rails, if the hosts are equally large. All ranks must do so or none, and only if each
    /// host's ranks are one roster and [reach](Self::reaches_peers) each other. Hosts are numbered from 0, by their
    /// lowest ranks.
    pub fn use_rails(&mut self, host_of_each_rank: &[usize]) {
        let (size, local) = (host_of_each_rank.len(), self.roster.size());
        let mut sizes = vec![0; size];
        host_of_each_rank.iter().for_each(|&host| sizes[host] += 1);
        if local == 1 || local == size || sizes.iter().any(|&ranks| ranks != 0 && ranks != local) {
            return;
        }
        let hosts = size / local;
        let describes = |&(per_host, _): &(usize, usize)| {
            host_of_each_rank.iter().enumerate().all(|(rank, &host)| host == rank / per_host % hosts)
        };
        let numbering = [(local, 1), (1, hosts)].into_iter().find(describes);
        let launch = self.resources().launch;
        let staging_half_bytes = launch.staging_half_bytes - PARTIAL_BYTES as u32 / 2;
        let partials = self.resources().inboxes.scratch(self.roster.rank())
            + u64::from(launch.staging_offset + 2 * staging_half_bytes);
        let template = Launch { staging_half_bytes, role: ROLE_PHASE, ..launch };
        let planner = Planner::new(template, &self.topology, self.kernels.threads_per_block);
        let least_phase = self.roster.settings().tuning.values(&Scope::CLUSTER)[Key::RailBytes];
        let rails = Rails { hosts, numbering, planner, partials: partials as usize, least_phase };
        self.relay.iter_mut().for_each(|relay| relay.rails = Some(rails));
    }

    /// The rails, if `call` takes them. That follows from its signature.
    pub(crate) fn rails_for(&self, call: &Call) -> Option<Rails> {
        let (rails, local) = (self.relay().rails?, self.roster.size());
        let phase_bytes = match call.collective {
            // A bias needs the total unrounded on every rank, unless it is a residual, which all have alike.
            Collective::AllReduce if call.bias.is_null() || call.norm.is_some() => call.bytes(),
            Collective::ReduceScatter => rails.numbering.map(|_| call.bytes().min(rails.stretch_bytes()) * local)?,
            Collective::AllGather => rails.numbering.map(|_| call.bytes() * local)?,
            _ => 0,
        };
        // No shard is then empty.
        (phase_bytes >= rails.least_phase.max(local * local * LINE_BYTES)).then_some(rails)
    }

    /// # Safety
    /// As for [`Self::queue`].
    pub(super) async unsafe fn queue_on_rails(&mut self, rails: Rails, call: &Call, turn: Turn<'_>) -> Result<()> {
        let (send_parts, recv_parts, stride, piece_len) = Default::default();
        let opening =
            Portion { phase: Phase::Opening, call: *call, send_parts, recv_parts, stride, piece_len, pieces: 1 };
        // SAFETY: the caller's promise.
        unsafe {
            self.relay_portion(opening, call, turn).await?;
            match (call.collective, rails.numbering) {
                (Collective::ReduceScatter, Some(numbering)) => self.reduce_scatter(rails, numbering, call, turn).await,
                (Collective::AllGather, Some(numbering)) => self.all_gather(rails, numbering, call, turn).await,
                _ if call.bias.is_null() => self.all_reduce(rails, (call, Phase::LastRail), call, turn).await,
                _ => self.all_reduce_with_residual(rails, call, turn).await,
            }
        }
    }

    /// # Safety
    /// As for [`Self::queue`].
    async unsafe fn all_reduce_with_residual(&mut self, rails: Rails, call: &Call, turn: Turn<'_>) -> Result<()> {
        // The output may be the residual, so the host's results wait elsewhere, a stretch at a time. Stretches are
        // equal, which keeps the last from being too short to have a shard for every rank.
        let stretches = call.bytes().div_ceil((PARTIAL_BYTES - LINE_BYTES) * self.roster.size());
        let stride = call.bytes().div_ceil(stretches).next_multiple_of(LINE_BYTES);
        for offset in (0..call.bytes()).step_by(stride) {
            let (mut part, is_last) = (*call, offset + stride >= call.bytes());
            (part.send, part.recv) = (call.send.wrapping_add(offset), call.recv.wrapping_add(offset));
            (part.bias, part.count) =
                (call.bias.wrapping_add(offset), stride.min(call.bytes() - offset) / call.dtype.size());
            // SAFETY: the caller's promise, and the stretch lies within the call.
            unsafe { self.all_reduce(rails, (&part, if is_last { Phase::LastRail } else { Phase::Rail }), call, turn) }
                .await?;
        }
        Ok(())
    }

    /// `part` is all or some of `call`.
    ///
    /// # Safety
    /// As for [`Self::queue`], and the shards of a part that has a bias fit the room for the host's results.
    async unsafe fn all_reduce(
        &mut self,
        rails: Rails,
        (part, phase): (&Call, Phase),
        call: &Call,
        turn: Turn<'_>,
    ) -> Result<()> {
        let (shards, width) = (Shards::of(part, self.roster.size(), LINE_BYTES), call.dtype.size());
        let (own, longest) = (shards.piece(self.roster.rank(), 0, shards.stride), shards.stride / width);
        let shard = part.recv.wrapping_add(own.start);
        let (partial, bias) = match part.bias.is_null() {
            true => (shard, part.bias),
            false => (ptr::with_exposed_provenance_mut(rails.partials), part.bias.wrapping_add(own.start)),
        };
        let reduce = self.partial_result(call, (part.send, partial), longest);
        let along = self.along_rail(call, (partial, 1), (shard, 1), (own.len() / width, longest), 0);
        let along = Portion { phase, call: along.call.with_bias(bias), ..along };
        let gather = Call::new(Collective::AllGather, shard, part.recv, longest, call.dtype);
        // SAFETY: the caller's promise, and the phases keep to the shards.
        unsafe {
            self.within_host(rails, (&reduce, shards), call, turn).await?;
            self.relay_portion(along, call, turn).await?;
            self.within_host(rails, (&gather, shards), call, turn).await
        }
    }

    /// # Safety
    /// As for [`Self::queue`].
    async unsafe fn reduce_scatter(
        &mut self,
        rails: Rails,
        (per_host, per_rail): (usize, usize),
        call: &Call,
        turn: Turn<'_>,
    ) -> Result<()> {
        let (part, width) = (call.bytes(), call.dtype.size());
        let stride = part.next_multiple_of(LINE_BYTES).min(rails.stretch_bytes());
        let partial = |host: usize| ptr::with_exposed_provenance_mut(rails.partials + host * stride);
        for offset in (0..part).step_by(stride) {
            let bytes = stride.min(part - offset);
            let (count, shards) = (bytes / width, self.shards_of_parts(per_rail * part, bytes));
            let output = (call.recv.wrapping_add(offset), 1);
            // SAFETY: the caller's promise, and there is room for each host's stretch.
            unsafe {
                for host in 0..rails.hosts {
                    let input = call.send.wrapping_add(host * per_host * part + offset);
                    let reduce = self.partial_result(call, (input, partial(host)), count);
                    self.within_host(rails, (&reduce, shards), call, turn).await?;
                }
                let along = self.along_rail(call, (partial(0), rails.hosts), output, (count, count), stride);
                let phase = if offset + bytes < part { Phase::Rail } else { along.phase };
                self.relay_portion(Portion { phase, ..along }, call, turn).await?;
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Self::queue`].
    async unsafe fn all_gather(
        &mut self,
        rails: Rails,
        (per_host, per_rail): (usize, usize),
        call: &Call,
        turn: Turn<'_>,
    ) -> Result<()> {
        let (part, rail, counts) = (call.bytes(), self.roster.rank(), (call.count, call.count));
        let part_of = |host: usize, rail: usize| call.recv.wrapping_add((host * per_host + rail * per_rail) * part);
        let along = self.along_rail(call, (call.send, 1), (part_of(0, rail), rails.hosts), counts, per_host * part);
        let shards = self.shards_of_parts(per_rail * part, part);
        // SAFETY: the caller's promise, and the phases keep to the parts.
        unsafe {
            self.relay_portion(along, call, turn).await?;
            for host in 0..rails.hosts {
                let gather = Call::new(call.collective, part_of(host, rail), part_of(host, 0), call.count, call.dtype);
                self.within_host(rails, (&gather, shards), call, turn).await?;
            }
        }
        Ok(())
    }

    /// One shard of `bytes` for each rank of the host.
    fn shards_of_parts(&self, stride: usize, bytes: usize) -> Shards {
        Shards { stride, total: (self.roster.size() - 1) * stride + bytes }
    }

    /// The reduce-scatter that gives the host's result. An average is only divided along the rails, but one that could
    /// overflow is first multiplied by 2^-k, which is exact before the adds as well as after them.
    fn partial_result(&self, call: &Call, (send, recv): (*const u8, *mut u8), count: usize) -> Call {
        let mut reduce = Call::new(Collective::ReduceScatter, send, recv, count, call.dtype).with_op(call.op);
        reduce.scale = call.scale;
        let (local, k) = (self.roster.size(), self.roster.size().next_power_of_two().ilog2());
        let shrink = |bias: u32, mantissa: u32| Scalar::Value((u64::from(bias - k) << mantissa).to_le_bytes());
        let factor = match call.dtype {
            _ if call.op != ReduceOp::Avg => return reduce,
            DataType::F16 => shrink(15, 10),
            DataType::F8E4M3 => shrink(7, 3),
            DataType::F8E5M2 => shrink(15, 2),
            DataType::F8E4M3Fnuz => shrink(8, 3),
            DataType::F8E5M2Fnuz => shrink(16, 2),
            _ => return reduce.with_op(ReduceOp::Sum),
        };
        // The kernels for averages are faster.
        if local.is_power_of_two() { reduce } else { reduce.with_op(ReduceOp::Sum).with_scale(factor) }
    }

    /// Each buffer is an address and its parts. The counts are this rail's, and the largest of any rail.
    fn along_rail(
        &self,
        call: &Call,
        (send, send_parts): (*const u8, usize),
        (recv, recv_parts): (*mut u8, usize),
        (count, longest): (usize, usize),
        stride: usize,
    ) -> Portion {
        // A rail has fewer parts than the communicator, so each may be longer.
        let piece_len =
            (self.relay().piece_len)(call) * if call.collective.has_parts() { self.roster.size() } else { 1 };
        let call = Call::new(call.collective, send, recv, count, call.dtype).with_op(call.op);
        Portion {
            phase: Phase::LastRail,
            call,
            send_parts,
            recv_parts,
            stride,
            piece_len,
            pieces: longest.div_ceil(piece_len),
        }
    }

    /// Queues a phase, which carries the signature of the caller's `call`.
    ///
    /// # Safety
    /// As for [`Self::queue`], for the phase's shards.
    async unsafe fn within_host(
        &mut self,
        rails: Rails,
        (phase, shards): (&Call, Shards),
        call: &Call,
        turn: Turn<'_>,
    ) -> Result<()> {
        let mut plan = rails.planner.phase(phase, shards);
        plan.blocks = self.resident_blocks(plan.blocks.min(call.max_blocks.max(1).into()));
        Signature { shape: plan.launch.shape, count: plan.launch.count } = Signature::of(call);
        // SAFETY: the caller's promise.
        unsafe { self.launch_steps(plan, turn) }.await
    }
}

impl Rails {
    /// The most of each part that a reduce-scatter takes at a time.
    fn stretch_bytes(self) -> usize {
        PARTIAL_BYTES / self.hosts / LINE_BYTES * LINE_BYTES
    }
}
