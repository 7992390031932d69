"""One rank of a test in `test_processes.py`. It imports little, since many are started."""

import importlib
import sys

import oxccl

name, id, rank, size = sys.argv[1:]
importlib.import_module(f"scenarios.{name}").main(oxccl.Communicator(id, int(rank), int(size), timeout=60))
