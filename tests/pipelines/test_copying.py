"""A pipeline is copied where it can be, and otherwise refused by name."""

import copy
import pickle

import pytest
import torch

import wan_sp
from support import models
from support.models import assert_same, request
from wan_sp.sp_backend.errors import UnsupportedError

BRIEF = {"num_frames": 1, "max_sequence_length": 8}


def test_with_workers_a_shallow_copy_runs_and_the_rest_is_refused(load, video):
    pipe = load()
    with pytest.raises(UnsupportedError, match=r"deepcopy cannot copy a pipeline.*from_pretrained"):
        copy.deepcopy(pipe)
    with pytest.raises(UnsupportedError, match="pipeline cannot be pickled"):
        pickle.dumps(pipe)
    for model, name in ((pipe.transformer, "WanTransformer3DModel"), (pipe.vae, "AutoencoderKLWan")):
        for duplicate in (copy.copy, copy.deepcopy, pickle.dumps):
            with pytest.raises(UnsupportedError, match=f"{name} in worker processes cannot be copied"):
                duplicate(model)
    assert_same(copy.copy(pipe)(**request(**BRIEF)).frames, video(**BRIEF))


def outlive_each_other(mesh, folder):
    pipe = wan_sp.WanSPPipeline.from_pipe(models.stock_class("t2v").from_pretrained(folder))
    with pytest.raises(UnsupportedError, match="pipeline cannot be pickled"):
        pickle.dumps(pipe)
    if mesh and mesh.size > 1:
        with pytest.raises(UnsupportedError, match="several ranks cannot be pickled"):
            pickle.dumps(pipe.transformer)
    with copy.deepcopy(pipe) as spoiled, torch.no_grad():
        spoiled.transformer.proj_out.weight.zero_()
        changed = spoiled(**request(**BRIEF)).frames
    with pipe:
        original, twin = pipe(**request(**BRIEF)).frames, copy.deepcopy(pipe)
    with twin:
        its_mesh, copied = twin._executor.ranks(), twin(**request(**BRIEF)).frames
    assert its_mesh.closed
    return changed, original, copied


@pytest.mark.parametrize("degree", [1, 2])
def test_on_a_rank_a_deep_copy_has_its_own_models_and_its_own_end(ranks, folder, video, degree):
    results = (
        ranks(2).run(outlive_each_other, folder()) if degree > 1 else [outlive_each_other(None, folder())]
    )
    for changed, original, copied in results:
        assert not torch.allclose(changed, original)
        assert_same(original, video(**BRIEF))
        assert_same(copied, video(**BRIEF))
