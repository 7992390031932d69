//! Turns definitions into values, and keeps a list of what was read.

use super::sources::{Definition, Source};
use super::syntax::{Binary, Syntax, Text};
use crate::{Error, Result, error};

/// One setting, with the value that holds and where that came from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setting {
    name: &'static str,
    value: String,
    binary: Binary,
    source: Source,
}

impl Setting {
    /// The variable, such as `NCCL_DEBUG`.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The value in its usual spelling. It is empty if the setting has none.
    pub fn value(&self) -> &str {
        &self.value
    }

    /// Where the value came from.
    pub fn source(&self) -> &Source {
        &self.source
    }

    #[doc(hidden)]
    pub fn binary(&self) -> Binary {
        self.binary
    }
}

/// A bad value reads as the default until [`Self::finish`] refuses it, so that the log can be set up to say so.
pub struct Reader<'a> {
    lookup: &'a dyn Fn(&str) -> Option<Definition>,
    listing: Vec<Setting>,
    first_error: Option<Error>,
}

impl<'a> Reader<'a> {
    pub(super) fn new(lookup: &'a dyn Fn(&str) -> Option<Definition>) -> Self {
        Self { lookup, listing: Vec::new(), first_error: None }
    }

    pub fn optional<S: Syntax>(&mut self, name: &'static str, syntax: S) -> Option<S::Value> {
        self.read(name, syntax, None)
    }

    pub fn or<S: Syntax>(&mut self, name: &'static str, syntax: S, default: S::Value) -> S::Value {
        self.read(name, syntax, Some(default.clone())).unwrap_or(default)
    }

    pub fn read<S: Syntax>(&mut self, name: &'static str, syntax: S, default: Option<S::Value>) -> Option<S::Value> {
        let (value, source) = match self.defined(name, &syntax) {
            Some((value, source)) => (Some(value), source),
            None => (default, Source::Default),
        };
        let shown = value.as_ref().map(|value| syntax.show(value)).unwrap_or_default();
        self.listing.push(Setting { name, value: shown, binary: syntax.binary(value.as_ref()), source });
        value
    }

    /// A setting that its user parses, with its source.
    pub fn unparsed(&mut self, name: &'static str, default: Option<&str>) -> Option<(String, Source)> {
        let text = self.read(name, Text, default.map(str::to_owned))?;
        Some((text, self.listing.last()?.source.clone()))
    }

    /// A variable that is no setting of ours.
    pub fn unlisted(&self, name: &str) -> Option<String> {
        (self.lookup)(name).map(|definition| definition.text).filter(|text| !text.is_empty())
    }

    /// All that has been read so far.
    pub fn listing(&self) -> &[Setting] {
        &self.listing
    }

    pub fn refuse(&mut self, error: Error) {
        self.first_error.get_or_insert(error);
    }

    pub fn has_failed(&self) -> bool {
        self.first_error.is_some()
    }

    /// All that was read, by name.
    pub fn finish(mut self) -> Result<Vec<Setting>> {
        self.listing.sort_by_key(Setting::name);
        self.first_error.map_or(Ok(self.listing), Err)
    }

    fn defined<S: Syntax>(&mut self, name: &str, syntax: &S) -> Option<(S::Value, Source)> {
        let Definition { text, source } = (self.lookup)(name)?;
        let text = if S::VERBATIM { &text } else { Some(text.trim()).filter(|text| !text.is_empty())? };
        let value = syntax.parse(text);
        if value.is_none() {
            let place = if source == Source::Environment { String::new() } else { format!(" ({source})") };
            let fault = syntax.fault(text).unwrap_or_else(|| format!("expected {}", syntax.expected()));
            self.refuse(error!(InvalidUsage, "{name}={text} is not valid{place}: {fault}"));
        }
        Some((value?, source))
    }
}
