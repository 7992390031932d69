//! Runs plans on real bytes, as an executor would, with ranks and lanes advancing in a random order.
//!
//! Puts land at once in the receiver's one scratch, which all calls share. A rank starts its next call as soon as its
//! own lanes have finished. The arithmetic is that of floats of at most 32 bits.

use std::collections::{HashMap, VecDeque};
use std::iter::Peekable;
use std::ops::Range;

use oxccl_core::{DataType, ReduceOp};
use oxccl_plan::{Arithmetic, Buffer, Event, Plan, Request, Span, Stage, Step};
use oxccl_reference::{decode, encode};

use crate::random::Random;

/// One rank's arguments to one call. The input and the output are in one allocation, so that they can overlap.
#[derive(Clone)]
pub struct Arguments {
    pub memory: Vec<u8>,
    pub input: Range<usize>,
    pub output: Range<usize>,
    pub scalar: f32,
    pub bias: Vec<f32>,
}

pub struct Call<'a> {
    pub request: Request,
    pub plan: Plan<'a>,
    pub arguments: Vec<Arguments>,
}

/// Each step with its round.
type Lane<'a> = Peekable<Box<dyn Iterator<Item = (usize, Step)> + 'a>>;

/// From a sender to a receiver, on one lane.
#[derive(Default)]
struct Channel {
    credits: VecDeque<Range<usize>>,
    signals: [usize; 2],
}

pub fn run(calls: &mut [Call], scratch_bytes: usize, random: &mut Random) {
    let ranks = calls[0].arguments.len();
    let mut world = World { scratch: vec![vec![0xa5; scratch_bytes]; ranks], channels: HashMap::new() };
    let mut running = Vec::from_iter((0..ranks).map(|rank| (rank, 0, lanes(calls[0].plan, rank))));
    let mut idle = 0;
    while !running.is_empty() {
        let index = random.below(running.len());
        let (rank, call, open) = &mut running[index];
        let chosen = random.below(open.len());
        let (lane, steps) = &mut open[chosen];
        for _ in 0..=random.below(40) {
            let Some((round, step)) = steps.peek() else { break };
            if !world.step(&mut calls[*call], *rank, *lane, *round, step) {
                break;
            }
            (idle, _) = (0, steps.next());
        }
        idle += 1;
        assert!(idle < 1_000_000, "no rank can go on");
        if steps.peek().is_none() {
            drop(open.swap_remove(chosen));
        }
        if open.is_empty() {
            *call += 1;
            match calls.get(*call) {
                Some(next) => *open = lanes(next.plan, *rank),
                None => drop(running.swap_remove(index)),
            }
        }
    }
}

fn lanes(plan: Plan<'_>, rank: usize) -> Vec<(usize, Lane<'_>)> {
    let count = plan.choice().lanes;
    let lane = |lane| {
        let steps =
            move |round| plan.stages(rank, lane).into_iter().flat_map(Stage::into_steps).map(move |it| (round, it));
        (
            lane,
            (Box::new((lane..plan.rounds()).step_by(count).flat_map(steps)) as Box<dyn Iterator<Item = _>>).peekable(),
        )
    };
    (0..count).map(lane).collect()
}

struct World {
    scratch: Vec<Vec<u8>>,
    channels: HashMap<[usize; 3], Channel>,
}

impl World {
    /// False if it must wait.
    fn step(&mut self, call: &mut Call, rank: usize, lane: usize, round: usize, step: &Step) -> bool {
        match *step {
            Step::Signal { to, credit } => {
                let channel = self.channels.entry([to, rank, lane]).or_default();
                channel.credits.extend(call.plan.bytes(credit, round));
                channel.signals[Event::Credit as usize] += 1;
            }
            Step::Wait { from, event } => {
                let ends = if event == Event::Credit { [rank, from, lane] } else { [from, rank, lane] };
                let signals = &mut self.channels.entry(ends).or_default().signals[event as usize];
                return signals.checked_sub(1).map(|fewer| *signals = fewer).is_some();
            }
            Step::Put { to, from } => {
                let bytes = self.read(call, rank, round, from);
                let channel = self.channels.get_mut(&[rank, to, lane]).unwrap();
                self.scratch[to][channel.credits.pop_front().unwrap()].copy_from_slice(&bytes);
                channel.signals[Event::Put as usize] += 1;
            }
            Step::Copy { from, to } => {
                let bytes = self.read(call, rank, round, from);
                self.write(call, rank, round, to, &bytes);
            }
            Step::Reduce { ref inputs, to, arithmetic } => {
                let bytes = self.reduce(call, rank, round, inputs, to, arithmetic);
                self.write(call, rank, round, to, &bytes);
            }
        }
        true
    }

