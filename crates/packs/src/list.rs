//! Lists of targets, as people write them for ROCm, TheRock, PyTorch and CMake.

use std::sync::LazyLock;

use oxccl_core::{Error, Result, ensure, error};

use crate::Target;

/// Where a list is looked for when none is given, in this order.
pub const TARGET_VARIABLES: [&str; 4] = ["GPU_TARGETS", "AMDGPU_TARGETS", "PYTORCH_ROCM_ARCH", "TORCH_CUDA_ARCH_LIST"];

/// TheRock's kinds of GPU. Those not named here are `dgpu`.
const DATA_CENTRE: [&str; 5] = ["gfx908", "gfx90a", "gfx942", "gfx950", "gfx1250"];
const INTEGRATED: [&str; 8] = ["gfx1033", "gfx1035", "gfx1036", "gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153"];

/// PyTorch's names.
const GENERATIONS: [(&str, &[&str]); 6] = [
    ("turing", &["sm_75"]),
    ("ampere", &["sm_80", "sm_86"]),
    ("ampere+tegra", &["sm_87"]),
    ("ada", &["sm_89"]),
    ("hopper", &["sm_90"]),
    ("blackwell", &["sm_100", "sm_120"]),
];

/// The targets that `list` names, each once and in its order. `native` gives those of this machine's GPUs.
pub fn parse_targets(list: &str, native: impl Fn() -> Result<Vec<Target>>) -> Result<Vec<Target>> {
    let separates = |letter: char| letter.is_whitespace() || ",;|\"'[](){}\\\u{feff}\u{200b}“”‘’".contains(letter);
    let mut targets = Vec::new();
    for word in list.split(separates).filter(|word| !word.is_empty()) {
        let name = bare(word);
        let name = as_nvidia(&name).unwrap_or(name);
        let named = match NAMES.iter().find(|(known, _)| known.eq_ignore_ascii_case(&name)) {
            Some((_, targets)) => targets.clone(),
            None if name == "native" || name == "auto" => native()?,
            None => return Err(unknown(word, &name)),
        };
        for target in named {
            if !targets.contains(&target) {
                targets.push(target);
            }
        }
    }
    ensure!(!targets.is_empty(), InvalidArgument, "the list of targets is empty; {CHOICES}");
    Ok(targets)
}

const CHOICES: &str =
    "name targets such as gfx942 or sm_90, families such as gfx110X-all, all-amd, all-nvidia, all or native";

/// `word` in lower case, without the suffixes that make no difference here.
fn bare(word: &str) -> String {
    const SUFFIXES: [&str; 7] = [":xnack+", ":xnack-", ":sramecc+", ":sramecc-", "+ptx", "-real", "-virtual"];
    let word = word.to_lowercase();
    let mut rest = &*word;
    while let Some(shorter) = SUFFIXES.iter().find_map(|suffix| rest.strip_suffix(suffix)) {
        rest = shorter;
    }
    rest.into()
}

/// Every name, with its targets. The targets' own come first.
static NAMES: LazyLock<Vec<(String, Vec<Target>)>> = LazyLock::new(|| {
    let mut names: Vec<(String, Vec<Target>)> = Vec::new();
    let own = Target::known().map(|target| (target.to_string(), target));
    let groups = Target::known().flat_map(|target| groups(&target).into_iter().map(move |name| (name, target.clone())));
    for (name, target) in own.chain(groups) {
        match names.iter_mut().find(|(other, _)| *other == name) {
            Some((_, targets)) => targets.push(target),
            None => names.push((name, vec![target])),
        }
    }
    names
});

fn groups(target: &Target) -> Vec<String> {
    let generations = GENERATIONS.iter().filter(|(_, members)| members.contains(&target.name())).map(|&(name, _)| name);
    let alls = ["all", "common", if target.is_amd() { "all-amd" } else { "all-nvidia" }];
    let is_common = Target::common().any(|common| common == *target);
    let words = generations.chain(alls.into_iter().filter(|_| is_common)).map(String::from);
    words.chain(if target.is_amd() { families(target) } else { Vec::new() }).collect()
}

/// `9.0`, `9.0a`, `90`, `sm90` and `compute_90` are all `sm_90`.
fn as_nvidia(name: &str) -> Option<String> {
    let number = ["sm_", "sm-", "sm", "compute_"].iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name);
    let number = number.strip_suffix(['a', 'f']).unwrap_or(number);
    let digits = match number.split_once('.') {
        Some((major, minor)) if minor.len() == 1 => [major, minor].concat(),
        _ => number.into(),
    };
    (!digits.is_empty() && digits.bytes().all(|digit| digit.is_ascii_digit())).then(|| format!("sm_{digits}"))
}

