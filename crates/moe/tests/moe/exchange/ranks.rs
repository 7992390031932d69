//! Starting a test's ranks, and memory of their kind.

use std::cell::Cell;
use std::os::unix::process::ExitStatusExt;
use std::process::{self, Command};
use std::time::{Duration, Instant};
use std::{env, fs, panic, ptr, thread};

use bytemuck::Pod;
use oxccl::gpu::{DeviceBuffer, Stream};
use oxccl::raw::StreamHandle;
use oxccl::{Communicator, Config, Device, Result, UniqueId};

use crate::support::simulated;

/// "id first-rank", in the processes that hold ranks.
const ROLE: &str = "MOE_TEST_RANKS";
/// It only turns a hang into a failure. `MOE_TEST_SECONDS` replaces it.
const HANG_SECONDS: u64 = 300;
/// What a rank prints before it kills its process.
pub const LAST_WORDS: &str = "this rank is killed on purpose";

#[derive(Clone, Copy, PartialEq)]
pub enum Backend {
    Cpu,
    Simulated,
    Gpu,
}

pub struct Platform {
    pub backend: Backend,
    pub ranks: usize,
    pub per_process: usize,
    /// Of each rank, if they pretend to be on several.
    pub hosts: &'static [usize],
    pub settings: &'static [(&'static str, &'static str)],
}

impl Platform {
    /// Reruns the calling test in the ranks' processes.
    pub fn run(&self, scenario: fn(&Rank)) {
        if let Ok(role) = env::var(ROLE) {
            let (id, first) = role.split_once(' ').unwrap();
            return self.be_ranks(id.parse().unwrap(), first.parse().unwrap(), scenario);
        }
        let (id, log) = (UniqueId::new().unwrap(), tempfile::NamedTempFile::new().unwrap());
        let start = |first: usize| {
            let (mut command, output) =
                (Command::new(env::current_exe().unwrap()), || fs::File::options().append(true).open(&log).unwrap());
            command.args([thread::current().name().unwrap(), "--exact", "--include-ignored", "--nocapture"]);
            command.env(ROLE, format!("{id} {first}")).env("NCCL_SOCKET_IFNAME", "=lo");
            command.envs(self.hosts.get(first).map(|host| ("NCCL_HOSTID", format!("host-{host}"))));
            match self.backend {
                Backend::Cpu => command.env("OXCCL_DEVICE", "cpu"),
                Backend::Simulated if self.settings.contains(&super::HIP) => command
                    .envs(simulated())
                    .env_remove("OXCCL_CUDA_LIBRARY")
                    .env("OXCCL_HIP_LIBRARY", oxccl_sim::library()),
                Backend::Simulated => command.env("OXCCL_DEVICE", "cuda").envs(simulated()),
                Backend::Gpu => &mut command,
            };
            command.envs(self.settings.iter().copied()).stdout(output()).stderr(output()).spawn().unwrap()
        };
        let mut children = Vec::from_iter((0..self.ranks).step_by(self.per_process).map(start));
        let seconds = env::var("MOE_TEST_SECONDS").map_or(HANG_SECONDS, |text| text.parse().unwrap());
        let deadline = Instant::now() + Duration::from_secs(seconds);
        let ends = loop {
            let ends = Vec::from_iter(children.iter_mut().map(|child| child.try_wait().unwrap()));
            let has_failed = ends.iter().flatten().any(|end| !end.success() && end.signal() != Some(libc::SIGKILL));
            if has_failed || ends.iter().all(Option::is_some) || Instant::now() > deadline {
                break ends;
            }
            thread::sleep(Duration::from_millis(10));
        };
        children.iter_mut().for_each(|child| _ = child.kill().and_then(|()| child.wait()));
        let printed = fs::read_to_string(&log).unwrap();
        let passed = printed.matches(" 1 passed").count() + printed.matches(LAST_WORDS).count();
        assert!(
            passed == children.len() && ends.iter().all(Option::is_some),
            "the ranks ended with {ends:?}\n{printed}"
        );
    }

    fn be_ranks(&self, id: UniqueId, first: usize, scenario: fn(&Rank)) {
        // Unwinding would wait for the GPU, on which the other ranks may be stuck for want of this one.
        panic::set_hook(Box::new(|info| {
            eprintln!("{}: {info}", thread::current().name().unwrap_or("a thread"));
            process::abort();
        }));
        let be = |rank| {
            let (size, device) = (self.ranks, Device::for_local_rank(rank).unwrap());
            assert_eq!(device == Device::Cpu, self.backend == Backend::Cpu, "there is no GPU");
            let stream = if let Device::Gpu(gpu) = device { Some(Stream::new(gpu).unwrap()) } else { None };
            let side = Communicator::join(&id, rank, size, &Config::new().device(Device::Cpu)).unwrap();
            scenario(&Rank { rank, size, device, stream, side, id, joined: Cell::new(0) });
        };
        thread::scope(|scope| {
            let start =
                |rank| thread::Builder::new().name(format!("rank {rank}")).spawn_scoped(scope, move || be(rank));
            let threads = Vec::from_iter((first..self.ranks.min(first + self.per_process)).map(start));
            threads.into_iter().for_each(|thread| thread.unwrap().join().unwrap());
        });
    }
}

