"""Ranks of unequal speed: their shares follow it, and the result is the stock one."""

import pytest
import torch

import wan_sp
from support import models
from support.flops import count_flops
from support.matrix import exhaustive
from support.models import assert_same, randn, request
from support.ranks import job
from wan_sp.sp_backend.mesh import Mesh

SPEEDS = [(1, 0.5), (0.3, 1, 0.7), (1, 0.001, 1, 0.4)]


def paced(speeds):
    return wan_sp.init_mesh(devices="cpu", device_speeds=speeds) if speeds else Mesh.solo(torch.device("cpu"))


@torch.no_grad()
def forward(mesh, speeds, kind, size):
    model, outputs = models.transformer(kind), []
    with paced(speeds) as mesh:
        if speeds:
            wan_sp.parallelize_transformer(model, mesh)
        flops = count_flops(lambda: outputs.append(model(**models.transformer_inputs(kind, *size)).sample))
    return outputs[0], flops


@pytest.mark.parametrize(
    ("speeds", "kind"), list(zip(SPEEDS * 2, ("t2v", "5b", "animate", "i2v", "vace"), strict=False)), ids=str
)
def test_tokens_and_heads_follow_the_speeds(ranks, speeds, kind):
    size = (1, 5, 34, 46)
    expected, whole = forward(None, None, kind, size)
    for (output, flops), speed in zip(
        ranks(len(speeds)).run(forward, speeds, kind, size), speeds, strict=True
    ):
        assert_same(output, expected)
        assert flops / whole == pytest.approx(speed / sum(speeds), abs=0.02)


@torch.no_grad()
def code(mesh, speeds, rows):
    vae, outputs = models.vae(), []
    with paced(speeds) as mesh:
        if speeds:
            wan_sp.parallelize_vae(vae, mesh, "rows")
        flops = count_flops(lambda: outputs.append(vae.decode(randn(1, 16, 2, rows, 1)).sample))
        return outputs[0], vae.encode(outputs[0]).latent_dist.mean, flops


@pytest.mark.parametrize(("speeds", "rows"), [*((x, 30) for x in SPEEDS), (SPEEDS[2], 3)], ids=str)
def test_rows_follow_the_speeds(ranks, speeds, rows):
    *expected, _ = code(None, None, rows)
    results = ranks(len(speeds)).run(code, speeds, rows)
    for (*outputs, flops), speed in zip(results, speeds, strict=True):
        torch.testing.assert_close(outputs, expected, rtol=0, atol=models.TOLERANCE)
        if rows > len(speeds):
            assert flops / sum(x[2] for x in results) == pytest.approx(speed / sum(speeds), abs=0.04)


@pytest.mark.parametrize(
    ("speeds", "first_takes"), [("2,1", 2 / 3), exhaustive([1, 3, 3, 1], 0.125)], ids=str
)
def test_a_pool_follows_them_too(load, video, speeds, first_takes):
    degree = len(speeds.split(",") if isinstance(speeds, str) else speeds)
    pipe = load("a14b-i2v", degree, device_speeds=speeds)
    pool = pipe.transformer.handle.pool
    pool.submit(*job(note_tokens), local=True).result()
    assert_same(pipe(**request("a14b-i2v")).frames, video("a14b-i2v"))
    tokens = pool.submit(*job(note_tokens), local=True).result()
    assert tokens[0] / sum(tokens) == pytest.approx(first_takes, abs=0.05)


def note_tokens(worker):
    """How many have passed the transformers' last layers since the call before."""
    seen, worker.tokens = vars(worker).get("tokens", []), []
    for model in worker.objects.values():
        if hasattr(model, "proj_out"):
            model.proj_out.register_forward_pre_hook(lambda _, args: worker.tokens.append(args[0].shape[1]))
    return sum(seen)


def test_there_must_be_a_speed_for_each_rank(load):
    with pytest.raises(wan_sp.WanSPError, match="2 ranks but device_speeds has 3"):
        load(device_speeds="1,1,1")
