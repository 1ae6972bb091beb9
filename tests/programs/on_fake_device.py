"""Runs the models as ranks on a fake accelerator, whose tensors refuse to mix with the CPU's.

It is a program of its own, since a device cannot be registered and then taken away again.
"""

import dataclasses
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import wan_sp
from support import models
from support.training import example
from wan_sp.models.transformer.layout import TokenLayout
from wan_sp.pipelines.causal.recipes import RECIPES
from wan_sp.pipelines.causal.sampler import BlockSampler
from wan_sp.remote import model_runner
from wan_sp.remote.call_settings import CallSettings
from wan_sp.sp_backend.attention.token_order import frame_permutation
from wan_sp.sp_backend.memory import DeviceMemory
from wan_sp.sp_backend.mesh import build_mesh
from wan_sp.sp_backend.pool.worker import Worker
from wan_sp.training.loss import Objective

_setup_privateuseone_for_python_backend()
DEVICE = torch.device("privateuseone", 0)
WIRE = set()  # Where the tensors are that reach torch.distributed.


def transfer(*args, **kwargs):
    WIRE.update(x.device.type for x in args if isinstance(x, torch.Tensor))
    return mock.Mock()


dist.all_to_all_single = dist.broadcast = transfer
dist.batch_isend_irecv = lambda operations: [transfer(operation.tensor) for operation in operations]


def on_device(model, fake):
    return model._apply(lambda x: fake.from_tensor(x.detach()).to(DEVICE))


def forward(mesh, model, kind):
    """As in a worker, the inputs arrive on the CPU."""
    worker = Worker()
    worker.pool_mesh = worker.mesh = mesh
    worker.memory, worker.state = DeviceMemory(DEVICE), {}
    wan_sp.parallelize_transformer(model, mesh)
    for speeds, fp8_exchange in (((1, 1, 1), False), ((1, 2, 1), True)):
        parallel = model_runner.ParallelConfig(speeds, fp8_exchange, False)
        inputs = models.transformer_inputs(kind, 1, 2, 2, 4)
        model_runner.forward(worker, model, inputs, CallSettings.capture(DEVICE), parallel)


@torch.no_grad()
def learn_and_stream(mesh, model):
    """Examples and texts arrive on the CPU."""
    frame_permutation.cache_clear()
    wan_sp.parallelize_transformer(model, mesh)
    batch = [example(frames, size=(2, 4), blocks=2, changes=[1], channels=48) for frames in (2, 3)]
    for objective in (Objective(gives_first=True), Objective(block_frames=2)):
        assert objective.error(model, batch, DEVICE).device == DEVICE
    noise, recipe = (
        torch.zeros(1, 48, 3, 2, 4, device=DEVICE),
        RECIPES["longlive"].changed(num_inference_steps=1),
    )
    sampler = BlockSampler(
        recipe, None, [model], None, {0: torch.zeros(1, 7, 32)}, lambda: noise, noise[:, :, :1]
    )
    assert [block.device for block in sampler.blocks(4)] == [DEVICE] * 2


def run_rank(rank, staged, split):
    dist.init_process_group("fake", rank=rank, world_size=3, store=FakeStore())
    transformers = {kind: models.transformer(kind, num_layers=1) for kind in ("flf2v", "5b")}
    transformers |= {kind: models.transformer(kind) for kind in ("vace", "animate") if rank == 1}
    vae = models.vae("2.2" if rank else "2.1")
    with FakeTensorMode(allow_non_fake_inputs=True) as fake:
        mesh = build_mesh([range(3)], DEVICE)
        mesh.sp = dataclasses.replace(mesh.sp, staged=staged)
        WIRE.clear()
        for kind, model in transformers.items():
            forward(mesh, on_device(model, fake), kind)
        learn_and_stream(mesh, transformers["5b"])
        on_device(vae, fake)
        wan_sp.parallelize_vae(vae, mesh, split)
        latents = torch.zeros(1, vae.config.z_dim, 3 if split == "cache" else 2, 3, 1, device=DEVICE)
        assert vae.encode(vae.decode(latents).sample).latent_dist.mean.device == DEVICE
        assert {"cpu" if staged else DEVICE.type} == WIRE

        with pytest.MonkeyPatch.context() as patch:  # The check can fail.
            patch.setattr(TokenLayout, "split_sequence", lambda *_: torch.zeros(1, 2, 1, 12))
            with pytest.raises(RuntimeError, match="device"):
                forward(mesh, transformers["flf2v"], "flf2v")
    dist.destroy_process_group()


run_rank(0, staged=False, split="cache")
run_rank(1, staged=False, split="rows")
run_rank(2, staged=True, split="cache")
print("passed")
