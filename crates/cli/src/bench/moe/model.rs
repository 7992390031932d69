//! The layer that the flags ask for, its data, and its right results.

use std::ops::Range;
use std::thread;

use anyhow::{Result, ensure};
use oxccl::{DataType, Device, ReduceOp};
use oxccl_reference::moe::{Layer, relative_error, routing, values};

use super::sweeper::host_sweep_bytes;
use crate::bench::Args;
use crate::bench::operation::Operator;
use crate::bench::words::Choice;

/// A token whose relative error is more than this is wrong.
const MOST_ERROR: f64 = 1e-2;
/// The reference takes as many tokens as need this many multiplications, but at least two, for each unit of `--check`.
const CHECKED_PRODUCTS: usize = 1 << 28;
/// The bytes by which an expert's weights lie further in the pool than those of the one before.
const SHIFT: usize = 2 * 1009;

#[derive(Debug)]
pub struct Model {
    pub dtype: DataType,
    pub hidden: usize,
    pub inter: usize,
    pub experts: usize,
    pub topk: usize,
    pub tokens: Vec<usize>,
    ranks: usize,
}

impl Model {
    pub fn new(args: &Args, ranks: usize) -> Result<Self> {
        let sizes = [args.minbytes, args.maxbytes, args.stepbytes, args.stepfactor];
        ensure!(sizes == [None; 4], "moe takes its sizes from --tokens and --hidden, not from -b, -e, -i or -f");
        ensure!(matches!(args.op, Choice::One(Operator::Plain(ReduceOp::Sum))), "moe takes no --op but sum");
        ensure!(args.agg_iters == 1 && args.local_register == 0, "moe takes neither --agg_iters nor --local_register");
        ensure!(args.hidden.len() <= 1, "moe takes one --hidden");
        let Choice::One(dtype @ (DataType::F16 | DataType::Bf16)) =
            args.datatype.unwrap_or(Choice::One(DataType::Bf16))
        else {
            anyhow::bail!("moe takes no --datatype but f16 or bf16");
        };
        let (hidden, inter) = (args.hidden.first().copied().unwrap_or(2048), args.inter.unwrap_or(512));
        let experts = args.experts.unwrap_or(16);
        let topk = args.topk.unwrap_or(experts.min(4));
        ensure!(topk <= experts, "--topk {topk} is more than --experts {experts}");
        let tokens =
            if args.tokens.is_empty() { (0..=8).map(|power| 1 << power).collect() } else { args.tokens.clone() };
        Ok(Self { dtype, hidden, inter, experts, topk, tokens, ranks })
    }

    pub fn most_tokens(&self) -> usize {
        self.tokens.iter().copied().max().unwrap_or(0)
    }

    pub fn row_bytes(&self) -> usize {
        self.hidden * self.dtype.size()
    }

    /// Of one expert's down weights, which are a third of all that it has.
    pub fn matrix_bytes(&self) -> usize {
        self.row_bytes() * self.inter
    }

    /// Roughly what a rank takes of the host's memory.
    pub fn host_bytes(&self, device: Device) -> usize {
        let is_host = usize::from(device == Device::Cpu);
        let product = |factors: &[usize]| factors.iter().copied().fold(1, usize::saturating_mul);
        let weights = product(&[3, self.matrix_bytes(), 1 + is_host * self.experts.div_ceil(self.ranks)]);
        let rows = product(&[self.most_tokens(), self.row_bytes(), 4 * self.ranks + is_host * 8 * self.topk]);
        [weights, rows, 2 * SHIFT * self.experts, is_host * host_sweep_bytes()]
            .into_iter()
            .fold(0, usize::saturating_add)
    }
}

/// What every rank draws alike. Experts' weights overlap, so that each rank can know those of all.
pub struct Data<'a> {
    model: &'a Model,
    gate_up: Vec<u8>,
    down: Vec<u8>,
    /// Of all ranks. In a call of n tokens, rank r has those from n * r on.
    pub tokens: Vec<u8>,
}

/// For the tokens of all ranks.
pub struct Routing {
    pub ids: Vec<i64>,
    pub weights: Vec<f32>,
}

/// What a check of some tokens has found.
#[derive(Clone, Copy, Default)]
pub struct Verdict {
    pub wrong: u64,
    pub error: f64,
}

impl Verdict {
    pub fn and(self, other: Self) -> Self {
        Self { wrong: self.wrong + other.wrong, error: self.error.max(other.error) }
    }

    fn of(error: f64) -> Self {
        Self { wrong: u64::from(error > MOST_ERROR), error }
    }
}

