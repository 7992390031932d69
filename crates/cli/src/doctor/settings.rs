//! The settings in force, those that are refused, and variables that only look like settings.

use std::env;

use anyhow::Result;
use oxccl_core::Settings;
use oxccl_core::settings::{self, DumpWhen, Source};
use oxccl_plan::Policy;
use oxccl_reduce::Reducer;
use strsim::osa_distance;

use super::finding::{Check, Finding};
use super::probe::{Message, doing, found, set_for_later};
use super::report::Setting;
use super::try_to_write;

/// Must be called before the process has a second thread.
pub fn examine() -> Result<()> {
    doing("reading nccl.conf and the files that settings name");
    let (unused, unread_files) = settings::leftovers();
    let list = sound_list()?;
    for setting in &list {
        let (name, value, source) = (setting.name(), setting.value(), setting.source());
        if *source != Source::Default {
            found(Check("settings.value").ok(format_args!("{name}={value} ({source})")));
        }
        Message::Setting(Setting { name: name.into(), value: value.into(), source: source.to_string() }).send();
    }
    let defaults = list.iter().filter(|setting| *setting.source() == Source::Default).count();
    found(Check("settings.defaults").ok(format_args!("{defaults} of {} settings have their defaults", list.len())));

    for remark in unread_files {
        found(Check("settings.file").warning(remark, "make it a readable text file, or remove it"));
    }
    doing("writing to OXCCL_DUMP_DIR");
    found(dumps(&Settings::from_env()?));
    // Later probes may fail, and must leave no dumps among the job's.
    set_for_later("OXCCL_DUMP", "never");
    // Values are left out: they might be keys.
    for (name, source) in &unused {
        let message = format_args!("{name} ({source}) has no effect");
        found(match meant(name) {
            Some(meant) => Check("settings.spelling").warning(message, format_args!("did you mean {meant}?")),
            None => Check("settings.unused").note(message),
        });
    }
    let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    for name in names.filter(|name| !settings::names().contains(&&**name) && unused.iter().all(|it| it.0 != *name)) {
        if let Some(meant) = misspelt(&name) {
            let message = format_args!("{name} (environment) has no effect");
            found(Check("settings.spelling").warning(message, format_args!("did you mean {meant}?")));
        }
    }
    Ok(())
}

/// The settings, once the bad ones have been reported and unset.
fn sound_list() -> Result<Vec<settings::Setting>> {
    const LOG_FILE: &str = "NCCL_DEBUG_FILE";
    let log_file = without_bad_ones(settings::list)?.into_iter().find(|setting| setting.name() == LOG_FILE);
    // Going further would open the log, and empty the file of a job that is running.
    unset(LOG_FILE);
    without_bad_ones(as_in_set_up)?;
    let as_given =
        |setting: settings::Setting| log_file.clone().filter(|_| setting.name() == LOG_FILE).unwrap_or(setting);
    Ok(settings::list()?.into_iter().map(as_given).collect())
}

/// An error names only the first, so each is unset in turn.
fn without_bad_ones<T>(read: impl Fn() -> oxccl::Result<T>) -> Result<T> {
    let mut set_aside = Vec::new();
    loop {
        let error = match read() {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        let culprit = error.message().split(['=', ' ']).next();
        let is_new = |name: &&&str| Some(**name) == culprit && !set_aside.contains(*name);
        let &name = settings::names().iter().find(is_new).ok_or(error.clone())?;
        let remedy = format_args!("correct {name} or unset it; the checks below do without it");
        found(Check("settings.value").problem(error, remedy));
        unset(name);
        set_aside.push(name);
    }
}

/// Here and in later probes.
fn unset(name: &str) {
    // SAFETY: no other thread exists to read the environment.
    unsafe { env::set_var(name, "") };
    set_for_later(name, "");
}

fn as_in_set_up() -> oxccl::Result<()> {
    let settings = Settings::from_env()?;
    Policy::of(&settings)?;
    Reducer::new(settings.simd)?;
    oxccl_topo::description(&settings).map(drop)
}

fn dumps(settings: &Settings) -> Finding {
    let check = Check("settings.dumps");
    let Some(folder) = settings.dump_dir.as_ref().filter(|_| settings.dump != DumpWhen::Never) else {
        return check
            .note("a rank that fails keeps no record for oxccl status; OXCCL_DUMP_DIR names a folder for that");
    };
    match try_to_write(folder) {
        Ok(()) => check.ok(format_args!("ranks can write their records to {}", folder.display())),
        Err(cause) => check.warning(
            format_args!("ranks cannot write their records to {}: {cause}", folder.display()),
            "set OXCCL_DUMP_DIR to a folder that can be written",
        ),
    }
}

/// The setting that one of NCCL's, RCCL's or our variables may be meant for.
fn meant(name: &str) -> Option<&'static str> {
    let stem = |name: &'_ str| name.split_once('_').map(|(_, stem)| stem.to_ascii_uppercase());
    settings::names().iter().copied().find(|known| stem(known) == stem(name)).or_else(|| misspelt(name))
}

/// The setting from which `name` differs by a slip of the hand, or by its case.
fn misspelt(name: &str) -> Option<&'static str> {
    let name = name.to_ascii_uppercase().replace('-', "_");
    // NCCL's own variables that are this near to one of ours.
    if name.starts_with("NCCL_MIN_") || name == "NCCL_PXN_DISABLE" {
        return None;
    }
    // Among short names, two slips turn one real variable into another.
    let slips =
        |known: &str| Some(osa_distance(&name, known)).filter(|&slips| slips <= 1 + usize::from(known.len() > 15));
    settings::names().iter().filter_map(|&known| Some((slips(known)?, known))).min().map(|(_, known)| known)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slips_are_told_from_nccls_other_variables() {
        for (typed, known) in [
            ("NCCL_DEBGU", "NCCL_DEBUG"),
            ("NCCL_TIMEOUT", "OXCCL_TIMEOUT"),
            ("OXCCL_DEBUG", "NCCL_DEBUG"),
            ("NCCL_SOCKET_IF_NAMES", "NCCL_SOCKET_IFNAME"),
            ("NCCL_IB_DISABLED", "NCCL_IB_DISABLE"),
            ("nccl_ib_hca", "NCCL_IB_HCA"),
            ("NCLL_ALGO", "NCCL_ALGO"),
        ] {
            assert_eq!(meant(typed), Some(known), "{typed}");
        }
        for real in ["MIN_CTAS", "MIN_NCHANNELS", "IB_MTU", "NET_GDR_READ", "P2P_LEVEL", "PXN_DISABLE", "VERSION"] {
            assert_eq!(meant(&format!("NCCL_{real}")), None, "{real}");
        }
    }
}
