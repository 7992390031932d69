//! Ranks in real network namespaces, joined by virtual cables.
//!
//! Each test runs this program again as a *director*, in network, mount and PID namespaces of its own, so no packet
//! leaves it and nothing outlives it. The director makes hosts, and runs the program once more for each rank.

mod addresses;
mod faults;
mod lab;
mod launchers;
mod rank;

use std::process::Command;
use std::{env, thread};

use libtest_mimic::{Arguments, Trial};

/// "rank", or the name of the test to direct.
const ROLE: &str = "NETWORKS_ROLE";
/// If it is set, tests that cannot run fail and do not skip.
const REQUIRED: &str = "NETWORKS_REQUIRED";

/// The tests that need a launcher, and the variables that name its folder.
const LAUNCHERS: [(&str, &str); 2] = [("open_mpi", "NETWORKS_OPEN_MPI"), ("mpich", "NETWORKS_MPICH")];

type Test = (&'static str, fn());

macro_rules! tests {
    ($($name:ident),* $(,)?) => {
        pub const TESTS: &[crate::Test] = &[$((stringify!($name), $name)),*];
    };
}
use tests;

fn main() {
    let all = [addresses::TESTS, faults::TESTS, launchers::TESTS].concat();
    match env::var(ROLE).as_deref() {
        Ok("rank") => return rank::obey(),
        Ok(name) => return lab::direct(all.iter().find(|test| test.0 == name).expect("a test").1),
        Err(_) => {}
    }
    let obstacle = run(isolated().args(["ip", "link", "add", "type", "veth"])).err();
    let trial = |&(name, _): &Test| {
        let variable = LAUNCHERS.iter().find(|(test, variable)| *test == name && env::var_os(variable).is_none());
        let reason = obstacle.as_ref().map(|it| format!("it needs iproute2, and root or user namespaces: {it}"));
        let reason = reason.or(variable.map(|(_, variable)| format!("{variable} is not set")));
        let reason = reason.filter(|_| env::var_os(REQUIRED).is_none());
        reason.iter().for_each(|reason| eprintln!("{name} is skipped: {reason}"));
        let direct = move || Ok(run(isolated().arg(env::current_exe()?).env(ROLE, name))?);
        Trial::test(name, direct).with_ignored_flag(reason.is_some())
    };
    // They mostly wait.
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(2 * thread::available_parallelism().map_or(1, usize::from).min(4));
    libtest_mimic::run(&arguments, all.iter().map(trial).collect()).exit();
}

/// The caller's settings and launcher are left behind too.
fn isolated() -> Command {
    let mut command = Command::new("unshare");
    // SAFETY: it has no conditions.
    if unsafe { libc::geteuid() } != 0 {
        command.arg("--map-root-user");
    }
    command.args(["--net", "--mount", "--uts", "--pid", "--kill-child", "--mount-proc"]).env_clear();
    command.env("PATH", env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin");
    let kept = ["LD_LIBRARY_PATH", LAUNCHERS[0].1, LAUNCHERS[1].1];
    command.envs(kept.into_iter().filter_map(|name| Some((name, env::var_os(name)?))));
    command
}

fn run(command: &mut Command) -> Result<(), String> {
    let output = command.output().map_err(|cause| format!("{command:?}: {cause}"))?;
    let printed = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned()).concat();
    if output.status.success() { Ok(()) } else { Err(format!("{}\n{printed}", output.status)) }
}
