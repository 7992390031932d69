//! A pack, else the cache, else a compiler.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use oxccl_core::{Result, Settings, ensure, error, log};

use crate::cache::cached;
use crate::sources::name_of;
use crate::{Compiler, Image, Pack, Source, Sources, Target, default_folder, folders};

/// Gets the images of some sources.
#[derive(Clone, Copy, Debug)]
pub struct Supply<'a> {
    /// What is to be compiled.
    pub sources: &'a Sources,
    /// They name the compilers and the folders.
    pub settings: &'a Settings,
    /// The latest major release of CUDA that the driver serves, if there is one.
    pub driver_release: Option<u32>,
}

impl Supply<'_> {
    /// The code of `program` for a GPU of `target`.
    pub fn image(&self, program: Source, target: &Target) -> Result<Vec<u8>> {
        let mut refusals = String::new();
        let packed = self.packed(program, target, |refusal| {
            warn_once(&refusal);
            refusals += &format!("{refusal}; ");
        });
        if let Some((path, code)) = packed {
            log::info(self.settings, format_args!("loaded {} for {target} from {}", program.0, path.display()));
            return Ok(code);
        }
        let compile = |compiler: &Compiler| self.through_cache(compiler, program, target);
        self.compilers(target).and_then(|compilers| first_to_compile(&compilers, program, target, compile)).map_err(|cause| {
            let folder = default_folder(self.settings).map_or("a folder of OXCCL_KERNEL_PATH".into(), |it| it.display().to_string());
            error!(
                Device,
                "no kernel pack for {target}: run `oxccl kernels build --targets {target} --out DIR` where there is a \
                 compiler, and put the file in {folder}; {refusals}{cause}"
            )
        })
    }

    /// The first pack that has `program` for a GPU of `target`, and the code. `refuse` hears of those before it.
    pub fn packed(
        &self,
        program: Source,
        target: &Target,
        mut refuse: impl FnMut(String),
    ) -> Option<(PathBuf, Vec<u8>)> {
        let folders = folders(self.settings);
        let places = target
            .runs()
            .into_iter()
            .flat_map(|it| folders.iter().map(move |folder| (folder.join(it.file_name()), it.clone())));
        places.filter(|(path, _)| path.exists()).find_map(|(path, target)| {
            let code = self.unpack(&path, program, &target);
            let code =
                code.map_err(|cause| refuse(format!("the kernel pack {} is not used, as {cause}", path.display())));
            Some((path, code.ok()?))
        })
    }

    /// Those that would be tried for `target`, in order: at least one.
    pub fn compilers(&self, target: &Target) -> Result<Vec<Compiler>> {
        Compiler::all_for(target, self.settings, self.driver_release)
    }

    /// Compiles afresh, with the first of `compilers` that can.
    pub fn compile(&self, compilers: &[Compiler], program: Source, target: &Target) -> Result<Image> {
        first_to_compile(compilers, program, target, |compiler| compiler.compile(self.sources, program, target))
    }

    fn unpack(&self, path: &Path, program: Source, target: &Target) -> Result<Vec<u8>> {
        let pack = Pack::open(path)?;
        ensure!(pack.target() == target, InvalidUsage, "it is for {}", pack.target());
        pack.check_sources(self.sources)?;
        let (entry, code) = pack.image(name_of(program))?;
        let is_served = self.driver_release.is_none_or(|served| entry.cuda_release <= served);
        ensure!(is_served, Device, "it needs a driver for CUDA {}", entry.cuda_release);
        Ok(code)
    }

    fn through_cache(&self, compiler: &Compiler, program: Source, target: &Target) -> Result<Vec<u8>> {
        let compile = || {
            let start = Instant::now();
            let image = compiler.compile(self.sources, program, target)?;
            let took = start.elapsed();
            log::info(
                self.settings,
                format_args!("compiled {} for {target} in {took:.1?}, with {compiler}", program.0),
            );
            Ok(image.code)
        };
        let Some(cache) = &self.settings.cache_dir else { return compile() };
        let key = blake3::keyed_hash(&self.sources.fingerprint(), compiler.to_string().as_bytes());
        // Each program has a folder, and so a lock, of its own, since two may be compiled at once.
        cached(&cache.join(name_of(program)).join(format!("{target}-{}.bin", &key.to_hex()[..32])), compile)
    }
}

fn first_to_compile<T>(
    compilers: &[Compiler],
    (file, _): Source,
    target: &Target,
    compile: impl Fn(&Compiler) -> Result<T>,
) -> Result<T> {
    let mut causes = Vec::new();
    let compiled = compilers.iter().find_map(|it| compile(it).map_err(|cause| causes.push(cause.to_string())).ok());
    compiled.ok_or_else(|| error!(Device, "cannot compile the kernels in {file} for {target}: {}", causes.join("; ")))
}

/// Every program and every GPU would say the same.
fn warn_once(message: &str) {
    static SAID: Mutex<Vec<String>> = Mutex::new(Vec::new());
    let mut said = SAID.lock().unwrap_or_else(PoisonError::into_inner);
    if !said.iter().any(|earlier| earlier == message) {
        log::warn(format_args!("{message}"));
        said.push(message.into());
    }
}

#[cfg(test)]
mod tests;
