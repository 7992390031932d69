//! Transports, memory and links for the tests.

use std::ops::Range;
use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::{Duration, Instant};
use std::{ptr, slice, thread};

use oxccl_contract::{End, Event, Random};
use oxccl_core::{Region, Result, Segment};
use oxccl_transport::{Key, Memory, Registration, Transport};
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect, munmap};

use super::spy;
use crate::Rdma;
use crate::tests::settings;
use crate::verbs::Verbs;

pub const PATIENCE: Duration = Duration::from_secs(60);
/// The devices of each side, for one rail and for two.
pub const ONE_RAIL: [&[&str]; 2] = [&["rxe0"], &["rxe1"]];
pub const TWO_RAILS: [&[&str]; 2] = [&["rxe0", "rxe1"], &["rxe1", "rxe0"]];
/// A deadline of 2.1 s.
pub const IMPATIENT: &str = "NCCL_IB_TIMEOUT=16";

pub fn open(verbs: &'static Verbs, devices: &[&str], variables: &str) -> Result<Rdma> {
    let rdma = Rdma::open(verbs, &settings(variables), &[devices.iter().map(|name| name.to_string()).collect()])?;
    assert!(rdma.registry.devices.iter().map(|device| &device.name).eq(devices), "{}", rdma.describe());
    Ok(rdma)
}

/// Two connected transports, which the test's thread polls in turn. The spy sees side 0.
pub struct Pair {
    pub ends: [End; 2],
    pub transports: [Rdma; 2],
}

impl Pair {
    pub fn new(devices: [&[&str]; 2], variables: [&str; 2]) -> Self {
        let tables = [spy::verbs(), Verbs::get().unwrap()];
        let transports = [0, 1].map(|side| open(tables[side], devices[side], variables[side]).unwrap());
        let ends = oxccl_contract::connect(&transports[0], &transports[1]).map(|channel| End::new(channel, PATIENCE));
        Self { ends, transports }
    }

    /// Polls until each side has had so many events and has delivered all it sent.
    pub fn try_events(&mut self, counts: [usize; 2]) -> Result<[Vec<Event>; 2]> {
        let (mut events, start) = ([Vec::new(), Vec::new()], Instant::now());
        while (0..2).any(|side| events[side].len() < counts[side] || !self.ends[side].channel.is_delivered()) {
            assert!(start.elapsed() < PATIENCE, "stuck after {:?} of {counts:?} events", events.map(|side| side.len()));
            self.turn()?;
            (0..2).for_each(|side| events[side].extend(std::iter::from_fn(|| self.ends[side].take())));
        }
        assert_eq!(events.each_ref().map(Vec::len), counts);
        Ok(events)
    }

    /// Polls each side once. Busy polling would starve the device.
    pub fn turn(&mut self) -> Result<()> {
        if !(self.ends[0].poll()? | self.ends[1].poll()?) {
            thread::sleep(Duration::from_micros(500));
        }
        Ok(())
    }

    pub fn offer(&mut self, side: usize, key: Key, target: Memory) -> Result<()> {
        // SAFETY: the tests make their memory before their pairs, and leave it alone while it is in use.
        unsafe { self.ends[side].channel.offer(key, target) }
    }

    pub fn put(&mut self, side: usize, key: Key, source: Memory) -> Result<()> {
        // SAFETY: as for an offer.
        unsafe { self.ends[side].channel.put(key, source) }
    }

    /// One put from `side` to the other.
    pub fn try_carry(&mut self, side: usize, source: Memory, target: Memory) -> Result<()> {
        const KEY: Key = Key(7, 7);
        self.offer(1 - side, KEY, target)?;
        self.put(side, KEY, source)?;
        let events = self.try_events([1, 1])?;
        assert_eq!([&events[side][0], &events[1 - side][0]], [&Event::Reusable(KEY), &Event::Landed(KEY)]);
        Ok(())
    }

    /// A put between these parts, after which the target must differ in nothing else.
    pub fn carry(&mut self, side: usize, (source, from): (&Pages, Range<usize>), (target, to): (&Pages, usize)) {
        let mut expected = target.read();
        expected[to..][..from.len()].copy_from_slice(&source.read()[from.clone()]);
        self.try_carry(side, source.memory.part(from.start, from.len()), target.memory.part(to, from.len())).unwrap();
        assert!(target.read() == expected, "{from:?} did not arrive at {to}");
    }
}

/// Random bytes. If they stand for a GPU's memory, then once they are registered the CPU faults on them.
pub struct Pages {
    pub memory: Memory,
}

