//! Registered memory, on the host and on a pretended device.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::{ptr, slice};

use oxccl_contract::{End, Event, Random, on_both};
use oxccl_core::{ErrorKind, Region, Segment};
use oxccl_transport::{Key, Memory, Registration, Transport};
use rustix::fs::{self, MemfdFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::toy::{NEWEST, Toy};

const MIB: usize = 1 << 20;

/// Addresses that fault when they are touched, and the file behind them, which stands for a dma-buf.
struct Device {
    file: OwnedFd,
    addresses: usize,
    behind: *mut u8,
}

impl Device {
    const LEN: usize = 4 * MIB;

    fn new(toy: &Toy) -> Self {
        let file = fs::memfd_create("device", MemfdFlags::CLOEXEC).unwrap();
        fs::ftruncate(&file, Self::LEN as u64).unwrap();
        // SAFETY: the kernel chooses the addresses.
        let map = |access| unsafe { mm::mmap(ptr::null_mut(), Self::LEN, access, MapFlags::SHARED, &file, 0) }.unwrap();
        let (addresses, behind) = (map(ProtFlags::empty()).addr(), map(ProtFlags::READ | ProtFlags::WRITE));
        toy.set("device_shift", behind.addr() as i64 - addresses as i64);
        let mut device = Self { file, addresses, behind: behind.cast() };
        device.bytes().copy_from_slice(&Random(5).bytes(Self::LEN));
        device
    }

    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: it is never unmapped, and no put is under way.
        unsafe { slice::from_raw_parts_mut(self.behind, Self::LEN) }
    }

    /// One segment between each two of `ends`.
    fn region(&self, ends: &[usize]) -> Region {
        let segment = |ends: &[usize]| Segment {
            range: self.addresses + ends[0]..self.addresses + ends[1],
            dma_buf: Some((self.file.try_clone().unwrap(), ends[0] as u64)),
        };
        Region { segments: ends.windows(2).map(segment).collect(), is_on_device: true }
    }

    fn memory(&self, range: Range<usize>) -> Memory {
        Memory { address: self.addresses + range.start, len: range.len(), is_on_device: true }
    }
}

fn register(transport: &dyn Transport, region: Region) -> Registration {
    // SAFETY: every test's memory outlives its registrations.
    unsafe { transport.register(&region) }.unwrap()
}

fn host(bytes: &mut [u8]) -> (Memory, Region) {
    let memory = Memory::host(bytes.as_mut_ptr(), bytes.len());
    (memory, Region::host(memory.address..memory.address + memory.len))
}

fn put(ends: &mut [End; 2], source: Memory, target: Memory) {
    const KEY: Key = Key(0, 0);
    on_both(ends, |side, end| {
        // SAFETY: the memory outlives the put.
        unsafe { if side == 0 { end.channel.put(KEY, source) } else { end.channel.offer(KEY, target) } }.unwrap();
        assert_eq!(end.wait(), [Event::Reusable(KEY), Event::Landed(KEY)][side]);
    });
}

#[test]
fn device_memory_is_cut_at_both_ends_segments_and_each_is_flushed() {
    for (switch, value, has_dma_bufs) in [("balks", 1, true), ("regMrDmaBuf", 0, false), ("memory_kinds", 3, false)] {
        let toy = Toy::new(NEWEST).with("needs_gpu", 1).with(switch, value);
        let (mut device, (transports, mut ends)) = (Device::new(&toy), toy.pair());
        let targets: Vec<_> = (0..=20).map(|index| 2 * MIB + index * 100_000).collect();
        let _registrations = [
            register(&*transports[0], device.region(&[0, 4096, 150_000, MIB, 2 * MIB])),
            register(&*transports[1], device.region(&targets)),
        ];
        // The segments that the source and the target touch, less one, make the pieces.
        for (from, to, len, pieces) in
            [(1, 7, 1_999_000, 23), (4090, 99_994, 12, 2), (5000, 100_000, 1, 1), (0, 0, 0, 0)]
        {
            let (to, flushes, mut expected) = (2 * MIB + to, toy.count("flushes"), device.bytes().to_vec());
            expected.copy_within(from..from + len, to);
            put(&mut ends, device.memory(from..from + len), device.memory(to..to + len));
            assert!(device.bytes() == expected, "{len} bytes");
            assert_eq!(toy.count("flushes") - flushes, pieces);
        }
        assert_eq!(toy.count("dma_bufs") > 0, has_dma_bufs);
    }
}

