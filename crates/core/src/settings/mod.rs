//! The settings, from the environment and `nccl.conf`, as one typed value.
//!
//! To add one, give [`Settings`] a field and read it in `Settings::read`. That also lists it in [`list`] and the C
//! parameter calls, and takes it off the variables that are reported as having no effect. Then say in `accord` what
//! happens if ranks differ in it.

mod accord;
mod conf;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod planning;
mod process;
mod rdma;
mod reader;
mod socket;
mod sources;
pub(crate) mod syntax;

use std::path::PathBuf;
use std::time::Duration;

pub use self::accord::Terms;
#[doc(hidden)]
pub use self::conf::decode;
pub use self::planning::Planning;
pub(crate) use self::process::refresh;
pub use self::process::{leftovers, list, names, reload};
pub use self::rdma::{CastSettings, PortFilter, RdmaSettings, Subnet};
pub(crate) use self::reader::Reader;
pub use self::reader::Setting;
pub use self::socket::{Endpoint, Family, InterfaceFilter, Secret, SocketSettings};
use self::sources::Definition;
pub use self::sources::Source;
pub use self::syntax::Binary;
use self::syntax::{Choice, Count, CtaPolicy, Flag, Seconds, Text, Whole};
use crate::Result;
use crate::log::{self, Level};
use crate::tuning::Tuning;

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

/// When a rank dumps its flight recorder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DumpWhen {
    /// When its communicator fails.
    Failure,
    /// When that fails or is destroyed.
    End,
    /// Never.
    Never,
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
    /// `OXCCL_DUMP`.
    pub dump: DumpWhen,
    /// `OXCCL_DUMP_DIR`: where a rank's whole record goes.
    pub dump_dir: Option<PathBuf>,
    /// `OXCCL_SIMD`; `None` takes the best that the processor has.
    pub simd: Option<Simd>,
    /// `OXCCL_CUDA_LIBRARY`: the driver to load.
    pub cuda_library: Option<PathBuf>,
    /// `OXCCL_HIP_LIBRARY`: the same for AMD's GPUs.
    pub hip_library: Option<PathBuf>,
    /// `OXCCL_NVRTC_LIBRARY`: the kernel compiler to load.
    pub nvrtc_library: Option<PathBuf>,
    /// `OXCCL_HIPRTC_LIBRARY`: the same for AMD's GPUs.
    pub hiprtc_library: Option<PathBuf>,
    /// `OXCCL_CLANG`: the program that compiles kernels for AMD's GPUs.
    pub clang: Option<PathBuf>,
    /// `OXCCL_KERNEL_PATH`: the first folders in which kernel packs are looked for.
    pub kernel_path: Vec<PathBuf>,
    /// `OXCCL_CACHE_DIR`, else a folder in the user's cache: where compiled kernels are kept.
    pub cache_dir: Option<PathBuf>,
    /// `NCCL_HOSTID`.
    pub host_id: Option<String>,
    /// `NCCL_DEBUG` is `INFO` or above.
    pub verbose: bool,
    /// `NCCL_P2P_DISABLE`: GPUs exchange data through host memory.
    pub p2p_disable: bool,
    /// `NCCL_SHM_DISABLE`.
    pub shm_disable: bool,
    /// Those of the planner.
    pub planning: Planning,
    /// The lesser of `NCCL_MAX_CTAS` and `NCCL_MAX_NCHANNELS`: the most blocks in one rank's kernel.
    pub max_blocks: Option<usize>,
    /// `OXCCL_PACKET_BYTES`: the most that a GPU rank sets aside for the packets of one call.
    pub packet_bytes: usize,
    /// `NCCL_CTA_POLICY` includes `ZERO`: copy engines move the data.
    pub zero_ctas: bool,
    /// `NCCL_COMM_BLOCKING`, which overrides a communicator's configuration.
    pub blocking: Option<bool>,
    /// `NCCL_NET`: the one network to use, in any letter case.
    pub net: Option<String>,
    /// `NCCL_NET_PLUGIN`: the network plugins to try, joined by commas, or `none`.
    pub net_plugin: Option<String>,
    /// `NCCL_TOPO_FILE`: a description of the machine, which overrides what is found.
    pub topo_file: Option<PathBuf>,
    /// `NCCL_TOPO_DUMP_FILE`: where rank 0 writes its machine's topology.
    pub topo_dump_file: Option<PathBuf>,
    /// `OXCCL_NETWORK_DOMAIN`: hosts with the same are closer to each other than to the rest.
    pub domain: Option<String>,
    /// `OXCCL_TUNING_FILE` and `OXCCL_TUNING`, over the built-in table.
    pub tuning: Tuning,
    /// Those of TCP.
    pub socket: SocketSettings,
    /// Those of RDMA.
    pub rdma: RdmaSettings,
    /// Those that set-up compares.
    pub terms: Terms,
}

