//! What a scenario has to work with: a communicator, memory of its kind, and calls that check their own results.

use std::cell::Cell;
use std::ptr;

use oxccl::gpu::{DeviceBuffer, Stream};
use oxccl::raw::{Call, Collective, StreamHandle};
use oxccl::{Communicator, Config, DataType, Device, ReduceOp, Result, UniqueId};
use oxccl_reference::{Data, fill, first_wrong};

/// Fills outputs before a call, and the bytes on both sides of every buffer.
pub const POISON: u8 = 0xa5;
const GUARD: usize = 256;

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
    pub fn new(id: UniqueId, rank: usize, size: usize) -> Self {
        let device = Device::for_local_rank(rank).unwrap();
        let stream = if let Device::Gpu(gpu) = device { Some(Stream::new(gpu).unwrap()) } else { None };
        let side = Communicator::join(&id, rank, size, &Config::new().device(Device::Cpu)).unwrap();
        Self { rank, size, device, stream, side, id, joined: Cell::new(0) }
    }

    pub fn join(&self) -> Communicator {
        self.join_with(Config::new())
    }

    pub fn join_with(&self, config: Config) -> Communicator {
        let id = self.id.derive("test", self.joined.replace(self.joined.get() + 1));
        Communicator::join(&id, self.rank, self.size, &config.device(self.device)).unwrap()
    }

    pub fn meet(&self) {
        self.side.barrier().unwrap();
    }

    pub fn gpu_stream(&self) -> &Stream {
        self.stream.as_ref().unwrap()
    }

    pub fn raw_stream(&self) -> StreamHandle {
        self.stream.as_ref().map_or(ptr::null_mut(), Stream::as_raw)
    }

    /// Memory of the device's own kind that holds `bytes`, `offset` bytes past an aligned address.
    pub fn buffer(&self, bytes: &[u8], offset: usize) -> Buffer<'_> {
        Buffer::new(self.stream.as_ref(), bytes, offset)
    }

    /// Makes a call on the rank's stream, and waits for its end or its failure.
    pub fn complete(&self, comm: &Communicator, call: Call) -> Result<()> {
        // SAFETY: the tests' buffers have the sizes of their calls, and outlive this wait or the communicator.
        unsafe { comm.submit(&call.with_stream(self.raw_stream()))? };
        self.stream.as_ref().map_or(Ok(()), |stream| comm.synchronize(stream))
    }

    /// Makes the call and compares all that it should and should not have written with the reference.
    pub fn verify(&self, comm: &Communicator, case: Case) {
        let prepared = Prepared::new(self.stream.as_ref(), comm, case);
        self.complete(comm, prepared.call).unwrap();
        let result = prepared.verify();
        if case.collective == Collective::AllReduce && matches!(case.data, Data::Hostile) {
            // The reference takes any NaN for any other, but the ranks must agree on the payload too.
            let mut first = result.clone();
            self.side.broadcast(&mut first, 0).unwrap();
            assert!(first == result, "{case:?}: the ranks' bits differ");
        }
    }
}

/// Bytes between two guards, on the host or on a GPU.
pub struct Buffer<'a> {
    host: Vec<u8>,
    device: Option<(DeviceBuffer<u8>, &'a Stream)>,
    start: usize,
    len: usize,
}

impl<'a> Buffer<'a> {
    pub fn new(stream: Option<&'a Stream>, bytes: &[u8], offset: usize) -> Self {
        let mut host = vec![POISON; bytes.len() + offset + 3 * GUARD];
        let start = GUARD + offset + if stream.is_none() { host.as_ptr().align_offset(GUARD) } else { 0 };
        host[start..][..bytes.len()].copy_from_slice(bytes);
        let device = stream.map(|stream| (DeviceBuffer::from_slice(stream, &host).unwrap(), stream));
        Self { host, device, start, len: bytes.len() }
    }

    pub fn as_ptr(&self) -> *mut u8 {
        let base = self.device.as_ref().map_or(self.host.as_ptr().cast_mut(), |(buffer, _)| buffer.as_ptr());
        base.wrapping_add(self.start)
    }

