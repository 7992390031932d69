//! Building and running the C programs in `c/`, as a user would.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

/// The shared library, which Cargo builds beside the test executable.
pub fn library() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("libnccl.so")
}

pub fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/abi/c").join(name)
}

/// A strict compiler for `standard`, such as `c99` or `c++11`, that finds our headers.
pub fn compiler(standard: &str) -> Command {
    let (variable, default, language) = if standard.contains("++") { ("CXX", "c++", "c++") } else { ("CC", "cc", "c") };
    let mut command = Command::new(std::env::var_os(variable).unwrap_or(default.into()));
    command.args(["-x", language, &format!("-std={standard}"), "-Wall", "-Wextra", "-Werror", "-I"]);
    command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../include"));
    command
}

/// What a command printed.
pub struct Printed {
    pub stdout: String,
    pub stderr: String,
}

#[track_caller]
pub fn succeed(command: &mut Command) -> Printed {
    let output = command.output().unwrap_or_else(|cause| panic!("cannot run {command:?}: {cause}"));
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(output.status.success(), "{command:?}: {}\n{stdout}{stderr}", output.status);
    Printed { stdout, stderr }
}

/// A program linked with the library. It makes its own assertions, and exits with 0 if they hold.
pub struct Program(TempDir);

impl Program {
    pub fn build(name: &str) -> Self {
        Self::build_with(compiler("gnu11"), name)
    }

    pub fn build_with(mut compiler: Command, name: &str) -> Self {
        let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        for name in ["libnccl.so", "libnccl.so.2"] {
            symlink(library(), folder.path().join(name)).unwrap();
        }
        compiler.arg(source(name)).args(["-DOXCCL_NO_CUDA_HEADERS", "-pthread", "-lnccl", "-ldl"]);
        succeed(compiler.arg("-L").arg(folder.path()).arg("-o").arg(folder.path().join("program")));
        Self(folder)
    }

    /// The command that runs it on the CPU, with none of the developer's settings.
    pub fn command(&self) -> Command {
        let mut command = Command::new(self.0.path().join("program"));
        let names = std::env::vars_os().map(|(name, _)| name);
        for name in names.filter(|name| name.to_string_lossy().contains("CCL_")) {
            command.env_remove(name);
        }
        command.env("LD_LIBRARY_PATH", self.0.path()).env("OXCCL_DEVICE", "cpu");
        command
    }
}
