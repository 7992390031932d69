//! NVRTC's interface over the host's C++ compiler. It works without `cuInit`.

use std::ffi::{CStr, c_char, c_int};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Component, Path};
use std::process::Command;
use std::{env, fs, io};

use crate::abi::{Error, Out, Result, array};
use crate::{device, module};

const INVALID_INPUT: Error = Error::new(3);
const INVALID_PROGRAM: Error = Error::new(4);
const COMPILATION: Error = Error::new(6);

const MATRIX_SETTING: &str = "OXCCL_SIM_MATRIX";

const SHIM: [(&str, &str); 4] = [
    ("simt.h", include_str!("../shim/simt.h")),
    ("fiber.h", include_str!("../shim/fiber.h")),
    ("matrix_instructions.h", include_str!("../shim/matrix_instructions.h")),
    ("block.cpp", include_str!("../shim/block.cpp")),
];

// Hidden symbols keep the loader from merging the `__shared__` variables of different modules' templates.
const FLAGS: &str = "-std=c++17 -O2 -ffp-contract=off -fno-strict-aliasing -fno-exceptions -fvisibility=hidden \
    -shared -fPIC -Wall -Wextra -Wno-unknown-pragmas -include ../shim/simt.h -I. -I../shim -o ../module.so \
    -x c++ ../shim/block.cpp";

struct Program {
    /// The names and texts of the source, then of its headers.
    files: Vec<(String, String)>,
    /// With its terminator.
    log: Vec<u8>,
    image: Vec<u8>,
}

impl Program {
    /// Returns whether the compiler accepted the program.
    fn compile(&mut self, options: &[String]) -> io::Result<bool> {
        let named_wave = options.iter().rev().find_map(|option| option.strip_prefix("--gpu-architecture=sm_0"));
        let wave = named_wave.map_or_else(|| device::wave_setting().ok(), device::parse_wave);
        let wave = wave.ok_or_else(|| io::Error::other("the wave width must be 32 or 64"))?;

        let root = tempfile::Builder::new().prefix("oxccl-sim-").tempdir()?;
        let sources = root.path().join("program");
        SHIM.iter().try_for_each(|(name, text)| write(&root.path().join("shim"), name, text))?;
        self.files.iter().try_for_each(|(name, text)| write(&sources, name, text))?;

        let compiler = env::var("CXX").unwrap_or_default();
        let mut words = compiler.split_whitespace();
        let compiler = words.next().unwrap_or("c++");
        let output = Command::new(compiler)
            .current_dir(&sources)
            .args(words.chain(FLAGS.split_whitespace()))
            .arg(format!("-D__OXCCL_SIM_WAVE__={wave}"))
            .arg(format!("-DMATRIX_{}", matrix_unit(wave)?))
            .args(options.iter().filter(|option| option.starts_with("-D")))
            .arg(Path::new(".").join(&self.files[0].0))
            .output()
            .map_err(|cause| io::Error::other(format!("cannot run {compiler}: {cause}")))?;
        self.log = [output.stdout, output.stderr, vec![0]].concat();
        if output.status.success() {
            self.image = module::image(&fs::read(root.path().join("module.so"))?);
        }
        Ok(output.status.success())
    }
}

/// The name of the matrix unit that programs are to use, in capitals.
fn matrix_unit(wave: c_int) -> io::Result<String> {
    let units: &[&str] =
        if wave == 32 { &["mma", "rdna3", "rdna4", "gfx1250", "none"] } else { &["cdna", "cdna1", "none"] };
    match env::var(MATRIX_SETTING).as_deref().unwrap_or(units[0]) {
        unit if units.contains(&unit) => Ok(unit.to_uppercase()),
        unit => Err(io::Error::other(format!("{MATRIX_SETTING} cannot be {unit:?} at wave {wave}"))),
    }
}

fn write(folder: &Path, name: &str, text: &str) -> io::Result<()> {
    if !Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(io::Error::other(format!("the file name {name} leaves its folder")));
    }
    let path = folder.join(name);
    fs::create_dir_all(path.parent().unwrap_or(folder))?;
    fs::write(path, text)
}

