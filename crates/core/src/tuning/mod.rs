//! The thresholds at which algorithms change, as data.
//!
//! There are three layers, of which a later one wins: the built-in [`Table`], the user's, and `OXCCL_TUNING`. All ranks
//! of a communicator hold the same layers. Each back end asks for the [`Values`] of a [`Scope`] that all its ranks
//! share, so hosts of different families use different sections, and what hosts must agree on has a scope with no
//! model.

#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod keys;
mod scope;
mod table;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use self::keys::{Assignments, Key, Values, spell};
pub use self::scope::{Kind, Scope, Sharing, processor_model};
pub use self::table::Table;
use crate::settings::Reader;
use crate::settings::syntax::{Syntax, Text};
use crate::{Result, error};

/// The variable that names the user's table.
pub const FILE: &str = "OXCCL_TUNING_FILE";
/// The variable that sets single values.
pub const OVERRIDES: &str = "OXCCL_TUNING";
/// In the place of a path, for no table.
pub const NO_FILE: &str = "none";

/// All the layers.
#[derive(Clone, Debug, PartialEq)]
pub struct Tuning {
    /// The built-in sections, and then the user's.
    table: Arc<Table>,
    path: Option<PathBuf>,
    has_file: bool,
    overrides: Assignments,
}

impl Tuning {
    /// The built-in table alone.
    pub fn built_in() -> Self {
        let table = Table::parse(include_str!("built_in.conf")).expect("a test reads the built-in table");
        Self { table: table.into(), path: None, has_file: false, overrides: Assignments::default() }
    }

    pub(crate) fn read(vars: &mut Reader) -> Self {
        let usual = vars.unlisted("HOME").map(|home| format!("{home}/.oxccl-tuning.conf"));
        let named = vars.read(FILE, Text, usual.clone().filter(|path| Path::new(path).is_file()));
        let path = named.clone().or(usual).filter(|path| !path.eq_ignore_ascii_case(NO_FILE)).map(PathBuf::from);
        let overrides = vars.optional(OVERRIDES, Overrides).unwrap_or_default();
        let mut tuning = Self { has_file: named.is_some() && path.is_some(), path, overrides, ..Self::built_in() };
        if let Some(path) = tuning.file() {
            match Table::read(path) {
                Ok((_, table)) => Arc::make_mut(&mut tuning.table).extend(table),
                Err(why) => vars.refuse(error!(InvalidUsage, "{FILE}={} is not valid: {why}", path.display())),
            }
        }
        tuning
    }

    /// What holds in `scope`.
    pub fn values(&self, scope: &Scope) -> Values {
        let mut values = Values::of(scope.kind);
        self.table.sections_for(scope).chain([&self.overrides]).for_each(|layer| values.apply(layer));
        values
    }

    /// The user's table, if there is one.
    pub fn file(&self) -> Option<&Path> {
        self.path().filter(|_| self.has_file)
    }

    /// Where a user's table is looked for.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// Those of `OXCCL_TUNING`.
    pub fn overrides(&self) -> &Assignments {
        &self.overrides
    }

    /// Where the tables came from, for people.
    pub fn origin(&self) -> String {
        self.file().map_or("the built-in table".into(), |path| path.display().to_string())
    }

    /// The tables in their usual spelling, without comments.
    pub(crate) fn contents(&self) -> String {
        self.table.to_string()
    }
}

struct Overrides;

impl Syntax for Overrides {
    type Value = Assignments;

    fn parse(&self, text: &str) -> Option<Assignments> {
        Self::assignments(text).ok()
    }

    fn expected(&self) -> String {
        "key=value, joined by commas".into()
    }

    fn fault(&self, text: &str) -> Option<String> {
        Self::assignments(text).err()
    }

    fn show(&self, assignments: &Assignments) -> String {
        assignments.to_string()
    }
}

impl Overrides {
    fn assignments(text: &str) -> Result<Assignments, String> {
        let mut assignments = Assignments::default();
        let mut parts = text.split([',', ';']).filter(|part| !part.trim().is_empty());
        parts.try_for_each(|part| assignments.add(part).map(drop)).map(|()| assignments)
    }
}
