//! What the kernel's files say of this machine, and of the control groups that this process is in.

use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

/// A tree with `proc`, `sys` and `dev` in it. Whatever is missing or odd there is left unknown.
pub struct System(PathBuf);

impl System {
    pub fn here() -> Self {
        Self("/".into())
    }

    /// `path` is relative to the tree, or one that this has given.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.0.join(path)
    }

    pub fn text(&self, path: impl AsRef<Path>) -> Option<String> {
        fs::read_to_string(self.path(path)).ok().map(|text| text.trim().to_owned())
    }

    pub fn number<T: FromStr>(&self, path: impl AsRef<Path>) -> Option<T> {
        self.text(path)?.parse().ok()
    }

    /// A folder's entries in order, each by name and by path with its links followed.
    pub fn entries(&self, folder: impl AsRef<Path>) -> Vec<(String, PathBuf)> {
        let found = fs::read_dir(self.path(folder)).into_iter().flatten().flatten();
        let named = found.filter_map(|it| Some((it.file_name().into_string().ok()?, it.path().canonicalize().ok()?)));
        let mut entries = Vec::from_iter(named);
        entries.sort();
        entries
    }

    pub fn available_memory(&self) -> Option<u64> {
        let text = self.text("proc/meminfo")?;
        let kib = text.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?.split_whitespace().next()?;
        kib.parse::<u64>().ok()?.checked_mul(1024)
    }

    /// A container's limit, which `/proc/meminfo` does not show.
    pub fn group_memory(&self) -> Option<u64> {
        /// The first version of control groups writes "no limit" as a number.
        const NO_LIMIT: u64 = 1 << 62;
        let limit =
            |group: PathBuf| self.number(group.join("memory.max")).or(self.number(group.join("memory.limit_in_bytes")));
        self.groups("memory").into_iter().filter_map(limit).filter(|&bytes| bytes < NO_LIMIT).min()
    }

    /// How many cores' worth of time the control groups allow.
    pub fn group_cores(&self) -> Option<f64> {
        let share = |group: PathBuf| {
            let [quota, period]: [Option<f64>; 2] = match self.text(group.join("cpu.max")) {
                Some(text) => <[&str; 2]>::from(text.split_once(' ')?).map(|word| word.parse().ok()),
                None => ["cpu.cfs_quota_us", "cpu.cfs_period_us"].map(|file| self.number(group.join(file))),
            };
            Some(quota? / period?).filter(|&share| share > 0.0)
        };
        self.groups("cpu").into_iter().filter_map(share).min_by(f64::total_cmp)
    }

    /// How many more threads the control groups allow.
    pub fn group_threads(&self) -> Option<u64> {
        let room = |group: PathBuf| {
            let [most, now] = ["pids.max", "pids.current"].map(|file| self.number::<u64>(group.join(file)));
            Some(most?.saturating_sub(now.unwrap_or(0)))
        };
        self.groups("pids").into_iter().filter_map(room).min()
    }

    /// The folders of this process's groups for `controller`, and of all above them.
    fn groups(&self, controller: &str) -> Vec<PathBuf> {
        let mut folders = Vec::new();
        for line in self.text("proc/self/cgroup").unwrap_or_default().lines() {
            let [_, controllers, group] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
            // The second version has one tree, for which it names no controllers.
            if controllers.is_empty() || controllers.split(',').any(|it| it == controller) {
                let tree = Path::new("sys/fs/cgroup").join(controllers);
                folders.extend(Path::new(group.trim_start_matches('/')).ancestors().map(|group| tree.join(group)));
            }
        }
        folders
    }
}

#[cfg(test)]
pub mod tests {
    use tempfile::TempDir;

    use super::*;

    /// A tree of files, each with its content. One whose content starts with `->` is a link, to a path in the tree.
    pub fn made_up(files: &[(&str, &str)]) -> (System, TempDir) {
        let folder = tempfile::tempdir().unwrap();
        let system = System(folder.path().canonicalize().unwrap());
        for (path, content) in files {
            fs::create_dir_all(system.path(path).parent().unwrap()).unwrap();
            match content.strip_prefix("->") {
                Some(target) => std::os::unix::fs::symlink(system.path(target), system.path(path)).unwrap(),
                None => fs::write(system.path(path), format!("{content}\n")).unwrap(),
            }
        }
        (system, folder)
    }

    fn limits(files: &[(&str, &str)]) -> (Option<u64>, Option<f64>, Option<u64>) {
        let (system, _folder) = made_up(files);
        (system.group_memory(), system.group_cores(), system.group_threads())
    }

    #[test]
    fn the_tightest_of_the_groups_above_holds() {
        let files = [
            ("proc/self/cgroup", "0::/jobs/7"),
            ("sys/fs/cgroup/jobs/7/memory.max", "max"),
            ("sys/fs/cgroup/jobs/memory.max", "4096"),
            ("sys/fs/cgroup/jobs/7/cpu.max", "150000 100000"),
            ("sys/fs/cgroup/jobs/cpu.max", "max 100000"),
            ("sys/fs/cgroup/jobs/7/pids.max", "100"),
            ("sys/fs/cgroup/jobs/7/pids.current", "30"),
        ];
        assert_eq!(limits(&files), (Some(4096), Some(1.5), Some(70)));
        assert_eq!(limits(&files[1..]), (None, None, None));
    }

    #[test]
    fn the_first_version_is_read_too() {
        let files = [
            ("proc/self/cgroup", "3:cpu,cpuacct:/docker/a\n2:memory:/docker/a\n0::/"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712"),
            ("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000"),
            ("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1"),
            ("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "200000"),
            ("sys/fs/cgroup/memory/docker/a/memory.limit_in_bytes", "8192"),
        ];
        assert_eq!(limits(&files[..4]), (None, None, None));
        assert_eq!(limits(&files), (Some(8192), Some(2.0), None));
    }
}
