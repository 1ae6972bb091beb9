"""From files to examples."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from compatibility.releases import SAMPLES, read_json
from PIL import Image

from support import models
from support.films import write_film
from support.matrix import exhaustive
from support.training import CAPTIONS, opened, pixels, write_clips, write_config, write_mixed_clips
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.group import Group
from wan_sp.training import latent_cache as caching
from wan_sp.training import survey
from wan_sp.training.data.buckets import Size, bucket_sizes, grouped_order, nearest_size
from wan_sp.training.data.encode import ClipEncoder, as_video
from wan_sp.vae.runner import VaeRunner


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


def filled(config, mesh=None, replicas=1):
    _, cache, dataset = opened(config, mesh, replicas)
    cache.fill(torch.float32)
    return cache, dataset


def fill(mesh, config):
    filled(config, mesh)


@torch.no_grad()
def test_what_is_cached_is_what_the_stock_pipeline_feeds_the_model(ranks, folder, stock, tmp_path):
    write_clips(tmp_path / "clips")
    config, pipe = write_config(tmp_path, folder("i2v")), stock("i2v")
    ranks(2).run(fill, config)
    _, cache, _ = opened(config)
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


def rewrite(file, content):
    """Change a file, and leave its size and date as they were."""
    before = file.stat()
    file.write_bytes(content)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size


def test_only_what_has_changed_or_is_damaged_is_encoded_again(folder, tmp_path, monkeypatch):
    clips, config = write_clips(tmp_path / "clips"), write_config(tmp_path, folder())
    cache, _ = filled(config)
    write_film(clips, 255 - pixels("a"), "a.mov")
    os.utime(clips / "b.mov", (0, 0))
    os.truncate(cache._clips[clips / "c.mov"], 300)
    read, real = [], caching.read_clip
    monkeypatch.setattr(
        caching, "read_clip", lambda file, clip_spec: read.append(file.name) or real(file, clip_spec)
    )
    monkeypatch.setattr(caching, "encode_prompts", lambda *_: pytest.fail("no caption has changed"))
    filled(config)
    assert read == ["a.mov", "c.mov"]
    assert len(opened(write_config(tmp_path, folder(), width=64))[1].missing_clips()) == 3


def test_a_copied_project_keeps_its_cache_until_its_model_changes(folder, tmp_path, monkeypatch):
    shutil.copytree(folder(), tmp_path / "old/model")
    write_clips(tmp_path / "old/clips")
    filled(write_config(tmp_path / "old", "model"))
    new = shutil.copytree(tmp_path / "old", tmp_path / "new", copy_function=shutil.copy)
    shutil.rmtree(tmp_path / "old")
    (new / "model/vae/.DS_Store").touch()
    for module, name in ((caching, "encode_prompts"), (caching, "read_clip"), (survey, "inspect_clip")):
        monkeypatch.setattr(module, name, lambda *_, **__: pytest.fail("no content has changed"))
    filled(new / "run.toml")
    with monkeypatch.context() as patch:
        patch.setattr(survey, "content_digest", lambda _: pytest.fail("no file was touched"))
        filled(new / "run.toml")
    (new / "run/cache/index.json").write_text("{")
    monkeypatch.undo()
    assert opened(new / "run.toml")[1].missing_clips() == []

    for weights in new.glob("model/[vt][ae][ex]*/*.safetensors"):  # The VAE and the text encoder.
        rewrite(weights, weights.read_bytes()[:-4] + b"\1\2\3\4")
    _, cache, _ = opened(new / "run.toml")
    assert len(cache.missing_clips()) == 3
    with pytest.raises(FileNotFoundError):
        cache.text("a heron")


@pytest.mark.parametrize(
    ("size", "multiple", "aspect", "expected"),
    [
        ((480, 832), 16, 16 / 9, (480, 832)),
        ((480, 832), 16, 9 / 16, (832, 480)),
        ((480, 832), 16, 1, (624, 624)),
        ((704, 1280), 32, 3 / 4, (1120, 800)),
        ((720, 1280), 16, 100, (480, 1920)),
    ],
)
def test_a_bucket_has_the_clips_aspect_and_at_most_the_runs_area(size, multiple, aspect, expected):
    sizes = bucket_sizes(Size(*size), multiple, 16384)
    assert nearest_size(sizes, aspect) == expected
    assert all(x * y <= size[0] * size[1] and x % multiple == y % multiple == 0 for x, y in sizes)


@pytest.mark.parametrize("per_step", [1, 4, 7, 100])
def test_an_epoch_has_each_clip_once_and_few_of_its_steps_mix_buckets(per_step):
    buckets, row = [*"a" * 31, *"b" * 29, "c"], []
    for epoch in range(6):
        order = grouped_order(buckets, per_step, -len(row) % per_step, torch.Generator().manual_seed(epoch))
        assert sorted(order) == list(range(len(buckets)))
        row += order
    steps = [{buckets[x] for x in row[start : start + per_step]} for start in range(0, len(row), per_step)]
    assert sum(len(step) > 1 for step in steps) <= 6 * 3
    assert row[:61] != row[61:122]


def test_a_portrait_clip_is_encoded_whole_and_what_is_lost_is_counted(folder, stock, tmp_path):
    clips = write_mixed_clips(tmp_path / "clips")
    assert opened(write_config(tmp_path, folder()))[0].summary == [
        "6 clips at 80x48, up to 9 frames at 16 a second, on 1 x 1 ranks",
        "3 cropped, 2 cut, 0 skipped",
        "  Cropping takes up to 64% of the picture; buckets = true keeps each clip's aspect",
    ]
    config = write_config(tmp_path, folder(), buckets=True)
    assert opened(config)[0].summary == [
        "6 clips in 4 buckets, up to 9 frames at 16 a second, on 1 x 1 ranks",
        "  48x48: 1 clip of 1 frame",
        "  80x48: 3 clips of 5 to 9 frames",
        "  48x80: 2 clips of 9 frames",
        "0 cropped, 2 cut, 0 skipped",
    ]
    latents = filled(config)[0].clip(clips / "d.mov")["latents"]
    models.assert_same(latents, stock_latents(stock().vae, pixels("a", 80, 48)))


def test_a_picture_that_would_be_given_whole_is_skipped_except_in_a_run_that_began_with_it(folder, tmp_path):
    write_mixed_clips(tmp_path / "clips")
    config = write_config(tmp_path, folder("5b"), task="i2v", height=32, width=96)
    plan, *_ = opened(config)
    assert [x.file.stem for x in plan.clips] == [*"abcde"]
    assert plan.summary[1] == "5 cropped, 2 cut, 1 skipped"

    shutil.unpack_archive(SAMPLES / "e1fdc50" / "training.zip", tmp_path / "old")
    state = shutil.move(tmp_path / "old/run/checkpoints", tmp_path / "run") + "/step-000002/state.json"
    rank = read_json(Path(state))["settings"]["lora_rank"]
    plan, *_ = opened(
        write_config(tmp_path, folder("5b"), task="i2v", height=32, width=96, lora_rank=rank, steps=3)
    )
    assert (len(plan.clips), plan.settings["skips_single_frames"]) == (6, False)


def test_replicas_share_out_one_row_of_examples_in_which_each_epoch_has_every_clip(folder, tmp_path):
    write_clips(tmp_path / "clips")
    _, dataset = filled(write_config(tmp_path, folder(), batch_size=2, accumulation=3))
    row = [dataset.example_at(position) for position in range(18)]
    epochs = [tuple(x.latents.sum().item() for x in row[first : first + 3]) for first in range(0, 18, 3)]
    assert len({frozenset(epoch) for epoch in epochs}) == 1 < len(set(epochs))
    assert len(set(epochs[0])) == 3
    assert len({x.noise.sum().item() for x in row}) == len({x.levels[0] for x in row}) == 18

    dealt = [dataset.batches_of_step(4, Group(CPU, (0, 1), rank)) for rank in range(2)]
    levels = [x.levels for turn in zip(*dealt, strict=True) for batch in turn for x in batch]
    assert levels == [x.levels for x in row[4:16]]


@pytest.mark.parametrize(("expert", "low", "high"), [("high", 0.875, 1), exhaustive("low", 0, 0.875)])
def test_each_expert_learns_its_own_noise_levels(folder, tmp_path, expert, low, high):
    write_clips(tmp_path / "clips")
    _, dataset = filled(write_config(tmp_path, folder("a14b"), expert=expert))
    levels = torch.tensor([dataset.example_at(position).levels[0] for position in range(200)])
    assert low <= levels.min() < low + (high - low) / 5
    assert high - (high - low) / 5 < levels.max() <= high


def test_a_block_takes_the_caption_that_holds_at_its_first_frame(folder, tmp_path):
    write_clips(tmp_path / "clips")
    (tmp_path / "a.csv").write_text("video,caption,from_frame\nclips/a.mov,one,0\nclips/a.mov,two,2\n")
    settings = {"data": "a.csv", "causal": True, "block_frames": 1, "caption_dropout": 0}
    cache, dataset = filled(write_config(tmp_path, folder(), **settings))
    x = dataset.example_at(0)
    torch.testing.assert_close(x.texts, {0: cache.text("one"), 2: cache.text("two")})
    assert len(set(x.levels)) == 3


def on_hosts_with_a_model_each(mesh, configs):
    return filled(configs[mesh.sp.rank], mesh)[1].example_at(0).latents


def test_hosts_whose_copies_of_the_model_differ_in_date_share_one_cache(ranks, folder, tmp_path):
    write_clips(tmp_path / "clips")
    copies = {"a": folder(), "b": shutil.copytree(folder(), tmp_path / "copy", copy_function=shutil.copy)}
    configs = [write_config(tmp_path, model, name, output="run") for name, model in copies.items()]
    assert torch.equal(*ranks(2).run(on_hosts_with_a_model_each, configs))
