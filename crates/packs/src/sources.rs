//! The text of the kernels.

use crate::Target;
use crate::compiler::OPTIONS;

/// A file's name and text.
pub type Source = (&'static str, &'static str);

/// All that is compiled for one pack.
#[derive(Clone, Debug)]
pub struct Sources {
    /// The name of programs that few jobs need, such as `moe`. They have a pack of their own.
    pub suite: Option<&'static str>,
    /// Each is compiled and loaded by itself.
    pub programs: Vec<Source>,
    /// What they may include.
    pub headers: Vec<Source>,
}

impl Sources {
    /// Changes with anything, but the compiler, that could change the code.
    pub fn fingerprint(&self) -> [u8; 32] {
        let files = self.programs.iter().chain(&self.headers).flat_map(|&(name, text)| [name, text]);
        let mut hasher = blake3::Hasher::new();
        for text in files.chain(OPTIONS) {
            hasher.update(text.as_bytes()).update(&[0]);
        }
        hasher.finalize().into()
    }

    /// The name of their pack for `target`.
    pub fn pack_name(&self, target: &Target) -> String {
        self.suite.map_or_else(|| target.file_name(), |suite| format!("oxccl-{suite}-{target}.pack"))
    }

    /// Whether one of the programs has that name in a pack.
    pub fn has_program(&self, name: &str) -> bool {
        self.programs.iter().any(|&program| name_of(program) == name)
    }

    /// `program`, and then the headers.
    pub(crate) fn files_of(&self, program: Source) -> impl Iterator<Item = Source> {
        [program].into_iter().chain(self.headers.iter().copied())
    }
}

/// What a program is called in a pack and in the cache.
pub(crate) fn name_of((file, _): Source) -> &'static str {
    file.trim_end_matches(".cu")
}