    /// The contents, after checking the guards.
    pub fn read(&self) -> Vec<u8> {
        let copy = self.device.as_ref().map(|(buffer, stream)| buffer.to_vec(stream).unwrap());
        let (before, rest) = copy.as_ref().unwrap_or(&self.host).split_at(self.start);
        let (contents, after) = rest.split_at(self.len);
        assert!(before.iter().chain(after).all(|&byte| byte == POISON), "a write went outside the buffer");
        contents.to_vec()
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub collective: Collective,
    pub count: usize,
    pub dtype: DataType,
    pub op: ReduceOp,
    pub root: usize,
    pub in_place: bool,
    pub data: Data,
    /// Each rank's buffers are a different number of elements off alignment.
    pub misaligned: bool,
}

impl Case {
    pub fn new(collective: Collective, count: usize) -> Self {
        let (dtype, op, data) = (DataType::F32, ReduceOp::Sum, Data::Ordinary);
        Self { collective, count, dtype, op, root: 0, in_place: false, data, misaligned: false }
    }

    /// Elements `part` of `rank`'s input, in parts of `count`.
    fn input(&self, rank: usize, part: usize) -> Vec<u8> {
        let mut bytes = vec![0; self.count * self.dtype.size()];
        fill(self.dtype, self.data, ((self.count * 64 + rank) * 64 + part) as u64, &mut bytes);
        bytes
    }

    fn expected(&self, rank: usize, size: usize) -> Vec<u8> {
        let part = if self.collective == Collective::ReduceScatter { rank } else { 0 };
        let inputs = || (0..size).map(|source| self.input(source, part)).collect::<Vec<_>>();
        match self.collective {
            Collective::Broadcast => self.input(self.root, 0),
            Collective::AllGather => inputs().concat(),
            Collective::Reduce if rank != self.root => Vec::new(),
            _ => oxccl_reference::reduce(self.dtype, self.op, &inputs().iter().map(Vec::as_slice).collect::<Vec<_>>()),
        }
    }
}

/// A case with its buffers filled, ready to be called.
pub struct Prepared<'a> {
    pub call: Call,
    case: Case,
    /// Each buffer, with what it must hold afterwards. The first has the output.
    buffers: Vec<(Buffer<'a>, Vec<u8>)>,
}

impl<'a> Prepared<'a> {
    pub fn new(stream: Option<&'a Stream>, comm: &Communicator, case: Case) -> Self {
        let (rank, size, element) = (comm.rank(), comm.size(), case.dtype.size());
        let call = Call::new(case.collective, ptr::null(), ptr::null_mut(), case.count, case.dtype);
        let mut call = call.with_op(case.op).with_root(case.root);
        let parts = call.send_bytes(rank, size).checked_div(call.bytes()).unwrap_or(0);
        let input = (0..parts).map(|part| case.input(rank, part)).collect::<Vec<_>>().concat();
        let output = case.expected(rank, size);
        let offset = |salt: usize| if case.misaligned { (rank + salt) % 5 * element } else { 0 };

        let buffers = if case.in_place {
            let own = |applies: Collective| if case.collective == applies { rank * call.bytes() } else { 0 };
            let (send, recv) = (own(Collective::AllGather), own(Collective::ReduceScatter));
            let mut contents = vec![POISON; input.len().max(output.len())];
            contents[send..][..input.len()].copy_from_slice(&input);
            let buffer = Buffer::new(stream, &contents, offset(1));
            contents[recv..][..output.len()].copy_from_slice(&output);
            (call.send, call.recv) = (buffer.as_ptr().wrapping_add(send), buffer.as_ptr().wrapping_add(recv));
            vec![(buffer, contents)]
        } else {
            let send = Buffer::new(stream, &input, offset(1));
            let recv = Buffer::new(stream, &vec![POISON; output.len()], offset(3));
            // A buffer that a rank does not use may be null.
            let if_used = |buffer: &Buffer| if buffer.len > 0 { buffer.as_ptr() } else { ptr::null_mut() };
            (call.send, call.recv) = (if_used(&send), if_used(&recv));
            vec![(recv, output), (send, input)]
        };
        Self { call, case, buffers }
    }

    /// Checks every buffer, and returns the contents of the one with the output.
    pub fn verify(&self) -> Vec<u8> {
        let contents = self.buffers.iter().map(|(buffer, expected)| {
            let (actual, case) = (buffer.read(), self.case);
            if let Some(index) = first_wrong(case.dtype, expected, &actual) {
                let element = |bytes: &[u8]| bytes[index * case.dtype.size()..][..case.dtype.size()].to_vec();
                panic!("{case:?}: element {index} is {:02x?}, not {:02x?}", element(&actual), element(expected));
            }
            assert!(case.collective.reduces() || actual == *expected, "{case:?}: moving data changed a NaN");
            actual
        });
        contents.collect::<Vec<_>>().swap_remove(0)
    }
}
