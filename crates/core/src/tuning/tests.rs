//! Tables as users write them.

use oxccl_fuzzing::with_file;

use super::*;
use crate::Settings;
use crate::settings::Terms;

const TABLE: &str = "\
version = 1
[cpu] # all
step_bytes = 32K
[cpu distinct amd-25]
step_bytes = 64K
[cpu amd-25-1 ranks=4]
step_bytes = 128K
[gpu shared sm_90]
blocks = 7
";

fn settings(table: impl AsRef<[u8]>, overrides: &str) -> Result<Settings> {
    with_file(table.as_ref(), |path| {
        Settings::parse(|name| match name {
            FILE => Some(path.display().to_string()),
            OVERRIDES => Some(overrides.into()),
            _ => None,
        })
    })
}

fn value(settings: &Settings, scope: &str, key: Key) -> usize {
    settings.tuning.values(&scope.parse().unwrap())[key]
}

#[test]
fn the_built_in_table_has_every_key_for_any_machine() {
    for scope in ["cpu distinct", "cpu shared", "gpu distinct", "gpu shared", "gpu sliced", "cluster"] {
        let scope: Scope = scope.parse().unwrap();
        let keys = Key::ALL.iter().filter(|key| key.kind() == scope.kind);
        assert!(Tuning::built_in().values(&scope).assignments().0.keys().eq(keys), "{scope}");
    }
    assert!(format!("cpu {}", processor_model()).parse::<Scope>().is_ok());
}

#[test]
fn the_last_section_that_covers_a_scope_wins_and_the_setting_beats_all() {
    let plain = settings(TABLE, "").unwrap();
    for (scope, bytes) in [
        ("cpu distinct intel-6-143 ranks=4", 32 << 10),
        ("cpu distinct amd-250-1 ranks=4", 32 << 10),
        ("cpu shared amd-25-1 ranks=2", 32 << 10),
        ("cpu distinct amd-25-17 ranks=4", 64 << 10),
        ("cpu distinct amd-25-1 ranks=4", 128 << 10),
    ] {
        assert_eq!(value(&plain, scope, Key::StepBytes), bytes, "{scope}");
    }
    let blocks =
        ["gpu shared sm_90", "gpu distinct sm_90", "gpu shared sm_900"].map(|it| value(&plain, it, Key::Blocks));
    assert_eq!(blocks, [7, 32, 256]);
    let overridden = settings(TABLE, " Blocks = 3, step-bytes=1MiB,").unwrap();
    assert_eq!(value(&overridden, "gpu shared sm_90", Key::Blocks), 3);
    assert_eq!(value(&overridden, "cpu shared amd-25-1 ranks=4", Key::StepBytes), 1 << 20);
}

#[test]
fn a_fault_is_named_with_its_line() {
    for (table, why) in [
        ("# nothing", "it is empty"),
        ("[cpu]", "line 1: a table starts with version = 1"),
        ("\nversion = 2", "line 2: its version is \"2\""),
        ("version=1\nstep_bytes=1M", "line 2: a heading"),
        ("version=1\n[cpu", "must end with ]"),
        ("version=1\n[tpu]", "expected cpu, gpu or cluster"),
        ("version=1\n[gpu sharde]", "\"sharde\" cannot follow gpu"),
        ("version=1\n[gpu shared distinct]", "\"distinct\" cannot follow"),
        ("version=1\n[cpu sliced]", "\"sliced\" cannot follow"),
        ("version=1\n[cpu amd-025]", "\"amd-025\" cannot follow"),
        ("version=1\n[cpu ranks=65]", "\"ranks=65\" cannot follow"),
        ("version=1\n[cluster sm_90]", "all hosts must agree"),
        ("version=1\n[cpu]\nstep_bites=1M", "line 3: no key is called \"step_bites\""),
        ("version=1\n[cpu]\nblocks=1", "blocks belongs under [gpu]"),
        ("version=1\n[cpu]\nstep_bytes 1M", "expected key = value"),
        ("version=1\n[cpu]\nstep_bytes=1K", "from 16K to 2M"),
        ("version=1\n[cpu]\nstep_bytes=65,536", "must be a whole number"),
        ("version=1\n[cpu]\nstep_bytes=17179869184G", "must be a whole number"),
        ("version=1\n[cpu]\nstep_bytes=1M\nstep_bytes=2M", "line 4: step_bytes is set twice"),
        (&"#".repeat(Table::MAX_BYTES + 1), "more than 65536 bytes"),
    ] {
        let error = settings(table, "").unwrap_err();
        assert!(error.message().starts_with(FILE) && error.message().contains(why), "{error}");
    }
    let error = settings(TABLE, "blocks=0").unwrap_err();
    assert!(error.message().starts_with("OXCCL_TUNING=blocks=0 is not valid: blocks is \"0\""), "{error}");
}