/// # Safety
///
/// `first` must point to `count` C strings or null pointers.
unsafe fn strings(first: *const *const c_char, count: c_int) -> Result<Vec<String>> {
    let count = usize::try_from(count).map_err(|_| INVALID_INPUT)?;
    // SAFETY: the caller's promise.
    let read = |text: &*const c_char| unsafe { text.as_ref().map(|_| CStr::from_ptr(*text).to_string_lossy().into()) };
    // SAFETY: the caller's promise.
    unsafe { array(first, count) }.iter().map(|text| read(text).ok_or(INVALID_INPUT)).collect()
}

/// The minor version is a hash of all that shapes a module besides its source, so that caches notice a new shim.
#[unsafe(no_mangle)]
extern "C" fn nvrtcVersion(major: Out<c_int>, minor: Out<c_int>) -> Result {
    let mut hasher = DefaultHasher::new();
    (SHIM, FLAGS, env::var_os("CXX"), env::var_os(MATRIX_SETTING), env::consts::ARCH).hash(&mut hasher);
    major.set(0).and(minor.set((hasher.finish() >> 34) as c_int)).map_err(|_| INVALID_INPUT)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvrtcCreateProgram(
    program: Out<Box<Program>>,
    source: *const c_char,
    name: *const c_char,
    count: c_int,
    headers: *const *const c_char,
    header_names: *const *const c_char,
) -> Result {
    let name = if name.is_null() { c"default_program".as_ptr() } else { name };
    // SAFETY: the caller passes C strings, and two arrays of `count` more.
    let (names, texts) = unsafe {
        ([strings(&name, 1)?, strings(header_names, count)?], [strings(&source, 1)?, strings(headers, count)?])
    };
    let files = names.into_iter().flatten().zip(texts.into_iter().flatten()).collect();
    program.set(Box::new(Program { files, log: vec![0], image: Vec::new() })).map_err(|_| INVALID_PROGRAM)
}

#[unsafe(no_mangle)]
extern "C" fn nvrtcDestroyProgram(program: Option<&mut Option<Box<Program>>>) -> Result {
    program.and_then(Option::take).map(drop).ok_or(INVALID_PROGRAM)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvrtcCompileProgram(
    program: Option<&mut Program>,
    count: c_int,
    options: *const *const c_char,
) -> Result {
    let program = program.ok_or(INVALID_PROGRAM)?;
    // SAFETY: the caller passes `count` C strings.
    let options = unsafe { strings(options, count) }?;
    match program.compile(&options) {
        Ok(true) => return Ok(()),
        Ok(false) => {}
        Err(cause) => program.log = format!("oxccl-sim: {cause}\n\0").into(),
    }
    Err(COMPILATION)
}

#[unsafe(no_mangle)]
extern "C" fn nvrtcGetProgramLogSize(program: Option<&Program>, bytes: Out<usize>) -> Result {
    bytes.set(program.ok_or(INVALID_PROGRAM)?.log.len()).map_err(|_| INVALID_INPUT)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvrtcGetProgramLog(program: Option<&Program>, to: *mut u8) -> Result {
    let log = &program.ok_or(INVALID_PROGRAM)?.log;
    // SAFETY: the caller's buffer has the size that we reported.
    unsafe { to.copy_from(log.as_ptr(), log.len()) };
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn nvrtcGetCUBINSize(program: Option<&Program>, bytes: Out<usize>) -> Result {
    bytes.set(program.ok_or(INVALID_PROGRAM)?.image.len()).map_err(|_| INVALID_INPUT)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvrtcGetCUBIN(program: Option<&Program>, to: *mut u8) -> Result {
    let image = &program.ok_or(INVALID_PROGRAM)?.image;
    // SAFETY: the caller's buffer has the size that we reported.
    unsafe { to.copy_from(image.as_ptr(), image.len()) };
    Ok(())
}
