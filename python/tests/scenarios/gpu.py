"""Device memory through DLPack, on the simulated GPU, whose memory the host can also reach."""

import ctypes
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import oxccl
from scenarios import raises

KEPT = []


class OnGpu:
    def __init__(self, memory, gpu=0):
        interface = memory.__cuda_array_interface__
        self.memory, self.gpu, self.streams = memory, gpu, []
        self.values = np.frombuffer((ctypes.c_byte * interface["shape"][0]).from_address(interface["data"][0]), "f4")

    def __dlpack_device__(self):
        return 2, self.gpu

    def __dlpack__(self, stream):
        self.streams.append(stream)
        capsule, find = self.values.__dlpack__(), ctypes.pythonapi.PyCapsule_GetPointer
        find.argtypes, find.restype = [ctypes.py_object, ctypes.c_char_p], ctypes.c_void_p
        (ctypes.c_int32 * 2).from_address(find(capsule, b"dltensor") + 8)[:] = self.__dlpack_device__()
        return capsule


def main(comm):
    assert comm.device == "cuda:0"
    data, out, peer = OnGpu(comm.allocate(1 << 16)), OnGpu(comm.allocate(1 << 16)), 1 - comm.rank
    driver = ctypes.CDLL(os.environ["OXCCL_CUDA_LIBRARY"])
    context = ctypes.c_void_p()
    assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == driver.cuCtxPushCurrent_v2(context) == 0
    stream = new_stream(driver)
    if comm.rank == 0:
        threads_share_the_gpu([new_stream(driver), new_stream(driver)])

    data.values[:] = comm.rank + 1
    comm.exchange([(data, peer)], [(out, peer)])
    assert (out.values == peer + 1).all()
    # Rank 1 comes only once rank 0's call has returned.
    on_cpu = oxccl.Communicator(shared_id(comm), comm.rank, 2, device="cpu", timeout=60)
    if comm.rank == 1:
        on_cpu.barrier()
    comm.all_reduce(data, stream=stream.value)
    if comm.rank == 0:
        on_cpu.barrier()
    comm.synchronize()
    assert (data.values == 3).all()
    assert {*data.streams} == {1, stream.value}
    address = comm.allocate(1 << 26).__cuda_array_interface__["data"][0]
    assert comm._native.route("all_reduce", address, address, 1 << 24, "f32") == "direct"

    with raises(oxccl.InvalidArgumentError, "data is on cuda:0, but the communicator's device is the CPU"):
        on_cpu.all_reduce(data)
    with raises(oxccl.InvalidArgumentError, "data is on cuda:1, but the communicator's device is cuda:0"):
        comm.all_reduce(OnGpu(data.memory, 1))
    comm.release(out)

    # A call that fails lets go of its stream.
    odd, stuck = comm.split(0), comm.split(0)
    if comm.rank == 0:
        with raises(oxccl.RemoteError, "rank 1"):
            odd.all_reduce(data)
        assert driver.cuStreamSynchronize(None) == 0
    odd.abort()

    if comm.rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with raises(KeyboardInterrupt):
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            comm.all_reduce(data)
        with raises(oxccl.AbortedError):
            comm.synchronize()
    on_cpu.barrier()

    # Rank 0's exit does not wait for a call that a live peer never matches.
    # As a traceback would, this keeps the memory, since freeing that waits for the GPU.
    KEPT.append(locals())
    if comm.rank == 0:
        stuck.barrier(stream=stream.value)
        sys.last_value = RuntimeError("as after an uncaught exception")
    else:
        with raises(oxccl.RemoteError, "rank 0, which aborted"):
            stuck.recv(data, 0)


def new_stream(driver):
    stream = ctypes.c_void_p()
    assert driver.cuStreamCreate(ctypes.byref(stream), 1) == 0
    return stream


def threads_share_the_gpu(streams):
    """First on the null stream, where neither may wait for the other."""

    def body(comm):
        data, out, peer = OnGpu(comm.allocate(4096)), OnGpu(comm.allocate(4096)), 1 - comm.rank
        data.values[:] = comm.rank + 1
        comm.exchange([(data, peer)], [(out, peer)])
        comm.all_reduce(data)
        comm.all_reduce(out, stream=streams[comm.rank].value)
        comm.synchronize()
        comm.release(data)
        comm.close()
        return data, out

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(body, oxccl.Communicator.local(2, device="cuda:0", timeout=60)))
    assert all((array.values == 3).all() for arrays in results for array in arrays)


def shared_id(comm):
    id = bytearray(oxccl.unique_id().encode())
    comm.broadcast(id, 0)
    return id.decode()
