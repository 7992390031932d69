//! The verifier rejects planted faults.

use oxccl_core::{Collective, DataType, ReduceOp};

use super::FaultKind::*;
use super::*;
use crate::{Algorithm, Buffer, Event, MAX_CREDITS, Phase, Planner, Policy, Request, Topology};

type Program = Vec<(Phase, Step)>;

/// What is found in a plan for 6 hosts of 3 ranks, once `plant` has changed the steps of all ranks.
fn found(request: Request, algorithm: Algorithm, plant: impl FnOnce(&mut [Program])) -> Option<FaultKind> {
    let planner = Planner::new(Topology::uniform(6, 3).unwrap(), Policy::default());
    let plan = planner.candidates(request).unwrap().into_iter().find(|it| it.0 == algorithm).unwrap().1.unwrap();
    let mut programs =
        Vec::from_iter((0..18).map(|rank| plan.stages(rank, 0).into_iter().flat_map(in_phase).collect()));
    plant(&mut programs);
    check(&plan, |rank| programs[rank].clone().into_iter(), &mut Proof::default()).err().map(|fault| fault.kind)
}

const HALVING: Algorithm = Algorithm::Halving { radix: 2 };

fn average() -> Request {
    Request { op: ReduceOp::Avg, biased: true, ..Request::new(Collective::AllReduce, 1000, DataType::F16) }
}

/// As [`found`], for rank 0 in an average.
fn in_average(plant: impl FnOnce(&mut Program)) -> Option<FaultKind> {
    found(average(), HALVING, |programs| plant(&mut programs[0]))
}

fn first(program: &Program, is_wanted: impl Fn(&Step) -> bool) -> usize {
    program.iter().position(|(_, step)| is_wanted(step)).unwrap()
}

fn waits_for(event: Event) -> impl Fn(&Step) -> bool {
    move |step| matches!(step, Step::Wait { event: it, .. } if *it == event)
}

fn reductions(
    program: &mut Program,
) -> impl Iterator<Item = (&mut [crate::Span], &mut crate::Span, &mut crate::Arithmetic)> {
    program.iter_mut().filter_map(|(_, step)| match step {
        Step::Reduce { inputs, to, arithmetic } => Some((&mut **inputs, to, arithmetic)),
        _ => None,
    })
}

#[test]
fn no_step_can_be_left_out() {
    let moves = |collective| Request::new(collective, 10, DataType::U8);
    let cases = [
        (average(), HALVING),
        (Request::new(Collective::Barrier, 0, DataType::U8), Algorithm::Exchange { radix: 8 }),
        (moves(Collective::ReduceScatter), Algorithm::Ring),
        (moves(Collective::AllToAll), Algorithm::Relay),
    ];
    for (request, algorithm) in cases {
        let mut steps = 0;
        assert_eq!(found(request, algorithm, |programs| steps = programs[0].len()), None);
        for index in 0..steps {
            assert!(
                found(request, algorithm, |programs| drop(programs[0].remove(index))).is_some(),
                "{algorithm} {index}"
            );
        }
    }
}

#[test]
fn ranks_that_all_wait_before_they_give_credit_deadlock() {
    let wait_first = |program: &mut Program| {
        let wait = program.remove(first(program, waits_for(Event::Credit)));
        program.insert(0, wait);
    };
    assert_eq!(found(average(), HALVING, |programs| programs.iter_mut().for_each(wait_first)), Some(Deadlock));
}

#[test]
fn a_put_without_a_credit_races_even_if_the_credit_happened_to_come_first() {
    // The last rank starts last, so its neighbours' credits are there already.
    let skip_wait =
        |programs: &mut [Program]| drop(programs[17].remove(first(&programs[17], waits_for(Event::Credit))));
    assert_eq!(found(average(), HALVING, skip_wait), Some(Race));
}

#[test]
fn a_read_before_the_wait_races() {
    let read_early = |program: &mut Program| {
        let reduce = first(program, |step| matches!(step, Step::Reduce { .. }));
        program.swap(reduce - 1, reduce);
    };
    assert_eq!(in_average(read_early), Some(Race));
}

#[test]
fn two_credits_for_one_slot_race() {
    let share_slot = |program: &mut Program| {
        let Step::Signal { credit: taken, .. } = program[0].1 else { panic!() };
        let Step::Signal { credit, .. } = &mut program[1].1 else { panic!() };
        *credit = taken;
    };
    assert_eq!(in_average(share_slot), Some(Race));
}

#[test]
fn a_credit_that_outlives_the_round_would_let_a_peer_write_into_the_next_call() {
    assert_eq!(in_average(|program| program.push(program[0].clone())), Some(Leftover));
}