impl Settings {
    /// The process's settings. They are parsed once, and again only if their environment variables have changed:
    /// clients set those after they have loaded the library.
    pub fn from_env() -> Result<Self> {
        process::settings()
    }

    /// As [`Self::from_env`], with the default in the place of each bad value. That is enough to tell other ranks of
    /// it.
    pub fn despite_errors() -> Self {
        process::settings_despite_errors()
    }

    /// Reads the variables through `lookup` alone, and leaves the log as it is.
    pub fn parse(lookup: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let lookup = |name: &str| lookup(name).map(|value| Definition::in_environment(&value));
        let mut reader = Reader::new(&lookup);
        let log = log::Options::read(&mut reader);
        let settings = Self::read(&mut reader, &log);
        reader.finish().map(|_| settings)
    }

    fn read(vars: &mut Reader, log: &log::Options) -> Self {
        let home = vars.unlisted("HOME").map(|home| format!("{home}/.cache"));
        let user_cache = vars.unlisted("XDG_CACHE_HOME").or(home).map(|cache| format!("{cache}/oxccl"));
        // It has done its work by now, and is read to be listed.
        vars.optional(sources::CONF_FILE, Text);
        let old_name = vars.optional("NCCL_MAX_NRINGS", Count);
        let limits = [vars.optional("NCCL_MAX_CTAS", Count), vars.optional("NCCL_MAX_NCHANNELS", Count).or(old_name)];
        let tuning = Tuning::read(vars);
        Self {
            device: vars.or("OXCCL_DEVICE", DEVICES, DeviceKind::Auto),
            timeout: vars.optional("OXCCL_TIMEOUT", Seconds),
            warn_after: vars.or("OXCCL_WARN_AFTER", Seconds, Duration::from_secs(60)),
            dump: vars.or("OXCCL_DUMP", DUMPS, DumpWhen::Failure),
            dump_dir: vars.optional("OXCCL_DUMP_DIR", Text).map(PathBuf::from),
            simd: vars.or("OXCCL_SIMD", INSTRUCTION_SETS, None),
            cuda_library: vars.optional("OXCCL_CUDA_LIBRARY", Text).map(PathBuf::from),
            hip_library: vars.optional("OXCCL_HIP_LIBRARY", Text).map(PathBuf::from),
            nvrtc_library: vars.optional("OXCCL_NVRTC_LIBRARY", Text).map(PathBuf::from),
            hiprtc_library: vars.optional("OXCCL_HIPRTC_LIBRARY", Text).map(PathBuf::from),
            clang: vars.optional("OXCCL_CLANG", Text).map(PathBuf::from),
            kernel_path: vars.optional("OXCCL_KERNEL_PATH", Text).map_or_else(Vec::new, |path| {
                path.split(':').filter(|folder| !folder.is_empty()).map(PathBuf::from).collect()
            }),
            cache_dir: vars.read("OXCCL_CACHE_DIR", Text, user_cache).map(PathBuf::from),
            host_id: vars.optional("NCCL_HOSTID", Text),
            verbose: log.prints(Level::Info),
            p2p_disable: vars.or("NCCL_P2P_DISABLE", Flag, false),
            shm_disable: vars.or("NCCL_SHM_DISABLE", Flag, false),
            planning: Planning::read(vars),
            max_blocks: limits.into_iter().flatten().min(),
            packet_bytes: vars.or("OXCCL_PACKET_BYTES", Whole(8 << 10..=4 << 20), 4 << 20) as usize,
            zero_ctas: vars.or("NCCL_CTA_POLICY", CtaPolicy, 0) & CtaPolicy::ZERO != 0,
            blocking: vars.optional("NCCL_COMM_BLOCKING", Flag),
            net: vars.optional("NCCL_NET", Text),
            net_plugin: vars.optional("NCCL_NET_PLUGIN", Text),
            topo_file: vars.optional("NCCL_TOPO_FILE", Text).map(PathBuf::from),
            topo_dump_file: vars.optional("NCCL_TOPO_DUMP_FILE", Text).map(PathBuf::from),
            domain: vars.optional("OXCCL_NETWORK_DOMAIN", Text),
            socket: SocketSettings::read(vars),
            rdma: RdmaSettings::read(vars),
            // Last, when all have been read.
            terms: Terms::of(vars.listing(), &tuning),
            tuning,
        }
    }
}

const DEVICES: Choice<DeviceKind> = Choice(&[
    ("auto", DeviceKind::Auto),
    ("cpu", DeviceKind::Cpu),
    ("cuda", DeviceKind::Cuda),
    ("hip", DeviceKind::Hip),
]);

const DUMPS: Choice<DumpWhen> =
    Choice(&[("failure", DumpWhen::Failure), ("end", DumpWhen::End), ("never", DumpWhen::Never)]);

