//! `oxccl bench moe`: the experts alone, dispatch plus combine, and the whole layer. Every call has a new routing.
//!
//! For the experts alone, a rank takes the tokens of all ranks and drops the slots that are not its own, which is the
//! work that it has in the layer. The ranks of a host take turns at that, so that each has the memory to itself.

mod buffer;
mod model;
mod record;
mod sweeper;

use std::ops::Range;

use anyhow::Result;
use oxccl::gpu::Stream;
use oxccl::{Communicator, Device};
use oxccl_gpu::Graph;
use oxccl_moe::raw::{Arrivals, Combine, Dispatch, Routed, Weights};
use oxccl_moe::{ExchangeConfig, ExpertShape, Experts, Layer};

use self::buffer::Buffer;
pub use self::model::Model;
use self::model::{Data, Routing, Verdict};
use self::record::{Record, Row};
use self::sweeper::Sweeper;
use super::rank::Rank;
use super::report::print;

/// The exchanges that are timed together, which hides how far apart the ranks start.
const BATCH: usize = 8;

/// One rank's part of the model.
struct Bench<'a> {
    model: &'a Model,
    data: Data<'a>,
    own: Range<usize>,
    layer: Layer<&'a Communicator>,
    experts: Option<Experts>,
    sweeper: Sweeper<'a>,
    weights: Buffer<'a>,
    /// These two have room for the tokens of all ranks, and the next two for that many in each call of a batch.
    tokens: Buffer<'a>,
    output: Buffer<'a>,
    ids: Buffer<'a>,
    route_weights: Buffer<'a>,
    rows: Buffer<'a>,
    routing: Buffer<'a>,
}

impl<'a> Bench<'a> {
    fn new(comm: &'a Communicator, model: &'a Model, stream: Option<&'a Stream>) -> Result<Self> {
        let Model { dtype, hidden, inter, topk, .. } = *model;
        let config = ExchangeConfig::new(dtype, hidden, model.experts, topk, model.most_tokens());
        let mut layer = Layer::new(comm, config, inter)?;
        let (own, slots) = (layer.exchange().experts_of(comm.rank()), layer.exchange().max_rows());
        let (data, new, matrix) = (Data::new(model), |bytes| Buffer::new(stream, bytes), model.matrix_bytes());
        let (mut weights, mut tokens) = (new(3 * own.len() * matrix)?, new(data.tokens.len())?);
        for (nth, [gate_up, down]) in own.clone().map(|expert| data.weights(expert)).enumerate() {
            weights.write(2 * nth * matrix, gate_up)?;
            weights.write((2 * own.len() + nth) * matrix, down)?;
        }
        tokens.write(0, &data.tokens)?;
        let shape = ExpertShape::new(dtype, own.len(), hidden, inter);
        Ok(Self {
            experts: (!own.is_empty()).then(|| Experts::new(comm.device(), shape, slots)).transpose()?,
            sweeper: Sweeper::new(stream)?,
            output: new(data.tokens.len())?,
            ids: new(BATCH * slots * size_of::<i64>())?,
            route_weights: new(BATCH * slots * size_of::<f32>())?,
            rows: new(slots * model.row_bytes())?,
            routing: new(layer.exchange().routing_bytes())?,
            model,
            data,
            own,
            layer,
            weights,
            tokens,
        })
    }

    /// The `nth` call of a batch, on `tokens`, of `all` that the ranks have.
    fn call(&mut self, nth: usize, tokens: &Range<usize>, all: usize) -> (Weights, Routed) {
        let (topk, first) = (self.model.topk, (nth * all + tokens.start) * self.model.topk);
        let call = Routed {
            tokens: self.tokens.at(tokens.start * self.model.row_bytes()),
            count: tokens.len(),
            topk,
            ids: self.ids.at(first),
            route_weights: self.route_weights.at(first),
            output: self.output.at(0),
        };
        (self.weights.as_weights(self.own.len() * self.model.matrix_bytes()), call)
    }

    fn route(&mut self, nth: usize, ids: &[i64], weights: &[f32]) -> oxccl::Result<()> {
        self.ids.write(nth * ids.len(), ids).and_then(|()| self.route_weights.write(nth * ids.len(), weights))
    }

    /// Fills the output with NaNs, which no check lets pass.
    fn poison(&mut self, tokens: usize) -> oxccl::Result<()> {
        self.output.write(0, &vec![u8::MAX; tokens * self.model.row_bytes()])
    }

    fn check(&self, routing: &Routing, part: (Range<usize>, Range<usize>), effort: usize) -> Result<Verdict> {
        let output = self.output.read(part.0.len() * self.model.row_bytes())?;
        Ok(self.data.check(routing, part, &output, effort))
    }
}

