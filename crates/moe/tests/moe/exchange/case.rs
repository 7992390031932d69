//! One dispatch and its combine: every rank's inputs, and what they must give, by scalar arithmetic.

use oxccl::{Communicator, DataType};
use oxccl_moe::ExchangeConfig;
use oxccl_moe::raw::{Arrivals, Carries, Combine, Dispatch};
use oxccl_reference::{Data, Random, decode, encode, fill};

use super::ranks::{Memory, Rank};

pub type Exchange<'a> = oxccl_moe::Exchange<&'a Communicator>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ids {
    /// With dropped slots, experts that a token names twice, and ranks that have fewer tokens or none.
    Ragged,
    Full,
    OneExpert,
    AllDropped,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wire {
    Plain,
    /// Made and undone by the exchange.
    Fp8Between,
    Fp8Out,
    Fp8Throughout,
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub config: ExchangeConfig,
    pub ids: Ids,
    /// Of the ids, and of all else.
    pub seeds: (u64, u64),
    pub wire: Wire,
    pub carries: Carries,
    pub is_weighted: bool,
    /// With infinities, NaNs and subnormals.
    pub is_hostile: bool,
}

impl Case {
    pub fn new(config: ExchangeConfig, seed: u64) -> Self {
        let (ids, wire, carries) = (Ids::Ragged, Wire::Plain, Carries::Both);
        Self { config, ids, seeds: (seed, seed), wire, carries, is_weighted: true, is_hostile: false }
    }

    pub fn ids_of(&self, rank: usize) -> Vec<i64> {
        let ExchangeConfig { experts, topk, max_tokens, .. } = self.config;
        let mut random = Random(self.seeds.0 << 16 | rank as u64);
        let tokens = match (self.ids, (rank as u64 + self.seeds.0) % 3) {
            (Ids::Ragged, 1) => 0,
            (Ids::Ragged, 2) => 1 + random.up_to(max_tokens - 1),
            _ => max_tokens,
        };
        let draw = |_| match self.ids {
            Ids::Ragged if random.up_to(4) == 0 => -1,
            Ids::Ragged | Ids::Full => random.up_to(experts - 1) as i64,
            Ids::OneExpert => (self.seeds.0 % experts as u64) as i64,
            Ids::AllDropped => -1,
        };
        (0..tokens * topk).map(draw).collect()
    }

    /// The source rank and slot of each row that arrives at `rank`, and the offsets.
    pub fn arrivals(&self, rank: usize, size: usize) -> (Vec<(usize, usize)>, Vec<i32>) {
        let (all, experts) = (Vec::from_iter((0..size).map(|source| self.ids_of(source))), self.config.experts);
        let (mut rows, mut offsets) = (Vec::new(), vec![0]);
        for expert in rank * experts / size..(rank + 1) * experts / size {
            for (source, ids) in all.iter().enumerate() {
                rows.extend((0..ids.len()).filter(|&slot| ids[slot] == expert as i64).map(|slot| (source, slot)));
            }
            offsets.push(rows.len() as i32);
        }
        (rows, offsets)
    }

    /// A token, or with `is_result` what an expert makes for a slot.
    pub fn row(&self, rank: usize, index: usize, is_result: bool) -> Vec<u8> {
        let seed = self.seeds.1 << 40 | (rank << 24 | index << 1 | usize::from(is_result)) as u64;
        let ExchangeConfig { dtype, hidden, .. } = self.config;
        let mut row = vec![0; 2 * hidden];
        fill(dtype, if self.is_hostile { Data::Hostile } else { Data::Ordinary }, seed, &mut row);
        // An infinity makes NaNs of all that shares its scale, so most rows have only values below 2.
        if self.is_hostile && !index.is_multiple_of(4) {
            row.chunks_mut(2).filter(|it| it[1] & 0x7f > 0x3f).for_each(|it| it[1] &= 0xbf);
        }
        // A group of zeros has a scale too.
        row.iter_mut().take(if index == 1 { 256 } else { 0 }).for_each(|byte| *byte = 0);
        row
    }

    /// A slot's route weight, which is also what travels with it.
    pub fn weight(&self, rank: usize, slot: usize) -> f32 {
        Random(self.seeds.1 << 40 | (rank << 24 | slot) as u64).up_to(2000) as f32 / 999.0 - 1.0
    }

    fn quantized(&self, row: &[u8]) -> (Vec<u8>, Vec<f32>) {
        let (mut codes, mut scales) = (Vec::new(), Vec::new());
        for group in self.floats(row).chunks(128) {
            let largest = group.iter().filter(|it| !it.is_nan()).fold(1e-4f32, |most, it| most.max(it.abs()));
            codes.extend(group.iter().flat_map(|value| rounded(DataType::F8E4M3, value * (448.0 / largest))));
            scales.push(largest / 448.0);
        }
        (codes, scales)
    }

    /// What a token becomes, and its scales.
    fn delivered(&self, row: Vec<u8>) -> (Vec<u8>, Vec<f32>) {
        match self.wire {
            Wire::Plain => (row, Vec::new()),
            Wire::Fp8Between => {
                let (codes, scales) = self.quantized(&row);
                let value = |nth: usize| decode(DataType::F8E4M3, &codes[nth..=nth]) as f32 * scales[nth / 128];
                ((0..codes.len()).flat_map(|nth| rounded(self.config.dtype, value(nth))).collect(), Vec::new())
            }
            _ => self.quantized(&row),
        }
    }

    pub fn combined(&self, rank: usize) -> Vec<u8> {
        let (ids, ExchangeConfig { dtype, hidden, topk, .. }) = (self.ids_of(rank), self.config);
        let sum = |token: usize| {
            let mut sums = vec![0f32; hidden];
            for slot in (token * topk..(token + 1) * topk).filter(|&slot| ids[slot] >= 0) {
                let weight = if self.is_weighted { self.weight(rank, slot) } else { 1.0 };
                sums.iter_mut().zip(self.floats(&self.row(rank, slot, true))).for_each(|(sum, it)| *sum += weight * it);
            }
            sums
        };
        (0..ids.len() / topk).flat_map(sum).flat_map(|sum| rounded(dtype, sum)).collect()
    }

    fn floats(&self, row: &[u8]) -> Vec<f32> {
        row.chunks(2).map(|bytes| decode(self.config.dtype, bytes) as f32).collect()
    }
}

/// A NaN has all bits set but the sign.
fn rounded(dtype: DataType, value: f32) -> impl Iterator<Item = u8> {
    let mut bytes = if dtype.size() == 1 { [0x7f, 0] } else { [0xff, 0x7f] };
    if !value.is_nan() {
        encode(dtype, value.into(), &mut bytes[..dtype.size()]);
    }
    bytes.into_iter().take(dtype.size())
}

/// One rank's buffers for a case.
pub struct Prepared<'a> {
    rank: &'a Rank,
    pub case: Case,
    pub dispatch: Dispatch,
    pub arrivals: Arrivals,
    pub combine: Combine,
    pub ids: Memory<'a>,
    pub offsets: Memory<'a>,
    /// The input, its scales, the weights, the results and their values.
    inputs: [Memory<'a>; 5],
    /// The rows, their scales and values, the output and its values.
    outputs: [Memory<'a>; 5],
    routing: Memory<'a>,
}

impl<'a> Prepared<'a> {
    /// With room for `capacity` rows, or else for just those that arrive.
    pub fn new(rank: &'a Rank, exchange: &Exchange, case: Case, capacity: Option<usize>) -> Self {
        let ExchangeConfig { hidden, topk, .. } = case.config;
        let (slots, groups) = (case.ids_of(rank.rank).len(), hidden.div_ceil(128));
        let (tokens, arrived) = (slots / topk, case.arrivals(rank.rank, rank.size).0.len());
        let (capacity, most) = (capacity.unwrap_or(arrived), capacity.unwrap_or(0).max(arrived));
        let (takes_fp8, gives_fp8) =
            (case.wire == Wire::Fp8Throughout, matches!(case.wire, Wire::Fp8Out | Wire::Fp8Throughout));
        let bytes = |is_fp8| if is_fp8 { (hidden, 4 * groups) } else { (2 * hidden, 0) };
        let ((token, token_scales), (row, row_scales)) = (bytes(takes_fp8), bytes(gives_fp8));
        let inputs =
            [tokens * token, tokens * token_scales, 4 * slots, 2 * most * hidden, 4 * most].map(|it| rank.blank(it));
        let outputs = [capacity * row, capacity * row_scales, 4 * capacity, 2 * tokens * hidden, 4 * slots]
            .map(|it| rank.blank(it));
        let (ids, offsets) = (rank.blank(8 * slots), rank.blank(4 * (exchange.local_experts() + 1)));
        let (routing, carries) = (rank.blank(exchange.routing_bytes()), case.carries);
        let dispatch = Dispatch {
            tokens,
            carries,
            fp8: case.wire != Wire::Plain,
            input: inputs[0].at(),
            input_scales: inputs[1].at(),
            ids: ids.at(),
            values: inputs[2].at(),
            routing: routing.at(),
            reuses_routing: false,
        };
        let arrivals = Arrivals {
            capacity,
            rows: outputs[0].at(),
            scales: outputs[1].at(),
            values: outputs[2].at(),
            offsets: offsets.at(),
        };
        let combine = Combine {
            tokens,
            carries,
            routing: routing.at(),
            capacity: None,
            rows: inputs[3].at(),
            weights: if case.is_weighted { inputs[2].at() } else { std::ptr::null() },
            output: outputs[3].at(),
            row_values: inputs[4].at(),
            values: outputs[4].at(),
        };
        let mut prepared = Self { rank, case, dispatch, arrivals, combine, ids, offsets, inputs, outputs, routing };
        prepared.load(case);
        prepared
    }

    /// Writes the inputs of a case that fits the buffers.
    pub fn load(&mut self, case: Case) {
        let (rank, ids) = (self.rank.rank, case.ids_of(self.rank.rank));
        let token = |token| case.row(rank, token, false);
        let pack =
            |row: Vec<u8>| if case.wire == Wire::Fp8Throughout { case.quantized(&row) } else { (row, Vec::new()) };
        let (rows, scales): (Vec<_>, Vec<_>) = (0..self.dispatch.tokens).map(token).map(pack).unzip();
        let arrived = case.arrivals(rank, self.rank.size).0;
        self.inputs[0].write(&rows.concat());
        self.inputs[1].write(&scales.concat());
        self.inputs[2].write(&Vec::from_iter((0..ids.len()).map(|slot| case.weight(rank, slot))));
        self.inputs[3]
            .write(&Vec::from_iter(arrived.iter().map(|&(source, slot)| case.row(source, slot, true))).concat());
        self.inputs[4].write(&Vec::from_iter(arrived.iter().map(|&(source, slot)| 3.0 + case.weight(source, slot))));
        self.ids.write(&ids);
        self.case = case;
    }

    /// Has it follow the routing of `earlier`, whose ids are the same.
    pub fn reusing(mut self, earlier: &Self) -> Self {
        (self.dispatch.routing, self.combine.routing) = (earlier.routing.at(), earlier.routing.at());
        (self.dispatch.ids, self.dispatch.reuses_routing) = (std::ptr::null(), true);
        self
    }

    pub fn dispatch(&self, exchange: &mut Exchange) -> oxccl::Result<()> {
        // SAFETY: the buffers have the call's sizes, and dropping them waits for it.
        unsafe { exchange.dispatch_raw(&self.dispatch, &self.arrivals, self.rank.raw_stream()) }
    }

    pub fn combine(&self, exchange: &mut Exchange) -> oxccl::Result<()> {
        // SAFETY: as above.
        unsafe { exchange.combine_raw(&self.combine, self.rank.raw_stream()) }
    }

    /// Makes both calls, and checks them.
    pub fn run(&self, exchange: &mut Exchange) {
        self.dispatch(exchange).and_then(|()| self.combine(exchange)).unwrap();
        self.rank.settle(exchange.comm()).unwrap();
        self.verify();
    }

    /// Compares all that should and should not have been written.
    pub fn verify(&self) {
        let (case, rank, ids) = (&self.case, self.rank.rank, self.case.ids_of(self.rank.rank));
        let (arrived, offsets) = case.arrivals(rank, self.rank.size);
        let (has_rows, has_values) = (case.carries != Carries::Values, case.carries != Carries::Rows);
        let row = |&(source, slot): &(usize, usize)| case.delivered(case.row(source, slot / case.config.topk, false));
        let (rows, scales): (Vec<_>, Vec<_>) = arrived.iter().filter(|_| has_rows).map(row).unzip();
        let values = arrived.iter().filter(|_| has_values).map(|&(source, slot)| case.weight(source, slot));
        let returned = |slot: usize| if ids[slot] < 0 { 0.0 } else { 3.0 + case.weight(rank, slot) };
        let returned = (0..ids.len()).filter(|_| has_values).map(returned);
        self.offsets.assert_holds(&offsets, format_args!("the offsets of {case:?}"));
        self.outputs[0].assert_holds(&rows.concat(), format_args!("the rows of {case:?}"));
        self.outputs[1].assert_holds(&scales.concat(), format_args!("the scales of {case:?}"));
        self.outputs[2].assert_holds(&Vec::from_iter(values), format_args!("the rows' values of {case:?}"));
        let output = if has_rows { case.combined(rank) } else { Vec::new() };
        self.outputs[3].assert_holds(&output, format_args!("the output of {case:?}"));
        self.outputs[4].assert_holds(&Vec::from_iter(returned), format_args!("the slots' values of {case:?}"));
        self.routing.read();
    }

    /// Makes the outputs blank again.
    pub fn clear(&mut self) {
        self.outputs.iter_mut().for_each(|output| output.write(&vec![super::ranks::BLANK; output.read().len()]));
    }

    pub fn check_guards(&self) {
        self.outputs.iter().chain([&self.offsets, &self.routing]).for_each(|memory| _ = memory.read());
    }

    /// For a dispatch that has failed.
    pub fn assert_nothing_arrived(&self) {
        self.outputs.iter().for_each(|output| output.assert_holds::<u8>(&[], format_args!("after a failure")));
        self.routing.read();
    }
}