impl<'a> Data<'a> {
    pub fn new(model: &'a Model) -> Self {
        let draw =
            |seed, bytes: usize, columns: usize| values(model.dtype, seed, bytes / 2, (columns as f64).powf(-0.5));
        Self {
            model,
            gate_up: draw(1, 2 * model.matrix_bytes() + model.experts * SHIFT, model.hidden),
            down: draw(2, model.matrix_bytes() + model.experts * SHIFT, model.inter),
            tokens: draw(3, model.ranks * model.most_tokens() * model.row_bytes(), 1),
        }
    }

    /// Its gate and up weights, and its down weights.
    pub fn weights(&self, expert: usize) -> [&[u8]; 2] {
        let bytes = self.model.matrix_bytes();
        [&self.gate_up[expert * SHIFT..][..2 * bytes], &self.down[expert * SHIFT..][..bytes]]
    }

    pub fn token(&self, token: usize) -> &[u8] {
        &self.tokens[token * self.model.row_bytes()..][..self.model.row_bytes()]
    }

    pub fn routing(&self, seed: usize, tokens: usize) -> Routing {
        let (ids, weights) = routing(seed as u64, self.model.ranks * tokens, self.model.experts, self.model.topk);
        Routing { ids, weights }
    }

    /// Compares a sample of the `output` of `tokens` with `f64`, and looks for poison in all of it. Only the slots that
    /// name one of `experts` count.
    pub fn check(
        &self,
        routing: &Routing,
        (tokens, experts): (Range<usize>, Range<usize>),
        output: &[u8],
        effort: usize,
    ) -> Verdict {
        let Model { dtype, hidden, inter, topk, .. } = *self.model;
        let checked =
            (effort.saturating_mul((CHECKED_PRODUCTS / (3 * hidden * inter * topk)).max(2))).min(tokens.len());
        let mut jobs = Vec::new();
        for nth in (0..checked).map(|nth| nth * (tokens.len() - 1) / (checked - 1).max(1)) {
            let slots = (tokens.start + nth) * topk..(tokens.start + nth + 1) * topk;
            jobs.push((nth, Vec::from_iter(slots.filter(|&slot| experts.contains(&(routing.ids[slot] as usize))))));
        }
        let term = |slot: usize| {
            let [gate_up, down] = self.weights(routing.ids[slot] as usize);
            Layer { dtype, experts: 1, hidden, inter, gate_up, down }.token(
                self.token(slot / topk),
                &[0],
                &routing.weights[slot..=slot],
            )
        };
        let slots = Vec::from_iter(jobs.iter().flat_map(|(_, slots)| slots.iter().copied()));
        let share = slots.len().div_ceil(thread::available_parallelism().map_or(1, usize::from)).max(1);
        let mut terms = thread::scope(|scope| {
            let start = |slots: &'_ [usize]| {
                let slots = slots.to_vec();
                scope.spawn(move || Vec::from_iter(slots.into_iter().map(term)))
            };
            let threads = Vec::from_iter(slots.chunks(share).map(start));
            Vec::from_iter(threads.into_iter().flat_map(|thread| thread.join().expect("the reference does not panic")))
        })
        .into_iter();
        let verdict = |(nth, slots): &(usize, Vec<usize>)| {
            let mut right = vec![0.0; hidden];
            for term in terms.by_ref().take(slots.len()) {
                right.iter_mut().zip(term).for_each(|(sum, term)| *sum += term);
            }
            Verdict::of(relative_error(dtype, &output[nth * 2 * hidden..][..2 * hidden], &right))
        };
        let unwritten = output.chunks(2 * hidden).filter(|row| effort > 0 && row.as_chunks().0.contains(&[u8::MAX; 2]));
        jobs.iter().map(verdict).fold(Verdict { wrong: unwritten.count() as u64, error: 0.0 }, Verdict::and)
    }

    /// Of an exchange with no experts in it: the `rows` that arrived for `experts` must be their tokens, in order, and
    /// the `output` of `tokens` those tokens again, since a token's route weights add up to 1.
    pub fn check_exchange(
        &self,
        routing: &Routing,
        (tokens, experts): (Range<usize>, Range<usize>),
        rows: &[u8],
        output: &[u8],
    ) -> Verdict {
        let (topk, bytes) = (self.model.topk, self.model.row_bytes());
        let mut slots =
            Vec::from_iter((0..routing.ids.len()).filter(|&slot| experts.contains(&(routing.ids[slot] as usize))));
        slots.sort_by_key(|&slot| routing.ids[slot]);
        let sources = slots.into_iter().map(|slot| slot / topk).zip(rows.chunks(bytes));
        let wrong = sources.chain(tokens.zip(output.chunks(bytes))).filter(|&(token, row)| row != self.token(token));
        Verdict { wrong: wrong.count() as u64, error: 0.0 }
    }
}