#[test]
fn scratch_from_an_earlier_call_is_not_read() {
    let skip_sum = |program: &mut Program| drop(program.remove(first(program, |it| matches!(it, Step::Reduce { .. }))));
    assert_eq!(in_average(skip_sum), Some(Leftover));
}

#[test]
fn scratch_and_queues_are_finite() {
    let overrun = |program: &mut Program| reductions(program).next().unwrap().1.buffer = Buffer::Scratch(1 << 20);
    assert_eq!(in_average(overrun), Some(Malformed));
    let flood = |program: &mut Program| {
        let Step::Signal { to, credit } = program[0].1 else { panic!() };
        let cell = |index| Step::Signal { to, credit: crate::Span { buffer: Buffer::Scratch(index * 12), ..credit } };
        *program = (0..=MAX_CREDITS as u32).map(|index| (Phase::WithinHost, cell(index))).collect();
    };
    assert_eq!(in_average(flood), Some(Malformed));
}

#[test]
fn a_stage_within_the_host_stays_there() {
    assert_eq!(in_average(|program| program.iter_mut().for_each(|it| it.0 = Phase::WithinHost)), Some(Malformed));
}

#[test]
fn another_order_of_adds_is_wrong() {
    assert_eq!(in_average(|program| reductions(program).next().unwrap().0.rotate_left(1)), Some(WrongResult));
}

#[test]
fn an_input_counted_twice_is_wrong_in_any_order() {
    let twice = |programs: &mut [Program]| {
        let (inputs, ..) = reductions(&mut programs[0]).next().unwrap();
        inputs[2] = inputs[1];
    };
    assert_eq!(
        found(Request::new(Collective::AllReduce, 100, DataType::I32), Algorithm::Ring, twice),
        Some(WrongResult)
    );
}

#[test]
fn a_rounding_too_many_is_wrong() {
    let round_and_widen = |program: &mut Program| {
        let index = first(program, |step| matches!(step, Step::Reduce { to, .. } if to.width == 4));
        let Step::Reduce { to, .. } = program[index].1 else { panic!() };
        let Step::Signal { credit: spent, .. } = program[0].1 else { panic!() };
        // The last stage's scratch is not in use yet.
        let Some((_, Step::Reduce { inputs, .. })) = program.last() else { panic!() };
        let narrow = crate::Span { buffer: inputs[0].buffer, cells: to.cells, width: spent.width };
        let convert =
            |from, to| (Phase::BetweenHosts, Step::Reduce { inputs: [from].into(), to, arithmetic: <_>::default() });
        program.splice(index + 1..index + 1, [convert(to, narrow), convert(narrow, to)]);
    };
    assert_eq!(in_average(round_and_widen), Some(WrongResult));
}

#[test]
fn each_piece_of_arithmetic_is_needed() {
    assert_eq!(in_average(|program| reductions(program).next().unwrap().2.exponent = 0), Some(WrongResult));
    assert_eq!(in_average(|program| reductions(program).last().unwrap().2.divide = false), Some(WrongResult));
    assert_eq!(in_average(|program| reductions(program).last().unwrap().2.bias = false), Some(WrongResult));
    let scaled = Request { premultiplied: true, ..Request::new(Collective::Reduce, 100, DataType::F32) };
    let unscaled = |programs: &mut [Program]| reductions(&mut programs[7]).next().unwrap().2.premultiply = false;
    assert_eq!(found(scaled, HALVING, unscaled), Some(WrongResult));
}

#[test]
fn a_part_sent_to_the_wrong_rank_is_wrong() {
    let misdirect = |programs: &mut [Program]| {
        let index = first(&programs[0], |step| matches!(step, Step::Put { .. }));
        let Step::Put { from, .. } = &mut programs[0][index].1 else { panic!() };
        from.cells = crate::Cells::at(from.cells.start as usize ^ 1, 1);
    };
    assert_eq!(
        found(Request::new(Collective::Scatter, 5, DataType::U8), Algorithm::Direct, misdirect),
        Some(WrongResult)
    );
}

#[test]
fn every_cell_of_the_output_is_written_once() {
    let one_short = |program: &mut Program| {
        let (inputs, to, _) = reductions(program).last().unwrap();
        to.cells.end -= 1;
        inputs[0].cells.end -= 1;
    };
    assert_eq!(in_average(one_short), Some(Coverage));
    assert_eq!(in_average(|program| program.push(program[program.len() - 1].clone())), Some(Coverage));
}

#[test]
fn an_input_is_not_read_after_the_output_is_written() {
    let read_late =
        |program: &mut Program| program.push(program[first(program, |it| matches!(it, Step::Put { .. }))].clone());
    assert_eq!(in_average(read_late), Some(InPlace));
}
