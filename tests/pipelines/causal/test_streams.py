"""Streams, against stock diffusers computing everything again for each step, under a dense mask."""

import pytest
import torch
from diffusers import FirstBlockCacheConfig

from support import models
from support.matrix import exhaustive, matrix
from support.training import dense_forward
from wan_sp import WanSPCausalPipeline, WanSPError
from wan_sp.sp_backend.attention.kv_cache import KeyValueCache
from wan_sp.sp_backend.errors import InputError, WorkerError

PROMPTS = {0: "a heron stands", 2: "it takes off"}
REQUEST = {"height": 48, "width": 80, "num_frames": 25, "max_sequence_length": 16, "output_type": "latent"}
REQUEST |= {"recipe": "plain", "block_frames": 2, "num_inference_steps": 2}


def request(**changes):
    return {"prompt": PROMPTS, **REQUEST, "generator": torch.Generator().manual_seed(7), **changes}


@pytest.fixture
def causal(folder, ranks):
    opened = []

    def load(kind="t2v", degree=2, **options):
        if degree > 1:
            ranks(degree)
        opened.append(
            WanSPCausalPipeline.from_pretrained(folder(kind), sp_degree=degree, devices="cpu", **options)
        )
        opened[-1].set_progress_bar_config(disable=True)
        return opened[-1]

    yield load
    for pipe in opened:
        pipe.close()


@torch.no_grad()
def recomputed(pipe, size=2, sink=99, window=99, guidance=5.0, timesteps=None, first=None, recaches=False):
    """Seven latent frames, with no cache. With `timesteps`, as Self-Forcing samples."""
    generator, done = torch.Generator().manual_seed(7), []
    texts = [pipe.encode_prompt(x, max_sequence_length=16)[0][0] for x in (*PROMPTS.values(), "")]

    def noise():
        return torch.randn(1, pipe.transformer.config.in_channels, size, 6, 10, generator=generator)

    def with_first(x):
        return x if done or first is None else torch.cat([first, x[:, :, 1:]], 2)

    def velocity(x, timestep):
        latents = torch.cat([*done, with_first(x)], 2)
        frames = torch.arange(latents.shape[2])
        blocks = frames // size
        stops = (blocks[:, None] + 1) * size
        sees = (frames < stops) & ((frames < sink) | (frames >= stops - window))
        reads = (blocks >= 2).long()
        if recaches and len(done) >= 2:  # All that came before saw each other, under the new prompt.
            sees[: 2 * size, : 2 * size], reads[:] = True, 1
        levels = (blocks == len(done)) * (frames >= (first is not None)) * timestep
        is_low = timestep < 1000 * (pipe.config.boundary_ratio or 0)
        model, inputs = pipe.transformer_2 if is_low else pipe.transformer, (latents, levels, texts, sees)
        guided, unguided = (
            dense_forward(model, *inputs, each.tolist(), frames.tolist()) for each in (reads, 0 * reads + 2)
        )
        return (unguided + guidance * (guided - unguided))[:, :, -size:]

    while len(done) * size < 7:
        x = noise()
        if timesteps:
            for step, timestep in enumerate(timesteps):
                x = (1 - timestep / 1000) * x + timestep / 1000 * noise() if step else x
                x = x - timestep / 1000 * velocity(x, timestep)
        else:
            pipe.scheduler.set_timesteps(2)
            for timestep in pipe.scheduler.timesteps:
                x = pipe.scheduler.step(velocity(x, timestep), timestep, x).prev_sample
        done.append(with_first(x))
    return torch.cat(done, 2)[:, :, :7]


@pytest.mark.parametrize(
    ("degree", "sink", "window"), [exhaustive(1, 0, 99), (2, 3, 99), exhaustive(3, 99, 2)]
)
def test_with_a_window_that_covers_the_clip_it_equals_computing_all_again(
    causal, stock, degree, sink, window
):
    video = causal(degree=degree)(**request(sink_frames=sink, window_frames=window)).frames
    models.assert_same(video, recomputed(stock()))


@matrix(frames=[(2, 1, 3), (1, 2, 2), (3, 0, 4)], degree=[1, 2, 3, 4, 8])
def test_with_any_window_every_degree_gives_the_same_video(causal, stock, degree, frames):
    size, sink, window = frames
    video = causal(degree=degree)(**request(block_frames=size, sink_frames=sink, window_frames=window)).frames
    models.assert_same(video, recomputed(stock(), size, sink, window))


