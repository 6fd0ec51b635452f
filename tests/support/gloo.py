"""Runs a function on several ranks: real gloo processes that talk over loopback."""

import datetime
import multiprocessing
import os
import sys

import torch
import torch.distributed as dist

# The ranks of every test are forks of one process, which spends the seconds that these imports take. It
# starts in the working folder, where it would find the checkout's whiten, so each rank imports that itself.
multiprocessing.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "pytest"])


def run(function, world, folder, *arguments):
    """Calls `function(*arguments)` on each rank. An error on one stops the rest, and is raised here."""
    task = world, folder / "store", dict(os.environ), function, arguments
    torch.multiprocessing.start_processes(_run_rank, task, world, start_method="forkserver")


def _run_rank(rank, world, store, environment, function, arguments):
    os.environ.clear()  # of the test that happened to start that process
    os.environ.update(environment)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", store.as_uri(), datetime.timedelta(minutes=3), world, rank)
    function(*arguments)
    dist.barrier()
    dist.destroy_process_group()