pub struct Rank {
    pub rank: usize,
    pub size: usize,
    pub device: Device,
    pub stream: Option<Stream>,
    /// On the CPU, for the test's own synchronisation.
    pub side: Communicator,
    id: UniqueId,
    joined: Cell<u64>,
}

impl Rank {
    pub fn join(&self) -> Communicator {
        self.join_with(Config::new().device(self.device))
    }

    pub fn join_with(&self, config: Config) -> Communicator {
        let id = self.id.derive("test", self.joined.replace(self.joined.get() + 1));
        Communicator::join(&id, self.rank, self.size, &config).unwrap()
    }

    pub fn meet(&self) {
        self.side.barrier().unwrap();
    }

    pub fn is_last(&self) -> bool {
        self.rank + 1 == self.size
    }

    pub fn raw_stream(&self) -> StreamHandle {
        self.stream.as_ref().map_or(ptr::null_mut(), Stream::as_raw)
    }

    /// Waits for the rank's stream, or for a failure.
    pub fn settle(&self, comm: &Communicator) -> Result<()> {
        self.stream.as_ref().map_or(Ok(()), |stream| comm.synchronize(stream))
    }

    /// So many bytes of [`BLANK`].
    pub fn blank(&self, bytes: usize) -> Memory<'_> {
        let all = vec![BLANK; (bytes + 2 * GUARD).next_multiple_of(16)];
        let place = match &self.stream {
            Some(stream) => Place::Gpu(DeviceBuffer::from_slice(stream, &all).unwrap(), stream),
            None => Place::Host(bytemuck::pod_collect_to_vec::<_, u128>(&all).into_iter().map(Cell::new).collect()),
        };
        Memory { place, bytes }
    }
}

pub const BLANK: u8 = 0xa5;
const GUARD: usize = 256;

/// Bytes between two guards.
pub struct Memory<'a> {
    place: Place<'a>,
    bytes: usize,
}

enum Place<'a> {
    Host(Vec<Cell<u128>>),
    Gpu(DeviceBuffer<u8>, &'a Stream),
}

impl Memory<'_> {
    /// Null if it is empty, as a tensor's is.
    pub fn at<T>(&self) -> *mut T {
        match &self.place {
            _ if self.bytes == 0 => ptr::null_mut(),
            Place::Host(words) => words.as_ptr().cast_mut().wrapping_byte_add(GUARD).cast(),
            Place::Gpu(buffer, _) => buffer.as_ptr().wrapping_add(GUARD).cast(),
        }
    }

    /// Overwrites its start.
    pub fn write<T: Pod>(&mut self, values: &[T]) {
        let (bytes, at): (&[u8], *mut u8) = (bytemuck::cast_slice(values), self.at());
        assert!(bytes.len() <= self.bytes);
        match &mut self.place {
            _ if bytes.is_empty() => {}
            // SAFETY: they fit.
            Place::Host(_) => unsafe { at.copy_from(bytes.as_ptr(), bytes.len()) },
            Place::Gpu(buffer, stream) => buffer.write(stream, GUARD, bytes).unwrap(),
        }
    }

    /// It checks the guards.
    #[track_caller]
    pub fn read(&self) -> Vec<u8> {
        let all = match &self.place {
            Place::Host(words) => bytemuck::pod_collect_to_vec(&Vec::from_iter(words.iter().map(Cell::get))),
            Place::Gpu(buffer, stream) => buffer.to_vec(stream).unwrap(),
        };
        assert!(all[..GUARD].iter().chain(&all[GUARD + self.bytes..]).all(|&byte| byte == BLANK), "a stray write");
        all[GUARD..][..self.bytes].to_vec()
    }

    /// It starts with `expected`, and the rest has not been written.
    #[track_caller]
    pub fn assert_holds<T: Pod>(&self, expected: &[T], what: std::fmt::Arguments) {
        let mut expected = bytemuck::cast_slice(expected).to_vec();
        assert!(expected.len() <= self.bytes);
        expected.resize(self.bytes, BLANK);
        let actual = self.read();
        if actual != expected {
            let at = actual.iter().zip(&expected).position(|(a, b)| a != b).unwrap();
            panic!("{what}: byte {at} of {} is {:#x}, not {:#x}", self.bytes, actual[at], expected[at]);
        }
    }
}
