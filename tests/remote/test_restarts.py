"""Fresh workers make the same video as those that they replace, or an error says why they cannot."""

import gc
import os
import shutil
import signal
import weakref

import pytest
import torch
from diffusers import FirstBlockCacheConfig
from safetensors.torch import save_file

from support import models
from support.models import assert_same, request
from testbed import files
from testbed.waiting import eventually
from wan_sp import WanSPError
from wan_sp.sp_backend.pool.future import polling

INPUTS = models.transformer_inputs("t2v", 1, 3, 6, 10)
ALONE = dict.fromkeys(("vae", "text_encoder", "tokenizer"))


@torch.no_grad()
def forward(model):
    return model(**INPUTS).sample + 0


def test_fresh_workers_get_the_present_state_and_a_lost_model_spares_the_others(
    ranks, load, stock, folder, tmp_path, monkeypatch
):
    pool, base = ranks(2).pool, models.transformer()
    loras, added = zip(*(files.distillation_lora(base, seed) for seed in range(3)), strict=True)
    paths = [tmp_path / f"{name}.safetensors" for name in ("unloaded", "fused", "loaded")]
    for lora, path in zip(loras, paths, strict=True):
        save_file(lora, path)
    own_file = files.write_transformer(tmp_path / "wan.safetensors", base, "fp32")
    own_folder = shutil.copytree(folder() / "transformer", tmp_path / "transformer")
    monkeypatch.chdir(tmp_path)
    lost = [load(transformer=path.name, **ALONE) for path in (own_file, own_folder)]
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    lost[0].save_pretrained("saved")
    assert_same(forward(type(base).from_pretrained(tmp_path / "elsewhere/saved/transformer")), forward(base))
    monkeypatch.undo()  # Workers that others share are about to be started.

    pipe = load(vae=models.vae(base_dim=6))
    pipe.load_lora_weights(paths[0])
    pipe.unload_lora_weights()
    pipe.load_lora_weights(paths[1])
    pipe.fuse_lora(lora_scale=0.5)
    pipe.unload_lora_weights()
    pipe.load_lora_weights(paths[2], "style")
    pipe.set_adapters("style", 0.7)
    pipe.to(torch.float64)
    right = stock(
        vae=models.vae(base_dim=6), transformer=files.changed(base, (0.5, added[1]), (0.7, added[2]))
    )

    paths[0].unlink()
    paths[1].unlink()
    save_file(loras[0], paths[2])
    own_file.rename(tmp_path / "aside")
    models.transformer(seed=1).save_pretrained(own_folder)
    os.kill(pool.pids[1], signal.SIGTERM)
    assert eventually(lambda: not pool.pids)

    with pytest.raises(WanSPError, match=r"wan\.safetensors' has been changed or removed"):
        forward(lost[0].transformer)
    pids = pool.pids
    with pytest.raises(WanSPError, match="has been changed or removed"):
        forward(lost[1].transformer)
    assert_same(pipe(**request()).frames, right.to(torch.float64)(**request()).frames)
    (tmp_path / "aside").rename(own_file)
    assert_same(forward(lost[0].transformer), forward(base))
    assert pool.pids == pids


def test_changes_that_were_undone_are_not_kept(ranks, load):
    pipe, tensors = load(**ALONE), []
    model = pipe.transformer
    log = ranks(2).pool._objects[model.handle.key].log
    before = len(log)
    for seed in range(3):
        pipe.load_lora_weights(files.distillation_lora(models.transformer(), seed)[0], "swapped")
        (deltas,) = model.loras.ledger.tensors().values()
        tensors += [weakref.ref(each[0].up) for each in deltas.values()]
        del deltas
        pipe.set_adapters("swapped", 0.5)
        pipe.delete_adapters("swapped")
        model.enable_cache(FirstBlockCacheConfig())
        model.disable_cache()
        model.set_attention_backend("native")
        model.reset_attention_backend()
    gc.collect()
    assert len(log) == before
    assert tensors
    assert not any(each() is not None for each in tensors)


def until_interrupted(waits, change):
    """Press Ctrl-C after this many waits for the workers, and return whether the change was made first."""
    count = iter(range(waits))

    def interrupt():
        if next(count, None) is None:
            raise KeyboardInterrupt

    try:
        with polling(interrupt):
            change()
    except KeyboardInterrupt:
        return False
    return True


@pytest.mark.parametrize("waits", range(1, 6))
def test_an_interrupted_lora_change_is_made_whole_or_not_at_all(load, waits):
    pipe, base = load(**ALONE), models.transformer()
    (first, added), (second, other) = (files.distillation_lora(base, seed) for seed in range(2))
    pipe.load_lora_weights(first, "a")
    is_made = until_interrupted(waits, lambda: pipe.load_lora_weights(second, "a", hotswap=True))
    assert_same(forward(pipe.transformer), forward(files.changed(base, (1, other if is_made else added))))


def test_an_interrupted_fusing_is_not_saved(load, tmp_path):
    pipe, base = load(**ALONE), models.transformer()
    pipe.load_lora_weights(files.distillation_lora(base)[0])
    assert not until_interrupted(0, pipe.fuse_lora)
    pipe.transformer.save_pretrained(tmp_path)
    assert not pipe.fused_loras
    assert_same(forward(type(base).from_pretrained(tmp_path)), forward(base))
