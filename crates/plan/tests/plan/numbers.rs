//! What the verifier takes on trust, on real bytes: the sizes of rounds, lanes side by side, and one call after
//! another.

use oxccl_core::Collective::{self, *};
use oxccl_core::{DataType, ReduceOp};
use oxccl_plan::{Request, Topology};
use oxccl_reference::{Data, fill, reduce_with};

use crate::executor::{self, Arguments, Call, bytes, floats, tree};
use crate::random::Random;
use crate::support::plans;

/// So little that calls take many rounds.
const SCRATCH_BYTES: u32 = 12_000;

#[test]
fn consecutive_calls_give_the_promised_bits() {
    let (mut most_rounds, mut most_lanes) = (0, 0);
    for seed in 0..150 {
        let mut random = Random::new(seed);
        let planner = random.planner(7, 4).with_scratch(SCRATCH_BYTES);
        let topology = planner.topology();
        let mut calls = Vec::from_iter((0..6).map(|_| {
            let collective = random.pick(&[Collective::ALL, &[AllReduce; 3]].concat());
            let most_count = random.pick(&[3, if collective.has_parts() { 100 } else { 3000 }]);
            let mut request = random.request(collective, topology.ranks(), most_count);
            request.dtype = random.pick(&[DataType::F16, DataType::Bf16, DataType::F32, DataType::F8E4M3]);
            let mut plans = plans(&planner, request);
            // Other orders have no bits to compare with.
            let is_exact = !collective.reduces() || matches!(request.op, ReduceOp::Min | ReduceOp::Max);
            plans.retain(|plan| is_exact || plan.choice().algorithm.keeps_order());
            let plan = random.pick(&plans);
            assert!(plan.scratch_bytes() <= SCRATCH_BYTES as usize);
            (most_rounds, most_lanes) = (most_rounds.max(plan.rounds()), most_lanes.max(plan.choice().lanes));
            let arguments = (0..topology.ranks()).map(|rank| arguments(request, rank, topology.ranks(), &mut random));
            Call { request, plan, arguments: arguments.collect() }
        }));
        let wanted = Vec::from_iter(calls.iter().map(|call| expected(topology, call)));
        executor::run(&mut calls, SCRATCH_BYTES as usize, &mut random);
        for (call, wanted) in calls.iter().zip(wanted) {
            let outputs = call.arguments.iter().map(|it| &it.memory[it.output.clone()]);
            assert!(outputs.eq(&wanted), "seed {seed}: {:?}, {:?}", call.request, call.plan.choice());
        }
    }
    assert!(most_lanes > 1 && most_rounds > 2 * most_lanes, "{most_rounds} rounds, {most_lanes} lanes");
}

/// Half of the ranks make the call in place.
fn arguments(request: Request, rank: usize, ranks: usize, random: &mut Random) -> Arguments {
    let Request { collective, count, dtype, root, .. } = request;
    let call = oxccl_core::Call::new(collective, std::ptr::null(), std::ptr::null_mut(), count, dtype).with_root(root);
    let (input, output) = (call.send_bytes(rank, ranks), call.recv_bytes(rank, ranks));
    let own_part = rank * call.bytes();
    let (input_at, output_at) = match collective {
        _ if random.one_in(2) => (0, input),
        AllGather | Gather => (own_part, 0),
        ReduceScatter | Scatter => (0, own_part),
        _ => (0, 0),
    };
    let mut data = |len| {
        let mut bytes = vec![0; len];
        fill(dtype, Data::Ordinary, random.below(1 << 30) as u64, &mut bytes);
        bytes
    };
    Arguments {
        memory: data((input_at + input).max(output_at + output)),
        input: input_at..input_at + input,
        output: output_at..output_at + output,
        scalar: floats(dtype, &data(dtype.size()))[0],
        bias: floats(dtype, &data(if request.biased { output } else { 0 })),
    }
}

/// Each rank's output.
fn expected(topology: &Topology, call: &Call) -> Vec<Vec<u8>> {
    let Request { collective, count, dtype, root, biased, .. } = call.request;
    let inputs = Vec::from_iter(call.arguments.iter().map(|it| &it.memory[it.input.clone()]));
    let part = |whole: &[u8], rank| whole[rank * count * dtype.size()..][..count * dtype.size()].to_vec();
    let total = if collective.reduces() { total(topology, call, &inputs) } else { Vec::new() };
    let rounded = bytes(dtype, total.iter().copied());
    let output = |(rank, arguments): (usize, &Arguments)| match collective {
        _ if arguments.output.is_empty() => Vec::new(),
        AllReduce if biased => bytes(dtype, total.iter().zip(&arguments.bias).map(|(total, bias)| total + bias)),
        AllReduce | Reduce => rounded.clone(),
        ReduceScatter => part(&rounded, rank),
        AllGather | Gather => inputs.concat(),
        Broadcast => inputs[root].to_vec(),
        Scatter => part(inputs[root], rank),
        _ => inputs.iter().flat_map(|input| part(input, rank)).collect(),
    };
    call.arguments.iter().enumerate().map(output).collect()
}

/// Before the bias and the last rounding.
fn total(topology: &Topology, call: &Call, inputs: &[&[u8]]) -> Vec<f32> {
    let Request { dtype, op, premultiplied, .. } = call.request;
    let (hosts, values) = (0..topology.hosts(), Vec::from_iter(inputs.iter().map(|input| floats(dtype, input))));
    let scalar = |rank: usize| if premultiplied { call.arguments[rank].scalar } else { 1.0 };
    let scales = op == ReduceOp::Avg && matches!(dtype, DataType::F16 | DataType::F8E4M3);
    let most = hosts.clone().map(|host| topology.members(host).len()).max().unwrap();
    let scale = if scales { most.next_power_of_two() as f32 } else { 1.0 };
    let element = |index: usize| {
        let sum =
            |host| tree(op, &Vec::from_iter(topology.members(host).iter().map(|&it| values[it][index] * scalar(it))));
        let partials = || floats(dtype, &bytes(dtype, hosts.clone().map(|host| sum(host) / scale)));
        let total = if hosts.len() == 1 { sum(0) } else { tree(op, &partials()) * scale };
        if op == ReduceOp::Avg { total / inputs.len() as f32 } else { total }
    };
    let total = Vec::from_iter((0..values[0].len()).map(element));
    if hosts.len() == 1 && !premultiplied {
        assert_eq!(bytes(dtype, total.iter().copied()), reduce_with(dtype, op, inputs, None, None));
    }
    total
}