impl Rank<'_> {
    pub(super) fn sweep_moe(&mut self, model: &Model) -> Result<()> {
        let comm = self.comm;
        let stream = if let Device::Gpu(gpu) = comm.device() { Some(Stream::new(gpu)?) } else { None };
        let mut bench = Bench::new(comm, model, stream.as_ref())?;
        // Freeing the buffers waits for the queued calls, which after an error may never end.
        self.sweep_tokens(&mut bench).inspect_err(|_| comm.abort())
    }

    fn sweep_tokens(&mut self, bench: &mut Bench<'_>) -> Result<()> {
        let (comm, args, model) = (self.comm, self.args, bench.model);
        let bandwidth = self.in_turns(|| bench.sweeper.bandwidth())?;
        let mut record = Record::new(args, comm, model, self.average(bandwidth)?)?;
        let show = |text: &str| (comm.rank() == 0).then(|| print(if args.json { "" } else { text }));
        let mut is_heard = self.is_heard(show(&record.head()))?;
        for &tokens in &model.tokens {
            if !is_heard {
                return Ok(());
            }
            let (experts, bytes, alone) = self.in_turns(|| self.time_experts(bench, tokens))?;
            let ((exchange, moved), (layer, whole)) =
                (self.time_exchange(bench, tokens)?, self.time_layer(bench, tokens)?);
            let Verdict { wrong, error } = alone.and(moved).and(whole);
            if wrong > 0 {
                self.first_wrong.get_or_insert(format!("moe of {tokens} tokens"));
            }
            let (mut wrong, mut error) = ([wrong], [error]);
            comm.all_reduce_in_place(&mut wrong, oxccl::ReduceOp::Sum)?;
            comm.all_reduce_in_place(&mut error, oxccl::ReduceOp::Max)?;
            let (experts_us, bound_us) = (self.average(experts * 1e6)?, self.average(bytes / bandwidth * 1e6)?);
            let row = Row {
                tokens,
                experts_us,
                bound_us,
                of_bound: bound_us / experts_us,
                exchange_us: self.average(exchange * 1e6)?,
                layer_us: self.average(layer * 1e6)?,
                error: (args.check > 0).then_some(error[0]),
                wrong: (args.check > 0).then_some(wrong[0]),
            };
            is_heard = self.is_heard(show(&record.add(row)))?;
        }
        let end = if args.json { serde_json::to_string_pretty(&record)? + "\n" } else { record.foot() };
        self.is_heard((comm.rank() == 0).then(|| print(&end))).map(drop)
    }

    /// The seconds of a call, and the bytes of the weights that it uses.
    fn time_experts(&self, bench: &mut Bench<'_>, tokens: usize) -> Result<(f64, f64, Verdict)> {
        let (all, own, stream) = (0..tokens * self.comm.size(), bench.own.clone(), self.workbench.stream());
        let ((weights, call), Some(mut experts)) = (bench.call(0, &all, all.len()), bench.experts.take()) else {
            return Ok(Default::default());
        };
        // SAFETY: the bench's buffers have room for the call, and are written only once it has been waited for.
        let mut submit = || unsafe { experts.routed_raw(weights, call, stream) };
        let (graph, mut times, mut used, mut verdict) =
            (self.graph_of(&mut submit)?, Vec::new(), Vec::new(), Verdict::default());
        for (seed, is_last) in self.rounds(tokens) {
            let routing = bench.data.routing(seed, tokens);
            let local = |&id: &i64| if own.contains(&(id as usize)) { id - own.start as i64 } else { -1 };
            let mut ids = Vec::from_iter(routing.ids.iter().map(local));
            bench.route(0, &ids, &routing.weights).and_then(|()| bench.poison(if is_last { all.len() } else { 0 }))?;
            // SAFETY: the workbench's stream lives as long as the rank. On a GPU, the sweep also hides the launch.
            unsafe { bench.sweeper.sweep(stream)? };
            times.push(self.workbench.time(self.comm, |stream| match graph.as_ref().zip(stream) {
                // SAFETY: as for the call itself.
                Some((graph, stream)) => unsafe { graph.launch(stream) },
                None => submit(),
            })?);
            ids.retain(|&id| id >= 0);
            ids.sort_unstable();
            ids.dedup();
            used.push(ids.len());
            if is_last {
                verdict = bench.check(&routing, (all.clone(), own.clone()), self.args.check)?;
            }
        }
        bench.experts = Some(experts);
        let bytes = 3 * bench.model.matrix_bytes() * self.median(used);
        Ok((self.median(times).as_secs_f64(), bytes as f64, verdict))
    }

    /// The seconds of a dispatch and its combine.
    fn time_exchange(&self, bench: &mut Bench<'_>, tokens: usize) -> Result<(f64, Verdict)> {
        let (mine, all, stream) = (self.own_tokens(tokens), tokens * self.comm.size(), self.workbench.stream());
        let calls = Vec::from_iter((0..BATCH).map(|nth| bench.call(nth, &mine, all).1));
        let (rows, routing) = (bench.rows.at(0), bench.routing.at(0));
        let submit = |layer: &mut Layer<&Communicator>| {
            let exchange = layer.exchange();
            let arrivals = Arrivals { capacity: exchange.max_rows(), rows, ..Arrivals::default() };
            // SAFETY: as for the experts.
            calls.iter().try_for_each(|&Routed { tokens: input, ids, route_weights: weights, output, .. }| unsafe {
                exchange.dispatch_raw(
                    &Dispatch { tokens, input, ids, routing, ..Dispatch::default() },
                    &arrivals,
                    stream,
                )?;
                exchange.combine_raw(&Combine { tokens, routing, rows, weights, output, ..Combine::default() }, stream)
            })
        };
        let (graph, mut times, mut verdict) =
            (self.graph_of(|| submit(&mut bench.layer))?, Vec::new(), Verdict::default());
        for (seed, is_last) in self.rounds(tokens) {
            let routings = Vec::from_iter((0..BATCH).map(|nth| bench.data.routing(seed * BATCH + nth, tokens)));
            routings.iter().enumerate().try_for_each(|(nth, it)| bench.route(nth, &it.ids, &it.weights))?;
            bench.poison(if is_last { tokens } else { 0 })?;
            // SAFETY: as for the calls themselves.
            times.push(unsafe { self.time(graph.as_ref(), || submit(&mut bench.layer))? } / BATCH as u32);
            if is_last && self.args.check > 0 {
                let (routing, bytes) = (&routings[BATCH - 1], bench.model.row_bytes());
                let arrived = routing.ids.iter().filter(|&&id| bench.own.contains(&(id as usize))).count();
                let (rows, output) = (bench.rows.read(arrived * bytes)?, bench.output.read(tokens * bytes)?);
                verdict = bench.data.check_exchange(routing, (mine.clone(), bench.own.clone()), &rows, &output);
            }
        }
        Ok((self.median(times).as_secs_f64(), verdict))
    }

    fn time_layer(&self, bench: &mut Bench<'_>, tokens: usize) -> Result<(f64, Verdict)> {
        let (mine, stream) = (self.own_tokens(tokens), self.workbench.stream());
        let (weights, call) = bench.call(0, &mine, tokens * self.comm.size());
        // SAFETY: as for the experts.
        let submit = |layer: &mut Layer<&Communicator>| unsafe { layer.forward_raw(weights, call, stream) };
        let (graph, mut times, mut verdict) =
            (self.graph_of(|| submit(&mut bench.layer))?, Vec::new(), Verdict::default());
        for (seed, is_last) in self.rounds(tokens) {
            let routing = bench.data.routing(seed, tokens);
            bench
                .route(0, &routing.ids, &routing.weights)
                .and_then(|()| bench.poison(if is_last { tokens } else { 0 }))?;
            // SAFETY: as for the experts.
            times.push(unsafe {
                self.workbench.time(self.comm, |_| bench.sweeper.sweep(stream))?;
                self.time(graph.as_ref(), || submit(&mut bench.layer))?
            });
            if is_last {
                verdict = bench.check(&routing, (mine.clone(), 0..bench.model.experts), self.args.check)?;
            }
        }
        Ok((self.median(times).as_secs_f64(), verdict))
    }

    /// Runs `work` while the other ranks of this host wait.
    fn in_turns<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let hosts = self.comm.hosts();
        let turn_of = |rank: usize| hosts[..rank].iter().filter(|&&host| host == hosts[rank]).count();
        let (own, last) = (turn_of(self.comm.rank()), (0..hosts.len()).map(turn_of).max().unwrap_or(0));
        (0..=own).try_for_each(|_| self.comm.barrier())?;
        let outcome = work()?;
        (own..=last).try_for_each(|_| self.comm.barrier())?;
        Ok(outcome)
    }

    fn own_tokens(&self, tokens: usize) -> Range<usize> {
        self.comm.rank() * tokens..(self.comm.rank() + 1) * tokens
    }

    fn graph_of(&self, submit: impl FnOnce() -> oxccl::Result<()>) -> oxccl::Result<Option<Graph>> {
        if self.args.cudagraph > 0 { self.workbench.capture(submit) } else { Ok(None) }
    }

    /// For each untimed and timed round, the seed of its routing, and whether it is the last.
    fn rounds(&self, tokens: usize) -> impl Iterator<Item = (usize, bool)> + use<> {
        let timed = self.args.iters.unwrap_or(if self.comm.device() == Device::Cpu { 5 } else { 21 });
        (0..self.args.warmup_iters + timed).rev().map(move |left| (tokens << 20 ^ left, left == 0))
    }

    /// Of the timed rounds.
    fn median<T: Ord>(&self, mut rounds: Vec<T>) -> T {
        let mut timed = rounds.split_off(self.args.warmup_iters);
        timed.sort();
        timed.swap_remove(timed.len() / 2)
    }

    fn average(&self, own: f64) -> oxccl::Result<f64> {
        let mut all = vec![0.0; self.comm.size()];
        self.comm.all_gather(&[own], &mut all).map(|()| self.args.average.of(&all))
    }
}
