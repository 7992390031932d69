//! Building the toy plugin, and working its switches.

use std::ffi::{CString, c_char, c_int};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use libloading::Library;
use oxccl_contract::{End, connect};
use oxccl_core::{Result, Settings};
use oxccl_plugin::OnGpu;
use oxccl_transport::Transport;
use tempfile::TempDir;

pub const VERSIONS: [usize; 7] = [6, 7, 8, 9, 10, 11, 12];
pub const NEWEST: usize = 12;
pub const PATIENCE: Duration = Duration::from_secs(20);

/// A copy of the library, which has its own state. When it is dropped, all that was opened must have been given back.
pub struct Toy {
    pub path: PathBuf,
    library: Library,
    _folder: TempDir,
}

impl Toy {
    pub fn new(version: usize) -> Self {
        static BUILDS: [OnceLock<Vec<u8>>; NEWEST + 1] = [const { OnceLock::new() }; NEWEST + 1];
        let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let path = folder.path().join("libnccl-net-toy.so");
        let build = || {
            let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/plugin/c");
            compile(&[sources.join("table.c"), sources.join("connection.c")], version, &path);
            fs::read(&path).unwrap()
        };
        fs::write(&path, BUILDS[version].get_or_init(build)).unwrap();
        // SAFETY: it has no initializer.
        Self { library: unsafe { Library::new(&path) }.unwrap(), path, _folder: folder }
    }

    pub fn with(self, switch: &str, value: i64) -> Self {
        self.set(switch, value);
        self
    }

    pub fn set(&self, switch: &str, value: i64) {
        variable(&self.library, switch).store(value, Ordering::SeqCst);
    }

    pub fn count(&self, name: &str) -> i64 {
        variable(&self.library, name).load(Ordering::SeqCst)
    }

    pub fn name(&self) -> &str {
        self.path.to_str().unwrap()
    }

    pub fn open(&self) -> Arc<dyn Transport> {
        // SAFETY: that is the function's type, and the transport keeps its library loaded.
        let enter = *unsafe { self.library.get::<extern "C" fn(c_int)>("toy_enter_gpu") }.unwrap();
        let on_gpu = move |job: &mut dyn FnMut()| {
            enter(1);
            job();
            enter(0);
        };
        let on_gpu = (self.count("needs_gpu") != 0).then(|| Arc::new(on_gpu) as OnGpu);
        oxccl_plugin::open(&settings(&[("NCCL_NET_PLUGIN", self.name())]), &[], 1, on_gpu).unwrap().1
    }

    /// Two transports, and the ends of a channel between them.
    pub fn pair(&self) -> ([Arc<dyn Transport>; 2], [End; 2]) {
        let transports = [self.open(), self.open()];
        let ends = connect(&*transports[0], &*transports[1]).map(|channel| End::new(channel, PATIENCE));
        (transports, ends)
    }

    /// Waits for the threads that close connections.
    #[track_caller]
    pub fn wait_until_none(&self, name: &str) {
        let start = Instant::now();
        while self.count(name) != 0 {
            assert!(start.elapsed() < PATIENCE, "{name} is still {}", self.count(name));
            thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Drop for Toy {
    fn drop(&mut self) {
        if !thread::panicking() {
            ["open", "regions", "contexts", "unconsumed"].iter().for_each(|name| self.wait_until_none(name));
            assert_eq!(self.count("misuses"), 0);
        }
    }
}

pub fn variable<'a>(library: &'a Library, name: &str) -> &'a AtomicI64 {
    // SAFETY: that is the function's type, and it returns one of the library's atomic variables.
    unsafe {
        let find = library.get::<unsafe extern "C" fn(*const c_char) -> *const AtomicI64>("toy_variable").unwrap();
        &*find(CString::new(name).unwrap().as_ptr())
    }
}

pub fn compile(sources: &[PathBuf], version: usize, library: &Path) {
    let mut command = Command::new(env::var_os("CC").unwrap_or("cc".into()));
    command.args(["-std=gnu11", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", &format!("-DVERSION={version}")]);
    let output = command.args(sources).arg("-o").arg(library).output().expect("there is a C compiler");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

pub fn settings(variables: &[(&str, &str)]) -> Settings {
    Settings::parse(|asked| variables.iter().find(|(name, _)| *name == asked).map(|(_, value)| value.to_string()))
        .unwrap()
}

pub fn open(variables: &[(&str, &str)]) -> Result<(String, Arc<dyn Transport>)> {
    oxccl_plugin::open(&settings(variables), &[], 1, None)
}
