//! A table's file. Users keep and edit these, so a change to it needs a new version, and a reader for the old.

use std::fmt;
use std::ops::RangeInclusive;
use std::path::Path;

use super::keys::quote;
use super::{Assignments, Scope, spell};
use crate::read_file;
use crate::settings::decode;

const VERSION: &str = "1";

/// Sections, of which a later one wins.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Table(Vec<Section>);

#[derive(Clone, Debug, PartialEq)]
struct Section {
    scope: Scope,
    values: Assignments,
    /// From its heading to its last value.
    lines: RangeInclusive<usize>,
}

impl Table {
    /// Room for hundreds of sections.
    pub const MAX_BYTES: usize = 64 << 10;

    /// The text of the file at `path`, with plain line ends, and its table. The error says what is wrong with it.
    pub fn read(path: &Path) -> Result<(String, Self), String> {
        let bytes = read_file(path, Self::MAX_BYTES).map_err(|cause| cause.to_string())?;
        let text = decode(&bytes).replace("\r\n", "\n").replace('\r', "\n");
        Self::parse(&text).map(|table| (text, table))
    }

    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let lines = text.lines().map(|line| line.split(['#', ';']).next().unwrap_or_default().trim());
        let mut lines = lines.zip(1..).filter(|(text, _)| !text.is_empty());
        let (first, line) =
            lines.next().ok_or_else(|| format!("it is empty, but must start with version = {VERSION}"))?;
        check_version(first).map_err(|why| format!("line {line}: {why}"))?;
        let mut table = Self::default();
        lines.try_for_each(|(text, line)| table.add(text, line).map_err(|why| format!("line {line}: {why}")))?;
        Ok(table)
    }

    fn add(&mut self, text: &str, line: usize) -> Result<(), String> {
        if let Some(heading) = text.strip_prefix('[') {
            let scope = heading.strip_suffix(']').ok_or("a heading must end with ]")?.parse()?;
            self.0.push(Section { scope, values: Assignments::default(), lines: line..=line });
            return Ok(());
        }
        // Joining two files leaves the second one's version in the middle.
        if version_in(text).is_some() {
            return check_version(text);
        }
        let section = self.0.last_mut().ok_or("a heading, such as [cpu distinct], must come before any value")?;
        let key = section.values.add(text)?;
        section.lines = *section.lines.start()..=line;
        if key.kind() != section.scope.kind {
            return Err(format!("{} belongs under [{}], not [{}]", key.name(), key.kind(), section.scope));
        }
        Ok(())
    }

    pub(super) fn extend(&mut self, later: Self) {
        self.0.extend(later.0);
    }

    /// The values of the sections that hold in `scope`.
    pub(super) fn sections_for(&self, scope: &Scope) -> impl Iterator<Item = &Assignments> {
        self.0.iter().filter(|section| section.scope.covers(scope)).map(|section| &section.values)
    }

    /// The file that has this table and `text`, once `values` are its last section and the only one headed `scope`.
    /// The rest stays as it is, with its comments. A new file has the empty table and no text.
    pub fn rewrite(&self, text: &str, scope: &Scope, remark: &str, values: &Assignments) -> String {
        let old = || self.0.iter().filter(|section| section.scope == *scope);
        let kept = text.lines().zip(1..).filter(|(_, line)| !old().any(|section| section.lines.contains(line)));
        let mut kept = Vec::from_iter(kept.map(|(text, _)| text));
        kept.dedup_by(|a, b| a.is_empty() && b.is_empty());
        let start = if text.is_empty() { format!("version = {VERSION}") } else { kept.join("\n") };
        let mut merged = Assignments::default();
        old().map(|section| &section.values).chain([values]).for_each(|values| merged.0.extend(&values.0));
        format!("{}\n\n[{scope}] # {remark}\n{}", start.trim_end(), lines_of(&merged))
    }
}

fn version_in(line: &str) -> Option<&str> {
    line.split_once('=').filter(|(name, _)| name.trim().eq_ignore_ascii_case("version")).map(|(_, it)| it.trim())
}

fn check_version(line: &str) -> Result<(), String> {
    match version_in(line).map(|version| version.trim_matches(['"', '\''])) {
        Some(VERSION) => Ok(()),
        Some(other) => Err(format!("its version is {}, but this oxccl reads only {VERSION}", quote(other))),
        None => Err(format!("a table starts with version = {VERSION}, not with {}", quote(line))),
    }
}

fn lines_of(values: &Assignments) -> String {
    values.0.iter().map(|(key, &value)| format!("{} = {}\n", key.name(), spell(value))).collect()
}

/// The usual spelling, without comments.
impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "version = {VERSION}")?;
        self.0.iter().try_for_each(|section| write!(f, "[{}]\n{}", section.scope, lines_of(&section.values)))
    }
}
