//! Ranks that differ in their settings, or fail or stay away while a communicator is made.

use std::fs::File;
use std::time::Duration;
use std::{iter, thread};

use oxccl::raw::Collective::AllReduce;
use oxccl::{Communicator, Config, ErrorKind, HostBuffer};

use crate::case::Case;
use crate::failures::{A_WHILE, SMALL, assert_says, die};
use crate::platform::{Backend, Platform};
use crate::rank::Rank;
use crate::scenario::{Scenario, scenario};

pub fn all() -> Vec<Scenario> {
    let cpu = |platform: &Platform| matches!(platform.name, "cpu_processes" | "cpu_hosts");
    let each_engine = |platform: &Platform| platform.name.ends_with("_processes") || platform.name == "cpu_hosts";
    vec![
        scenario!(settings_that_must_be_alike_are_named, [3], applies: cpu),
        scenario!(a_communicator_keeps_its_settings, [1, 2], applies: cpu),
        scenario!(a_split_compares_each_colours_settings, [4], applies: cpu),
        scenario!(a_rank_with_a_bad_setting_or_no_device_is_named, [3], applies: cpu),
        scenario!(a_rank_that_exits_after_its_refusal_is_named, [3], applies: cpu, victim: Some(2)),
        scenario!(a_rank_that_is_refused_a_descriptor_is_named, [3], applies: each_engine),
        scenario!(a_rank_that_stays_away_from_a_split_is_named, [2], applies: cpu),
    ]
}

/// Ranks that planned differently would wait for each other's steps for ever.
fn settings_that_must_be_alike_are_named(rank: &Rank) {
    for (name, usual, odd) in [
        ("OXCCL_ORDER", "fixed", "any"),
        ("NCCL_ALGO", "Tree", "Ring"),
        ("NCCL_PROTO", "Simple", "LL"),
        ("NCCL_RINGS", "0 1", "1 0"),
        ("RCCL_TREES", "(0(1))", "(0)"),
    ] {
        let error = rank.join_under(&[(name, if rank.rank == 2 { odd } else { usual })]).unwrap_err();
        let text = format!("rank 0 has {name}={usual}, but rank 2 has {name}={odd}");
        assert_says(&error, ErrorKind::InvalidUsage, &[&text]);
    }
    let own = (rank.rank + 1).to_string();
    let others = ["NCCL_MAX_CTAS", "NCCL_SOCKET_NTHREADS", "OXCCL_NETWORK_DOMAIN"].map(|name| (name, &*own));
    rank.verify(&rank.join_under(&others).unwrap(), Case::new(AllReduce, SMALL));
}

/// A lone rank sets itself up only at the first call that needs it.
fn a_communicator_keeps_its_settings(rank: &Rank) {
    let (comm, buffer) = (rank.join(), HostBuffer::<u8>::zeroed(8).unwrap());
    rank.under(&[("OXCCL_TIMEOUT", "soon")], || {
        comm.register_window(&buffer).unwrap();
        assert_eq!(comm.lost_ranks(), Ok(vec![]));
    });
}

fn a_split_compares_each_colours_settings(rank: &Rank) {
    let comm = rank.join();
    for (value, texts) in [
        ("Ring", ["rank 1 does not set it", "rank 3 has NCCL_ALGO=Ring"]),
        ("Rign", [if rank.rank == 3 { "" } else { "rank 3 failed during split" }, "NCCL_ALGO=Rign is not valid"]),
    ] {
        let settings = [("NCCL_ALGO", if rank.rank == 3 { value } else { "" })];
        match rank.under(&settings, || comm.split(Some(rank.rank as u32 % 2), 0, None)) {
            Ok(child) => assert_eq!((rank.rank % 2, child.unwrap().barrier()), (0, Ok(()))),
            Err(error) => assert!(rank.rank % 2 == 1 && texts.iter().all(|it| error.message().contains(it)), "{error}"),
        }
        rank.verify(&comm, Case::new(AllReduce, SMALL));
    }
}

/// The rank that fails comes first, and then last.
fn a_rank_with_a_bad_setting_or_no_device_is_named(rank: &Rank) {
    let no_gpu = [("OXCCL_DEVICE", "cuda"), ("OXCCL_CUDA_LIBRARY", "/no/such/library")];
    for (late, settings, text) in [(0, &[("NCCL_MAX_CTAS", "many")][..], "NCCL_MAX_CTAS=many"), (1, &no_gpu, "CUDA")] {
        let join = || {
            thread::sleep(A_WHILE * u32::from(rank.rank % 2 == late));
            Communicator::join(&rank.next_id(), rank.rank, rank.size, &Config::new())
        };
        let error = rank.under(if rank.rank == 1 { settings } else { &[] }, join).unwrap_err();
        assert!(error.message().contains(text), "{error}");
        if rank.rank != 1 {
            assert_says(&error, ErrorKind::Remote, &["rank 1 failed during set-up"]);
        }
    }
}

fn a_rank_that_exits_after_its_refusal_is_named(rank: &Rank) {
    let id = rank.next_id();
    if rank.rank == 2 {
        Communicator::join(&id, rank.rank, rank.size, &Config::new().max_blocks(0)).unwrap_err();
        die();
    }
    assert!(rank.side.barrier().is_err(), "rank 2 has gone before the others come");
    let error = Communicator::join(&id, rank.rank, rank.size, &Config::new()).unwrap_err();
    assert_says(&error, ErrorKind::Remote, &["rank 2 failed during set-up: max_blocks is 0"]);
}

/// Rank 1 has one more to spare at each try, and so fails at every point at which set-up needs more than it did before.
fn a_rank_that_is_refused_a_descriptor_is_named(rank: &Rank) {
    drop(rank.join());
    if rank.rank == 1 {
        let limit = libc::rlimit { rlim_cur: 200, rlim_max: 200 };
        // SAFETY: the pointer is to a live local.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
    }
    // A real driver takes descriptors of its own, and does not outlive their lack.
    for spare in if rank.platform.backend == Backend::Cuda { 100 } else { 0 }.. {
        let mut taken = Vec::from_iter(iter::from_fn(|| File::open("/dev/null").ok().filter(|_| rank.rank == 1)));
        taken.truncate(taken.len().saturating_sub(spare));
        let outcome = Communicator::join(&rank.next_id(), rank.rank, rank.size, &Config::new().device(rank.device));
        drop(taken);
        rank.meet();
        match outcome {
            Ok(_) => return,
            Err(error) if rank.rank == 1 => assert!(error.message().contains("open files"), "{spare}: {error}"),
            Err(error) => assert_says(&error, ErrorKind::Remote, &["rank 1", "open files"]),
        }
    }
}

fn a_rank_that_stays_away_from_a_split_is_named(rank: &Rank) {
    rank.meet();
    let comm = rank.join_with(Config::new().timeout(Duration::from_secs(3)));
    if rank.rank == 0 {
        assert_says(&comm.split(Some(0), 0, None).unwrap_err(), ErrorKind::Timeout, &["for rank 1 in split"]);
    }
    rank.meet();
}
