//! The fuzzer's entry: a tuning table, and `OXCCL_TUNING`.

use oxccl_fuzzing::with_file;

use super::{Key, Kind, Overrides, Scope, Sharing, Table, Tuning};

/// A refusal is short. A table reads back, gives values within their limits, and takes a new section.
pub fn run(bytes: &[u8]) {
    if let Ok(overrides) = Overrides::assignments(&String::from_utf8_lossy(bytes)) {
        assert_eq!(Overrides::assignments(&overrides.to_string()), Ok(overrides));
    }
    let (text, table) = match with_file(bytes, Table::read) {
        Ok(read) => read,
        Err(why) => return assert!(why.len() < 1000 && !why.contains('\n'), "{why}"),
    };
    assert_eq!(Table::parse(&table.to_string()).unwrap().to_string(), table.to_string());

    let over_built_in = |table| {
        let mut tuning = Tuning::built_in();
        std::sync::Arc::make_mut(&mut tuning.table).extend(table);
        tuning
    };
    let (cpu, gpu) =
        (Scope::new(Kind::Cpu, Sharing::Distinct, "amd-25-1", 2), Scope::new(Kind::Gpu, Sharing::Shared, "sm_90", 8));
    let measured = Tuning::built_in().values(&cpu);
    let rewritten = Table::parse(&table.rewrite(&text, &cpu, "measured", &measured.assignments())).unwrap();
    let (before, after) = (over_built_in(table), over_built_in(rewritten));
    assert_eq!((after.values(&cpu), after.values(&gpu)), (measured, before.values(&gpu)));
    for scope in [cpu, gpu, Scope::CLUSTER] {
        let mut keys = Key::ALL.iter().filter(|key| key.kind() == scope.kind);
        assert!(keys.all(|&key| key.limits().contains(&before.values(&scope)[key])));
    }
}

#[test]
fn the_seeds_pass() {
    oxccl_fuzzing::replay("tuning", run);
}
