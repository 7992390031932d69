"""DDP, FSDP2, tensor and pipeline parallelism and checkpoints, under torchrun."""

import os
import subprocess
import sys
from pathlib import Path


def test_every_way_to_parallelise_gives_gloos_bits(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", Path(__file__).with_name("parity.py"), tmp_path]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OXCCL_TIMEOUT": "120"}
    assert "gives Gloo's bits" in subprocess.check_output(command, env=environment, text=True, timeout=600)
