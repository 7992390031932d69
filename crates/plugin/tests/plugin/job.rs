//! Communicators of processes, on hosts that `NCCL_HOSTID` pretends. Each rank is this program, running one test.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use libloading::Library;
use oxccl::raw::Put;
use oxccl::{Communicator, Config, DataType, Device, ErrorKind, HostBuffer, ReduceOp, Result, UniqueId};

use crate::toy::{NEWEST, PATIENCE, Toy, variable};

/// In a rank's environment, the library whose counts it reads.
const TOY: &str = "TOY_LIBRARY";
const COUNT: usize = 1 << 19;

/// Runs the calling test in a process for each rank, with that rank's variables, and returns what each has printed.
fn launch(toy: &Toy, ranks: &[&[(&str, &str)]]) -> Vec<String> {
    let (id, folder) = (UniqueId::new().unwrap(), toy.path.parent().unwrap());
    let log = |rank| folder.join(format!("{rank}.log"));
    let start = |(rank, variables): (usize, &&[(&str, &str)])| {
        let mut command = Command::new(env::current_exe().unwrap());
        command
            .args([thread::current().name().unwrap(), "--exact", "--include-ignored", "--nocapture"])
            .env_clear()
            .env(TOY, &toy.path);
        command
            .env("OXCCL_ID", id.to_string())
            .env("RANK", rank.to_string())
            .env("WORLD_SIZE", ranks.len().to_string());
        command.env("NCCL_HOSTID", format!("host-{rank}")).env("NCCL_SOCKET_IFNAME", "=lo").env("NCCL_IB_DISABLE", "1");
        command.env("OXCCL_TIMEOUT", "20").env("NCCL_DEBUG", "INFO").env("LD_LIBRARY_PATH", folder);
        let file = fs::File::create(log(rank)).unwrap();
        command.envs(variables.iter().copied()).stdout(file.try_clone().unwrap()).stderr(file).spawn().unwrap()
    };
    let (mut children, began) = (Vec::from_iter(ranks.iter().enumerate().map(start)), Instant::now());
    while children.iter_mut().any(|child| child.try_wait().unwrap().is_none()) && began.elapsed() < 3 * PATIENCE {
        thread::sleep(PATIENCE / 2000);
    }
    let ended = Vec::from_iter(children.iter_mut().map(|child| child.kill().and_then(|()| child.wait()).unwrap()));
    let logs = Vec::from_iter((0..ranks.len()).map(|rank| fs::read_to_string(log(rank)).unwrap()));
    assert!(ended.iter().all(|status| status.success()), "{ended:?}\n{}", logs.join("\n"));
    logs
}

/// In a rank's process, its copy of the toy.
fn own_toy() -> Option<Library> {
    // SAFETY: it has no initializer.
    env::var_os(TOY).map(|path| unsafe { Library::new(Path::new(&path)) }.unwrap())
}

fn count(toy: &Library, name: &str) -> usize {
    variable(toy, name).load(Ordering::SeqCst) as usize
}

fn join() -> Result<Communicator> {
    Communicator::from_env(&Config::new().device(Device::Cpu))
}

fn input(rank: usize, len: usize) -> Vec<u32> {
    (0..len as u32).map(|index| index.wrapping_mul(2_654_435_761) >> (4 + rank)).collect()
}

fn sum(comm: &Communicator, len: usize) -> Result<()> {
    let (mut data, inputs) = (input(comm.rank(), len), Vec::from_iter((0..comm.size()).map(|rank| input(rank, len))));
    comm.all_reduce_in_place(&mut data, ReduceOp::Sum)?;
    assert!(
        data.iter().enumerate().all(|(index, &total)| total == inputs.iter().map(|input| input[index]).sum::<u32>())
    );
    Ok(())
}

