//! NVRTC, hipRTC and clang. None runs in the application's process, since some crash or exit on a target they lack.

mod child;
mod search;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use oxccl_core::{Result, Settings, error, read_file};

use crate::pack::MAX_BYTES;
use crate::sources::name_of;
use crate::{Source, Sources, Target};

/// The last three of each are what the numerics demand: no fused multiply-add, subnormals kept, and true division.
const NVRTC_OPTIONS: &str = "--std=c++17 --device-as-default-execution-space --fmad=false --ftz=false --prec-div=true";
const AMD_OPTIONS: &str = "-std=c++17 -O2 -fno-strict-aliasing -nostdinc -D__HIPCC_RTC__ \
    -mcode-object-version=5 -fuse-cuid=none \
    -ffp-contract=off -fno-gpu-flush-denormals-to-zero -fhip-fp32-correctly-rounded-divide-sqrt";
const HIPRTC_OPTIONS: &str = "--hiprtc-no-builtin-header";
/// Like hipRTC, it then writes a plain ELF file.
const CLANG_OPTIONS: &str = "--no-default-config -x hip --offload-device-only --no-gpu-bundle-output -nogpuinc \
    -nogpulib -I. -fno-crash-diagnostics";
pub(crate) const OPTIONS: [&str; 4] = [NVRTC_OPTIONS, AMD_OPTIONS, HIPRTC_OPTIONS, CLANG_OPTIONS];

/// One program's code for one target.
#[derive(Clone, Debug)]
pub struct Image {
    /// The program's file, without `.cu`.
    pub program: &'static str,
    /// The name and version of what compiled it.
    pub compiler: String,
    /// The major release of CUDA that the driver must serve, or 0.
    pub cuda_release: u32,
    /// What the driver loads.
    pub code: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Nvrtc,
    Hiprtc,
    Clang,
}

/// A compiler that has answered. It prints as its name and version.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Compiler {
    kind: Kind,
    path: PathBuf,
    version: String,
}

impl Compiler {
    /// Those to try for `target`, in order: at least one. If settings name any, no others are looked for.
    pub(crate) fn all_for(target: &Target, settings: &Settings, driver_release: Option<u32>) -> Result<Vec<Self>> {
        let named = |path: &Option<PathBuf>| Vec::from_iter(path.clone());
        let (kinds, remedy) = if target.is_amd() {
            let kinds = match (&settings.clang, &settings.hiprtc_library) {
                (None, None) => vec![(Kind::Clang, search::clang()), (Kind::Hiprtc, search::hiprtc())],
                (clang, hiprtc) => vec![(Kind::Clang, named(clang)), (Kind::Hiprtc, named(hiprtc))],
            };
            (kinds, "install clang-22 and lld-22, or set OXCCL_CLANG or OXCCL_HIPRTC_LIBRARY".into())
        } else {
            let paths = settings.nvrtc_library.clone().map_or_else(|| search::nvrtc(driver_release), |it| vec![it]);
            let suffix = if driver_release == Some(12) { "-cu12" } else { "" };
            let remedy =
                format!("run `pip install nvidia-cuda-nvrtc{suffix}`, or set OXCCL_NVRTC_LIBRARY to libnvrtc.so");
            (vec![(Kind::Nvrtc, paths)], remedy)
        };
        let (mut found, mut causes) = (Vec::new(), Vec::new());
        for (kind, paths) in kinds {
            let ask = |path: &PathBuf| Self::at(kind, path).map_err(|cause| causes.push(about(path, &cause))).ok();
            // One clang may lack its linker, or the target.
            for compiler in paths.iter().filter_map(ask).take(if kind == Kind::Clang { 3 } else { 1 }) {
                if !found.iter().any(|other: &Self| other.to_string() == compiler.to_string()) {
                    found.push(compiler);
                }
            }
        }
        let causes = causes.join("; ");
        match (found.is_empty(), target.is_amd()) {
            (false, _) => Ok(found),
            (true, true) => Err(error!(Device, "cannot find clang or hipRTC to compile kernels ({causes}); {remedy}")),
            (true, false) => Err(error!(Device, "cannot load NVRTC to compile kernels ({causes}); {remedy}")),
        }
    }

    fn at(kind: Kind, path: &Path) -> io::Result<Self> {
        if kind == Kind::Clang {
            return Self::clang_at(path);
        }
        let answer = child::ask_library(&[kind.prefix(), path.as_os_str()], &[], None)?;
        let (version, path) = answer.split_at(answer.iter().position(|&byte| byte == b' ').unwrap_or(0));
        let path = fs::canonicalize(OsStr::from_bytes(path.trim_ascii_start()))?;
        // hipRTC gives the same version in every release.
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let of_file = name.split_once(".so.").filter(|_| kind == Kind::Hiprtc).map(|(_, version)| version.into());
        let version = of_file.unwrap_or_else(|| String::from_utf8_lossy(version).into());
        Ok(Self { kind, path, version })
    }

