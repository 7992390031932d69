"""`oxccl.Communicator`, with ranks as threads. They could not meet unless every call released the GIL."""

import array
import mmap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import oxccl

SIZE = 3


def on_all(comms, body):
    with ThreadPoolExecutor(len(comms)) as pool:
        return list(pool.map(body, comms))


def local(size=SIZE, timeout=60):
    return oxccl.Communicator.local(size, device="cpu", timeout=timeout)


@pytest.fixture(scope="module")
def comms():
    return local()


class OnlyDLPack:
    def __init__(self, array, is_old=False):
        self.array, self.is_old = array, is_old

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, stream, **others):
        if others and self.is_old:
            raise TypeError("an unexpected keyword")
        return self.array.__dlpack__(stream=stream, **others)


@pytest.mark.parametrize("count", [0, 5, 70_001])
def test_every_collective(comms, count):
    inputs = np.arange(SIZE * SIZE * count, dtype=np.int32).reshape(SIZE, SIZE, count)

    def body(comm):
        rank, own = comm.rank, inputs[comm.rank]
        is_root, whole, part = rank == 1, np.zeros_like(own), np.zeros(count, np.int32)
        comm.all_reduce(own, out=whole)
        assert (whole == inputs.sum(0)).all()
        comm.reduce_scatter(own, part, "min")
        assert (part == inputs[0, rank]).all()
        comm.all_gather(own[2], whole)
        assert (whole == inputs[:, 2]).all()
        comm.all_to_all(own, whole)
        assert (whole == inputs[:, rank]).all()
        comm.scatter(own if is_root else None, part, 1)
        assert (part == inputs[1, rank]).all()
        comm.gather(own[0], whole if is_root else None, 1)
        assert (whole == inputs[:, 0 if is_root else rank]).all()
        comm.reduce(data := own.copy(), 1, "max")
        assert (data == inputs[-1 if is_root else rank]).all()
        comm.broadcast(data, 0)
        assert (data == inputs[0]).all()
        comm.barrier()

    on_all(comms, body)


def test_messages(comms):
    def body(comm):
        rank, after, before = comm.rank, (comm.rank + 1) % SIZE, (comm.rank - 1) % SIZE
        comm.send(b"from %d" % rank, after)
        comm.recv(text := bytearray(6), before)
        assert text == b"from %d" % before
        comm.exchange([(np.full(1 << 20, rank), after)], [(large := np.empty(1 << 20, int), before)])
        assert (large == before).all()
        comm.all_to_all_v(np.full(3, rank, "i2"), [0, 1, 2], out := np.empty(3 * rank, "i2"), [rank] * 3)
        assert (out == np.repeat([0, 1, 2], rank)).all()

    on_all(comms, body)


@pytest.mark.parametrize("wrap", [np.asarray, OnlyDLPack, lambda data: OnlyDLPack(data, is_old=True)])
def test_types_and_operators(comms, wrap):
    cases = [(dtype, "sum", np.add) for dtype in "bBhHiIlLqQefdFD?"]
    cases += [("f4", "prod", np.multiply), ("?", "min", np.minimum)]
    cases += [("u2", op, getattr(np, f"bitwise_{op}")) for op in ("and", "or", "xor")]
    values = np.array([[0, 1, 3, 6], [0, 0, 5, 7], [0, 2, 9, 14]])

    def body(comm):
        for dtype, op, function in cases:
            inputs = (values * (1 + 2j) if dtype in "FD" else values).astype(dtype)
            comm.all_reduce(wrap(data := inputs[comm.rank].copy()), op)
            assert (data == function.reduce(inputs, dtype=dtype)).all(), (dtype, op)

    on_all(comms, body)


def test_tensors_and_plain_buffers(comms):
    torch = pytest.importorskip("torch")

    def body(comm):
        comm.all_reduce(tensor := torch.full((2, 1, 3), comm.rank, dtype=torch.bfloat16), "avg")
        comm.all_reduce(numbers := array.array("d", [comm.rank]))
        comm.all_gather(np.array([(comm.rank, "x")], "i4,U1"), records := np.empty(SIZE, "i4,U1"))
        assert (tensor == 1).all()
        assert (numbers[0], records.tolist()) == (3, [(0, "x"), (1, "x"), (2, "x")])
        pages = mmap.mmap(-1, 1 << 20, prot=mmap.PROT_READ) if comm.rank == 0 else bytearray(b"?" * (1 << 20))
        comm.broadcast(pages, 0)
        assert pages[-1] == 0

    on_all(comms, body)
    for tensor, why in [
        (torch.ones(2, requires_grad=True), "require gradient"),
        (torch.ones(2, 2).T, "not contiguous"),
        (torch.ones(1, dtype=torch.complex64).conj().imag, "negative bit"),
    ]:
        with pytest.raises(oxccl.InvalidArgumentError, match=why):
            comms[0].all_reduce(tensor)


