"""Ranks as processes, which run the functions that a test sends them."""

import functools
import multiprocessing
import os
import signal
import sys
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

PATIENCE = timedelta(seconds=60)

# Forking from a server that has imported PyTorch saves seconds a rank.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "pytest"])


class Ranks:
    def __init__(self, size, folder, are_apart=False):
        """If they `are_apart`, each pretends to be on a host of its own."""
        self.size, self.folder, self.are_apart = size, folder, are_apart
        self.processes, self.pipes, self.starts = [], [], 0

    def run(self, function, *args, **kwargs):
        """Calls a module's function on every rank. After a failure, the next call gets new ranks."""
        if not self.processes:
            self._start()
        try:
            for pipe in self.pipes:
                pipe.send((function.__module__, function.__name__, args, kwargs))
            failures = [(rank, self._answer(rank)) for rank in range(self.size)]
            report = "\n".join(f"rank {rank}: {failure}" for rank, failure in failures if failure)
            assert not report, report
        except BaseException:
            self.stop()
            raise

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.pipes = [], []

    def _start(self):
        self.starts += 1
        for rank in range(self.size):
            ours, theirs = _context.Pipe()
            store = self.folder / f"store-{self.starts}"
            process = _context.Process(
                target=_serve, args=(rank, self.size, self.are_apart, store, theirs), daemon=True
            )
            process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)

    def _answer(self, rank):
        if not self.pipes[rank].poll(PATIENCE.total_seconds()):
            return "no answer"
        try:
            return self.pipes[rank].recv()
        except EOFError:
            self.processes[rank].join()
            return f"ended with status {self.processes[rank].exitcode}"


class Rank:
    """What a test body gets in place of the fixture."""

    def __init__(self, rank, size):
        self.rank, self.size = rank, size


def on_every_rank(body):
    """Makes a test of `body(world, ...)`, which runs in each process of the `world` fixture."""

    @functools.wraps(body)
    def test(world, **parameters):
        world.run(body, **parameters)

    return test


def _serve(rank, size, is_apart, store, pipe):
    if is_apart:
        os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_SOCKET_IFNAME="=lo")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # A job that a shell has put in the background starts with it ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    dist.init_process_group("oxccl", init_method=store.as_uri(), rank=rank, world_size=size, timeout=PATIENCE)
    while True:
        module, name, args, kwargs = pipe.recv()
        try:
            __import__(module)
            function = getattr(sys.modules[module], name)
            getattr(function, "__wrapped__", function)(Rank(rank, size), *args, **kwargs)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())
            # The others need not wait for this rank until their patience ends.
            if dist.is_initialized():
                dist.group.WORLD.abort()
