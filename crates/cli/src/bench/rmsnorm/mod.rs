//! `oxccl bench rmsnorm`: the fused call, beside an all-reduce that is followed by the same norm on its own.
//!
//! Both work in place on the activations and the residual, as inference engines do. Their batches take turns, so that
//! whatever else the machine does slows both.

mod record;
mod tokens;

use std::time::Duration;

use anyhow::{Result, ensure};
use oxccl::raw::{Call, Collective, Norm};
use oxccl::{Communicator, DataType, Device, ReduceOp};
use oxccl_core::Settings;
use oxccl_gpu::LoneNorm;
use oxccl_reduce::Reducer;

use self::record::{Record, Row};
use self::tokens::{EPSILON, Tokens};
use super::Args;
use super::batches::Batches;
use super::operation::Operator;
use super::rank::Rank;
use super::report::print;
use super::slot::{ALIGNMENT, Placement};
use super::words::Choice;

/// A time is the median of at least this many batches.
const FEWEST_BATCHES: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Way {
    Fused,
    Unfused,
    /// The second half of the unfused way, to show how fast it is.
    NormAlone,
}

const WAYS: [Way; 3] = [Way::Fused, Way::Unfused, Way::NormAlone];

/// The shapes that the flags ask for.
#[derive(Debug)]
pub struct Shapes {
    dtypes: Vec<DataType>,
    hidden: Vec<usize>,
    tokens: Vec<usize>,
}

impl Shapes {
    pub fn new(args: &Args) -> Result<Self> {
        let sizes = [args.minbytes, args.maxbytes, args.stepbytes, args.stepfactor];
        ensure!(sizes == [None; 4], "rmsnorm takes its sizes from --hidden and --tokens, not from -b, -e, -i or -f");
        ensure!(matches!(args.op, Choice::One(Operator::Plain(ReduceOp::Sum))), "rmsnorm takes no --op but sum");
        ensure!(args.agg_iters == 1, "rmsnorm takes no --agg_iters");
        let dtypes = args.datatype.unwrap_or(Choice::One(DataType::Bf16)).among(Norm::TYPES);
        ensure!(Norm::TYPES.contains(&dtypes[0]), "rmsnorm takes no --datatype but f32, f16 and bf16");
        let or = |given: &[usize], default: &[usize]| if given.is_empty() { default } else { given }.to_vec();
        let tokens = or(&args.tokens, &Vec::from_iter((0..=12).map(|exponent| 1 << exponent)));
        Ok(Self { dtypes, hidden: or(&args.hidden, &[4096, 8192]), tokens })
    }

    /// The bytes of the largest weight, with its padding, and those of the largest activations.
    pub fn most_bytes(&self) -> (usize, usize) {
        let most = |values: &[usize]| values.iter().copied().max().unwrap_or(0);
        let token = most(&self.hidden) * most(&Vec::from_iter(self.dtypes.iter().map(|dtype| dtype.size())));
        (token.next_multiple_of(ALIGNMENT), token * most(&self.tokens))
    }
}

/// The norm that the fused call must beat: the library's own, with no communicator around it.
#[derive(Clone, Copy)]
enum Normalizer {
    Host(Reducer),
    Gpu(LoneNorm),
}

