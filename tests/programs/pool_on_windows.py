"""A user's script with a pool, into whose path a plugin gets. It saves its videos and what it was told."""

import os
import signal
import sys
from pathlib import Path

import torch

import wan_sp
from support.models import request
from testbed import faults
from wan_sp.sp_backend.pool import worker
from wan_sp.sp_backend.pool.pool import Pool
from wan_sp.sp_backend.pool.shared_tensor import SharedTensor

model, plugin = sys.argv[1:]
pipeline_cls = wan_sp.WanSPPipeline
sys.path.insert(0, plugin)
os.environ["PYTHONPATH"] = os.pathsep.join([plugin, os.environ["PYTHONPATH"]])
os.environ["WAN_SP_TRANSPORT"] = "shm"  # As GPUs have it there.

pool = Pool.shared([torch.device("cpu")] * 2)
pipe = pipeline_cls.from_pretrained(model, sp_degree=2, devices="cpu", cfg_parallel=False)
results = {"frames": pipe(**request()).frames, "pids": pool.pids}
assert pool.submit(worker.measure_links, 64).result()[0][0] == "shm"
results["own pids"] = pool.submit(faults.own_pid).result()
shared = SharedTensor([2], torch.int64)
pool.submit(faults.write_own_pid, shared).result()
results["shared pids"] = shared.tensor.tolist()
for name, act in {
    "saving": lambda: pipe.save_pretrained(model),
    "crash": lambda: pool.submit(faults.signal_rank, 1, signal.SIGSEGV).result(),
}.items():
    try:
        act()
    except wan_sp.WanSPError as error:
        results[name] = str(error)
pipe.close()
torch.save(results, Path("results.pt"))