#[test]
fn ranks_must_hold_the_same_table_however_it_is_spelt() {
    let compare = |other: Settings| Terms::compare([(0, &settings(TABLE, "").unwrap().terms), (3, &other.terms)]);
    let respelt = TABLE.to_uppercase().replace("64K", "\"65536\" ; why").replace("S=4", "S = 4").replace('\n', "\r\n");
    let utf16 = Vec::from_iter("\u{feff}".encode_utf16().chain(respelt.encode_utf16()).flat_map(u16::to_le_bytes));
    assert_eq!(compare(settings(utf16, "").unwrap()), Ok(()));
    let error = compare(settings(TABLE.replace("= 7", "= 8"), "").unwrap()).unwrap_err();
    assert!(error.message().starts_with("ranks hold different tuning tables: rank 0 has /proc"), "{error}");
    let error = compare(Settings::parse(|_| None).unwrap()).unwrap_err();
    assert!(error.message().contains("but rank 3 has the built-in table"), "{error}");
    let error = compare(settings(TABLE, "blocks=1").unwrap()).unwrap_err();
    assert!(error.message().ends_with("but rank 3 has OXCCL_TUNING=blocks=1"), "{error}");
}

#[test]
fn the_table_in_the_home_folder_is_loaded_unless_none_is_asked_for() {
    let home = tempfile::tempdir().unwrap();
    let blocks = |file: &str| {
        let lookup = |name: &str| {
            [("HOME", home.path().to_str()?), (FILE, file)].iter().find(|it| it.0 == name).map(|it| it.1.into())
        };
        Settings::parse(lookup).map(|settings| value(&settings, "gpu shared sm_90", Key::Blocks))
    };
    assert_eq!(blocks(""), Ok(256));
    std::fs::write(home.path().join(".oxccl-tuning.conf"), TABLE).unwrap();
    assert_eq!((blocks(""), blocks("None")), (Ok(7), Ok(256)));
    assert!(blocks("/absent").unwrap_err().message().starts_with("OXCCL_TUNING_FILE=/absent is not valid"));
}

#[test]
fn a_rewrite_moves_one_section_to_the_end_and_keeps_the_rest() {
    let (scope, values) = ("cpu distinct amd-25".parse().unwrap(), Overrides::assignments("vector_copies=1").unwrap());
    let text = Table::parse(TABLE).unwrap().rewrite(TABLE, &scope, "new", &values);
    let kept = TABLE.replace("[cpu distinct amd-25]\nstep_bytes = 64K\n", "");
    assert_eq!(text, kept + "\n[cpu distinct amd-25] # new\nvector_copies = 1\nstep_bytes = 64K\n");
    assert_eq!(Table::parse(&text).unwrap().rewrite(&text, &scope, "new", &values), text);
}

#[test]
fn the_manual_has_every_key_with_its_limits() {
    let manual = include_str!("../../../../docs/tuning.md");
    for key in Key::ALL {
        let (least, most) = (spell(*key.limits().start()), spell(*key.limits().end()));
        assert!(manual.contains(&format!("| `{}` | {least} to {most} |", key.name())), "{key:?}");
    }
}
