//! What a process holds.

use std::fs;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Census {
    pub step: u64,
    pub heap_kib: u64,
    pub resident_kib: u64,
    pub descriptors: u64,
    pub threads: u64,
    pub mappings: u64,
}

impl Census {
    pub fn take(step: u64) -> Self {
        // SAFETY: it has no conditions.
        let heap = unsafe { libc::mallinfo2() };
        Self {
            step,
            heap_kib: (heap.uordblks + heap.hblkhd) as u64 / 1024,
            resident_kib: status("VmRSS:"),
            descriptors: descriptors().len() as u64,
            threads: threads().len() as u64,
            mappings: mappings().lines().count() as u64,
        }
    }
}

/// A number from this process's status.
pub fn status(field: &str) -> u64 {
    let status = fs::read_to_string("/proc/self/status").expect("a process has a status");
    let number = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse().ok());
    number.unwrap_or_else(|| panic!("the status has no {field}"))
}

/// What each leads to.
pub fn descriptors() -> Vec<String> {
    // Once the folder is closed, its own descriptor leads nowhere.
    let links = entries("/proc/self/fd").into_iter().filter_map(|path| fs::read_link(path).ok());
    links.map(|target| target.to_string_lossy().into_owned()).collect()
}

fn threads() -> Vec<String> {
    let names = entries("/proc/self/task").into_iter().filter_map(|path| fs::read_to_string(path.join("comm")).ok());
    names.map(|name| name.trim().to_owned()).collect()
}

fn mappings() -> String {
    fs::read_to_string("/proc/self/maps").expect("a process has mappings")
}

pub fn entries(folder: impl AsRef<std::path::Path>) -> Vec<std::path::PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

/// Descriptors, threads and shared mappings, by kind. Private mappings are left to a soak, since the C library keeps
/// stacks and heaps for later threads.
pub fn holdings() -> Vec<String> {
    let kind = |target: String| format!("descriptor of {}", target.trim_end_matches(|c| "0123456789:[]".contains(c)));
    let shared = |line: &str| {
        let words: Vec<_> = line.split_whitespace().collect();
        words[1].ends_with('s').then(|| format!("mapping of {}", words[5..].join(" ")))
    };
    let threads = threads().into_iter().map(|name| format!("thread {name}"));
    descriptors().into_iter().map(kind).chain(threads).chain(mappings().lines().filter_map(shared)).collect()
}

/// The holdings beyond those `before`.
pub fn surplus(before: &[String]) -> Vec<String> {
    let mut now = holdings();
    for held in before {
        now.iter().position(|it| it == held).map(|index| now.swap_remove(index));
    }
    now
}
