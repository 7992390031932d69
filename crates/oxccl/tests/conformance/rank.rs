//! What a scenario has to work with: a communicator, memory of its kind, and calls that check their own results.

use std::cell::Cell;
use std::{env, ptr};

use oxccl::gpu::Stream;
use oxccl::raw::{Call, Collective, StreamHandle};
use oxccl::{Communicator, Config, Device, Result, UniqueId};
use oxccl_reference::Data;

use crate::buffer::Buffer;
use crate::case::{Case, Prepared};
use crate::platform::Platform;

pub struct Rank {
    pub platform: &'static Platform,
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
    pub fn new(platform: &'static Platform, id: UniqueId, rank: usize, size: usize) -> Self {
        let device = Device::for_local_rank(rank).unwrap();
        let stream = if let Device::Gpu(gpu) = device { Some(Stream::new(gpu).unwrap()) } else { None };
        let side = Communicator::join(&id, rank, size, &Config::new().device(Device::Cpu)).unwrap();
        Self { platform, rank, size, device, stream, side, id, joined: Cell::new(0) }
    }

    pub fn join(&self) -> Communicator {
        self.join_with(Config::new())
    }

    pub fn join_with(&self, config: Config) -> Communicator {
        self.try_join(config).unwrap()
    }

    /// Joins on another device than the platform's, perhaps.
    pub fn join_on(&self, device: Device) -> Communicator {
        Communicator::join(&self.next_id(), self.rank, self.size, &Config::new().device(device)).unwrap()
    }

    /// Joins with `settings` in the environment. The ranks of one process must give the same ones.
    pub fn join_under(&self, settings: &[(&str, &str)]) -> Result<Communicator> {
        self.under(settings, || self.try_join(Config::new()))
    }

    /// The same for any `work`.
    pub fn under<T>(&self, settings: &[(&str, &str)], work: impl FnOnce() -> T) -> T {
        self.meet();
        // SAFETY: every rank is here, and the library's own threads read the environment only through `std::env`.
        settings.iter().for_each(|(name, value)| unsafe { env::set_var(name, value) });
        self.meet();
        let outcome = work();
        self.meet();
        // SAFETY: as above.
        settings.iter().for_each(|(name, _)| unsafe { env::remove_var(name) });
        self.meet();
        outcome
    }

    fn try_join(&self, config: Config) -> Result<Communicator> {
        let comm = Communicator::join(&self.next_id(), self.rank, self.size, &config.device(self.device))?;
        // Expected results follow from these.
        assert_eq!(comm.hosts(), self.platform.hosts(0..self.size));
        Ok(comm)
    }

    pub fn next_id(&self) -> UniqueId {
        self.id.derive("test", self.joined.replace(self.joined.get() + 1))
    }

    pub fn meet(&self) {
        self.side.barrier().unwrap();
    }

    pub fn gpu_stream(&self) -> &Stream {
        self.stream.as_ref().unwrap()
    }

    pub fn raw_stream(&self) -> StreamHandle {
        raw(self.stream.as_ref())
    }

    /// Another stream, on a GPU.
    pub fn new_stream(&self) -> Option<Stream> {
        self.stream.as_ref().map(|stream| Stream::new(stream.gpu()).unwrap())
    }

    /// The ranks after and before this one, in a ring.
    pub fn neighbours(&self) -> (usize, usize) {
        ((self.rank + 1) % self.size, (self.rank + self.size - 1) % self.size)
    }

    /// Waits for the rank's stream, or for a failure.
    pub fn settle(&self, comm: &Communicator) -> Result<()> {
        self.stream.as_ref().map_or(Ok(()), |stream| comm.synchronize(stream))
    }

    /// Measured while no rank is changing it.
    pub fn free_gpu_memory(&self) -> usize {
        self.meet();
        (self.gpu_stream().gpu().free_memory().unwrap(), self.meet()).0
    }

    /// On a simulated GPU, the kernels that `work` launches.
    pub fn count_launches(&self, work: impl FnOnce()) -> Option<u64> {
        let simulator = env::var_os("OXCCL_CUDA_LIBRARY");
        // SAFETY: the simulator is already loaded, and has this function.
        let launches = || unsafe {
            let library = libloading::Library::new(simulator.as_ref()?).unwrap();
            Some(library.get::<extern "C" fn() -> u64>("oxccl_sim_launches").unwrap()())
        };
        let before = launches();
        work();
        Some(launches()? - before?)
    }

    /// Memory of the device's own kind that holds `bytes`, `offset` bytes past an aligned address.
    pub fn buffer(&self, bytes: &[u8], offset: usize) -> Buffer<'_> {
        Buffer::new(self.stream.as_ref(), bytes, offset)
    }

    /// Makes a call on the rank's stream, and waits for its end or its failure.
    pub fn complete(&self, comm: &Communicator, call: Call) -> Result<()> {
        // SAFETY: the tests' buffers have the sizes of their calls, and outlive this wait or the communicator.
        unsafe { comm.submit(&call.with_stream(self.raw_stream()))? };
        self.settle(comm)
    }

    /// Makes the call and compares all that it should and should not have written with the reference.
    pub fn verify(&self, comm: &Communicator, case: Case) {
        let prepared = Prepared::new(self.stream.as_ref(), comm, case);
        self.complete(comm, prepared.call).unwrap();
        let result = prepared.verify();
        if case.collective == Collective::AllReduce && !case.bias && matches!(case.data, Data::Hostile) {
            // The reference takes any NaN for any other, but the ranks must agree on the payload too.
            self.assert_all_have(&result, case);
        }
    }

    pub fn assert_all_have(&self, result: &[u8], case: Case) {
        let mut first = result.to_vec();
        self.side.broadcast(&mut first, 0).unwrap();
        assert!(first == result, "{case:?}: the ranks' bits differ");
    }
}

pub fn raw(stream: Option<&Stream>) -> StreamHandle {
    stream.map_or(ptr::null_mut(), Stream::as_raw)
}
