"""From files to examples."""

import os
import shutil

import pytest
import torch
from PIL import Image

from support import models
from support.matrix import exhaustive
from support.training import CAPTIONS, pixels, write_clips, write_config
from wan_sp.models.vae.runner import VaeRunner
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.mesh import Mesh
from wan_sp.training import latent_cache as caching
from wan_sp.training.config import read_config
from wan_sp.training.data.encode import ClipEncoder, as_video
from wan_sp.training.dataset import batches_of_step, example_at
from wan_sp.training.latent_cache import LatentCache
from wan_sp.training.run_spec import RunSpec


def stock_latents(vae, frames):
    video = torch.from_numpy(frames).movedim(-1, 0)[None] / 127.5 - 1
    mean, deviation = (torch.tensor(vae.config[x]).view(-1, 1, 1, 1) for x in ("latents_mean", "latents_std"))
    with torch.no_grad():
        return (vae.encode(video).latent_dist.mode()[0] - mean) / deviation


def long_clip():
    return torch.randint(256, (169, 16, 16, 3), generator=torch.Generator().manual_seed(0)).byte().numpy()


def encode_twice(mesh, split):
    encoder, handed, run = ClipEncoder(models.vae(), mesh.sp, split), [], VaeRunner.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(VaeRunner, "run", lambda self, task: handed.append(task.x.numel()) or run(self, task))
        if not mesh.sp.is_leader:
            return encoder.serve(), sum(handed)
        frames = [Image.fromarray(frame) for frame in long_clip()]
        latents = [encoder.encode(as_video(frames[:length])) for length in (169, 5)]
        encoder.stop_peers()
    return latents, sum(handed)


@pytest.mark.filterwarnings("ignore:vae_split='halo' gains nothing")
@pytest.mark.parametrize(("degree", "split"), [(2, "halo"), (3, "cache"), exhaustive(3, "rows")])
def test_the_leader_scatters_a_clip_and_gets_the_stock_latents(ranks, degree, split):
    (latents, _), *peers = ranks(degree).run(encode_twice, split)
    expected = stock_latents(models.vae(), long_clip())
    models.assert_same(latents[0], expected)
    models.assert_same(latents[1], expected[:, :2])
    assert 0 < max(handed for _, handed in peers) < 0.9 * long_clip().size


def filled(mesh, config):
    spec = RunSpec.of(read_config(config))
    cache = LatentCache(spec, mesh)
    cache.fill(torch.float32)
    return spec, cache


def fill(mesh, config):
    filled(mesh, config)


@torch.no_grad()
def test_what_is_cached_is_what_the_stock_pipeline_feeds_the_model(ranks, folder, stock, tmp_path):
    write_clips(tmp_path / "clips")
    config, pipe = write_config(tmp_path, folder("i2v")), stock("i2v")
    ranks(2).run(fill, config)
    cache = LatentCache(RunSpec.of(read_config(config)), Mesh.solo(CPU))
    for name, frames in (("b", 5), ("c", 9)):
        first, entry = Image.fromarray(pixels(name)[0]), cache.clip(tmp_path / f"clips/{name}.mov")
        image = pipe.video_processor.preprocess(first)
        models.assert_same(entry["latents"], stock_latents(pipe.vae, pixels(name)[:frames]))
        models.assert_same(
            entry["condition"], pipe.prepare_latents(image, 1, 16, 48, 80, frames, device=CPU)[1][0]
        )
        models.assert_same(entry["image"], pipe.encode_image(first)[0])
        models.assert_same(
            cache.text(CAPTIONS[name]), pipe.encode_prompt(CAPTIONS[name], max_sequence_length=512)[0][0]
        )


def test_only_what_has_changed_or_is_damaged_is_encoded_again(folder, tmp_path, monkeypatch):
    clips, config = write_clips(tmp_path / "clips"), write_config(tmp_path, folder())
    _, cache = filled(Mesh.solo(CPU), config)
    os.utime(clips / "a.mov", (0, 0))
    os.truncate(cache._clips[clips / "c.mov"], 300)
    read, real = [], caching.read_clip
    monkeypatch.setattr(
        caching, "read_clip", lambda file, clip_spec: read.append(file.name) or real(file, clip_spec)
    )
    monkeypatch.setattr(caching, "encode_prompts", lambda *_: pytest.fail("no caption has changed"))
    filled(Mesh.solo(CPU), config)
    assert read == ["a.mov", "c.mov"]
    assert (
        len(
            LatentCache(
                RunSpec.of(read_config(write_config(tmp_path, folder(), width=64))), Mesh.solo(CPU)
            ).missing_clips()
        )
        == 3
    )


def test_replicas_share_out_one_row_of_examples_in_which_each_epoch_has_every_clip(folder, tmp_path):
    write_clips(tmp_path / "clips")
    spec, cache = filled(Mesh.solo(CPU), write_config(tmp_path, folder(), batch_size=2, accumulation=3))
    row = [example_at(spec, cache, position) for position in range(18)]
    epochs = [tuple(x.latents.sum().item() for x in row[first : first + 3]) for first in range(0, 18, 3)]
    assert len({frozenset(epoch) for epoch in epochs}) == 1 < len(set(epochs))
    assert len(set(epochs[0])) == 3
    assert len({x.noise.sum().item() for x in row}) == len({x.levels[0] for x in row}) == 18

    dealt = [batches_of_step(spec, cache, 4, Group(CPU, (0, 1), rank)) for rank in range(2)]
    levels = [x.levels for turn in zip(*dealt, strict=True) for batch in turn for x in batch]
    assert levels == [x.levels for x in row[4:16]]


@pytest.mark.parametrize(("expert", "low", "high"), [("high", 0.875, 1), exhaustive("low", 0, 0.875)])
def test_each_expert_learns_its_own_noise_levels(folder, tmp_path, expert, low, high):
    write_clips(tmp_path / "clips")
    spec, cache = filled(Mesh.solo(CPU), write_config(tmp_path, folder("a14b"), expert=expert))
    levels = torch.tensor([example_at(spec, cache, position).levels[0] for position in range(200)])
    assert low <= levels.min() < low + (high - low) / 5
    assert high - (high - low) / 5 < levels.max() <= high


def test_a_block_takes_the_caption_that_holds_at_its_first_frame(folder, tmp_path):
    write_clips(tmp_path / "clips")
    (tmp_path / "a.csv").write_text("video,caption,from_frame\nclips/a.mov,one,0\nclips/a.mov,two,2\n")
    settings = {"data": "a.csv", "causal": True, "block_frames": 1, "caption_dropout": 0}
    spec, cache = filled(Mesh.solo(CPU), write_config(tmp_path, folder(), **settings))
    x = example_at(spec, cache, 0)
    torch.testing.assert_close(x.texts, {0: cache.text("one"), 2: cache.text("two")})
    assert len(set(x.levels)) == 3


def on_hosts_with_a_model_each(mesh, configs):
    spec, cache = filled(mesh, configs[mesh.sp.rank])
    return example_at(spec, cache, 0).latents


def test_hosts_whose_copies_of_the_model_differ_in_date_share_one_cache(ranks, folder, tmp_path):
    write_clips(tmp_path / "clips")
    copies = {"a": folder(), "b": shutil.copytree(folder(), tmp_path / "copy", copy_function=shutil.copy)}
    configs = [write_config(tmp_path, model, name, output="run") for name, model in copies.items()]
    assert torch.equal(*ranks(2).run(on_hosts_with_a_model_each, configs))