/// TheRock's names for the groups that an AMD target is in.
fn families(target: &Target) -> Vec<String> {
    let name = target.name();
    let kind = [("dcgpu", &DATA_CENTRE[..]), ("igpu", &INTEGRATED)].into_iter().find(|(_, all)| all.contains(&name));
    let kind = kind.map_or("dgpu", |(kind, _)| kind);
    let series = format!("{}X", &name[..name.len() - 1]);
    let of_stems = [name, &series].into_iter().flat_map(|stem| [format!("{stem}-{kind}"), format!("{stem}-all")]);
    of_stems.chain([series.clone(), format!("{kind}-all")]).collect()
}

fn unknown(word: &str, name: &str) -> Error {
    let name = String::from_iter(name.chars().take(20));
    // Among equals, the one that starts alike for longest, and then the first.
    let distance = |valid: &&str| {
        let valid = valid.to_ascii_lowercase();
        let alike = valid.chars().zip(name.chars()).take_while(|(a, b)| a == b).count();
        (strsim::osa_distance(&valid, &name), usize::MAX - alike)
    };
    let nearest =
        NAMES.iter().map(|(valid, _)| &**valid).chain(["native"]).min_by_key(distance).expect("there are some");
    error!(InvalidArgument, "unknown target {word:?}; the nearest is {nearest}. To choose, {CHOICES}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(list: &str) -> Result<String> {
        let targets = parse_targets(list, || Ok(vec![Target::of_gpu("gfx1310")?]))?;
        Ok(Vec::from_iter(targets.iter().map(Target::name)).join(" "))
    }

    #[test]
    fn lists_are_read_as_people_write_them() {
        for (list, targets) in [
            ("gfx90a:xnack-;gfx90a:xnack+;GFX942:sramecc+:xnack-;", "gfx90a gfx942"),
            ("\u{feff}gfx942, gfx1201\r\n", "gfx942 gfx1201"),
            ("[\"gfx950\", 'sm_90']", "gfx950 sm_90"),
            ("gfx908\\;gfx950", "gfx908 gfx950"),
            ("gfx94X-dcgpu gfx950-dcgpu gfx125x-all", "gfx942 gfx950 gfx1250"),
            ("dcgpu-all", "gfx908 gfx90a gfx942 gfx950 gfx1250"),
            ("gfx110X-dgpu", "gfx1100 gfx1101 gfx1102"),
            ("gfx110X-all", "gfx1100 gfx1101 gfx1102 gfx1103"),
            ("gfx103X-igpu;gfx120X", "gfx1033 gfx1035 gfx1036 gfx1200 gfx1201"),
            ("8.0;9.0+PTX", "sm_80 sm_90"),
            ("7.5 9.0a 10.0f 12.0+ptx", "sm_75 sm_90 sm_100 sm_120"),
            ("80-real;90a-virtual;compute_86;SM89", "sm_80 sm_90 sm_86 sm_89"),
            ("Ampere;Hopper+PTX", "sm_80 sm_86 sm_90"),
            ("all-nvidia", "sm_80 sm_86 sm_89 sm_90 sm_100 sm_120"),
            ("native,gfx942,Auto", "gfx1310 gfx942"),
        ] {
            assert_eq!(parse(list).as_deref(), Ok(targets), "{list}");
        }
        assert_eq!(parse("all").unwrap().split(' ').count(), 18);
    }

    #[test]
    fn an_unknown_name_is_refused_with_the_nearest() {
        for (word, nearest) in [
            ("gfx924", "gfx942"),
            ("gfx941:xnack-", "gfx942"),
            ("gfx1202", "gfx1200"),
            ("gfx94X-dgpu", "gfx94X-dcgpu"),
            ("9.1", "sm_90"),
            ("7.0", "sm_75"),
            ("hoper", "hopper"),
            ("gfx942:xnack", "gfx942"),
            ("gfx942:gfx950", "gfx942"),
        ] {
            let error = parse(&format!("gfx942;{word}")).unwrap_err();
            assert!(
                error.message().starts_with(&format!("unknown target {word:?}; the nearest is {nearest}")),
                "{error}"
            );
        }
    }

    #[test]
    fn an_empty_list_is_refused() {
        for list in ["", " ; ,", "\"\""] {
            assert!(parse(list).unwrap_err().message().contains("is empty"), "{list}");
        }
    }
}
