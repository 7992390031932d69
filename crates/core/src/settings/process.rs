//! The process's one copy of the settings, and what the log says of them.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::MutexGuard;

use super::sources::{self, Environment, SYSTEM_FILE, Sources};
use super::{Reader, Setting, Settings, Source, conf};
use crate::ForkSafe;
use crate::Result;
use crate::log::{self, Subsystem};

/// Every setting, by name.
pub fn list() -> Result<Vec<Setting>> {
    lock().current().outcome.clone()
}

/// The names in [`list`], in its order.
pub fn names() -> &'static [&'static str] {
    static NAMES: ForkSafe<Option<&[&str]>> = ForkSafe::new(|| None);
    NAMES.lock().get_or_insert_with(|| {
        let mut reader = Reader::new(&|_| None);
        let log = log::Options::read(&mut reader);
        Settings::read(&mut reader, &log);
        Vec::leak(reader.finish().expect("no variable is set").iter().map(Setting::name).collect())
    })
}

/// The variables that are defined and are no settings, and why each file that exists is not read.
pub fn leftovers() -> (Vec<(String, Source)>, Vec<String>) {
    let Sources { definitions, remarks, .. } = Sources::gather(&sources::environment(), Path::new(SYSTEM_FILE), &[]);
    let sources = definitions.into_iter().map(|(name, definition)| (name, definition.source));
    (sources.filter(|(name, source)| unused(name, source).is_some()).collect(), remarks)
}

/// Reads the files again too, and sets the log up afresh. Communicators keep the settings that they were made with.
pub fn reload() -> Result<()> {
    let mut state = lock();
    state.loaded = None;
    state.current().outcome.clone().map(drop)
}

/// Brings the log up to date with the environment.
pub fn refresh() {
    lock().current();
}

pub fn settings() -> Result<Settings> {
    let mut state = lock();
    let loaded = state.current();
    let (settings, remarks) = (loaded.outcome.clone().map(|_| loaded.settings.clone()), loaded.remarks.clone());
    // Under the lock, so that no other thread's set-up is logged first.
    log::version();
    if log::enabled(Subsystem::Env) {
        for remark in remarks.into_iter().filter(|remark| state.said.insert(remark.clone())) {
            crate::log!(Env, "{remark}");
        }
    }
    settings
}

pub fn settings_despite_errors() -> Settings {
    lock().current().settings.clone()
}

struct State {
    loaded: Option<Loaded>,
    said: BTreeSet<String>,
}

fn lock() -> MutexGuard<'static, State> {
    static STATE: ForkSafe<State> = ForkSafe::new(|| State { loaded: None, said: BTreeSet::new() });
    STATE.lock()
}

impl State {
    fn current(&mut self) -> &Loaded {
        let environment = sources::environment();
        // A refusal is not kept, so that mending the file is enough.
        self.loaded.take_if(|loaded| loaded.environment != environment || loaded.outcome.is_err());
        self.loaded.get_or_insert_with(|| Loaded::new(environment))
    }
}

struct Loaded {
    environment: Environment,
    settings: Settings,
    outcome: Result<Vec<Setting>>,
    remarks: Vec<String>,
}

impl Loaded {
    fn new(environment: Environment) -> Self {
        let Sources { definitions, mut remarks, first_error } =
            Sources::gather(&environment, Path::new(SYSTEM_FILE), names());
        let lookup = |name: &str| definitions.get(name).cloned();
        let mut reader = Reader::new(&lookup);
        let options = log::Options::read(&mut reader);
        // Whoever got the log's own settings wrong cannot use them to find out why.
        let must_explain = reader.has_failed() || first_error.is_some();
        let settings = Settings::read(&mut reader, &options);
        log::configure(if must_explain { options.with_errors() } else { options });

        let listing = first_error.map_or_else(|| reader.finish(), Err);
        for setting in listing.iter().flatten().filter(|setting| *setting.source() != Source::Default) {
            remarks.push(format!("{} set by {} to {}", setting.name(), setting.source(), setting.value()));
        }
        remarks.extend(definitions.iter().filter_map(|(name, definition)| unused(name, &definition.source)));
        Self { environment, settings, outcome: listing, remarks }
    }
}

/// Leaves the value out, which might be a key.
fn unused(name: &str, source: &Source) -> Option<String> {
    let is_read_elsewhere = name == "OXCCL_ID" || name.starts_with("OXCCL_SIM_");
    let is_plugin = name.ends_with("_PLUGIN");
    let verdict = if is_plugin { "is ignored: oxccl loads only network plugins" } else { "has no effect in oxccl" };
    (conf::is_ours(name) && !names().contains(&name) && !is_read_elsewhere)
        .then(|| format!("{name} ({source}) {verdict}"))
}
