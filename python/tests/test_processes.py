"""Work in the background, tagged messages, signals, deaths and exits. `scenarios` has what the ranks do."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import oxccl

HERE = Path(__file__).parent
TARGET = HERE.parents[1] / "target"


def launch(scenario, size, are_apart=False, statuses=None, **settings):
    def start(rank):
        hosts = {"NCCL_HOSTID": f"host-{rank}", "NCCL_SOCKET_IFNAME": "=lo"} if are_apart else {}
        command = [sys.executable, "-m", "scenarios", scenario, id, str(rank), str(size)]
        environment = os.environ | hosts | {"OXCCL_DEVICE": "cpu"} | settings
        return subprocess.Popen(command, cwd=HERE, env=environment, stderr=subprocess.PIPE, text=True)

    id = oxccl.unique_id()
    ranks = [start(rank) for rank in range(size)]
    try:
        errors = [rank.communicate(timeout=120)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == (statuses or [0] * size), "\n".join(errors)
    return errors


@pytest.mark.parametrize(("scenario", "size"), [("work", 3), ("tags", 3), ("deadlocks", 2)])
def test_on_one_host_and_on_several(scenario, size):
    # Both jobs mostly sleep.
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda are_apart: launch(scenario, size, are_apart), [False, True]))


@pytest.mark.parametrize("are_apart", [False, True], ids=["one_host", "hosts"])
def test_a_killed_rank_fails_every_kind_of_wait(are_apart):
    launch("death", 3, are_apart, [0, 0, -signal.SIGKILL])


def test_a_signal_ends_every_kind_of_wait():
    launch("signals", 1)


def test_forks_and_exits():
    assert launch("forks_and_exits", 2, OXCCL_DUMP="never") == ["", ""]


def test_a_launcher_is_found():
    code = "import oxccl, sys; print(oxccl.Communicator.from_env(), {'numpy', 'torch'} & {*sys.modules})"
    environment = os.environ | {"RANK": "0", "WORLD_SIZE": "1", "OXCCL_DEVICE": "cpu"}
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True, timeout=60)
    assert output == "<oxccl.Communicator: rank 0 of 1 on cpu> set()\n"


def test_the_simulated_gpu():
    library = TARGET / "debug/deps/liboxccl_sim.so"
    if not library.exists():
        pytest.skip("the simulated GPU is not built: run `cargo build -p oxccl-sim`")
    libraries = dict.fromkeys(["OXCCL_CUDA_LIBRARY", "OXCCL_NVRTC_LIBRARY"], str(library))
    launch("gpu", 2, OXCCL_DEVICE="cuda", OXCCL_CACHE_DIR=str(TARGET / "tmp/kernels"), **libraries)