impl Pages {
    pub fn host(len: usize) -> Self {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: it is a new mapping.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE) }.unwrap();
        let pages = Self { memory: Memory::host(start.cast(), len) };
        pages.scramble();
        pages
    }

    pub fn device(len: usize) -> Self {
        let mut pages = Self::host(len);
        pages.memory.is_on_device = true;
        pages
    }

    pub fn scramble(&self) {
        static SEED: AtomicU8 = AtomicU8::new(0);
        let bytes =
            Random(self.memory.address as u64 + u64::from(SEED.fetch_add(1, Ordering::Relaxed))).bytes(self.memory.len);
        // SAFETY: the mapping is as long.
        self.unveiled(|| unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.memory.at(0), bytes.len()) });
    }

    pub fn read(&self) -> Vec<u8> {
        // SAFETY: the mapping is as long.
        self.unveiled(|| unsafe { slice::from_raw_parts(self.memory.at(0), self.memory.len) }.to_vec())
    }

    /// As segments that meet at `cuts`.
    pub fn region(&self, cuts: impl IntoIterator<Item = usize>) -> Region {
        let Memory { address, len, is_on_device } = self.memory;
        let edges: Vec<_> = [0].into_iter().chain(cuts).chain([len]).map(|edge| address + edge).collect();
        let segments = edges.windows(2).map(|pair| Segment { range: pair[0]..pair[1], dma_buf: None }).collect();
        Region { segments, is_on_device }
    }

    pub fn try_register(&self, transport: &Rdma, region: &Region) -> Result<Registration> {
        // SAFETY: the tests drop a registration before its memory.
        self.unveiled(|| unsafe { transport.register(region) })
    }

    pub fn register(&self, transport: &Rdma, cuts: impl IntoIterator<Item = usize>) -> Registration {
        self.try_register(transport, &self.region(cuts)).unwrap()
    }

    pub fn protect(&self, flags: MprotectFlags) {
        // SAFETY: the mapping is ours.
        unsafe { mprotect(self.memory.at(0).cast(), self.memory.len, flags) }.unwrap();
    }

    fn unveiled<T>(&self, touch: impl FnOnce() -> T) -> T {
        self.protect(MprotectFlags::READ | MprotectFlags::WRITE);
        let result = touch();
        if self.memory.is_on_device {
            self.protect(MprotectFlags::empty());
        }
        result
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours.
        unsafe { munmap(self.memory.at(0).cast(), self.memory.len) }.unwrap();
    }
}

/// Two new devices, joined by a cable that a test may slow down or pull.
pub struct Link {
    devices: [String; 2],
}

impl Link {
    pub fn new() -> Self {
        static COUNT: AtomicU8 = AtomicU8::new(0);
        let number = COUNT.fetch_add(1, Ordering::Relaxed);
        let devices = ["a", "b"].map(|side| format!("spare{number}{side}"));
        let mut script = format!("ip link add {} mtu 9000 type veth peer name {} mtu 9000", devices[0], devices[1]);
        for (name, host) in devices.iter().zip(4 * number + 1..) {
            script += &format!(
                "; cd /proc/sys/net; echo 1 >ipv4/conf/{name}/accept_local; echo 1 >ipv4/conf/{name}/arp_ignore
                ip address add 198.51.100.{host}/30 dev {name}; ip link set {name} up
                rdma link add {name} type rxe netdev {name}"
            );
        }
        shell(&script);
        let (start, is_up) = (Instant::now(), |name: &String| {
            Rdma::open(
                Verbs::get().unwrap(),
                &settings(&format!("NCCL_IB_HCA=={name} NCCL_IB_ADDR_RANGE=198.51.100.0/24")),
                &[],
            )
            .is_ok()
        });
        while !devices.iter().all(is_up) {
            assert!(start.elapsed() < PATIENCE, "{devices:?} do not come up");
            thread::sleep(Duration::from_millis(20));
        }
        Self { devices }
    }

    /// With this link as rail 0, which carries the stream, and the guest's own as rail 1.
    pub fn pair(&self, variables: &str) -> Pair {
        Pair::new([&[&self.devices[0], "rxe0"], &[&self.devices[1], "rxe1"]], [variables; 2])
    }

    /// With the rails the other way round.
    pub fn pair_as_spare(&self, variables: &str) -> Pair {
        Pair::new([&["rxe0", &self.devices[0]], &["rxe1", &self.devices[1]]], [variables; 2])
    }

    pub fn pair_without_spare(&self, variables: &str) -> Pair {
        Pair::new([&[&self.devices[0]], &[&self.devices[1]]], [variables; 2])
    }

    pub fn pull(&self) {
        shell(&format!("ip link set {} down", self.devices[0]));
    }

    /// Applies netem's `faults` to what side 0 sends.
    pub fn impair(&self, faults: &str) {
        shell(&format!("tc qdisc replace dev {} root netem {faults}", self.devices[0]));
    }
}

fn shell(script: &str) {
    let status = Command::new("sh").args(["-ec", script]).env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").status();
    assert!(status.unwrap().success(), "{script}");
}