    fn reduce(
        &mut self,
        call: &mut Call,
        rank: usize,
        round: usize,
        inputs: &[Span],
        to: Span,
        how: Arithmetic,
    ) -> Vec<u8> {
        let Request { dtype, op, .. } = call.request;
        let type_of = |span: Span| if usize::from(span.width) == dtype.size() { dtype } else { DataType::F32 };
        let operands =
            Vec::from_iter(inputs.iter().map(|&span| floats(type_of(span), &self.read(call, rank, round, span))));
        let Arguments { scalar, bias, .. } = &call.arguments[rank];
        let first = call.plan.bytes(Span { buffer: Buffer::Output, width: 1, ..to }, round).next().unwrap().start;
        let element = |index: usize| {
            let values = operands.iter().map(|it| if how.premultiply { it[index] * scalar } else { it[index] });
            let value = tree(op, &Vec::from_iter(values)) * 2f32.powi(how.exponent.into());
            let value = if how.divide { value / call.arguments.len() as f32 } else { value };
            if how.bias { value + bias[first + index] } else { value }
        };
        bytes(type_of(to), (0..operands[0].len()).map(element))
    }

    fn buffer<'a>(&'a mut self, arguments: &'a mut Arguments, rank: usize, buffer: Buffer) -> &'a mut [u8] {
        match buffer {
            Buffer::Input => &mut arguments.memory[arguments.input.clone()],
            Buffer::Output => &mut arguments.memory[arguments.output.clone()],
            Buffer::Scratch(_) => &mut self.scratch[rank],
        }
    }

    fn read(&mut self, call: &mut Call, rank: usize, round: usize, span: Span) -> Vec<u8> {
        let buffer = &*self.buffer(&mut call.arguments[rank], rank, span.buffer);
        call.plan.bytes(span, round).flat_map(|range| &buffer[range]).copied().collect()
    }

    fn write(&mut self, call: &mut Call, rank: usize, round: usize, span: Span, mut bytes: &[u8]) {
        let buffer = self.buffer(&mut call.arguments[rank], rank, span.buffer);
        for range in call.plan.bytes(span, round) {
            buffer[range.clone()].copy_from_slice(bytes.split_off(..range.len()).unwrap());
        }
        assert!(bytes.is_empty());
    }
}

/// Pairs neighbours until one value is left, which is the fixed order read from its leaves.
pub fn tree(op: ReduceOp, values: &[f32]) -> f32 {
    let combine = |a: f32, b: f32| match op {
        ReduceOp::Prod => a * b,
        ReduceOp::Max => a.max(b),
        ReduceOp::Min => a.min(b),
        _ => a + b,
    };
    match values {
        [only] => *only,
        _ => tree(op, &Vec::from_iter(values.chunks(2).filter_map(|pair| pair.iter().copied().reduce(combine)))),
    }
}

pub fn floats(dtype: DataType, bytes: &[u8]) -> Vec<f32> {
    bytes.chunks(dtype.size()).map(|element| decode(dtype, element) as f32).collect()
}

pub fn bytes(dtype: DataType, values: impl ExactSizeIterator<Item = f32>) -> Vec<u8> {
    let mut bytes = vec![0; values.len() * dtype.size()];
    values.zip(bytes.chunks_mut(dtype.size())).for_each(|(value, element)| encode(dtype, value.into(), element));
    bytes
}