def test_bad_input_is_named_and_harms_nothing(comms):
    comm, six, frozen = comms[0], np.zeros(6), np.frombuffer(bytes(48))
    for message, call in {
        "all_reduce: data is read-only": lambda: comm.all_reduce(frozen),
        "all_reduce: out is read-only": lambda: comm.all_reduce(six, out=OnlyDLPack(frozen)),
        r"exchange: recvs\[0\] is read-only": lambda: comm.exchange([(six, 1)], [(b"", 1)]),
        "data is not contiguous": lambda: comm.all_reduce(six[::2]),
        "out is not contiguous": lambda: comm.recv(OnlyDLPack(six.reshape(2, 3).T), 1),
        "data cannot be used: list has neither": lambda: comm.all_reduce([1.0]),
        "out cannot be used: NoneType": lambda: comm.gather(six, None, 0),
        "send: data cannot be used": lambda: comm.send(np.array([None]), 1),
        "data has type f64, but out has type f32": lambda: comm.all_reduce(six, out=np.zeros(6, "f4")),
        "data has 6 elements and out has 6, but the ratio must be 1:3": lambda: comm.all_gather(six, six),
        "data has 5 elements, for 3 ranks": lambda: comm.all_to_all(six[:5], np.zeros(5)),
        r"recv_counts is \[7, -1, 0\]": lambda: comm.all_to_all_v(six, [2, 2, 2], np.zeros(6), [7, -1, 0]),
        "overlap": lambda: comm.all_reduce(six[:5], out=six[1:]),
        "not aligned": lambda: comm.all_reduce(np.frombuffer(bytearray(9), offset=1)),
        'op "mean" is not one of sum': lambda: comm.all_reduce(six, "mean"),
        "xor is not defined for f64": lambda: comm.all_reduce(six, "xor"),
        "root 3 is out of range": lambda: comm.broadcast(six, 3),
        "peer -1 is out of range": lambda: comm.send(six, -1),
        "stream must be null": lambda: comm.barrier(stream=8),
        "stream is 'x'": lambda: comm.barrier(stream="x"),
        r"shape is \(2, -1\)": lambda: comm.empty((2, -1), "f4"),
        "cannot hold Python objects": lambda: comm.empty(2, object),
        "release: the memory is not": lambda: comm.release(six),
        "timeout is nan": lambda: local(timeout=float("nan")),
        'device is "gpu"': lambda: oxccl.Communicator.local(1, device="gpu"),
        "unique id": lambda: oxccl.Communicator("nonsense", 0, 2),
    }.items():
        with pytest.raises(oxccl.InvalidArgumentError, match=message):
            call()
    for data, op in [(np.zeros(1, ">f4"), "sum"), (np.zeros(1, "U1"), "sum"), (np.zeros(1, "c8"), "max")]:
        with pytest.raises(oxccl.UnsupportedError, match="not"):
            comm.all_reduce(data, op)
    on_all(comms, oxccl.Communicator.barrier)


def shared_megabytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("RssShmem")) / 1024


def test_registered_memory_is_never_staged():
    comms, count = local(2), 1 << 20
    arrays = on_all(comms, lambda comm: comm.empty((2, count // 2), np.float32))

    def growth(arrays):
        before = shared_megabytes()
        on_all(comms, lambda comm: comm.all_reduce(arrays[comm.rank]))
        return shared_megabytes() - before

    arrays[0][:], arrays[1][:] = 1, 2
    address = arrays[0].ctypes.data
    assert comms[0]._native.route("all_reduce", address, address, count, "f32") == "direct"
    growth(arrays)
    assert (arrays[1] == 3).all()
    # The staging area's pages are touched for the first time, so the call before did not use them.
    assert growth([array.copy() for array in arrays]) > 0.5

    on_all(comms, lambda comm: comm.release(arrays[comm.rank]))
    assert comms[0]._native.route("all_reduce", address, address, count, "f32") != "direct"
    on_all(comms, oxccl.Communicator.close)
    assert (arrays[0] == 3).all()


def test_ranks_join_by_an_id_and_split():
    id = oxccl.unique_id()

    def body(rank):
        with oxccl.Communicator(id, rank, 3, device="cpu", timeout=60) as comm:
            child = comm.split(None if rank == 1 else 7, -rank)
        with pytest.raises(oxccl.InvalidUsageError, match="barrier: the communicator has been destroyed"):
            comm.barrier()
        return child and (child.barrier(), child.rank, child.size, child.device)

    assert on_all(range(3), body) == [(None, 1, 2, "cpu"), None, (None, 0, 2, "cpu")]


def test_survivors_shrink_and_grow():
    def body(comm):
        if comm.rank == 1:
            with pytest.raises(ZeroDivisionError), comm:
                _ = 1 / 0
            comm = oxccl.Communicator(id, 2, 3, device="cpu", timeout=60)
        else:
            with pytest.raises(oxccl.RemoteError, match="rank 1, which aborted"):
                comm.barrier()
            assert comm.lost_ranks() == [1]
            comm = comm.shrink([1]).grow(3, id)
        comm.all_gather(bytes([comm.rank]), ranks := bytearray(3))
        return comm.rank, list(ranks)

    id = oxccl.unique_id()
    assert on_all(local(), body) == [(rank, [0, 1, 2]) for rank in (0, 2, 1)]


@pytest.mark.parametrize(("end", "error"), [("revoke", oxccl.RevokedError), ("abort", oxccl.AbortedError)])
def test_another_thread_ends_a_wait(end, error):
    comm, _late = local(2)
    threading.Timer(0.1, getattr(comm, end)).start()
    with pytest.raises(error, match=f"^rank 0 {end.rstrip('e')}ed the communicator$"):
        comm.barrier()


def test_a_mismatch_and_a_timeout_have_their_types():
    def body(comm):
        with pytest.raises(oxccl.MismatchError, match=r"all_reduce #1 with .*i32, but rank 1 with .*f32"):
            comm.all_reduce(np.zeros(1, ["i4", "f4"][comm.rank]))

    on_all(local(2), body)
    (comm, _late), start = local(2, timeout=1), time.monotonic()
    with pytest.raises(oxccl.TimedOutError, match="for rank 1 in barrier #1"):
        comm.barrier()
    assert time.monotonic() - start >= 1
