use std::process::Command;

use tempfile::TempDir;

use super::*;
use crate::pack::tests::{pack, sources};

/// A machine whose only compiler, in all three guises, is `fixtures/compiler.c`. A program's text tells it what to do.
struct Machine {
    home: TempDir,
    settings: Settings,
}

impl Machine {
    fn with(variables: &[&str]) -> Self {
        let home = tempfile::tempdir().unwrap();
        for variable in variables {
            let mut cc = Command::new("cc");
            cc.args([concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/compiler.c"), "-o", variable]).current_dir(&home);
            cc.arg(format!("-DTALLY=\"{}/tally\"", home.path().display()));
            assert!(
                cc.args(variable.ends_with("LIBRARY").then_some("-shared")).arg("-fPIC").status().unwrap().success()
            );
        }
        let at = |name: &str| home.path().join(name).display().to_string();
        let settings = Settings::parse(|name| match name {
            "OXCCL_KERNEL_PATH" => Some(format!("{}::{}", at("near"), at("far"))),
            "OXCCL_CACHE_DIR" | "OXCCL_CLANG" | "OXCCL_HIPRTC_LIBRARY" | "OXCCL_NVRTC_LIBRARY" => Some(at(name)),
            _ => None,
        });
        Self { settings: settings.unwrap(), home }
    }

    fn shelve(&self, folder: &str, target: &str, file: &[u8]) {
        let folder = self.home.path().join(folder);
        fs::create_dir_all(&folder)
            .and_then(|()| fs::write(folder.join(format!("oxccl-{target}.pack")), file))
            .unwrap();
    }

    fn image_of(&self, sources: &Sources, target: &str) -> Result<String> {
        let supply = Supply { sources, settings: &self.settings, driver_release: Some(12) };
        Ok(String::from_utf8(supply.image(sources.programs[0], &Target::of_gpu(target)?)?).unwrap())
    }

    fn told_to(&self, order: &'static str, target: &str) -> Result<String> {
        self.image_of(&Sources { programs: vec![("first.cu", order)], ..sources() }, target)
    }

    fn compilations(&self) -> usize {
        fs::read(self.home.path().join("tally")).map_or(0, |tally| tally.len())
    }
}

const COMPILERS: [(&str, &str); 3] =
    [("OXCCL_NVRTC_LIBRARY", "sm_90"), ("OXCCL_HIPRTC_LIBRARY", "gfx942"), ("OXCCL_CLANG", "gfx942")];

#[test]
fn a_pack_comes_before_the_cache_and_that_before_a_compiler() {
    for (variable, target) in COMPILERS {
        let machine = Machine::with(&[variable]);
        for _ in 0..2 {
            assert_eq!((machine.image_of(&sources(), target).unwrap(), machine.compilations()), ("\x7fELF1".into(), 1));
        }
        assert_eq!((machine.told_to("other", target).unwrap(), machine.compilations()), ("\x7fELFother".into(), 2));
        machine.shelve("far", target, pack(target, &sources(), 0).bytes());
        assert!(machine.image_of(&sources(), target).unwrap().starts_with("first for"));
    }
}

#[test]
fn many_ranks_compile_once() {
    let machine = Machine::with(&["OXCCL_NVRTC_LIBRARY"]);
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| assert_eq!(machine.told_to("dawdle", "sm_90").unwrap(), "\x7fELFdawdle"));
        }
    });
    assert_eq!(machine.compilations(), 1);
}

#[test]
fn a_pack_that_does_not_fit_is_passed_over_and_named() {
    let good = pack("sm_86", &sources(), 12);
    let stale = pack("sm_86", &Sources { headers: Vec::new(), ..sources() }, 12);
    for (file, why) in [
        (stale.bytes(), "it is stale"),
        (&good.bytes()[..100], "it is damaged"),
        (pack("sm_90", &sources(), 12).bytes(), "it is for sm_90"),
        (pack("sm_86", &sources(), 13).bytes(), "it needs a driver for CUDA 13"),
    ] {
        let machine = Machine::with(&[]);
        machine.shelve("near", "sm_86", file);
        let error = machine.image_of(&sources(), "sm_86").unwrap_err().to_string();
        assert!(error.contains(&format!("near/oxccl-sm_86.pack is not used, as {why}")), "{error}");
        machine.shelve("near", "sm_80", pack("sm_80", &sources(), 12).bytes());
        assert!(machine.image_of(&sources(), "sm_86").unwrap().starts_with("first for sm_80"));
        machine.shelve("OXCCL_CACHE_DIR/packs", "sm_86", good.bytes());
        assert!(machine.image_of(&sources(), "sm_86").unwrap().starts_with("first for sm_86"));
    }
}

#[test]
fn with_neither_pack_nor_compiler_the_error_gives_the_command() {
    for (target, remedy) in [("sm_90", "pip install nvidia-cuda-nvrtc-cu12"), ("gfx942", "install clang-22 and lld-22")]
    {
        let error = Machine::with(&[]).image_of(&sources(), target).unwrap_err().to_string();
        let command = format!("`oxccl kernels build --targets {target} --out DIR`");
        assert!([&command, "/near;", remedy].iter().all(|words| error.contains(words)), "{error}");
    }
}

#[test]
fn a_compiler_that_crashes_exits_or_refuses_gives_an_error() {
    for (variable, target) in COMPILERS {
        let machine = Machine::with(&[variable]);
        for (order, why) in
            [("crash", "crashed with signal 9"), ("exit", "exited with status 0"), ("refuse", "no good")]
        {
            let error = machine.told_to(order, target).unwrap_err().to_string();
            assert!([variable, why, "first.cu"].iter().all(|words| error.contains(words)), "{error}");
        }
        assert_eq!(fs::read_dir(machine.home.path().join("OXCCL_CACHE_DIR/first")).unwrap().count(), 0);
    }
}

#[test]
fn a_compiler_that_hangs_is_ended() {
    let error = Machine::with(&["OXCCL_HIPRTC_LIBRARY"]).told_to("hang", "gfx942").unwrap_err();
    assert!(error.message().contains("had not finished after 5 s"), "{error}");
}

#[test]
fn hiprtc_takes_over_from_a_clang_that_fails() {
    let machine = Machine::with(&["OXCCL_CLANG", "OXCCL_HIPRTC_LIBRARY"]);
    machine.told_to("no clang", "gfx950").unwrap();
    assert_eq!((machine.told_to("no clang", "gfx950").unwrap(), machine.compilations()), ("\x7fELFno clang".into(), 2));
}

#[test]
fn the_cache_outlasts_its_compiler() {
    let mut machine = Machine::with(&["OXCCL_NVRTC_LIBRARY"]);
    machine.image_of(&sources(), "sm_90").unwrap();
    machine.settings.nvrtc_library = None;
    let left = |sources: &Sources, release| {
        let supply = Supply { sources, settings: &machine.settings, driver_release: Some(release) };
        supply.left_in_cache(sources.programs[0], &Target::of_gpu("sm_90").unwrap())
    };
    assert_eq!(left(&sources(), 13).as_deref(), Some(&b"\x7fELF1"[..]));
    assert_eq!((left(&sources(), 11), left(&Sources { headers: Vec::new(), ..sources() }, 13)), (None, None));
}
