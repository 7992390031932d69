//! The GPUs' architectures.

use std::fmt;

use oxccl_core::{Result, ensure};

/// Those that `all` means, and that a release carries.
const COMMON: &str = "gfx908 gfx90a gfx942 gfx950 gfx1030 gfx1100 gfx1101 gfx1102 gfx1151 gfx1200 gfx1201 gfx1250 \
                      sm_80 sm_86 sm_89 sm_90 sm_100 sm_120";
/// Their relatives, which are built when they or their families are named.
const OTHERS: &str = "gfx906 gfx1010 gfx1011 gfx1012 gfx1031 gfx1032 gfx1033 gfx1034 gfx1035 gfx1036 gfx1103 gfx1150 \
                      gfx1152 gfx1153 sm_75 sm_87 sm_103 sm_110 sm_121";

/// An architecture as its compiler names it, such as `gfx942` or `sm_90`. The name is safe in a path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target(String);

impl Target {
    /// That which a driver calls `name`, even if it is newer than this library. Code is built for either setting of
    /// the features after a colon.
    pub fn of_gpu(name: &str) -> Result<Self> {
        let bare = name.split(':').next().unwrap_or(name);
        let number = bare.strip_prefix("gfx").or(bare.strip_prefix("sm_")).unwrap_or("");
        let is_number = (2..=5).contains(&number.len()) && number.bytes().all(|digit| digit.is_ascii_hexdigit());
        ensure!(is_number, Device, "{name:?} is not the name of a GPU's architecture");
        Ok(Self(bare.into()))
    }

    pub(crate) fn common() -> impl Iterator<Item = Self> {
        COMMON.split_whitespace().map(|name| Self(name.into()))
    }

    pub(crate) fn known() -> impl Iterator<Item = Self> {
        Self::common().chain(OTHERS.split_whitespace().map(|name| Self(name.into())))
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.0
    }

    /// Whether clang or hipRTC compiles for it, and not NVRTC. A simulated GPU's number starts with a zero, and its
    /// compiler has NVRTC's interface.
    pub fn is_amd(&self) -> bool {
        self.0.starts_with("gfx") && !self.0.starts_with("gfx0")
    }

    /// The name of its pack.
    pub fn file_name(&self) -> String {
        format!("oxccl-{self}.pack")
    }

    /// The targets whose code it runs, the best first. NVIDIA's run that of earlier minor versions, but for Tegra.
    pub(crate) fn runs(&self) -> Vec<Self> {
        let is_desktop = |version: &u32| ![87, 101, 110].contains(version);
        let version = self.0.strip_prefix("sm_").filter(|it| !it.starts_with('0')).and_then(|it| it.parse().ok());
        let earlier = version.into_iter().filter(is_desktop).flat_map(|version| (version / 10 * 10..version).rev());
        let earlier = earlier.filter(is_desktop).map(|version| Self(format!("sm_{version}")));
        [self.clone()].into_iter().chain(earlier).collect()
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_runs_its_own_code_and_on_nvidia_that_of_earlier_minor_versions() {
        let runs = |name| Vec::from_iter(Target::of_gpu(name).unwrap().runs().into_iter().map(|it| it.0)).join(" ");
        assert_eq!(runs("sm_103"), "sm_103 sm_102 sm_100");
        assert_eq!(runs("sm_87"), "sm_87");
        assert_eq!(runs("sm_90"), "sm_90");
        assert_eq!(runs("sm_064"), "sm_064");
        assert_eq!(runs("gfx942:sramecc+:xnack-"), "gfx942");
    }

    #[test]
    fn a_name_cannot_leave_a_folder_or_pass_for_an_option() {
        for name in ["", "gfx", "sm_90/../x", "gfx942 -o", "-gfx942", "gfx9000000"] {
            assert!(Target::of_gpu(name).is_err(), "{name}");
        }
    }
}
