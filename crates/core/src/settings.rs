//! The environment variables that oxccl reads, as one typed value.

use std::path::PathBuf;
use std::time::Duration;

use crate::{Result, error};

/// The kind of device that a communicator is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DeviceKind {
    /// A GPU if the machine has one, else the host.
    #[default]
    Auto,
    /// The host.
    Cpu,
    /// An NVIDIA GPU.
    Cuda,
    /// An AMD GPU.
    Hip,
}

/// An instruction set for host reductions. All give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Simd {
    /// Plain Rust, for the target's baseline.
    Portable,
    /// x86-64 with AVX2 and F16C.
    Avx2,
    /// x86-64 with AVX-512 F, BW, DQ and VL.
    Avx512,
    /// AArch64.
    Neon,
}

/// Every setting. `docs/settings.md` describes them to users.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// `OXCCL_DEVICE`.
    pub device: DeviceKind,
    /// `OXCCL_TIMEOUT`: how long a wait for a live rank may last.
    pub timeout: Option<Duration>,
    /// `OXCCL_WARN_AFTER`: how long a wait lasts before it is reported.
    pub warn_after: Duration,
    /// `OXCCL_SIMD`; `None` takes the best that the processor has.
    pub simd: Option<Simd>,
    /// `OXCCL_CUDA_LIBRARY`: the driver to load.
    pub cuda_library: Option<PathBuf>,
    /// `OXCCL_NVRTC_LIBRARY`: the kernel compiler to load.
    pub nvrtc_library: Option<PathBuf>,
    /// `OXCCL_CACHE_DIR`, else a folder in the user's cache: where compiled kernels are kept.
    pub cache_dir: Option<PathBuf>,
    /// `NCCL_HOSTID`.
    pub host_id: Option<String>,
    /// `NCCL_DEBUG` is `INFO` or above.
    pub verbose: bool,
    /// `NCCL_P2P_DISABLE`: GPUs exchange data through host memory.
    pub p2p_disable: bool,
    /// `NCCL_MAX_CTAS`: the most blocks in one rank's kernel.
    pub max_blocks: Option<usize>,
    /// `NCCL_CTA_POLICY` includes `ZERO`: copy engines move the data.
    pub zero_ctas: bool,
    /// `NCCL_COMM_BLOCKING`, which overrides a communicator's configuration.
    pub blocking: Option<bool>,
}

impl Settings {
    /// Reads the process's environment.
    pub fn from_env() -> Result<Self> {
        Self::parse(|name| std::env::var_os(name).map(|value| value.to_string_lossy().into_owned()))
    }

    /// Reads the variables through `lookup`. An empty value counts as unset.
    pub fn parse(lookup: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let vars = Variables(&lookup);
        let path = |name| vars.text(name).map(PathBuf::from);
        let user_cache = path("XDG_CACHE_HOME").or_else(|| Some(path("HOME")?.join(".cache")));
        // The fixed order satisfies `any` too, so the value only has to be valid.
        vars.choice("OXCCL_ORDER", &[("fixed", ()), ("any", ())])?;
        Ok(Self {
            device: vars.choice("OXCCL_DEVICE", &DEVICES)?.unwrap_or_default(),
            timeout: vars.seconds("OXCCL_TIMEOUT")?,
            warn_after: vars.seconds("OXCCL_WARN_AFTER")?.unwrap_or(Duration::from_secs(60)),
            simd: vars.choice("OXCCL_SIMD", &INSTRUCTION_SETS)?.flatten(),
            cuda_library: path("OXCCL_CUDA_LIBRARY"),
            nvrtc_library: path("OXCCL_NVRTC_LIBRARY"),
            cache_dir: path("OXCCL_CACHE_DIR").or_else(|| Some(user_cache?.join("oxccl"))),
            host_id: vars.text("NCCL_HOSTID"),
            verbose: vars.choice("NCCL_DEBUG", &LOG_LEVELS)?.unwrap_or(false),
            p2p_disable: vars.choice("NCCL_P2P_DISABLE", &[("0", false), ("1", true)])?.unwrap_or(false),
            max_blocks: vars.value("NCCL_MAX_CTAS", "a positive number", |s| s.parse().ok().filter(|&n| n > 0))?,
            zero_ctas: vars.value("NCCL_CTA_POLICY", "DEFAULT, EFFICIENCY or ZERO", has_zero)?.unwrap_or(false),
            blocking: vars.choice("NCCL_COMM_BLOCKING", &[("0", false), ("1", true)])?,
        })
    }
}

