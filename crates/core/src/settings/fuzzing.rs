//! The fuzzer's entry: an `nccl.conf`, and every setting in it.

use oxccl_fuzzing::with_file;

use super::sources::{Definition, Environment, Sources};
use super::{Reader, Setting, Settings, names};
use crate::{ErrorKind, Result, log};

/// A refusal names its variable, and what is listed as a setting's value gives that value again.
pub fn run(bytes: &[u8]) {
    let sources = with_file(bytes, |path| Sources::gather(&Environment::new(), path, names()));
    let listing = match sources.first_error.map_or_else(|| list(&|name| sources.definitions.get(name).cloned()), Err) {
        Ok(listing) => listing,
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::InvalidUsage);
            return assert!(names().iter().any(|name| error.message().starts_with(name)), "{error}");
        }
    };
    let shown = |name: &str| {
        let setting = listing.iter().find(|setting| setting.name() == name)?;
        Some(Definition { text: setting.value().to_owned(), source: setting.source().clone() })
    };
    for (first, again) in listing.iter().zip(list(&shown).unwrap()) {
        assert_eq!((first.name(), first.value()), (again.name(), again.value()));
    }
    // The environment takes quotes off once more.
    let _ = Settings::parse(|name| Some(sources.definitions.get(name)?.text.clone()));
}

fn list(lookup: &dyn Fn(&str) -> Option<Definition>) -> Result<Vec<Setting>> {
    let mut reader = Reader::new(lookup);
    let options = log::Options::read(&mut reader);
    Settings::read(&mut reader, &options);
    reader.finish()
}

#[test]
fn the_seeds_pass() {
    oxccl_fuzzing::replay("settings", run);
}
