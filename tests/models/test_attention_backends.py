"""The kernels that a script may name, and the one that it gets if it names none. The oracle is stock."""

import pickle
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.attention_dispatch import AttentionBackendName

import wan_sp
from support import models
from support.models import assert_same
from wan_sp.models import attention_backends
from wan_sp.ops import kitchen
from wan_sp.sp_backend.mesh import Mesh

SOLO = Mesh.solo(torch.device("cpu"))


def forward(mesh=None, backend=None):
    model = models.transformer()
    if mesh:
        wan_sp.parallelize_transformer(model, mesh)
    if backend:
        model.set_attention_backend(backend)
    return model(**models.transformer_inputs("t2v", 1, 3, 6, 10)).sample


def kitchen_with_int8(is_available=True):
    """Its kernel needs a GPU. torch's has the same signature."""
    kernel = mock.Mock(side_effect=F.scaled_dot_product_attention)
    return SimpleNamespace(int8_attention=kernel, int8_attention_is_available=lambda: is_available)


@torch.no_grad()
def with_each_backend(mesh):
    """Return the outputs, and whether the trial and the int8 kernel were asked for each."""
    results = {}
    for backend in (None, "native", "cudnn", "int8"):
        with (
            mock.patch.object(kitchen, "_library", kitchen_with_int8()) as library,
            mock.patch.object(attention_backends, "_fastest", wraps=attention_backends._fastest) as fastest,
        ):
            results[backend] = forward(mesh, backend), (fastest.called, library.int8_attention.called)
    return results


@torch.no_grad()
def test_only_a_script_that_names_no_kernel_gets_the_fastest(ranks):
    expected = {None: (True, False), "native": (False, False), "cudnn": (False, False), "int8": (False, True)}
    for results in (with_each_backend(SOLO), *ranks(3).run(with_each_backend)):
        assert {backend: asked for backend, (_, asked) in results.items()} == expected
        for output, _ in results.values():
            assert_same(output, forward())


def test_training_never_uses_a_kernel_without_a_sound_backward(monkeypatch):
    monkeypatch.setattr(kitchen, "_library", library := kitchen_with_int8())
    assert_same(forward(SOLO, "int8").detach(), forward().detach())
    assert not library.int8_attention.called


@pytest.mark.parametrize(
    ("library", "said"), [(SimpleNamespace(), "0.2.31 or later"), (kitchen_with_int8(False), "RTX 20 series")]
)
@torch.no_grad()
def test_int8_without_its_kernel_says_what_is_needed(monkeypatch, library, said):
    monkeypatch.setattr(kitchen, "_library", library)
    with pytest.raises(wan_sp.WanSPError, match=said):
        forward(SOLO, "int8")


def test_an_added_name_can_be_sent_to_workers():
    assert pickle.loads(pickle.dumps(AttentionBackendName("cudnn"))) is AttentionBackendName("cudnn")
