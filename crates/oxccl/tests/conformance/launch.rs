//! Starting a test's ranks, and judging how they ended.

use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command};
use std::time::{Duration, Instant};
use std::{env, fs, panic, process, thread};

use oxccl::UniqueId;

use crate::platform::{PLATFORMS, Platform};
use crate::rank::Rank;
use crate::scenario::Scenario;
use crate::stacks;

/// "platform scenario id size first-rank", in the processes that hold ranks.
const ROLE: &str = "CONFORMANCE_ROLE";
/// Far more than any scenario needs: it only turns a hang into a failure. `CONFORMANCE_SECONDS` replaces it.
const HANG_SECONDS: u64 = 300;
/// Ranks allocate and free large buffers for every case, and would spend a third of their time on fresh pages.
const FEW_PAGE_FAULTS: &str = "glibc.malloc.mmap_threshold=33554432:glibc.malloc.trim_threshold=268435456";

/// Runs the ranks that this process was started for. False if it was not.
pub fn run_as_ranks(scenarios: &[Scenario]) -> bool {
    let Ok(role) = env::var(ROLE) else { return false };
    let [platform, name, id, size, first] = role.split(' ').collect::<Vec<_>>()[..] else { panic!("bad role {role}") };
    let [size, first] = [size, first].map(|number| number.parse::<usize>().unwrap());
    let platform = PLATFORMS.iter().find(|it| it.name == platform).unwrap();
    let (body, id) = (scenarios.iter().find(|scenario| scenario.name == name).unwrap().body, id.parse().unwrap());
    // Unwinding would wait for the GPU, on which the other ranks may be stuck for want of this one.
    panic::set_hook(Box::new(|info| {
        eprintln!("{}: {info}", thread::current().name().unwrap_or("a thread"));
        process::abort();
    }));
    stacks::print_when_asked();
    thread::scope(|scope| {
        let start = |rank| {
            let thread = thread::Builder::new().name(format!("test rank {rank}"));
            thread.spawn_scoped(scope, move || body(&Rank::new(platform, id, rank, size))).unwrap()
        };
        // Beside a GPU's driver, only a join shows that this thread can make no call.
        let threads = Vec::from_iter((first..size.min(first + platform.ranks_per_process)).map(start));
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
    true
}

pub fn run(platform: &Platform, scenario: &Scenario, size: usize) -> Result<(), String> {
    let (id, log) = (UniqueId::new().unwrap(), tempfile::NamedTempFile::new().unwrap());
    let start = |first| {
        let mut command = Command::new(env::current_exe().unwrap());
        platform.configure(command.env("GLIBC_TUNABLES", FEW_PAGE_FAULTS), first);
        command.env(ROLE, format!("{} {} {id} {size} {first}", platform.name, scenario.name));
        let output = || fs::File::options().append(true).open(&log).unwrap();
        command.envs(scenario.env.iter().copied()).stdout(output()).stderr(output());
        (first, command.spawn().unwrap())
    };
    let mut children: Vec<_> = (0..size).step_by(platform.ranks_per_process).map(start).collect();
    let ended = supervise(&mut children, scenario.victim);
    for (_, child) in &mut children {
        let _ = child.kill().and_then(|()| child.wait());
    }

    let printed = fs::read_to_string(&log).unwrap();
    let verdict = ended.and_then(|()| {
        for &(text, expected) in scenario.prints {
            let seen = printed.matches(text).count();
            if seen != expected {
                return Err(format!("{text:?} was printed {seen} times, not {expected}"));
            }
        }
        let mut wanted = platform.logs.iter().filter(|_| size > 1).chain((scenario.mentions)(size));
        wanted
            .find(|&text| !printed.contains(text))
            .map_or(Ok(()), |text| Err(format!("the log does not say {text:?}")))
    });
    // At once too, since a run that is cut short never gets to its summary.
    verdict.map_err(|fault| format!("{fault}\n{printed}")).inspect_err(|story| eprintln!("{}: {story}", scenario.name))
}

fn supervise(children: &mut [(usize, Child)], victim: Option<usize>) -> Result<(), String> {
    let seconds = env::var("CONFORMANCE_SECONDS").map_or(HANG_SECONDS, |text| text.parse().unwrap());
    let deadline = Instant::now() + Duration::from_secs(seconds);
    while Instant::now() < deadline {
        let mut running = false;
        for (rank, child) in children.iter_mut() {
            match child.try_wait().unwrap() {
                None => running = true,
                Some(status) if victim == Some(*rank) && status.signal() == Some(libc::SIGKILL) => {}
                Some(status) if victim != Some(*rank) && status.success() => {}
                Some(status) => return Err(format!("the process of rank {rank} ended with {status}")),
            }
        }
        if !running {
            return Ok(());
        }
        thread::sleep(Duration::from_millis(10));
    }
    stacks::ask(children.iter_mut().filter_map(|(_, it)| it.try_wait().unwrap().is_none().then(|| it.id())));
    Err("the ranks hung".into())
}
