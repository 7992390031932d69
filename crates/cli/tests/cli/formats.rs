//! The files that users keep. Never write a fixture again: each stands for those that a release has written.

use std::fs;
use std::path::Path;

use oxccl_core::tuning::Table;
use serde_json::Value;

use crate::support::{Ended, oxccl};

const TABLE: &str = "tests/cli/fixtures/tuning-v1.conf";

/// Whether `read` has all that `stored` has. A later release may add fields.
fn keeps(read: &Value, stored: &Value) -> bool {
    match (read, stored) {
        (_, Value::Object(stored)) => stored.iter().all(|(name, it)| read.get(name).is_some_and(|own| keeps(own, it))),
        (Value::Array(read), Value::Array(stored)) => {
            read.len() == stored.len() && read.iter().zip(stored).all(|(read, stored)| keeps(read, stored))
        }
        _ => read == stored,
    }
}

/// A reader passes over fields that it does not know, so it would lose a renamed one with no error.
#[test]
fn records_of_version_1_keep_every_field() {
    for file in ["dump-v1.json", "status-v1.json"].map(|name| Path::new("tests/cli/fixtures").join(name)) {
        let stored: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
        let printed = Ended::run(oxccl("status --json").arg(&file)).expect(0, "").stdout;
        let read: Value = serde_json::from_str(&printed).unwrap();
        assert!(keeps(&read["ranks"], &stored["ranks"]) && stored["ranks"][0].is_object(), "{file:?}: {printed}");
        Ended::run(oxccl("trace -o -").arg(&file)).expect(0, "");
    }
}

#[test]
fn a_table_of_version_1_keeps_every_heading_and_value() {
    let (text, table) = Table::read(TABLE.as_ref()).unwrap();
    let stored = text.lines().map(|line| line.split('#').next().unwrap().trim()).filter(|line| !line.is_empty());
    assert_eq!(Vec::from_iter(table.to_string().lines().skip(1)), Vec::from_iter(stored.skip(1)));

    for (on, key, value) in [
        ("cpu,distinct,amd-25-1", "step_bytes", 16 << 10),
        ("cpu,shared,intel-6-143", "step_bytes", 2 << 20),
        ("gpu,shared,sm_90", "blocks", 1),
        ("gpu,sliced,gfx942", "lane_bytes", 4 << 20),
    ] {
        let mut plan = oxccl(&format!("plan all_reduce -n 2 -s 1M --json --on {on}"));
        let printed = Ended::run(plan.env("OXCCL_TUNING_FILE", TABLE)).expect(0, "").stdout;
        let values = &serde_json::from_str::<Value>(&printed).unwrap()["values"];
        assert_eq!(values[key]["value"], value, "{on}");
    }
}
