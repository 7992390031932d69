//! One rank's way through the sweep.

use std::io::ErrorKind;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use oxccl::Communicator;
use oxccl_core::Settings;
use oxccl_gpu::Graph;
use oxccl_plan::Policy;

use super::Args;
use super::batches::Batches;
use super::operation::Operation;
use super::pattern::Patterns;
use super::record::{Row, Timing};
use super::report::Report;
use super::slot::{Placement, Slot};
use super::sweep::{Case, Sweep};
use super::work::Work;
use super::workbench::Workbench;

/// Rank 0 reports. A rank that saw a wrong result also fails by itself, since the report travels by collectives.
pub fn run(comm: &Communicator, args: &Args, sweep: &Sweep) -> Result<()> {
    let context = || format!("rank {}", comm.rank());
    // A mixture of experts brings its own buffers.
    let bytes = if sweep.model.is_some() { 1 } else { sweep.most_bytes(args, comm.device()) };
    let workbench = Workbench::new(comm.device(), bytes, args.local_register > 0).with_context(context)?;
    let has_any_order =
        comm.hosts().iter().any(|&host| host > 0) && Policy::of(&Settings::from_env()?)?.allows_any_order();
    let mut rank = Rank { comm, args, workbench, has_any_order, phase: 0, first_wrong: None };
    // Freeing the workbench waits for the queued calls, which after an error may never end.
    rank.sweep_registered(sweep).inspect_err(|_| comm.abort()).with_context(context)?;
    match rank.first_wrong {
        Some(what) => bail!("rank {}: wrong results, first in {what}", comm.rank()),
        None => Ok(()),
    }
}

pub struct Rank<'a> {
    pub comm: &'a Communicator,
    pub args: &'a Args,
    pub workbench: Workbench,
    /// Then sums and products of floats have no one right result.
    pub has_any_order: bool,
    /// Each call takes the next, so that an earlier call's result cannot pass for its own.
    pub phase: usize,
    pub first_wrong: Option<String>,
}

