//! `oxccl bench` on the simulated GPU.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::symlink;
use std::process::{Command, Stdio};

use crate::support::{COLLECTIVES, Ended, checked_json, oxccl, results, simulated, spoilt_driver};

fn on_gpu(words: &str) -> Command {
    simulated(oxccl(&format!("bench {words} --device cuda")))
}

/// One test, so that the kernels are compiled once.
#[test]
fn every_way_to_run_is_right() {
    let sizes = "-b 256 -e 64K -f 256 --iters 2";
    for collective in COLLECTIVES {
        let document = checked_json(&mut on_gpu(&format!("{collective} -n 3 -r 1 -d bf16 -o avg {sizes}")));
        assert!(document["device"] == "cuda" && document["ranks_are"] == "threads", "{document}");
    }
    for (flags, gpus, calls) in [("--processes", "1", 2), ("--processes -G 2", "2", 4), ("-G 3 -m 2", "1", 12)] {
        let document = checked_json(on_gpu(&format!("all_reduce -n 2 {sizes} {flags}")).env("OXCCL_SIM_GPUS", gpus));
        assert!(results(&document).iter().all(|row| row["in_place"]["calls"] == calls), "{document}");
    }
    for words in ["all_reduce -o mulsum", "all_reduce -R 2", "all_gather -R 2 -x 2", "sendrecv -R 1 -G 2 -m 2"] {
        assert_eq!(results(&checked_json(&mut on_gpu(&format!("{words} -n 2 {sizes}")))).len(), 2);
    }
    assert_eq!(Ended::run(&mut on_gpu("barrier -n 2 --iters 2")).expect(0, "share a GPU").rows().len(), 1);
}

#[test]
fn a_missing_gpu_is_an_error() {
    Ended::run(on_gpu("all_reduce -n 2").env("OXCCL_SIM_GPUS", "0")).expect(1, "oxccl: ");
}

/// A lone rank's call out of place is one copy by the driver.
#[test]
fn one_unwritten_element_fails_the_run() {
    let folder = tempfile::tempdir().unwrap();
    let driver = spoilt_driver("short_copy", folder.path());

    for flag in ["--threads", "--processes"] {
        let mut command = on_gpu(&format!("all_reduce -n 1 -b 4000 -e 4008 -i 4 --iters 2 {flag}"));
        let ended = Ended::run(command.env("OXCCL_CUDA_LIBRARY", &driver));
        let ended = ended.expect(1, "rank 0: wrong results, first in all_reduce of 1001 f32");
        let wrong: Vec<_> = ended.rows().iter().map(|row| [row[8], row[12]]).collect();
        assert_eq!(wrong, [["0", "0"], ["1", "0"], ["0", "0"]]);
        assert!(ended.stdout.contains("# Out of bounds values : 1 FAILED"), "{ended:?}");
    }
}

#[test]
fn the_compiler_is_found_among_pythons_packages() {
    let venv = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let usual = on_gpu("barrier -n 2 --iters 1");
    let started_as = |program: &std::ffi::OsStr| {
        let mut command = Command::new(program);
        command.args(usual.get_args()).envs(usual.get_envs().filter_map(|(name, value)| Some((name, value?))));
        for name in ["OXCCL_NVRTC_LIBRARY", "LD_LIBRARY_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"] {
            command.env_remove(name);
        }
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    };
    let without = Ended::run(started_as(usual.get_program()).env("OXCCL_CACHE_DIR", venv.path()));
    if !without.stderr.contains("cannot load NVRTC") {
        let _ = writeln!(io::stderr(), "skipped the search among Python's packages: the system has an NVRTC");
        return;
    }
    without.expect(1, "pip install nvidia-cuda-nvrtc-cu12");

    let finds_it = |command: &mut Command| {
        let Ended { stdout, stderr, .. } = Ended::run(command.env("NCCL_DEBUG", "INFO")).expect(0, "");
        assert!(!(stdout + &stderr).contains("with no compiler"));
    };
    for (packages, compiler) in [
        ("lib/python3.11/site-packages", "nvidia/cu13/lib/libnvrtc.so.13"),
        ("any-name", "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"),
    ] {
        let [compiler, program, module] =
            [compiler, "oxccl/bin/oxccl", "oxccl/__init__.py"].map(|file| venv.path().join(packages).join(file));
        [&compiler, &program].iter().for_each(|file| fs::create_dir_all(file.parent().unwrap()).unwrap());
        symlink(oxccl_sim::library(), compiler).unwrap();
        fs::hard_link(usual.get_program(), &program).and(fs::write(module, "")).unwrap();
        finds_it(&mut started_as(program.as_os_str()));
    }
    finds_it(started_as(usual.get_program()).env("VIRTUAL_ENV", venv.path()));
}