def test_on_unequal_ranks_with_streamed_weights_and_two_experts(causal, stock):
    pipe = causal("a14b", 3, device_speeds=(1, 0.3, 0.7), weight_placement="shard")
    models.assert_same(
        pipe(**request(sink_frames=1, window_frames=4)).frames, recomputed(stock("a14b"), 2, 1, 4)
    )


@pytest.mark.parametrize(("recipe", "degree"), [("self-forcing", 2), exhaustive("longlive", 3)])
def test_the_few_step_schedules(causal, stock, recipe, degree):
    video = causal(degree=degree)(**request(recipe=recipe, num_inference_steps=None)).frames
    published = [1000, 937.5, 2500 / 3, 625]
    models.assert_same(
        video, recomputed(stock(), guidance=1, timesteps=published, recaches=recipe == "longlive")
    )


def passes_of(pipe, **changes):
    seen = []

    def note(model, args, kwargs):
        (frame_metadata,) = kwargs["attention_kwargs"].values()
        seen.append(
            (frame_metadata.times[0], frame_metadata.times[-1], round(kwargs["timestep"].max().item()))
        )

    with pipe.transformer.register_forward_pre_hook(note, with_kwargs=True):
        pipe(**request(**changes))
    return seen


def test_longlive_2_takes_four_steps_of_unipc(causal):
    passes = passes_of(
        causal(degree=1), recipe="longlive-2", block_frames=None, num_inference_steps=None, prompt="a"
    )
    assert [frames for *frames, _ in passes] == [[0, 7]] * 4
    assert [timestep for *_, timestep in passes] == pytest.approx([999, 937, 833, 624], abs=1)


def test_a_late_change_of_prompt_stores_the_window_again_and_leaves_the_sink(causal):
    late = {"recipe": "longlive", "prompt": {0: "a", 3: "b"}, "sink_frames": 1, "window_frames": 4}
    stored = [frames for *frames, timestep in passes_of(causal(degree=1), **late) if not timestep]
    assert stored == [[0, 1], [2, 3], [2, 5]]


@pytest.mark.parametrize(("kind", "cell"), [("t2v", 16), exhaustive("5b", 32)])
def test_the_first_frame_may_be_given(causal, stock, kind, cell):
    oracle, size = stock(kind), {"height": 3 * cell, "width": 5 * cell}
    pixels = oracle.video_processor.preprocess(models.picture(), **size)[:, :, None]
    mean, deviation = (
        torch.tensor(oracle.vae.config[x]).view(-1, 1, 1, 1) for x in ("latents_mean", "latents_std")
    )
    first = (oracle.vae.encode(pixels).latent_dist.mode() - mean) / deviation
    video = causal(kind, 3)(**request(image=models.picture(), **size)).frames
    models.assert_same(video, recomputed(oracle, first=first))


def test_frames_come_as_they_are_made_and_are_the_stock_decode_of_the_latents(causal, stock):
    pipe, vae = causal(), stock().vae
    mean, deviation = (torch.tensor(vae.config[x]).view(-1, 1, 1, 1) for x in ("latents_mean", "latents_std"))
    with torch.no_grad():
        expected = vae.decode(pipe(**request()).frames * deviation + mean).sample[0].transpose(0, 1) / 2 + 0.5
    models.assert_same(
        torch.stack(list(pipe.stream(**request(num_frames=22, output_type="pt")))), expected[:22]
    )

    endless = pipe.stream(**request(num_frames=10**9, output_type="pt"))
    models.assert_same(next(endless), expected[0])
    assert pipe(**request(prompt="other", num_frames=2, output_type="np")).frames.shape == (1, 2, 48, 80, 3)
    models.assert_same(torch.stack([next(endless) for _ in range(24)]), expected[1:])
    endless.close()
    models.assert_same(
        pipe(**request(prompt=PROMPTS[0], num_frames=1, output_type="pt")).frames[0], expected[:1]
    )


def test_a_later_prompt_leaves_earlier_blocks_unchanged(causal):
    pipe = causal(degree=3)
    one, other = (pipe(**request(prompt=x, recipe="longlive")).frames for x in (PROMPTS, PROMPTS[0]))
    assert torch.equal(one[:, :, :4], other[:, :, :4])
    assert models.distance(one[:, :, 4:], other[:, :, 4:]) > 1e-3


def test_past_the_end_of_the_rotary_table_it_goes_on_as_with_a_longer_one(causal, stock):
    pipe = causal(transformer=models.transformer(rope_max_seq_len=5))
    models.assert_same(pipe(**request()).frames, recomputed(stock()))


