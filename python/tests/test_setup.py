"""Finding the backend, and making groups."""

import os
import signal
import subprocess
import sys
import threading
from datetime import timedelta

import pytest
import torch.distributed as dist

import oxccl
from oxccl._torch.rendezvous import join
from ranks import on_every_rank

INIT = "import torch.distributed as d; d.init_process_group('oxccl', store=d.HashStore(), rank=0, world_size=1)"


def python(code, **environment):
    subprocess.run([sys.executable, "-c", code], env=os.environ | environment, check=True, timeout=60)


@pytest.mark.parametrize(
    ("first", "autoload"),
    [
        ("pass", "1"),
        ("import oxccl", "1"),
        ("import torch, oxccl", "0"),
        ("import oxccl; oxccl.register_backend()", "0"),
    ],
)
def test_the_backend_is_found(first, autoload):
    python(f"{first}; {INIT}; d.barrier()", TORCH_DEVICE_BACKEND_AUTOLOAD=autoload)


def test_the_package_does_not_need_torch():
    python("import sys; sys.modules['torch'] = None; import oxccl, oxccl._native")


def test_a_rank_that_never_comes_is_named():
    with pytest.raises(oxccl.TimedOutError, match="for rank 0 in set-up"):
        dist.init_process_group("oxccl", store=dist.HashStore(), rank=1, world_size=2, timeout=timedelta(seconds=0.3))


def test_a_failed_set_up_leaves_no_id_for_the_next():
    store = dist.HashStore()
    with pytest.raises(oxccl.TimedOutError):
        join(store, 1, 2, timedelta(seconds=0.1))
    assert store.compare_set("oxccl/id", "", "next") == b"next"


def test_ctrl_c_ends_set_up():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        dist.init_process_group("oxccl", store=dist.HashStore(), rank=0, world_size=2, timeout=timedelta(seconds=30))


@on_every_rank
def test_a_store_serves_one_group_after_another(world):
    store = dist.PrefixStore("again", dist.distributed_c10d._get_default_store())
    for _ in range(5):
        dist.destroy_process_group()
        dist.init_process_group("oxccl", store=store, rank=world.rank, world_size=world.size)
        dist.barrier()