#[test]
fn device_memory_meets_staged_host_memory() {
    let toy = Toy::new(7).with("needs_gpu", 1);
    let (mut device, (transports, mut ends)) = (Device::new(&toy), toy.pair());
    let _registrations = transports.each_ref().map(|each| register(&**each, device.region(&[0, 300_001, 4 * MIB])));
    for len in [5, 3 * MIB] {
        let (mut sent, mut returned) = (Random(len as u64).bytes(len), vec![0; len]);
        put(&mut ends, host(&mut sent).0, device.memory(3..3 + len));
        assert!(device.bytes()[3..3 + len] == sent);
        put(&mut ends, device.memory(3..3 + len), host(&mut returned).0);
        assert!(returned == sent);
    }
}

#[test]
fn device_memory_that_the_plugin_cannot_take_is_refused_at_once() {
    for (switches, words) in [
        (&[("memory_kinds", 1)][..], "takes only host memory"),
        (&[("regMrDmaBuf", 1), ("regMr", 0)], "regMr was told to fail"),
        (&[("connect", 0)], "connect was told to fail"),
    ] {
        let toy = Toy::new(NEWEST);
        switches.iter().for_each(|&(switch, value)| toy.set(switch, value));
        let transport = toy.open();
        // SAFETY: the device's memory is never unmapped.
        let error = unsafe { transport.register(&Device::new(&toy).region(&[0, MIB, 2 * MIB])) }.unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidUsage && error.message().contains(words), "{error:?}");
        assert_eq!(toy.count("regions"), 0);
    }
}

#[test]
fn a_failed_flush_lands_nothing() {
    let toy = Toy::new(NEWEST).with("iflush", 0);
    let (device, (transports, [mut sender, mut receiver])) = (Device::new(&toy), toy.pair());
    let _registration = register(&*transports[1], device.region(&[0, MIB]));
    // SAFETY: the memory is never freed.
    unsafe {
        sender.channel.put(Key(0, 0), Memory::host(b"data".as_ptr(), 4)).unwrap();
        receiver.channel.offer(Key(0, 0), device.memory(0..4)).unwrap();
    }
    std::thread::scope(|scope| {
        scope.spawn(|| (sender.wait(), sender.deliver()));
        assert!(receiver.try_wait().unwrap_err().message().starts_with("iflush"));
    });
}

/// A plugin's cache would otherwise take later memory at the same address for this.
#[test]
fn registered_memory_is_not_staged_and_goes_from_idle_channels_with_its_registration() {
    let toy = Toy::new(NEWEST);
    let (transports, mut ends) = toy.pair();
    let (mut sent, mut received, idle) = (Random(1).bytes(3 * MIB), vec![0; 3 * MIB], toy.count("regions"));
    let ((source, sources), (target, targets)) = (host(&mut sent), host(&mut received));
    let registrations = [register(&*transports[0], sources), register(&*transports[1], targets)];
    for _ in 0..2 {
        put(&mut ends, source, target);
        assert_eq!([toy.count("regions"), toy.count("largest_send")], [idle + 2, 3 * MIB as i64]);
    }
    drop(registrations);
    assert_eq!(toy.count("regions"), idle);
    assert!(sent == received);
}

#[test]
fn host_memory_that_the_plugin_refuses_is_staged() {
    let toy = Toy::new(NEWEST);
    let (transports, mut ends) = toy.pair();
    let (mut sent, mut received) = (Random(1).bytes(MIB), vec![0; MIB]);
    let ((source, sources), (target, _)) = (host(&mut sent), host(&mut received));
    // The staging buffers are registered at their first use.
    put(&mut ends, source.part(0, 50_000), target.part(0, 50_000));
    toy.set("regMr", 0);
    let _registration = register(&*transports[0], sources);
    put(&mut ends, source, target);
    assert!(sent == received);
}

#[test]
fn a_region_too_long_for_an_int_is_registered_in_parts() {
    const LEN: usize = 5 << 30;
    let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
    // SAFETY: the kernel chooses the addresses, which are never unmapped.
    let all = unsafe {
        slice::from_raw_parts_mut(mm::mmap_anonymous(ptr::null_mut(), LEN, access, flags).unwrap().cast(), LEN)
    };
    for (version, largest) in [(7, 1 << 30), (8, LEN)] {
        let (toy, mut sent) = (Toy::new(version), Random(version as u64).bytes(MIB));
        let (transports, mut ends) = toy.pair();
        let (at, (memory, region)) = ((4 << 30) - 1000, host(all));
        let _registration = register(&*transports[1], region);
        put(&mut ends, host(&mut sent).0, memory.part(at, MIB));
        assert!(all[at..at + MIB] == sent);
        assert_eq!(toy.count("largest_region"), largest as i64);
    }
}