const INSTRUCTION_SETS: Choice<Option<Simd>> = Choice(&[
    ("auto", None),
    ("portable", Some(Simd::Portable)),
    ("avx2", Some(Simd::Avx2)),
    ("avx512", Some(Simd::Avx512)),
    ("neon", Some(Simd::Neon)),
]);

#[cfg(test)]
mod tests {
    use super::*;

    fn with_all(variables: &[(&str, &str)]) -> Result<Settings> {
        Settings::parse(|asked| variables.iter().find(|(name, _)| *name == asked).map(|(_, value)| value.to_string()))
    }

    fn with(name: &str, value: &str) -> Settings {
        with_all(&[(name, value)]).unwrap()
    }

    #[test]
    fn values_are_read_as_people_type_them() {
        assert_eq!(with("OXCCL_DEVICE", " CPU\r").device, DeviceKind::Cpu);
        assert_eq!(with("OXCCL_DEVICE", "\"cpu\"").device, DeviceKind::Cpu);
        assert_eq!(with("OXCCL_DEVICE", "").device, DeviceKind::Auto);
        assert_eq!(with("OXCCL_TIMEOUT", "0.25").timeout, Some(Duration::from_millis(250)));
        assert_eq!(with("HOME", "/home/a").cache_dir, Some("/home/a/.cache/oxccl".into()));
        assert!(with("NCCL_P2P_DISABLE", "True").p2p_disable);
        assert_eq!(with("NCCL_COMM_BLOCKING", "0").blocking, Some(false));
        assert_eq!(with("NCCL_COMM_BLOCKING", " ").blocking, None);
    }

    #[test]
    fn integers_are_cs() {
        for (text, value) in [("12", 12), ("+12", 12), ("0x10", 16), ("0X1f", 31), ("010", 8)] {
            assert_eq!(with("NCCL_MAX_CTAS", text).max_blocks, Some(value), "{text}");
        }
    }

    #[test]
    fn the_lesser_limit_on_blocks_holds() {
        let blocks = |variables| with_all(variables).unwrap().max_blocks;
        assert_eq!(blocks(&[("NCCL_MAX_CTAS", "8"), ("NCCL_MAX_NCHANNELS", "4")]), Some(4));
        assert_eq!(blocks(&[("NCCL_MAX_CTAS", "2"), ("NCCL_MAX_NCHANNELS", "4")]), Some(2));
        assert_eq!(blocks(&[("NCCL_MAX_NRINGS", "2"), ("NCCL_MAX_NCHANNELS", "4")]), Some(4));
        assert_eq!(blocks(&[("NCCL_MAX_NRINGS", "2")]), Some(2));
    }

    #[test]
    fn the_zero_policy_is_found_among_others() {
        for (text, zero) in [("2", true), ("3", true), ("efficiency | ZERO", true), ("1", false), ("Default", false)] {
            assert_eq!(with("NCCL_CTA_POLICY", text).zero_ctas, zero, "{text}");
        }
    }

    #[test]
    fn levels_include_the_quieter_ones() {
        for (level, verbose) in [("version", false), ("WARN", false), ("ATTN", false), ("Info", true), ("TRACE", true)]
        {
            assert_eq!(with("NCCL_DEBUG", level).verbose, verbose, "{level}");
        }
        assert!(with("NCCL_DEBUG_LEVELS", "attn, info").verbose);
    }

    #[test]
    fn a_bad_value_is_refused_by_name() {
        for (name, value) in [
            ("OXCCL_DEVICE", "tpu"),
            ("OXCCL_TIMEOUT", "-1"),
            ("OXCCL_TIMEOUT", "nan"),
            ("OXCCL_TIMEOUT", "10s"),
            ("NCCL_MAX_CTAS", "0"),
            ("NCCL_MAX_CTAS", "08"),
            ("NCCL_MAX_CTAS", "0x+8"),
            ("NCCL_MAX_NCHANNELS", "4294967297"),
            ("NCCL_CTA_POLICY", "ZERO|FAST"),
            ("NCCL_CTA_POLICY", "4"),
            ("NCCL_COMM_BLOCKING", "2"),
            ("NCCL_DEBUG", "loud"),
            ("NCCL_DEBUG_SUBSYS", "INIT,COLLECTIVES"),
            ("NCCL_DEBUG_TIMESTAMP_LEVELS", "INIT"),
        ] {
            let error = with_all(&[(name, value)]).unwrap_err();
            assert!(error.message().starts_with(&format!("{name}={value} is not valid")), "{error}");
        }
    }

    #[test]
    fn the_manual_has_every_setting() {
        let manual = include_str!("../../../../docs/settings.md");
        for name in names() {
            assert!(manual.contains(&format!("`{name}`")), "{name}");
        }
    }
}
