//! The settings, on this machine.

use std::fs;
use std::path::Path;

use oxccl_core::{ErrorKind, Settings};
use oxccl_topo::{Machine, Seat, survey};

fn with(name: &str, path: &Path) -> Settings {
    Settings::parse(|asked| (asked == name).then(|| path.display().to_string())).unwrap()
}

fn seat(rank: usize) -> Seat {
    Seat { rank, local_rank: rank, local_ranks: 2 }
}

#[test]
fn a_bad_file_is_invalid_usage_by_name() {
    let folder = tempfile::tempdir().unwrap();
    let (garbled, pipe) = (folder.path().join("garbled"), folder.path().join("pipe"));
    fs::write(&garbled, b"<system \xff").unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, rustix::fs::Mode::RWXU).unwrap();
    for path in [&garbled, &pipe, &folder.path().join("missing"), folder.path(), "/dev/zero".as_ref()] {
        let error = survey(&with("NCCL_TOPO_FILE", path), None, seat(0)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidUsage);
        assert!(error.message().starts_with(&format!("NCCL_TOPO_FILE={} is not valid: ", path.display())), "{error}");
    }
    survey(&with("NCCL_TOPO_FILE", "/dev/null".as_ref()), None, seat(0)).unwrap();
}

#[test]
fn rank_0_dumps_the_machine_if_it_can() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("dump.xml");
    survey(&with("NCCL_TOPO_DUMP_FILE", &path), None, seat(1)).unwrap();
    assert!(!path.exists());
    let site = survey(&with("NCCL_TOPO_DUMP_FILE", &path), None, seat(0)).unwrap();
    assert_eq!(Machine::from_file(&path).unwrap().gpu_count(), Machine::here(false).gpu_count());
    assert_eq!(survey(&with("NCCL_TOPO_FILE", &path), None, seat(0)).as_ref(), Ok(&site));
    assert_eq!(survey(&with("NCCL_TOPO_DUMP_FILE", folder.path()), None, seat(0)), Ok(site));
}

#[test]
fn a_gpu_that_is_not_found_has_no_number() {
    let settings = Settings::parse(|_| None).unwrap();
    assert_eq!(survey(&settings, Some(("ffff:a0:00.0", [0; 16])), seat(0)), survey(&settings, None, seat(0)));
}
