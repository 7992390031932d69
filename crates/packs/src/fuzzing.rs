//! The fuzzer's entries: a file in the kernel cache, a pack, and a list of targets.

use oxccl_fuzzing::{Input, with_file};

use crate::{Pack, Target, cache, pack, parse_targets};

/// A cached image is given back exactly as it was stored, or not at all.
pub fn run_cache(bytes: &[u8]) {
    use cache::{sealed, stored};
    assert!(with_file(bytes, stored).is_none_or(|image| sealed(&image) == bytes));
    let mut input = Input(bytes);
    let place = usize::from(u16::from_le_bytes(input.array()));
    let mut file = sealed(input.0);
    assert_eq!(with_file(&file, stored).as_deref(), Some(input.0));
    let byte = place / 8 % file.len();
    assert_eq!(with_file(&file[..byte], stored), None);
    file[byte] ^= 1 << (place % 8);
    assert_eq!(with_file(&file, stored), None);
}

/// The first byte says what the others are.
pub fn run(bytes: &[u8]) {
    let mut input = Input(bytes);
    match input.below(3) {
        0 => read_pack(input.0.into()),
        // No fuzzer guesses a checksum.
        1 => read_pack(pack::sealed(input.0)),
        _ => read_list(&String::from_utf8_lossy(input.0)),
    }
}

/// An image has the size that the index gives, and a pack's name stays in its folder.
fn read_pack(file: Vec<u8>) {
    let Ok(pack) = Pack::parse(file) else { return };
    assert!(!pack.target().file_name().contains('/'));
    for (entry, code) in pack.entries().iter().flat_map(|entry| pack.image(&entry.program)) {
        assert_eq!(code.len(), entry.bytes as usize);
    }
}

/// A list gives known targets, each once, which read back. The name that a refusal offers is valid.
fn read_list(list: &str) {
    let parse = |list: &str| parse_targets(list, || Ok(vec![Target::of_gpu("sm_90")?]));
    match parse(list) {
        Ok(targets) => {
            let names = Vec::from_iter(targets.iter().map(Target::name));
            assert_eq!(parse(&names.join(";")).as_ref(), Ok(&targets));
        }
        Err(error) => match error.message().rsplit_once("; the nearest is ") {
            Some((_, rest)) => assert!(parse(rest.split('.').next().unwrap_or(rest)).is_ok(), "{error}"),
            None => assert!(!list.contains(char::is_alphanumeric), "{error}"),
        },
    }
}

#[test]
fn the_seeds_pass() {
    oxccl_fuzzing::replay("files", run_cache);
    oxccl_fuzzing::replay("packs", run);
}