const DEVICES: [(&str, DeviceKind); 4] =
    [("auto", DeviceKind::Auto), ("cpu", DeviceKind::Cpu), ("cuda", DeviceKind::Cuda), ("hip", DeviceKind::Hip)];

const INSTRUCTION_SETS: [(&str, Option<Simd>); 5] = [
    ("auto", None),
    ("portable", Some(Simd::Portable)),
    ("avx2", Some(Simd::Avx2)),
    ("avx512", Some(Simd::Avx512)),
    ("neon", Some(Simd::Neon)),
];

const LOG_LEVELS: [(&str, bool); 8] = [
    ("none", false),
    ("version", false),
    ("error", false),
    ("warn", false),
    ("attn", false),
    ("info", true),
    ("abort", true),
    ("trace", true),
];

fn has_zero(policies: &str) -> Option<bool> {
    policies.split('|').try_fold(false, |zero, policy| match policy.trim().to_ascii_lowercase().as_str() {
        "0" | "1" | "default" | "efficiency" => Some(zero),
        "2" | "3" | "zero" => Some(true),
        _ => None,
    })
}

struct Variables<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    fn text(&self, name: &str) -> Option<String> {
        self.0(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
    }

    fn value<T>(&self, name: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
        let refuse = |text| error!(InvalidUsage, "{name}={text} is not valid: expected {expected}");
        self.text(name).map(|text| parse(&text).ok_or_else(|| refuse(text))).transpose()
    }

    fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        let words: Vec<_> = choices.iter().map(|choice| choice.0).collect();
        self.value(name, &format!("one of {}", words.join(", ")), |text| {
            choices.iter().find(|choice| choice.0.eq_ignore_ascii_case(text)).map(|choice| choice.1)
        })
    }

    fn seconds(&self, name: &str) -> Result<Option<Duration>> {
        self.value(name, "a positive number of seconds", |text| {
            Duration::try_from_secs_f64(text.parse().ok()?).ok().filter(|duration| !duration.is_zero())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Settings> {
        Settings::parse(|asked| (asked == name).then(|| value.to_owned()))
    }

    #[test]
    fn values_are_read_as_people_type_them() {
        assert_eq!(with("OXCCL_DEVICE", " CPU\r").unwrap().device, DeviceKind::Cpu);
        assert_eq!(with("OXCCL_DEVICE", "").unwrap().device, DeviceKind::Auto);
        assert_eq!(with("OXCCL_TIMEOUT", "0.25").unwrap().timeout, Some(Duration::from_millis(250)));
        assert_eq!(with("HOME", "/home/a").unwrap().cache_dir, Some("/home/a/.cache/oxccl".into()));
        assert!(with("NCCL_DEBUG", "INFO").unwrap().verbose);
        assert!(with("NCCL_CTA_POLICY", "efficiency|ZERO").unwrap().zero_ctas);
        assert!(!with("NCCL_CTA_POLICY", "1").unwrap().zero_ctas);
        assert_eq!(with("NCCL_COMM_BLOCKING", "0").unwrap().blocking, Some(false));
    }

    #[test]
    fn a_bad_value_is_refused_by_name() {
        for (name, value) in [
            ("OXCCL_DEVICE", "tpu"),
            ("OXCCL_TIMEOUT", "-1"),
            ("OXCCL_TIMEOUT", "nan"),
            ("OXCCL_TIMEOUT", "10s"),
            ("OXCCL_ORDER", "ring"),
            ("NCCL_MAX_CTAS", "0"),
        ] {
            let error = with(name, value).unwrap_err();
            assert!(error.message().starts_with(&format!("{name}={value} is not valid")), "{error}");
        }
    }
}