impl Rank<'_> {
    pub(super) fn sweep_rmsnorm(&mut self, shapes: &Shapes) -> Result<()> {
        let (comm, args) = (self.comm, self.args);
        let normalizer = match comm.device() {
            Device::Gpu(gpu) => Normalizer::Gpu(LoneNorm::new(gpu)?),
            _ => Normalizer::Host(Reducer::new(Settings::from_env()?.simd)?),
        };
        let mut record = Record::new(args, comm)?;
        let show = |text: &str| (comm.rank() == 0).then(|| print(if args.json { "" } else { text }));
        let mut is_heard = self.is_heard(show(&record.head()))?;
        for (&dtype, &hidden) in shapes.dtypes.iter().flat_map(|dtype| shapes.hidden.iter().map(move |it| (dtype, it)))
        {
            let data = Tokens::new(dtype, hidden, comm.rank(), &comm.hosts());
            for &tokens in &shapes.tokens {
                if !is_heard {
                    return Ok(());
                }
                let (seconds, wrong) = self.time_ways(&data, tokens, normalizer)?;
                is_heard = self.is_heard(show(&record.add(Row::new(&data, tokens, seconds, wrong))))?;
            }
        }
        let end = if args.json { serde_json::to_string_pretty(&record)? + "\n" } else { record.foot() };
        self.is_heard((comm.rank() == 0).then(|| print(&end))).map(drop)
    }

    /// The seconds that a call takes each way, and the wrong elements of each rank's worst call.
    fn time_ways(&mut self, data: &Tokens, tokens: usize, normalizer: Normalizer) -> Result<([f64; 3], Option<u64>)> {
        let (comm, args, bytes) = (self.comm, self.args, tokens * data.weight.len());
        let Batches { calls, warm_up, timed, extra } = Batches::new(args, comm.device(), bytes, Placement::OutOfPlace);
        let (is_checked, timed) = (args.check > 0 && !self.has_any_order, timed.max(FEWEST_BATCHES));
        let mut graphs = Vec::new();
        for way in WAYS.into_iter().filter(|_| args.cudagraph > 0) {
            let calls = self.normed_calls(data, tokens, calls)?;
            // SAFETY: a capture runs nothing, and the replays are made as the calls would be.
            graphs.extend(self.workbench.capture(|| unsafe { submit(&calls, way, comm, normalizer) })?);
        }

        let (mut times, mut wrong) = (WAYS.map(|_| Vec::<Duration>::new()), 0);
        for (batch, way) in (0..warm_up + timed + extra).flat_map(|batch| WAYS.map(|way| (batch, way))) {
            self.phase += calls;
            let (phase, used) = (self.phase, data.offset(tokens, calls));
            self.workbench.write(used, |memory| data.prepare((tokens, calls), phase, memory))?;
            let (calls, graph) = (self.normed_calls(data, tokens, calls)?, graphs.get(way as usize));
            // SAFETY: as for the other benchmarks, and the weight is only read.
            let time = unsafe { self.time(graph, || submit(&calls, way, comm, normalizer))? };
            times[way as usize].extend((warm_up..warm_up + timed).contains(&batch).then_some(time));
            if is_checked {
                wrong = wrong.max(data.most_wrong(way, (tokens, calls.len()), phase, self.workbench.read(used)?));
            }
        }
        if wrong > 0 {
            self.first_wrong.get_or_insert(format!("rmsnorm of {tokens} tokens of {} {}", data.hidden(), data.dtype));
        }

        let (mut seconds, mut of_ranks, mut wrongs) = ([0.0; 3], vec![0.0; comm.size()], vec![0; comm.size()]);
        for (seconds, times) in seconds.iter_mut().zip(&mut times) {
            times.sort();
            comm.all_gather(&[times[timed / 2].as_secs_f64() / calls as f64], &mut of_ranks)?;
            *seconds = args.average.of(&of_ranks);
        }
        comm.all_gather(&[wrong as u64], &mut wrongs)?;
        Ok((seconds, is_checked.then(|| wrongs.iter().sum())))
    }

    /// The fused calls on the workbench's first slots.
    fn normed_calls(&mut self, data: &Tokens, tokens: usize, calls: usize) -> oxccl::Result<Vec<Call>> {
        let ((start, room), stream) = (self.workbench.memory(), self.workbench.stream());
        assert!(data.offset(tokens, calls) <= room);
        let call = |nth| {
            let [input, residual] = data.buffers(tokens, nth).map(|range| start.wrapping_add(range.start));
            let norm = Norm::new(data.hidden(), start, EPSILON, input, data.dtype);
            Ok(Call::all_reduce_rmsnorm(input, (residual, residual), tokens, data.dtype, norm)?.with_stream(stream))
        };
        (0..calls).map(call).collect()
    }
}

/// # Safety
/// As for [`Communicator::submit`], for every call.
unsafe fn submit(calls: &[Call], way: Way, comm: &Communicator, normalizer: Normalizer) -> oxccl::Result<()> {
    // SAFETY: the caller's promise.
    calls.iter().try_for_each(|call| unsafe {
        let sum = Call::new(Collective::AllReduce, call.send, call.send.cast_mut(), call.count, call.dtype);
        match way {
            Way::Fused => return comm.submit(call),
            Way::Unfused => comm.submit(&sum.with_stream(call.stream))?,
            Way::NormAlone => {}
        }
        match normalizer {
            Normalizer::Host(reducer) => reducer.add_and_normalize(call),
            Normalizer::Gpu(kernel) => kernel.queue(call)?,
        }
        Ok(())
    })
}
