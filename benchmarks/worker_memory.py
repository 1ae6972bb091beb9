"""A CPU worker's memory over generations that each have a new size.

Run it again with `LRU_CACHE_CAPACITY=1 ONEDNN_PRIMITIVE_CACHE_CAPACITY=0` to see the share of the kernels
that torch and oneDNN keep for each shape.
"""

import argparse
import gc
import itertools
import random
import sys
import tempfile
from pathlib import Path

import psutil
import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import models
from support.ranks import job
from wan_sp import WanSPPipeline


def holdings(worker: object) -> tuple[float, ...]:
    """Return the resident MiB, the MiB of live tensors, and the thousands of blocks that Python holds."""
    gc.collect()
    tensors = (x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter))
    storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}
    resident = psutil.Process().memory_info().rss
    return resident / 2**20, sum(storages.values()) / 2**20, sys.getallocatedblocks() / 1000


def main(generations: int, every: int, folder: Path) -> None:
    models.build_pipeline("t2v").save_pretrained(folder)
    pipe = WanSPPipeline.from_pretrained(folder, sp_degree=2, devices="cpu", cfg_parallel=False)
    pipe.set_progress_bar_config(disable=True)
    sizes = list(itertools.product(range(16, 129, 16), range(16, 129, 16), (1, 5, 9, 13)))
    random.Random(0).shuffle(sizes)
    print("| Sizes | Resident, MiB | Live tensors, MiB | Python's blocks, thousands |\n|---|---|---|---|")
    for count, (height, width, frames) in enumerate(sizes[:generations], 1):
        brief = {"num_inference_steps": 1, "guidance_scale": 1, "max_sequence_length": 8}
        pipe(**models.request(height=height, width=width, num_frames=frames, **brief))
        if count == 1 or count % every == 0:
            held = max(pipe.vae.handle.pool.submit(*job(holdings), local=True).result())
            print("| {} | {:.0f} | {:.1f} | {:.0f} |".format(count, *held), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--generations", type=int, default=240)
    parser.add_argument("--every", type=int, default=40)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(args.generations, args.every, Path(temporary))