#[test]
fn collectives_sends_and_puts_go_through_the_plugin() {
    let Some(toy) = own_toy() else {
        let (toy, named) = (Toy::new(NEWEST), [("NCCL_NET_PLUGIN", "toy"), ("NCCL_NET", "toy")]);
        for log in launch(&toy, &[&named, &named, &named]) {
            assert!(log.contains("reaches other hosts over Toy (plugin v12, toy0)"), "{log}");
            assert!(log.contains("NCCL INFO NET/Toy: version 12 has 3 devices\n"), "{log}");
            assert!(!log.contains("a detail of the network alone") && !log.contains("is ignored"), "{log}");
        }
        return;
    };
    let comm = join().unwrap();
    let (rank, size) = (comm.rank(), comm.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let through_the_plugin = |call: &mut dyn FnMut()| {
        let earlier = count(&toy, "bytes_sent");
        call();
        comm.barrier().unwrap();
        assert!(count(&toy, "bytes_sent") - earlier >= 4 * COUNT / 2);
    };
    [1, 1000, 30_001].into_iter().for_each(|len| sum(&comm, len).unwrap());
    through_the_plugin(&mut || sum(&comm, COUNT).unwrap());

    let (own, mut received) = (input(rank, COUNT), vec![0; COUNT]);
    through_the_plugin(&mut || {
        comm.send(&own[..3], next).and_then(|()| comm.recv(&mut received[..3], previous)).unwrap();
        for is_sending in [rank == 0, rank != 0] {
            if is_sending { comm.send(&own[3..], next) } else { comm.recv(&mut received[3..], previous) }.unwrap();
        }
        assert!(received == input(previous, COUNT));
    });

    let buffer = HostBuffer::<u32>::zeroed(COUNT).unwrap();
    let window = comm.register_window(&buffer).unwrap();
    through_the_plugin(&mut || {
        // SAFETY: the source outlives the barrier that follows, and nothing reads the window before the signal.
        unsafe { comm.put(&Put::new(own.as_ptr().cast(), COUNT, DataType::U32, next, window, 0)) }.unwrap();
        comm.wait_signal(previous, 0, 1).unwrap();
        assert!(*buffer == input(previous, COUNT));
    });

    drop(comm);
    let began = Instant::now();
    while ["open", "regions", "contexts"].iter().any(|name| count(&toy, name) > 0) {
        assert!(began.elapsed() < PATIENCE, "something of the plugin's is left");
        thread::sleep(PATIENCE / 2000);
    }
    assert_eq!([count(&toy, "misuses"), count(&toy, "abandoned")], [0, 0]);
}

#[test]
fn the_default_library_is_used_if_every_rank_has_it() {
    if let Some(toy) = own_toy() {
        sum(&join().unwrap(), COUNT).unwrap();
        return println!("the plugin has carried data: {}", count(&toy, "bytes_sent") > COUNT);
    }
    let toy = Toy::new(8);
    let expect = |ranks: &[&[_]], words: &[&str]| {
        let log = launch(&toy, ranks).swap_remove(1);
        assert!(words.iter().all(|word| log.contains(word)), "{log}");
    };
    expect(&[&[], &[]], &["NET/Plugin: libnccl-net.so: cannot open", "carried data: false"]);
    std::os::unix::fs::symlink(&toy.path, toy.path.with_file_name("libnccl-net.so")).unwrap();
    expect(&[&[], &[("NCCL_DEBUG_SUBSYS", "NET")]], &["a detail of the network alone", "carried data: true"]);
    expect(&[&[("NCCL_NET_PLUGIN", "none")], &[]], &["NET/Plugin: loaded Toy", "carried data: false"]);
}

#[test]
fn tcp_beside_a_faster_network_is_reported_once() {
    if own_toy().is_some() {
        return (0..2).for_each(|_| sum(&join().unwrap(), 10).unwrap());
    }
    let (toy, may_warn) = (Toy::new(NEWEST), ("NCCL_IB_DISABLE", "0"));
    let warnings = |variables: &[_]| {
        let log = launch(&toy, &[&[("NCCL_NET_PLUGIN", "none")], variables]).swap_remove(1);
        log.matches("rank 1 uses TCP, although it has Toy (plugin v12, toy0): rank 0 does not have").count()
    };
    assert_eq!(warnings(&[("NCCL_NET_PLUGIN", "toy"), may_warn]), 1);
    assert_eq!(warnings(&[("NCCL_NET_PLUGIN", "toy"), may_warn, ("NCCL_NET", "Socket")]), 0);
}

#[test]
fn a_plugin_that_one_rank_cannot_load_fails_set_up_on_all() {
    if own_toy().is_some() {
        let error = join().unwrap_err();
        return assert!(error.message().contains("NCCL_NET_PLUGIN=nowhere is not valid"), "{error:?}");
    }
    launch(&Toy::new(NEWEST), &[&[("NCCL_NET_PLUGIN", "toy")], &[("NCCL_NET_PLUGIN", "nowhere")]]);
}

#[test]
fn a_fault_of_the_plugin_fails_the_call_on_all() {
    let Some(toy) = own_toy() else {
        let named = [("NCCL_NET_PLUGIN", "toy")];
        let log = launch(&Toy::new(NEWEST), &[&named, &named]).swap_remove(1);
        return assert!(log.lines().any(|line| line.contains("NCCL WARN") && line.contains("table.c:")), "{log}");
    };
    let comm = join().unwrap();
    sum(&comm, 10).unwrap();
    if comm.rank() == 1 {
        variable(&toy, "isend").store(2, Ordering::SeqCst);
    }
    let error = sum(&comm, 4 * COUNT).unwrap_err();
    assert_ne!(error.kind(), ErrorKind::Timeout);
    let words = if comm.rank() == 1 { "isend was told to fail" } else { "rank 1" };
    assert!(error.message().contains(words), "{error:?}");
}

/// Rank 0 has offered its buffer to the network, and the message never comes.
#[test]
fn an_abort_waits_a_while_for_the_network_and_the_others_go_on() {
    let Some(toy) = own_toy() else {
        let named = [("NCCL_NET_PLUGIN", "toy")];
        return drop(launch(&Toy::new(NEWEST), &[&named, &named, &named]));
    };
    let comm = join().unwrap();
    sum(&comm, COUNT).unwrap();
    if comm.rank() > 0 {
        let (lost, earlier) = (comm.lost_ranks().unwrap(), count(&toy, "bytes_sent"));
        assert_eq!(lost, [0]);
        sum(&comm.shrink(&lost, None).unwrap(), COUNT).unwrap();
        return assert!(count(&toy, "bytes_sent") - earlier >= 4 * COUNT / 2);
    }
    variable(&toy, "stalls").store(1, Ordering::SeqCst);
    thread::scope(|scope| {
        let receive = scope.spawn(|| comm.recv(&mut vec![0u32; COUNT], 1));
        thread::sleep(PATIENCE / 40);
        let began = Instant::now();
        comm.abort();
        let (waited, has_buffer) = (began.elapsed(), !receive.is_finished());
        variable(&toy, "stalls").store(0, Ordering::SeqCst);
        assert!(waited >= Duration::from_millis(300), "the abort did not wait for the connections to close");
        assert!(has_buffer, "the receive gave its buffer back while the network had it");
        assert_eq!(receive.join().unwrap().unwrap_err().kind(), ErrorKind::Aborted);
    });
    assert_eq!(count(&toy, "misuses"), 0);
}

#[test]
#[ignore = "it is for a real plugin, which NCCL_NET_PLUGIN names"]
fn an_installed_plugin_carries_a_job() {
    if own_toy().is_some() {
        // The second outlives the first, whose closing must leave it unharmed.
        let [first, second] = [join().unwrap(), join().unwrap()];
        for comm in [first, second] {
            [1, 1000, 30_001, 16 * COUNT].into_iter().for_each(|len| sum(&comm, len).unwrap());
            thread::sleep(PATIENCE / 50);
        }
        return;
    }
    let inherited = Vec::from_iter(env::vars());
    let variables = Vec::from_iter(inherited.iter().map(|(name, value)| (name.as_str(), value.as_str())));
    for log in launch(&Toy::new(NEWEST), &[&variables[..]; 3]) {
        println!("{log}");
        assert!(log.contains("reaches other hosts over") && !log.contains("over TCP"));
    }
}
