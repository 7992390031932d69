//! Calls that must fail, with an error that says why.

use std::time::Duration;
use std::{ptr, thread};

use oxccl::ErrorKind::{Aborted, InvalidArgument, InvalidUsage, Mismatch, Remote, Timeout, Unsupported};
use oxccl::{Communicator, Config, DataType, Device, ErrorKind, Result, bf16};
use oxccl_gpu::Graph;
use oxccl_moe::ExchangeConfig;
use oxccl_moe::raw::{Arrivals, Carries, Combine, Dispatch};

use super::case::{Case, Exchange, Ids, Prepared, Wire};
use super::ranks::{LAST_WORDS, Rank};
use super::results::tiny;
use crate::support::assert_refused;

fn full(seed: u64) -> Case {
    Case { ids: Ids::Full, ..Case::new(tiny(), seed) }
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(outcome: Result<T>, kinds: &[ErrorKind], words: &str) {
    let error = outcome.unwrap_err();
    assert!(kinds.contains(&error.kind()) && error.message().contains(words), "not {words:?}: {error:?}");
}

/// Each leaves the exchange usable.
pub fn refusals(rank: &Rank) {
    let (comm, stream, config) = (rank.join(), rank.raw_stream(), ExchangeConfig::new);
    for (config, words) in [
        (config(DataType::F32, 8, 1, 1, 1), "takes f16 or bf16, not f32"),
        (config(DataType::F16, 12, 1, 1, 1), "hidden is 12"),
        (config(DataType::F16, 8, 0, 1, 1), "experts is 0"),
        (config(DataType::F16, 8, 1, 65, 1), "topk is 65, and may be 64"),
        (config(DataType::F16, 8, 1, 1, usize::MAX), "max_tokens is"),
        (config(DataType::F16, 8, 1, 64, 1 << 30), "slots"),
        (tiny().max_rows(0), "max_rows is 0"),
    ] {
        assert_refused(Exchange::new(&comm, config), words);
    }
    let differing = config(DataType::Bf16, 48, 7 + usize::from(rank.rank == 1), 3, 5);
    assert_fails(
        Exchange::new(&comm, differing),
        &[InvalidUsage],
        "rank 0 made an exchange with experts 7, but rank 1 with 8",
    );

    // This one is left over, so no exchange may take it.
    if rank.device == Device::Cpu {
        comm.signal((rank.rank + 1) % rank.size, 127).unwrap();
    }
    let [mut exchange, mut odd] =
        [tiny(), config(DataType::Bf16, 8, 7, 3, 5)].map(|it| Exchange::new(&comm, it).unwrap());
    let good = Prepared::new(rank, &exchange, full(1), None);
    let (dispatch, arrivals, combine) = (good.dispatch, good.arrivals, good.combine);
    // SAFETY: the calls that are not refused have their buffers.
    unsafe {
        for (call, words) in [
            (Dispatch { tokens: 6, ..dispatch }, "6 tokens are more than the exchange's max_tokens 5"),
            (Dispatch { input: ptr::null(), ..dispatch }, "input is null"),
            (Dispatch { input: dispatch.input.add(1), ..dispatch }, "input is not aligned"),
            (Dispatch { ids: ptr::null(), ..dispatch }, "ids is null"),
            (Dispatch { values: ptr::null(), ..dispatch }, "values is null"),
            (Dispatch { routing: ptr::null_mut(), ..dispatch }, "routing is null"),
            (Dispatch { input_scales: dispatch.values, ..dispatch }, "without fp8"),
        ] {
            assert_refused(exchange.dispatch_raw(&call, &arrivals, stream), words);
        }
        assert_refused(odd.send_dispatch(&Dispatch { fp8: true, ..dispatch }, stream), "a multiple of 16");
        assert_refused(
            exchange.dispatch_raw(&dispatch, &Arrivals { rows: ptr::null_mut(), ..arrivals }, stream),
            "rows is null",
        );
        assert_refused(exchange.combine_raw(&Combine { output: ptr::null_mut(), ..combine }, stream), "output is null");
        assert_refused(exchange.combine_raw(&Combine { rows: combine.output, ..combine }, stream), "overlap");
        let shifted = Combine { capacity: Some(2), rows: combine.output.sub(96), ..combine };
        assert_refused(exchange.combine_raw(&shifted, stream), "output must not overlap rows");
        assert_refused(
            exchange.combine_raw(&Combine { row_values: combine.values, ..combine }, stream),
            "overlap row_values",
        );
        assert_refused(exchange.receive_dispatch(&arrivals, stream), "no dispatch has been sent");
        match rank.device {
            Device::Cpu => {
                assert_refused(exchange.send_dispatch(&dispatch, ptr::dangling_mut()), "stream must be null")
            }
            _ => assert_refused(
                exchange.send_dispatch(&Dispatch { ids: &0, ..dispatch }, stream),
                "ids is pageable host memory",
            ),
        }
        exchange.send_dispatch(&dispatch, stream).unwrap();
        assert_refused(exchange.send_combine(&combine, stream), "last dispatch has not been received");
        assert_refused(exchange.receive_combine(stream), "no combine has been sent");
        exchange.receive_dispatch(&arrivals, stream).unwrap();
    }
    let (mut routing, foreign, row) = (exchange.routing().unwrap(), odd.routing().unwrap(), [bf16::ZERO; 48]);
    assert_refused(exchange.combine(&foreign, &row, None, &mut { row }), "another exchange's");
    assert_refused(exchange.combine(&routing, &[0f32; 48], None, &mut [0.0; 48]), "not bf16");
    let words = if rank.device == Device::Cpu { "ids has 2 elements, not 3" } else { "tokens is on Cpu" };
    assert_refused(exchange.dispatch(&row, &[0, 0], &mut routing, &mut { row }, &mut []), words);
    if rank.device == Device::Cpu {
        assert_refused(comm.signal(0, 126), "signal 126 is in use by an exchange");
        assert_refused(comm.wait_signal(0, 125, 1), "signal 125 is in use by an exchange");
    }
    good.run(&mut exchange);
}

/// What shows only as a call runs.
pub fn faults(rank: &Rank) {
    let (last, is_on_cpu) = (rank.size - 1, rank.device == Device::Cpu);
    // The last rank is at fault, and the others go on until they need it. A CPU refuses what it can know in advance.
    let blame = |config, words: &str, is_foreseen: bool, work: &dyn Fn(&mut Exchange, &mut Prepared) -> Result<()>| {
        let comm = rank.join();
        let mut exchange = Exchange::new(&comm, config).unwrap();
        let mut prepared = Prepared::new(rank, &exchange, Case { config, ..full(1) }, None);
        let mut outcome = work(&mut exchange, &mut prepared).and_then(|()| rank.settle(&comm));
        if rank.is_last() && is_on_cpu && is_foreseen {
            assert_fails(outcome.clone(), &[InvalidArgument], words);
            comm.check().unwrap();
            comm.abort_with(outcome.clone().unwrap_err());
        } else if rank.is_last() {
            assert_fails(outcome, &[InvalidUsage], words);
        } else {
            outcome = outcome.and_then(|()| prepared.combine(&mut exchange)).and_then(|()| rank.settle(&comm));
            assert_fails(outcome, &[Remote], words);
        }
        end(rank, &comm);
    };
    for id in [7, -2, 1 << 32] {
        let words = format!("dispatch on rank {last}: token 3 names expert {id} in slot 2, but there are 7 experts");
        blame(tiny(), &words, true, &|exchange, prepared| {
            let mut ids = prepared.case.ids_of(rank.rank);
            if rank.is_last() {
                (ids[11], ids[14]) = (id, 99);
                prepared.ids.write(&ids);
            }
            let outcome = prepared.dispatch(exchange).and_then(|()| rank.settle(exchange.comm()));
            if rank.is_last() && is_on_cpu {
                prepared.assert_nothing_arrived();
            }
            outcome
        });
    }
    let arrived = full(1).arrivals(last, rank.size).0.len();
    let words = format!("{arrived} rows arrived, but the capacity is {}", arrived - 1);
    blame(tiny(), &words, false, &|exchange, prepared| {
        prepared.arrivals.capacity -= usize::from(rank.is_last());
        let outcome = prepared.dispatch(exchange).and_then(|()| rank.settle(exchange.comm()));
        if rank.is_last() {
            thread::sleep(Duration::from_millis(100));
            assert!(rank.stream.iter().all(|stream| !stream.is_idle().unwrap()), "the stream is not held");
            exchange.comm().abort_with(outcome.clone().unwrap_err());
            prepared.assert_nothing_arrived();
            assert!(is_on_cpu || prepared.offsets.read().iter().all(|&byte| byte == 0));
        }
        outcome
    });
    let words = format!("{} rows arrived, but the exchange's max_rows is 14", 15 * rank.size);
    blame(tiny().max_rows(14), &words, false, &|exchange, prepared| {
        prepared.ids.write(&[6i64; 15]);
        prepared.dispatch(exchange)
    });
    type Spoil = fn(&mut Combine);
    let spoilers: [(&str, Spoil); 3] = [
        ("tokens is 4, but the routing has 5", |call| call.tokens = 4),
        ("rows arrived, but it was given 1", |call| call.capacity = Some(1)),
        ("routing is not from a dispatch of this exchange", |call| call.routing = call.rows),
    ];
    for (words, spoil) in spoilers {
        blame(tiny(), words, true, &|exchange, prepared| {
            prepared.dispatch(exchange).and_then(|()| rank.settle(exchange.comm())).unwrap();
            rank.meet();
            if rank.is_last() {
                spoil(&mut prepared.combine);
            }
            prepared.combine(exchange)
        });
    }
    disagreements(rank);
}

fn disagreements(rank: &Rank) {
    type Call = fn(&mut Exchange, &mut [Prepared; 2]) -> Result<()>;
    let calls: [(&str, Call); 3] = [
        ("a dispatch of fp8 rows and values on", |exchange, both| both[1].dispatch(exchange)),
        ("a combine of rows and values by the routing of call #2", |exchange, both| both[1].combine(exchange)),
        ("a combine of values by the routing of call #1", |exchange, both| {
            both[0].combine.carries = Carries::Values;
            both[0].combine(exchange)
        }),
    ];
    for (words, odd_call) in calls {
        let comm = rank.join();
        let mut exchange = Exchange::new(&comm, tiny()).unwrap();
        let mut both =
            [full(1), Case { wire: Wire::Fp8Out, ..full(2) }].map(|it| Prepared::new(rank, &exchange, it, None));
        both.iter().try_for_each(|it| it.dispatch(&mut exchange)).and_then(|()| rank.settle(&comm)).unwrap();
        rank.meet();
        let outcome = if rank.is_last() { odd_call(&mut exchange, &mut both) } else { both[0].combine(&mut exchange) };
        let outcome = outcome.and_then(|()| rank.settle(&comm));
        assert_fails(outcome.clone(), &[Mismatch, Remote], "ranks disagree: call #3 of an exchange is");
        assert_fails(outcome, &[Mismatch, Remote], words);
        end(rank, &comm);
        both.iter().for_each(Prepared::check_guards);
    }
}

/// Lets the streams go on, once every rank has its error.
fn end(rank: &Rank, comm: &Communicator) {
    rank.meet();
    comm.abort();
    rank.stream.iter().for_each(|stream| stream.synchronize().unwrap());
    rank.meet();
}

/// Rank 0 aborts while it waits for the last, which then learns of that in its own call.
pub fn abort(rank: &Rank) {
    let comm = rank.join();
    let mut exchange = Exchange::new(&comm, tiny()).unwrap();
    let prepared = Prepared::new(rank, &exchange, full(1), None);
    prepared.run(&mut exchange);
    rank.meet();
    let mut calls = || {
        prepared
            .dispatch(&mut exchange)
            .and_then(|()| prepared.combine(&mut exchange))
            .and_then(|()| rank.settle(&comm))
    };
    if rank.rank == 0 {
        thread::scope(|scope| {
            scope.spawn(|| (thread::sleep(Duration::from_millis(100)), comm.abort()));
            assert_fails(calls(), &[Aborted], "rank 0 aborted");
        });
        rank.stream.iter().for_each(|stream| stream.synchronize().unwrap());
    }
    if rank.rank == 0 || rank.is_last() {
        let token = &mut [0u8];
        if rank.rank == 0 { rank.side.send(token, rank.size - 1) } else { rank.side.recv(token, 0) }.unwrap();
    }
    if rank.rank != 0 {
        assert_fails(calls(), &[Remote], "rank 0");
    }
    end(rank, &comm);
}

/// Rank 0's send is queued behind a collective that it gives up, so its input may be anything.
pub fn abort_before_a_send(rank: &Rank) {
    let (comm, stream) = (rank.join(), rank.stream.as_ref().unwrap());
    let mut exchange = Exchange::new(&comm, tiny()).unwrap();
    let prepared = Prepared::new(rank, &exchange, full(1), None);
    if rank.rank == 0 {
        comm.on(stream).barrier().unwrap();
        // SAFETY: the buffers have the call's sizes, and outlive it.
        unsafe { exchange.send_dispatch(&prepared.dispatch, stream.as_raw()).unwrap() };
        comm.abort();
        stream.synchronize().unwrap();
    }
    rank.meet();
    if rank.rank != 0 {
        assert_fails(prepared.dispatch(&mut exchange).and_then(|()| rank.settle(&comm)), &[Remote], "rank 0");
    }
    end(rank, &comm);
}

pub fn late_rank(rank: &Rank) {
    let patient = rank.join();
    // Kernels may take long to compile, for which the timeout is too short.
    drop(Exchange::new(&patient, tiny()).unwrap());
    let timeout = Duration::from_secs(if rank.rank == 0 { 2 } else { 600 });
    let comm = rank.join_with(Config::new().device(rank.device).timeout(timeout));
    let mut exchange = Exchange::new(&comm, tiny()).unwrap();
    let prepared = Prepared::new(rank, &exchange, full(1), None);
    if rank.rank == 0 {
        let outcome = prepared.dispatch(&mut exchange).and_then(|()| rank.settle(&comm));
        assert_fails(outcome, &[Timeout], &format!("rank {}", rank.size - 1));
    } else if !rank.is_last() {
        // SAFETY: the buffers have the call's sizes, and outlive it.
        unsafe { exchange.send_dispatch(&prepared.dispatch, rank.raw_stream()).unwrap() };
    }
    end(rank, &comm);
}

/// Rank 1 is late, which must not hide the death of rank 2.
pub fn killed_rank(rank: &Rank) {
    let comm = rank.join();
    let mut exchange = Exchange::new(&comm, tiny()).unwrap();
    let prepared = Prepared::new(rank, &exchange, full(1), None);
    prepared.run(&mut exchange);
    let survivors = rank.side.split((rank.rank != 2).then_some(0), 0, None).unwrap();
    rank.meet();
    if rank.rank == 2 {
        thread::sleep(Duration::from_millis(100));
        eprintln!("{LAST_WORDS}");
        // SAFETY: it takes no pointers.
        unsafe { libc::raise(libc::SIGKILL) };
    }
    if rank.rank == 1 {
        survivors.unwrap().barrier().unwrap();
        return;
    }
    assert_fails(prepared.dispatch(&mut exchange).and_then(|()| rank.settle(&comm)), &[Remote], "rank 2");
    survivors.unwrap().barrier().unwrap();
    comm.abort();
    rank.stream.iter().for_each(|stream| stream.synchronize().unwrap());
}

/// Threads use the null stream, which the last rank's failure holds before the others' kernels can see it.
pub fn a_held_stream(rank: &Rank) {
    let comm = rank.join();
    let mut exchange = Exchange::new(&comm, tiny()).unwrap();
    let prepared = Prepared::new(rank, &exchange, full(1), None);
    let arrivals = if rank.is_last() { Arrivals { capacity: 1, ..prepared.arrivals } } else { prepared.arrivals };
    // SAFETY: the buffers have the calls' sizes, and outlive them.
    let _ = unsafe {
        let dispatched = exchange.dispatch_raw(&prepared.dispatch, &arrivals, ptr::null_mut());
        dispatched.and_then(|()| exchange.combine_raw(&prepared.combine, ptr::null_mut()))
    };
    while comm.check().is_ok() {
        thread::sleep(Duration::from_millis(10));
    }
    assert_fails(comm.check(), &[InvalidUsage, Remote], "but the capacity is 1");
    end(rank, &comm);
}

/// A graph holds a send, and is replayed twice with no receive between.
pub fn replays_out_of_turn(rank: &Rank) {
    let (comm, stream) = (rank.join(), rank.stream.as_ref().unwrap());
    let mut exchange = Exchange::new(&comm, tiny()).unwrap();
    let prepared = Prepared::new(rank, &exchange, full(1), None);
    // SAFETY: the buffers have the call's sizes, and outlive the replays.
    unsafe {
        let graph = Graph::capture(stream, || exchange.send_dispatch(&prepared.dispatch, stream.as_raw())).unwrap();
        graph.launch(stream).and_then(|()| rank.settle(&comm)).unwrap();
        assert_fails(graph.launch(stream).and_then(|()| rank.settle(&comm)), &[InvalidUsage], "ran out of turn");
    }
    end(rank, &comm);
}

pub fn mixed_devices(rank: &Rank) {
    let comm = rank.join_with(Config::new().device(if rank.rank == 1 { Device::Cpu } else { rank.device }));
    assert_fails(Exchange::new(&comm, tiny()), &[Unsupported], "all ranks on CPUs, or all on GPUs");
}
