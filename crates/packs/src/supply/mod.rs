//! A pack, else the cache, else a compiler.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use oxccl_core::{Result, Settings, ensure, error, log};

use crate::cache::{cached, stored};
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
        let image = match self.compilers(target) {
            Ok(compilers) => self.through_cache(&compilers, program, target),
            Err(cause) => self.left_in_cache(program, target).ok_or(cause),
        };
        image.map_err(|cause| {
            let folder = default_folder(self.settings);
            let folder = folder.map_or("a folder of OXCCL_KERNEL_PATH".into(), |it| it.display().to_string());
            let flag = self.sources.suite.map(|suite| format!(" --{suite}")).unwrap_or_default();
            error!(
                Device,
                "no kernel pack for {target}: run `oxccl kernels build --targets {target}{flag} --out DIR` where there \
                 is a compiler, and put the file in {folder}; {refusals}{cause}"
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
            .flat_map(|it| folders.iter().map(move |folder| (folder.join(self.sources.pack_name(&it)), it.clone())));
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
        let mut causes = Vec::new();
        for compiler in compilers {
            match compiler.compile(self.sources, program, target) {
                Ok(image) => {
                    causes.iter().for_each(|cause| log::info(self.settings, format_args!("passed over {cause}")));
                    return Ok(image);
                }
                Err(cause) => causes.push(cause.to_string()),
            }
        }
        Err(error!(Device, "cannot compile the kernels in {} for {target}: {}", program.0, causes.join("; ")))
    }

    /// Fails if the driver here would refuse `pack`'s code.
    pub fn check_driver(&self, pack: &Pack) -> Result<()> {
        let needed = pack.entries().iter().map(|entry| entry.cuda_release).max().unwrap_or(0);
        ensure!(self.serves(needed), Device, "it needs a driver for CUDA {needed}");
        Ok(())
    }

    fn serves(&self, cuda_release: u32) -> bool {
        self.driver_release.is_none_or(|served| cuda_release <= served)
    }

    fn unpack(&self, path: &Path, program: Source, target: &Target) -> Result<Vec<u8>> {
        let pack = Pack::open(path)?;
        ensure!(pack.target() == target, InvalidUsage, "it is for {}", pack.target());
        pack.check_sources(self.sources)?;
        self.check_driver(&pack)?;
        Ok(pack.image(name_of(program))?.1)
    }

    /// Each program has a folder, and so a lock, of its own, since two may be compiled at once. The names of its files
    /// go on with the CUDA release and a hash of the compilers.
    fn place_in_cache(&self, program: Source, target: &Target) -> Option<(PathBuf, String)> {
        let sources = blake3::Hash::from(self.sources.fingerprint()).to_hex();
        Some((self.settings.cache_dir.as_ref()?.join(name_of(program)), format!("{target}-{}-", &sources[..32])))
    }

    fn through_cache(&self, compilers: &[Compiler], program: Source, target: &Target) -> Result<Vec<u8>> {
        let compile = || {
            let start = Instant::now();
            let Image { compiler, code, .. } = self.compile(compilers, program, target)?;
            let (file, took) = (program.0, start.elapsed());
            log::info(self.settings, format_args!("compiled {file} for {target} in {took:.1?}, with {compiler}"));
            Ok(code)
        };
        let Some((folder, start)) = self.place_in_cache(program, target) else { return compile() };
        let names = blake3::hash(String::from_iter(compilers.iter().map(Compiler::to_string)).as_bytes()).to_hex();
        cached(&folder.join(format!("{start}{}-{}.bin", compilers[0].cuda_release(), &names[..16])), compile)
    }

    /// What any compiler has made, say on another machine. It does not hide a setting that names one which is not
    /// there.
    fn left_in_cache(&self, program: Source, target: &Target) -> Option<Vec<u8>> {
        let Settings { clang, hiprtc_library, nvrtc_library, .. } = self.settings;
        let named = if target.is_amd() { clang.as_ref().or(hiprtc_library.as_ref()) } else { nvrtc_library.as_ref() };
        let (folder, start) = self.place_in_cache(program, target).filter(|_| named.is_none())?;
        fs::read_dir(folder).ok()?.flatten().find_map(|file| {
            let cuda_release = file.file_name().to_str()?.strip_prefix(&start)?.split('-').next()?.parse().ok()?;
            let code = stored(&file.path()).filter(|_| self.serves(cuda_release))?;
            log::info(self.settings, format_args!("with no compiler, {} is taken", file.path().display()));
            Some(code)
        })
    }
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