impl Rank<'_> {
    fn sweep_registered(&mut self, sweep: &Sweep) -> Result<()> {
        if self.args.local_register == 0 {
            return self.sweep(sweep);
        }
        let (start, bytes) = self.workbench.memory();
        // SAFETY: the workbench outlives the window, or after an error is freed only once the rank has aborted.
        let window = unsafe { self.comm.register_raw_window(start, bytes, self.args.local_register == 2)? };
        self.sweep(sweep)?;
        Ok(self.comm.deregister_window(window)?)
    }

    fn sweep(&mut self, sweep: &Sweep) -> Result<()> {
        if let Some(shapes) = &sweep.shapes {
            return self.sweep_rmsnorm(shapes);
        }
        if let Some(model) = &sweep.model {
            return self.sweep_moe(model);
        }
        let (comm, args) = (self.comm, self.args);
        let mut report = (comm.rank() == 0).then(|| Report::new(args, comm, sweep.len())).transpose()?;
        let has_bias = args.operation == Operation::AllReduceBias;
        // Sends and receives have no in-place form, and scripts expect both sets of columns.
        let second = if args.operation.collective().is_some() { Placement::InPlace } else { Placement::OutOfPlace };
        'cases: for (dtype, op) in sweep.types_and_ops() {
            let patterns = Patterns::new(dtype, op, has_bias, (comm.rank(), &comm.hosts()));
            for case in sweep.cases(dtype, op) {
                let out_of_place = self.measure(case, Placement::OutOfPlace, &patterns)?;
                let row = Row::new(case, out_of_place, self.measure(case, second, &patterns)?);
                if !self.is_heard(report.as_mut().map(|report| report.add(row)))? {
                    break 'cases;
                }
            }
        }
        self.is_heard(report.map(Report::finish)).map(drop)
    }

    /// Tells all ranks whether rank 0 still has a reader. A closed pipe ends the sweep, and is no error.
    pub fn is_heard(&self, written: Option<std::io::Result<()>>) -> Result<bool> {
        let mut is_heard = match written {
            Some(Err(error)) if error.kind() == ErrorKind::BrokenPipe => [0u8],
            Some(Err(error)) => return Err(error).context("cannot write to standard output"),
            _ => [1],
        };
        self.comm.broadcast(&mut is_heard, 0)?;
        Ok(is_heard == [1])
    }

    fn measure(&mut self, case: Case, placement: Placement, patterns: &Patterns) -> Result<Timing> {
        let (comm, args) = (self.comm, self.args);
        let slot = Slot::new(case, placement, comm.rank(), patterns);
        let Batches { calls, warm_up, timed, extra } = Batches::new(args, comm.device(), case.bytes(), placement);
        let graph = if args.cudagraph > 0 { self.capture(&slot, calls)? } else { None };

        let is_checked = args.check > 0 && case.operation.has_data() && !(self.has_any_order && case.is_inexact());
        let (mut total, mut wrong) = (Duration::ZERO, 0);
        for (batches, is_timed) in [(warm_up, false), (timed, true), (extra, false)] {
            for _ in 0..batches {
                let time = self.run_batch(&slot, calls, graph.as_ref())?;
                total += if is_timed { time } else { Duration::ZERO };
                wrong = wrong.max(if is_checked { self.most_wrong(&slot, calls)? } else { 0 });
            }
        }
        if wrong > 0 {
            self.first_wrong.get_or_insert(format!("{} of {} {}", case.operation.name(), case.count, case.dtype));
        }

        let (mut seconds, mut wrongs) = (vec![0.0; comm.size()], vec![0; comm.size()]);
        comm.all_gather(&[total.as_secs_f64() / (timed * calls) as f64], &mut seconds)?;
        comm.all_gather(&[wrong as u64], &mut wrongs)?;
        Ok(Timing::new(case, timed * calls, args.average.of(&seconds), is_checked.then(|| wrongs.iter().sum())))
    }

    fn capture(&mut self, slot: &Slot<'_>, calls: usize) -> oxccl::Result<Option<Graph>> {
        let calls = self.workbench.calls(calls, slot);
        // SAFETY: a capture runs nothing, and `run_batch` answers for the replays.
        self.workbench.capture(|| unsafe { Work::submit(&calls, self.args.agg_iters, self.comm) })
    }

    fn run_batch(&mut self, slot: &Slot<'_>, calls: usize, graph: Option<&Graph>) -> oxccl::Result<Duration> {
        self.phase += calls;
        let phases = self.phase..;
        self.workbench.write(calls * slot.bytes, |slots| {
            phases.zip(slots.chunks_mut(slot.bytes)).for_each(|(phase, bytes)| slot.prepare(phase, bytes));
        })?;
        let calls = self.workbench.calls(calls, slot);
        // SAFETY: every call has its own slot of the workbench, which nothing else touches until `time` has waited for
        // them. After an error, freeing the workbench waits.
        unsafe { self.time(graph, || Work::submit(&calls, self.args.agg_iters, self.comm)) }
    }

    /// Times a replay of `graph`, or else `submit`. The barriers keep one rank's writing and checking from taking a
    /// core, or the GPU, from another's timed calls.
    ///
    /// # Safety
    /// The graph's calls may be made now.
    pub unsafe fn time(
        &self,
        graph: Option<&Graph>,
        submit: impl FnOnce() -> oxccl::Result<()>,
    ) -> oxccl::Result<Duration> {
        // The first absorbs the long wait, so that no rank is still waking up when another starts its clock.
        self.comm.barrier()?;
        self.comm.barrier()?;
        let time = self.workbench.time(self.comm, |stream| {
            // SAFETY: the caller's promise.
            graph.zip(stream).map_or_else(submit, |(graph, stream)| unsafe { graph.launch(stream) })
        })?;
        self.comm.barrier().map(|()| time)
    }

    /// The wrong elements of the last batch's worst call.
    fn most_wrong(&mut self, slot: &Slot<'_>, calls: usize) -> oxccl::Result<usize> {
        let slots = self.workbench.read(calls * slot.bytes)?.chunks(slot.bytes);
        Ok((self.phase..).zip(slots).map(|(phase, bytes)| slot.count_wrong(phase, bytes)).max().unwrap_or(0))
    }
}
