"""Host memory under each placement: 1 GB transformers on four CPU ranks, in bf16.

The figure is the peak growth of the summed PSS of the caller and its workers, through loading and two
forwards, over workers that have already run a tiny model. A CPU rank's "GPU" is host memory too.
What a rank keeps is the sum of its tensors afterwards. It needs Linux.
"""

import tempfile
import threading
import warnings
from pathlib import Path

import psutil
import torch
from diffusers import WanPipeline
from safetensors.torch import save_file
from tracing import own_bytes

import wan_sp
from wan_sp.models.loading.checkpoint import skeleton
from wan_sp.pipelines.generate import quiet_loading
from wan_sp.tools import tiny_models

RANKS = 4
SHAPE = {"attention_head_dim": 128, "num_layers": 40}  # The widths keep the 14B model's proportions too.
MODELS = {
    torch.bfloat16: {"num_attention_heads": 8, "ffn_dim": 2752},
    torch.float8_e4m3fn: {"num_attention_heads": 11, "ffn_dim": 3808},
}
MB = 1e6


def write_model(file: Path, config: dict[str, int], dtype: torch.dtype) -> None:
    tiny = tiny_models.transformer()
    tensors = {}
    for name, x in skeleton(type(tiny), {**tiny.config, **SHAPE, **config}).state_dict().items():
        tensors[name] = (torch.randn(x.shape) / 40).to(dtype if x.ndim == 2 else torch.bfloat16)
    save_file(tensors, file)


def forward(pipe: WanPipeline) -> None:
    inputs = torch.randn(1, 16, 2, 8, 8), torch.tensor([500]), torch.randn(1, 8, tiny_models.TEXT_WIDTH)
    assert pipe.transformer(*(x.bfloat16() for x in inputs)).sample.isfinite().all()


def memory(workers: list[psutil.Process]) -> int:
    return sum(process.memory_full_info().pss for process in (psutil.Process(), *workers))


def measure(folder: Path, file: Path, placement: str) -> tuple[int, int]:
    options = {"sp_degree": RANKS, "devices": "cpu", "torch_dtype": torch.bfloat16}
    with wan_sp.WanSPPipeline.from_pretrained(folder, **options) as tiny:
        forward(tiny)
        pool = tiny.transformer.handle.pool
        workers, before = [psutil.Process(pid) for pid in pool.pids], pool.submit(own_bytes).result()
        samples, done = [memory(workers)], threading.Event()

        def watch() -> None:
            while not done.wait(0.02):
                samples.append(memory(workers))

        (watcher := threading.Thread(target=watch, daemon=True)).start()
        pipe = wan_sp.WanSPPipeline.from_pretrained(
            folder, transformer=file, weight_placement=placement, **options
        )
        with pipe:
            forward(pipe)
            forward(pipe)
            done.set()
            watcher.join()
            after = pool.submit(own_bytes).result()
    return max(samples) - samples[0], max(b - a for a, b in zip(before, after, strict=True))


if __name__ == "__main__":
    warnings.simplefilter("ignore", FutureWarning)
    with tempfile.TemporaryDirectory() as scratch, quiet_loading():
        folder, file = Path(scratch, "tiny"), Path(scratch, "large.safetensors")
        parts = {
            "transformer": tiny_models.transformer(),
            "vae": tiny_models.vae(),
            **tiny_models.text_components(),
        }
        WanPipeline(**parts).save_pretrained(folder)
        print("| File | Placement | Peak growth, x the file | A rank keeps, in blocks over its share |")
        print("|---|---|---|---|")
        for dtype, config in MODELS.items():
            write_model(file, config, dtype)
            size = file.stat().st_size
            block = size / SHAPE["num_layers"]
            for placement, share in (("replicate", size), ("shard", size / RANKS), ("offload", 0)):
                peak, kept = measure(folder, file, placement)
                cells = (
                    f"{dtype}, {size / MB:.0f} MB",
                    placement,
                    f"{peak / size:.2f}",
                    f"{(kept - share) / block:.1f}",
                )
                print(f"| {' | '.join(cells)} |", flush=True)
