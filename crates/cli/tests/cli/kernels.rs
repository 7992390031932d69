//! `oxccl kernels`, with a compiler that only pretends, and with the simulated GPU.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use crate::support::{Ended, oxccl, simulated};

const VERSION_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../packs/fixtures/version-1.pack");

/// Its code is its arguments and the program's text. It crashes on gfx950.
const CLANG: &str = r#"#!/bin/sh
case "$*" in --version) echo clang version 22.0.0 && exit ;; *gfx950*) kill -KILL $$ ;; esac
{ printf '\177ELF%s' "$*" && eval "cat \${$(($# - 2))}"; } >image
"#;

struct Home(tempfile::TempDir);

impl Home {
    fn new() -> Self {
        let home = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        // A child that another test forks while this process had it open for writing would keep it from running.
        let mut write = Command::new("sh");
        assert!(write.args(["-c", r#"printf %s "$0" >clang"#, CLANG]).current_dir(&home).status().unwrap().success());
        fs::set_permissions(home.path().join("clang"), fs::Permissions::from_mode(0o755)).unwrap();
        Self(home)
    }

    fn kernels(&self, words: &str) -> Command {
        let mut command = oxccl(&format!("kernels {words}"));
        oxccl_packs::TARGET_VARIABLES.iter().for_each(|name| _ = command.env_remove(name));
        command.env("OXCCL_CLANG", "./clang").env("OXCCL_CACHE_DIR", "cache").current_dir(&self.0);
        command
    }

    fn run(&self, words: &str) -> Ended {
        Ended::run(&mut self.kernels(words))
    }

    fn file(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }
}

#[test]
fn packs_are_built_alike_however_many_at_once() {
    let home = Home::new();
    let built = home.run("build --targets gfx94X-dcgpu,gfx120X-all --out a/b -j 5").expect(0, "for 3 targets");
    assert_eq!(built.stdout.lines().count(), 3);
    Ended::run(home.kernels("build -j 1").env("GPU_TARGETS", "").env("PYTORCH_ROCM_ARCH", "gfx1201 gfx942"))
        .expect(0, "");
    for name in ["oxccl-gfx942.pack", "oxccl-gfx1201.pack"] {
        assert!(home.file(&format!("a/b/{name}")) == home.file(&format!("cache/packs/{name}")));
    }
    assert_eq!(home.run("verify a/b").expect(0, "").stdout.matches(": ok").count(), 3);
    assert_eq!(home.run("list").expect(0, "").rows()[2][..2], ["gfx942", "ok"]);
}

#[test]
fn mixtures_of_experts_have_packs_of_their_own() {
    let home = Home::new();
    home.run("build -t gfx942 -o .").expect(0, "");
    home.run("build -t gfx942 -o . --moe").expect(0, "");
    let listed = home.run("list .").expect(0, "").stdout;
    let has = |words: [&str; 3]| listed.lines().any(|line| words.iter().all(|word| line.contains(word)));
    assert!(has([" ok ", "collectives", "oxccl-gfx942.pack"]), "{listed}");
    assert!(has([" ok ", "experts", "oxccl-moe-gfx942.pack"]) && listed.matches("experts").count() == 1, "{listed}");
    fs::write(home.0.path().join("oxccl-gfx942.pack"), home.file("oxccl-moe-gfx942.pack")).unwrap();
    home.run("verify .").expect(1, "1 pack cannot be loaded");
}

#[test]
fn a_target_that_fails_costs_no_other() {
    let home = Home::new();
    home.run("build -t gfx950 gfx942 -o out").expect(1, "crashed with signal 9").expect(1, "1 of 2 targets failed");
    assert_eq!(home.run("list out").rows().len(), 2);
}

#[test]
fn bad_requests_are_refused_before_anything_is_written() {
    let home = Home::new();
    for (words, why) in [
        ("build -o out", "no targets: pass --targets"),
        ("build -o out -t ;", "--targets: the list of targets is empty"),
        ("build -o out -t gfx942,gfx924", "the nearest is gfx942"),
        ("build -o clang/out -t gfx942", "--out: cannot write to clang/out"),
        ("list out", "cannot read out"),
        ("verify", "there is no kernel pack in cache/packs"),
    ] {
        home.run(words).expect(1, why);
    }
    Ended::run(home.kernels("build").env("TORCH_CUDA_ARCH_LIST", "9.1")).expect(1, "TORCH_CUDA_ARCH_LIST: unknown");
    Ended::run(home.kernels("build -t gfx942 -o out").env("OXCCL_CLANG", "true")).expect(1, "it is no clang");
    assert_eq!(home.run("build --dry-run -o out -t 8.0;9.0+PTX").expect(0, "").stdout, "sm_80\nsm_90\n");
    assert_eq!(fs::read_dir(&home.0).unwrap().count(), 1);
}

#[test]
fn stale_damaged_and_misnamed_packs_are_told_apart() {
    let home = Home::new();
    home.run("build -t gfx942 -o .").expect(0, "");
    let (pack, at) = (home.file("oxccl-gfx942.pack"), |name| home.0.path().join(name));
    fs::write(at("a.pack"), &pack).and(fs::write(at("b.pack"), &pack[1..])).unwrap();
    fs::copy(VERSION_1, at("oxccl-sm_90.pack")).unwrap();
    let listed = home.run("list .").expect(0, "");
    let states = Vec::from_iter(listed.rows().iter().skip(1).map(|row| row[..2].join(" ")));
    assert_eq!(states, ["gfx942 misnamed", "? unusable", "gfx942 ok", "sm_90 stale"]);
    let verdicts = home.run("verify .").expect(1, "3 packs cannot be loaded").stdout;
    for (line, why) in verdicts.lines().zip(["only under the name", "it is damaged", ": ok", "it is stale"]) {
        assert!(line.contains(why), "{verdicts}");
    }
}

#[test]
fn an_installation_with_packs_needs_no_compiler() {
    let prefix = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (program, packs) = (prefix.path().join("bin/oxccl"), prefix.path().join("share/oxccl/kernels"));
    fs::create_dir(prefix.path().join("bin")).and(fs::hard_link(env!("CARGO_BIN_EXE_oxccl"), &program)).unwrap();
    let bench = || {
        let usual = simulated(oxccl("bench all_reduce -n 2 -e 8 --iters 1 --device cuda"));
        let mut command = Command::new(&program);
        command.args(usual.get_args()).envs(usual.get_envs().filter_map(|(name, value)| Some((name, value?))));
        Ended::wait(piped(command.env("OXCCL_NVRTC_LIBRARY", "/absent.so")))
    };
    bench().expect(1, "run `oxccl kernels build --targets sm_032 --out DIR`");
    assert_eq!(Ended::run(&mut simulated(oxccl("kernels build -t native --dry-run"))).stdout, "sm_032\n");

    pack_from_cache(&packs);
    bench().expect(0, "");
    fs::copy(VERSION_1, packs.join("oxccl-sm_032.pack")).unwrap();
    bench().expect(1, "oxccl-sm_032.pack is not used");
}

fn piped(command: &mut Command) -> std::process::Child {
    command.stdout(std::process::Stdio::piped()).stderr(std::process::Stdio::piped()).spawn().unwrap()
}

/// `kernels build` would compile again what other tests have.
fn pack_from_cache(folder: &Path) {
    use oxccl_core::Settings;
    use oxccl_packs::{Image, Pack, Source, Target};
    let cache_dir = Some(Path::new(env!("CARGO_TARGET_TMPDIR")).join("kernels"));
    let settings = Settings { nvrtc_library: Some(oxccl_sim::library()), cache_dir, ..Settings::from_env().unwrap() };
    let (supply, target) = (oxccl_gpu::kernel_supply(&settings), Target::of_gpu("sm_032").unwrap());
    let image = |&source: &Source| {
        let code = supply.image(source, &target).unwrap();
        Image { program: source.0.trim_end_matches(".cu"), compiler: "c++".into(), cuda_release: 0, code }
    };
    let pack = Pack::new(&target, supply.sources, &Vec::from_iter(supply.sources.programs.iter().map(image)));
    fs::create_dir_all(folder).and(pack.unwrap().save(&folder.join(target.file_name()))).unwrap();
}