    fn clang_at(path: &Path) -> io::Result<Self> {
        let ended = child::run(|runner| runner.arg("exec").arg(path).arg("--version"), &[])?;
        let answer = String::from_utf8_lossy(&ended.output);
        let version = answer.split_once("clang version ").and_then(|(_, rest)| rest.lines().next());
        let version = version.ok_or_else(|| io::Error::other(format!("it is no clang: {}", ended.failure())))?;
        // It is run in another folder.
        let path = if path.components().count() > 1 { std::path::absolute(path)? } else { path.into() };
        let clang = Self { kind: Kind::Clang, path, version: version.replace(char::is_control, " ") };
        match clang.major() {
            search::OLDEST_CLANG.. => Ok(clang),
            _ => Err(io::Error::other(format!("{clang} is older than {}", search::OLDEST_CLANG))),
        }
    }

    fn major(&self) -> u32 {
        self.version.split('.').next().and_then(|major| major.parse().ok()).unwrap_or(0)
    }

    /// The major release of CUDA that a driver must serve to load its code, or 0.
    pub fn cuda_release(&self) -> u32 {
        if self.kind == Kind::Nvrtc { self.major() } else { 0 }
    }

    pub(crate) fn compile(&self, sources: &Sources, program: Source, target: &Target) -> Result<Image> {
        let files = Vec::from_iter(sources.files_of(program));
        let code = match self.kind {
            Kind::Clang => self.run_clang(&files, target),
            Kind::Nvrtc | Kind::Hiprtc => self.run_library(&files, target),
        };
        let code = code.map_err(|cause| error!(Device, "{self} at {}: {cause}", self.path.display()))?;
        Ok(Image { program: name_of(program), compiler: self.to_string(), cuda_release: self.cuda_release(), code })
    }

    fn run_library(&self, files: &[Source], target: &Target) -> io::Result<Vec<u8>> {
        let (options, scratch) = match self.kind {
            Kind::Nvrtc => (format!("{NVRTC_OPTIONS} --gpu-architecture={target}"), None),
            _ => (format!("{AMD_OPTIONS} {HIPRTC_OPTIONS} --offload-arch={target}"), Some(scratch()?)),
        };
        // NVRTC opens a second library by its bare name, and does not look beside itself. One that is loaded answers.
        let companion = self.path.with_file_name(format!("libnvrtc-builtins.so.{}", self.version));
        let mut arguments = vec![self.kind.prefix(), self.path.as_os_str(), companion.as_os_str()];
        arguments.extend(options.split_whitespace().map(OsStr::new));
        let input = String::from_iter(files.iter().flat_map(|&(name, text)| [name, "\0", text, "\0"]));
        child::ask_library(&arguments, input.as_bytes(), scratch.as_ref().map(|folder| folder.path()))
    }

    fn run_clang(&self, files: &[Source], target: &Target) -> io::Result<Vec<u8>> {
        const OUTPUT: &str = "image";
        let folder = scratch()?;
        for (name, text) in files {
            let file = folder.path().join(name);
            fs::create_dir_all(file.parent().expect("it is in the folder"))?;
            crate::pack::replace(&file, text.as_bytes(), 0o600)?;
        }
        let options = format!("{CLANG_OPTIONS} {AMD_OPTIONS} --offload-arch={target} {} -o {OUTPUT}", files[0].0);
        let ended = child::run(
            |runner| {
                runner.arg("exec").arg(&self.path).args(options.split_whitespace());
                runner.current_dir(&folder).env("TMPDIR", folder.path())
            },
            &[],
        )?;
        let code = read_file(&folder.path().join(OUTPUT), MAX_BYTES).ok().filter(|code| code.starts_with(b"\x7fELF"));
        code.filter(|_| !ended.is_known_to_have_failed()).ok_or_else(|| ended.failure())
    }
}

impl Kind {
    /// That of a library's functions.
    fn prefix(self) -> &'static OsStr {
        OsStr::new(if self == Self::Nvrtc { "nvrtc" } else { "hiprtc" })
    }
}

impl fmt::Display for Compiler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", ["NVRTC", "hipRTC", "clang"][self.kind as usize], self.version)
    }
}

/// It takes with it whatever a compiler that has crashed leaves behind.
fn scratch() -> io::Result<tempfile::TempDir> {
    let folder = tempfile::Builder::new().prefix("oxccl-compile-").tempdir();
    folder.map_err(|cause| io::Error::other(format!("cannot make a folder in TMPDIR: {cause}")))
}

/// The loader's messages name the file already.
fn about(path: &Path, cause: &io::Error) -> String {
    let (path, cause) = (path.display().to_string(), cause.to_string());
    if cause.starts_with(&path) { cause } else { format!("{path}: {cause}") }
}