@pytest.mark.exhaustive
def test_compiled_blocks_are_not_compiled_again_for_each_block(causal, stock):
    pipe, graphs = causal(degree=1), []
    pipe.transformer.compile_repeated_blocks(
        backend=lambda graph, inputs: graphs.append(graph) or graph.forward
    )
    stream = pipe.stream(**request())
    blocks, compiled = [next(stream), next(stream)], len(graphs)
    models.assert_same(torch.cat([*blocks, *stream], 2), recomputed(stock()))
    assert len(graphs) == compiled > 0


def on_every_rank(mesh, folder):
    """Only the leader has the seed and the right prompt."""
    held, write = set(), KeyValueCache.write

    def watched(cache, layer, heads, *rest):
        keys, values = write(cache, layer, heads, *rest)
        held.add((heads, keys.data_ptr(), keys.untyped_storage().nbytes()))
        return keys, values

    own = {} if mesh.sp.is_leader else {"generator": None, "prompt": {0: "x", 2: "y"}}
    with (
        WanSPCausalPipeline.from_pretrained(folder, devices="cpu") as pipe,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(KeyValueCache, "write", watched)
        return pipe(**request(sink_frames=1, window_frames=3, **own)).frames, held


def test_ranks_that_each_run_the_script_agree_and_keep_only_their_own_heads(ranks, folder, stock):
    expected, one_head = recomputed(stock(), 2, 1, 3), 2 * (1 + 3) * 15 * 12 * 4
    for rank, (video, held) in enumerate(ranks(2).run(on_every_rank, folder())):
        models.assert_same(video, expected)
        own = [(head, one_head) for head in (2 * rank, 2 * rank + 1) for _layer in range(2)]
        assert sorted((heads.start, size) for heads, _, size in held) == own


@pytest.mark.exhaustive
def test_a_worker_that_dies_between_two_blocks_is_an_error_and_the_next_stream_works(causal, stock):
    import psutil

    pipe = causal()
    stream = pipe.stream(**request())
    next(stream)
    psutil.Process(pipe.transformer.handle.pool.pids[1]).kill()
    with pytest.raises(WorkerError, match="ank 1"):
        list(stream)
    models.assert_same(pipe(**request()).frames, recomputed(stock()))


def test_an_ordinary_checkpoint_runs_with_a_warning(causal):
    with pytest.warns(UserWarning, match="not trained to make video block by block"):
        assert causal(degree=1)(**request(recipe=None)).frames.shape[2] == 7


def test_what_makes_no_sense_is_refused_before_any_work(causal):
    pipe = causal(degree=1)
    pipe.text_encoder.register_forward_pre_hook(lambda *_: pytest.fail("work was begun"))
    for changes, words in [
        ({"block_frames": 0}, "block_frames=0"),
        ({"block_frames": 1.5}, "whole number"),
        ({"block_frames": 5000}, "above the limit"),
        ({"window_frames": 1}, "cannot hold a block of 2"),
        ({"sink_frames": -1}, "sink_frames=-1"),
        ({"num_frames": 0}, "num_frames=0"),
        ({"height": 50}, "multiples of 16"),
        ({"guidance_scale": float("nan")}, "guidance_scale"),
        ({"recipe": "LongLive 3"}, "use one of"),
        ({"prompt": {1: "a"}}, "No prompt starts at block 0"),
        ({"prompt": {0: "a", 4: "b"}}, "blocks 0 to 3"),
        ({"prompt": {0: "a", -1: "b"}}, "block -1"),
        ({"prompt": {0: "a", "1": "b"}}, "block '1'"),
        ({"prompt": ["a", "b"]}, "one video"),
        ({"prompt": None}, "either a prompt"),
        ({"negative_prompt": "blur", "guidance_scale": 1}, "no effect"),
    ]:
        with pytest.raises(InputError, match=words):
            pipe.stream(**request(**changes))


def test_what_cannot_be_honoured_is_refused(causal):
    with pytest.raises(WanSPError, match="whole clip at once"):
        causal(degree=1, transformer=models.transformer("a14b-i2v")).stream(**request())
    with pytest.raises(WanSPError, match="cfg_parallel='auto'"):
        causal(cfg_parallel=True).stream(**request())
    pipe = causal()
    pipe.transformer.enable_cache(FirstBlockCacheConfig())
    with pytest.raises(WanSPError, match="FirstBlockCacheConfig"):
        pipe.stream(**request())
