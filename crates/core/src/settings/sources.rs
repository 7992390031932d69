//! Where variables are defined: the environment, then the user's `nccl.conf`, then the system's.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::{env, fmt};

use super::conf;
use crate::{Error, error, read_file};

pub const CONF_FILE: &str = "NCCL_CONF_FILE";
pub const SYSTEM_FILE: &str = "/etc/nccl.conf";
/// A larger file was named by mistake.
const MAX_FILE_BYTES: usize = 1 << 20;

/// Where a setting's value came from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// Nothing sets it.
    Default,
    /// An environment variable.
    Environment,
    /// An `nccl.conf`.
    File {
        /// The file.
        path: PathBuf,
        /// The line, from 1.
        line: usize,
    },
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("default"),
            Self::Environment => f.write_str("environment"),
            Self::File { path, line } => write!(f, "{}:{line}", path.display()),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Definition {
    pub text: String,
    pub source: Source,
}

impl Definition {
    /// Container tools pass on the quotes of an environment file.
    pub fn in_environment(value: &str) -> Self {
        let inside = conf::quoted(value.trim()).filter(|(_, rest)| rest.is_empty()).map(|(inside, _)| inside);
        Self { text: inside.unwrap_or(value).to_owned(), source: Source::Environment }
    }
}

/// The environment variables that the settings depend on.
pub type Environment = BTreeMap<String, String>;

pub fn environment() -> Environment {
    let named = env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
    let wanted = named.filter(|(name, _)| conf::is_ours(name) || name == "HOME" || name == "XDG_CACHE_HOME");
    wanted.map(|(name, value)| (name, value.to_string_lossy().into_owned())).collect()
}

/// The first definition of each variable.
pub struct Sources {
    pub definitions: BTreeMap<String, Definition>,
    /// For the log: files that exist and cannot be read.
    pub remarks: Vec<String>,
    pub first_error: Option<Error>,
}

impl Sources {
    /// A malformed line is an error only if it would have defined one of `settings`.
    pub fn gather(environment: &Environment, system_file: &Path, settings: &[&str]) -> Self {
        let definitions = environment.iter().map(|(name, value)| (name.clone(), Definition::in_environment(value)));
        let mut sources = Self { definitions: definitions.collect(), remarks: Vec::new(), first_error: None };
        let path = |name| sources.definitions.get(name).map(|it| it.text.trim()).filter(|text| !text.is_empty());
        let named = path(CONF_FILE).map(PathBuf::from);
        let user_file = named.clone().or_else(|| Some(Path::new(path("HOME")?).join(".nccl.conf")));
        for path in user_file.as_deref().into_iter().chain([system_file]) {
            match read_file(path, MAX_FILE_BYTES) {
                Ok(bytes) => sources.add(path, &bytes, settings),
                Err(cause) if named.as_deref() == Some(path) => {
                    let error = error!(InvalidUsage, "{CONF_FILE}={} is not valid: {cause}", path.display());
                    sources.first_error.get_or_insert(error);
                }
                Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {}
                Err(cause) => sources.remarks.push(format!("{} is not read: {cause}", path.display())),
            }
        }
        sources
    }

    fn add(&mut self, path: &Path, bytes: &[u8], settings: &[&str]) {
        for conf::Assignment { line, name, value } in conf::parse(bytes) {
            if name == CONF_FILE || self.definitions.contains_key(&name) {
                continue;
            }
            let source = Source::File { path: path.to_owned(), line };
            if let (Err(fault), true) = (&value, settings.contains(&name.as_str())) {
                self.first_error.get_or_insert(error!(InvalidUsage, "{name} is not valid ({source}): {fault}"));
            }
            self.definitions.insert(name, Definition { text: value.unwrap_or_default(), source });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// Paths are relative to a folder that holds `files`.
    fn gather(files: &[(&str, &str)], variables: &[(&str, &str)]) -> Sources {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in files {
            fs::write(folder.path().join(name), text).unwrap();
        }
        let value = |text: &str| text.replace('~', folder.path().to_str().unwrap());
        let environment = variables.iter().map(|(name, text)| (name.to_string(), value(text))).collect();
        Sources::gather(&environment, &folder.path().join("system"), &["NCCL_A"])
    }

    const FILES: [(&str, &str); 3] = [
        (".nccl.conf", "NCCL_A=home\nNCCL_B=home\nNCCL_B=again\nNCCL_D=home"),
        ("named", "NCCL_B=named"),
        ("system", "NCCL_A=system\nNCCL_B=system\nNCCL_C=system\nNCCL_D=system"),
    ];

    fn values(sources: &Sources) -> [&str; 4] {
        ["NCCL_A", "NCCL_B", "NCCL_C", "NCCL_D"].map(|name| sources.definitions[name].text.as_str())
    }

    #[test]
    fn the_first_definition_stands() {
        let sources = gather(&FILES, &[("HOME", "~"), ("NCCL_A", "environment"), ("NCCL_D", "")]);
        assert_eq!(values(&sources), ["environment", "home", "system", ""]);
        assert!(sources.definitions["NCCL_B"].source.to_string().ends_with("/.nccl.conf:2"));
    }

    #[test]
    fn a_named_file_takes_the_place_of_the_one_at_home() {
        let sources = gather(&FILES, &[("HOME", "~"), (CONF_FILE, "~/named")]);
        assert_eq!(values(&sources), ["system", "named", "system", "system"]);
    }

    #[test]
    fn only_a_named_file_must_exist() {
        assert_eq!(gather(&[], &[("HOME", "~")]).first_error, None);
        for path in ["~/missing", "~", "/dev/zero"] {
            assert!(gather(&[], &[(CONF_FILE, path)]).first_error.unwrap().message().starts_with("NCCL_CONF_FILE="));
        }
    }

    #[test]
    fn a_malformed_line_is_refused_if_it_would_have_had_an_effect() {
        let file = [("system", "NCCL_B: 1\nNCCL_A: 1")];
        let error = gather(&file, &[]).first_error.unwrap().to_string();
        assert!(
            error.starts_with("NCCL_A is not valid") && error.ends_with("system:2): expected NAME=value"),
            "{error}"
        );
        assert_eq!(gather(&file, &[("NCCL_A", "1")]).first_error, None);
    }
}
