import json
import shutil
import threading
from functools import partial
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from diffusers import DPMSolverMultistepScheduler, FlowMatchEulerDiscreteScheduler
from diffusers.models.attention_dispatch import attention_backend
from PIL import Image
from safetensors.torch import save_file

from support import models
from support.matrix import exhaustive
from support.processes import children, python
from support.traces import lies_within, slices_by_track
from testbed import files
from wan_sp import WanSPCausalPipeline
from wan_sp.cli import video_maker
from wan_sp.cli.main import main
from wan_sp.models.catalog import ModelDefaults
from wan_sp.models.loading import digests
from wan_sp.models.patching import active_attention_backend, attention_backend_of
from wan_sp.pipelines import generate as generation


def command(model, output, *more, height=48, width=80):
    words = ["generate", "--model", model, "--prompt", "a heron takes off", "--output", output]
    words += ["--height", height, "--width", width, "--frames", 9, "--steps", 2, "--seed", 7]
    return [str(word) for word in (*words, "--devices", "cpu", *more)]


def read_video(file):
    with av.open(file) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def test_a_folder_goes_in_and_an_mp4_comes_out(folder, tmp_path):
    output = tmp_path / "clip: é $1.mp4"
    done = python("-m", "wan_sp", *command(folder(), output, "--sp-degree", 2), cwd=tmp_path)
    assert sorted(tmp_path.iterdir()) == [output, tmp_path / f"{output.name}.json"]
    assert read_video(output).shape == (9, 48, 80, 3)
    with av.open(output) as container:
        stream = container.streams.video[0]
        assert (stream.codec.name, stream.pix_fmt, stream.average_rate) == ("h264", "yuv420p", 16)
    assert b"crf=16.0" in output.read_bytes()
    for stage in ("encode the prompt", "load the models", "denoise", "decode and write", "total"):
        assert f"{stage}:" in done.stdout
    assert "2/2" in done.stderr
    assert "deprecated" not in done.stderr


@pytest.mark.parametrize(("kind", "split"), [("flf2v", "cache"), ("5b-i2v", "auto")])
def test_the_frames_are_the_stock_ones(ranks, folder, video, tmp_path, monkeypatch, kind, split):
    ranks(3)
    request, flags, written = models.request(kind), ["--sp-degree", 3, "--vae-split", split], []
    for name in {"image", "last_image"} & request.keys():
        request[name].save(tmp_path / f"{name}.png")
        flags += [f"--{name.replace('_', '-')}", tmp_path / f"{name}.png"]
    monkeypatch.setattr(video_maker, "write_video", lambda file, frames, *_: written.extend(frames))
    size = {name: request[name] for name in ("height", "width")}
    assert main(command(folder(kind), tmp_path / "out.mp4", *flags, **size)) == 0
    expected = video(kind)[0].permute(0, 2, 3, 1) * 255
    models.assert_same(torch.tensor(np.stack(written)).float(), expected, 0.5 + 255 * models.TOLERANCE)


def shifted(shift):
    return lambda own: own.from_config(own.config, flow_shift=shift)


def dpm_solver(own):
    return DPMSolverMultistepScheduler.from_config(own.config)


def distilled_euler(own):
    """At 1000, 937.5, 833.3 and 625, where the 4-step LoRAs were trained."""
    euler = FlowMatchEulerDiscreteScheduler()
    euler.set_timesteps = partial(euler.set_timesteps, sigmas=[1, 0.9375, 5 / 6, 0.625])
    return euler


@pytest.mark.parametrize(
    ("kind", "flags", "scheduler", "arguments"),
    [
        (
            "a14b",
            "--shift 8 --guidance 4 --guidance-2 2",
            shifted(8.0),
            {"guidance_scale": 4, "guidance_scale_2": 2},
        ),
        ("a14b", "--guidance 1 --shift 5 --solver euler", distilled_euler, {"guidance_scale": 1}),
        ("t2v", "--solver dpm++ --text-tokens 8", dpm_solver, {"max_sequence_length": 8}),
        exhaustive("a14b-i2v", "--shift 1.5 --guidance-2 1", shifted(1.5), {"guidance_scale_2": 1}),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_sampling_flags_give_stocks_video(
    ranks, folder, stock, tmp_path, monkeypatch, kind, flags, scheduler, arguments
):
    ranks(2)
    oracle, request, written = stock(kind), models.request(kind, num_inference_steps=4, **arguments), []
    oracle.scheduler = scheduler(oracle.scheduler)
    flags = [*flags.split(), "--steps", 4, "--sp-degree", 2]
    if "image" in request:
        request["image"].save(tmp_path / "first.png")
        flags += ["--image", tmp_path / "first.png"]
    monkeypatch.setattr(video_maker, "write_video", lambda file, frames, *_: written.extend(frames))
    assert main(command(folder(kind), tmp_path / "out.mp4", *flags)) == 0
    expected = oracle(**request).frames[0].permute(0, 2, 3, 1) * 255
    models.assert_same(torch.tensor(np.stack(written)).float(), expected, 0.5 + 255 * models.TOLERANCE)


def test_a_png_is_stocks_one_frame_with_its_record(folder, video, tmp_path):
    words = command(folder(), tmp_path / "still.PNG", "--embed-settings")
    del words[words.index("--frames") : words.index("--steps")]
    assert main(words) == 0
    with Image.open(tmp_path / "still.PNG") as image:
        pixels, record = np.array(image), json.loads(image.info["Comment"])
    expected = video(num_frames=1)[0, 0].permute(1, 2, 0) * 255
    models.assert_same(torch.tensor(pixels).float(), expected, 0.5 + 255 * models.TOLERANCE)
    assert (record["prompt"], record["seed"], record["frames"]) == ("a heron takes off", 7, 1)


def test_without_an_output_nothing_is_replaced_even_by_a_run_at_the_same_time(folder, tmp_path, monkeypatch):
    def write_while_another_run_ends(*arguments):
        write_video(*arguments)
        Path("out-3.mp4").write_text("theirs")

    monkeypatch.chdir(tmp_path)
    words, write_video = command(folder(), "none", "--profile"), video_maker.write_video
    del words[words.index("--output") : words.index("--height")]
    assert main(words) == 0
    first = {file: file.read_bytes() for file in tmp_path.iterdir()}
    assert main(words) == 0
    monkeypatch.setattr(video_maker, "write_video", write_while_another_run_ends)
    assert main(words) == 0
    made = {stem + end for stem in ("out", "out-2", "out-4") for end in (".mp4", ".mp4.json", ".trace.json")}
    assert {file.name for file in tmp_path.iterdir()} == {*made, "out-3.mp4"}
    assert {file: file.read_bytes() for file in first} == first
    assert Path("out-3.mp4").read_text() == "theirs"


def test_the_record_is_beside_the_video_unless_it_is_embedded(folder, tmp_path, capsys):
    output, sidecar = tmp_path / "a.mp4", tmp_path / "a.mp4.json"
    sidecar.write_text('{"tags": []}')
    assert main(command(folder(), output)) == 2
    assert "would be lost" in capsys.readouterr().err
    sidecar.unlink()
    assert main(command(folder(), output)) == 0
    record = json.loads(sidecar.read_bytes())
    assert (record["prompt"], record["seed"]) == ("a heron takes off", 7)
    assert b"heron" not in output.read_bytes()
    assert main(command(folder(), output, "--embed-settings", "--steps", 1)) == 0
    with av.open(output) as container:
        assert json.loads(container.metadata["comment"]) == {**record, "steps": 1}
    assert not sidecar.exists()


def test_a_single_video_does_not_wait_for_its_weights_to_be_hashed(folder, tmp_path, monkeypatch):
    def slow_digest(file):
        in_time.append(written.wait(60))
        written.set()
        return "0"

    written, in_time = threading.Event(), []
    monkeypatch.setattr(digests, "content_digest", slow_digest)
    monkeypatch.setattr(video_maker, "write_video", lambda *_: written.set())
    assert main(command(folder(), tmp_path / "a.mp4")) == 0
    assert set(in_time) == {True}


def test_an_input_is_not_overwritten_and_an_image_model_keeps_its_text_length(folder, tmp_path, capsys):
    models.picture().save(first := tmp_path / "first.png")
    assert main(command(folder("i2v"), first, "--image", first, "--frames", 1)) == 2
    assert "is also an input" in capsys.readouterr().err
    assert main(command(folder("i2v"), tmp_path / "out.mp4", "--image", first, "--text-tokens", 8)) == 2
    assert "exactly 512 tokens" in capsys.readouterr().err


def test_the_attention_backend_is_the_active_one_while_denoising(folder, tmp_path, monkeypatch):
    def denoise(pipe, **arguments):
        seen.append(
            (active_attention_backend(), attention_backend_of(pipe.transformer.blocks[0].attn1.processor))
        )
        raise KeyboardInterrupt

    seen = []
    monkeypatch.setattr(generation, "denoise", denoise)
    with attention_backend("_native_math"):
        for flags in ([], ["--attention-backend", "native"]):
            main(command(folder(), tmp_path / "out.mp4", *flags))
    assert seen == [("_native_math", None), ("native", "native")]


def test_a_profile_has_the_stages_and_the_ranks_on_one_clock(ranks, folder, tmp_path, capsys):
    ranks(2)
    flags = ["--sp-degree", 2, "--cfg-parallel", "off", "--profile"]
    assert main(command(folder(), tmp_path / "clip.mp4", *flags)) == 0
    printed = capsys.readouterr().out
    for words in ("encode the prompt  ", "1     transformer forward", "0     VAE round", "1     all-to-all"):
        assert words in printed
    tracks = slices_by_track(tmp_path / "clip.trace.json")
    stages = {x["name"]: x for x in tracks["caller", "work"]}
    assert len(stages) == 5
    for rank in ("rank 0", "rank 1"):
        for name, stage in (("transformer forward", "denoise"), ("VAE round", "decode and write")):
            assert {lies_within(x, stages[stage]) for x in tracks[rank, "work"] if x["name"] == name} == {
                True
            }


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", ("auto", "auto", False)),
        ("--cfg-parallel on --device-speeds 1,0.5 --fp8-exchange", (True, "1,0.5", True)),
        ("--cfg-parallel off --device-speeds measure", (False, "measure", False)),
    ],
)
def test_the_flags_for_speed_become_options(folder, tmp_path, monkeypatch, words, expected):
    def load_pipeline(model, files, task, options, dtype):
        seen.append((options.cfg_parallel, options.device_speeds, options.fp8_exchange))
        raise KeyboardInterrupt

    seen = []
    monkeypatch.setattr(generation, "load_pipeline", load_pipeline)
    main(command(folder(), tmp_path / "out.mp4", "--sp-degree", 2, *words.split()))
    assert seen == [expected]


def test_a_trace_that_fails_at_the_end_costs_no_video(folder, tmp_path, monkeypatch, capsys):
    def write_and_take_the_folder_away(*arguments):
        write_video(*arguments)
        (tmp_path / "traces").rmdir()

    write_video, output = video_maker.write_video, tmp_path / "clip.mp4"
    monkeypatch.setattr(video_maker, "write_video", write_and_take_the_folder_away)
    (tmp_path / "traces").mkdir()
    assert main(command(folder(), output, "--profile", tmp_path / "traces" / "clip.json")) == 1
    assert len(read_video(output)) == 9
    printed = capsys.readouterr()
    assert "transformer forward" in printed.out
    assert "The video is whole. The trace cannot be written" in printed.err


def test_single_files_and_loras(ranks, folder, stock, tmp_path, monkeypatch):
    ranks(2)
    oracle, written = stock("a14b"), []
    (both, first), (low, second) = (files.distillation_lora(oracle.transformer, seed) for seed in (0, 1))
    monkeypatch.chdir(tmp_path)
    files.write_transformer("high", oracle.transformer, "scaled fp8")
    files.write_transformer("low", oracle.transformer_2, "int8")
    for name, tensors in (("vae", files.original_vae(oracle.vae)), ("both:2", both), ("a:b", low)):
        save_file(tensors, name)
    oracle.transformer = files.changed(oracle.transformer, (1, first))
    oracle.transformer_2 = files.changed(oracle.transformer_2, (1, first), (0.5, second))

    monkeypatch.setattr(video_maker, "write_video", lambda file, frames, *_: written.extend(frames))
    flags = "--transformer high --transformer-2 low --vae vae --lora both:2 --low-noise-lora a:b:0.5"
    assert (
        main(command(folder("a14b"), "out.mp4", *f"{flags} --sp-degree 2 --weight-placement shard".split()))
        == 0
    )
    expected = oracle(**models.request("a14b")).frames[0].permute(0, 2, 3, 1) * 255
    models.assert_same(torch.tensor(np.stack(written)).float(), expected, 0.5 + 255 * models.TOLERANCE)


@pytest.mark.filterwarnings("error:.*LoRA")
def test_every_lora_is_applied_and_one_for_both_experts_gives_each_its_own(
    folder, stock, tmp_path, monkeypatch
):
    oracle, written = stock("a14b"), []
    loras, added = zip(*(files.distillation_lora(oracle.transformer, seed) for seed in range(3)), strict=True)
    experts = zip(("transformer", "transformer_2"), loras, strict=False)
    monkeypatch.chdir(tmp_path)
    save_file({f"{expert}.{key}": x for expert, lora in experts for key, x in lora.items()}, "pair")
    save_file(loras[2], "style")
    oracle.transformer = files.changed(oracle.transformer, (0.5, added[0]), (0.7, added[2]))
    oracle.transformer_2 = files.changed(oracle.transformer_2, (0.8, added[1]), (0.7, added[2]))

    monkeypatch.setattr(video_maker, "write_video", lambda file, frames, *_: written.extend(frames))
    flags = "--lora pair:0.5 --lora style:0.7 --low-noise-lora pair:0.3 --sp-degree 1"
    assert main(command(folder("a14b"), "out.mp4", *flags.split())) == 0
    expected = oracle(**models.request("a14b")).frames[0].permute(0, 2, 3, 1) * 255
    models.assert_same(torch.tensor(np.stack(written)).float(), expected, 0.5 + 255 * models.TOLERANCE)


@pytest.mark.parametrize(
    ("kind", "config", "picture", "expected"),
    [
        ("t2v", {}, None, (480, 832, 81, 16)),
        ("t2v", {"num_attention_heads": 40, "attention_head_dim": 128}, None, (720, 1280, 81, 16)),
        ("5b", {}, None, (704, 1280, 121, 24)),
        ("i2v", {}, (600, 600), (624, 624, 81, 16)),
    ],
)
def test_the_default_size_is_the_models_own(folder, tmp_path, kind, config, picture, expected):
    copy = shutil.copytree(folder(kind), tmp_path / "model")
    file = copy / "transformer" / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    defaults = ModelDefaults.read(str(copy), {})
    assert (*defaults.size(None, None, picture), defaults.frames, defaults.fps) == expected


@pytest.mark.parametrize(
    ("kind", "words", "message"),
    [
        ("t2v", "--sp-degree 99 --devices cuda", "PyTorch sees"),
        ("t2v", "--devices tpu", "'tpu' is not known; use"),
        ("t2v", "--sp-degre 2", "did you mean '--sp-degree'"),
        ("t2v", "--steps 0", "'0' is not a whole number, 1 or more"),
        ("t2v", "--vae-split tiles", "'tiles' is not known; use one of"),
        ("t2v", "--vae-split halo --vae-halo-latents -1", "'-1' is not a whole number"),
        ("t2v", "--model .", "has no model_index.json; give a Wan model"),
        ("t2v", "--height 50", "not a multiple of 16; try 48"),
        ("t2v", "--frames 80", "try 81"),
        ("t2v", "--output missing/out.mp4", "cannot be written"),
        ("t2v", "--output .", "is a folder"),
        ("t2v", "--output out.gif", "end its name with .mp4"),
        ("t2v", "--profile missing/trace.json", "The trace 'missing/trace.json' cannot be written"),
        ("t2v", "--profile out.mp4", "end its name with .json"),
        ("t2v", "--cfg-parallel true", "'true' is not auto, on or off"),
        ("t2v", "--cfg-parallel on", "needs an even number of ranks"),
        ("t2v", "--device-speeds 1,0.5", "device_speeds"),
        ("t2v", "--lora missing.safetensors:0.5", "'missing.safetensors' does not exist"),
        ("t2v", f"--low-noise-lora {__file__}", "has one expert"),
        ("t2v", f"--transformer {__file__}", "is not a safetensors"),
        ("t2v", f"--model {__file__}", "pass it as the transformer (--transformer)"),
        (
            "t2v",
            "--prompt again",
            "--prompt is given 2 times; give it once, and for several videos use --prompts",
        ),
        ("t2v", "--seed=8", "--seed is given 2 times; give it once, and for several videos use --count"),
        ("t2v", f"--prompts {__file__}", "not allowed with argument --prompt"),
        ("t2v", "--count 2", "2 videos do not fit in 'out.mp4'; name a folder"),
        ("t2v", "--count 10001", "above the limit of 10000"),
        ("t2v", f"--count 2 --output {__file__}", "is a file; name a folder"),
        ("t2v", f"--count 2 --output {__file__}/in", "cannot be written to"),
        ("t2v", "--count 2 --output videos --height 50", "not a multiple of 16"),
        ("t2v", "--output out.png", "A PNG holds one frame, not 9"),
        ("t2v", "--output out.png --frames 1 --fps 8", "has no rate"),
        ("t2v", "--shift 0", "'0' is not a number above 0"),
        ("t2v", "--guidance-2 3", "this model has none"),
        ("a14b", "--guidance 1 --guidance-2 3", "turns guidance off for both experts"),
        ("t2v", "--attention-backend _flash_3", "--attention-backend _flash_3 cannot be used"),
        ("t2v", "--weight-placement split", "'split' is not known"),
        ("i2v", "", "takes a first frame (--image)"),
        ("i2v", "--image missing.png", "'missing.png' does not exist"),
        ("i2v", f"--image {__file__}", "cannot be read as an image"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_input_gets_one_sentence_and_leaves_nothing(
    folder, tmp_path, monkeypatch, capsys, kind, words, message
):
    arguments, before = command(folder(kind), "out.mp4", "--sp-degree", 5, *words.split()), children()
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    assert main(arguments) == 2
    printed = capsys.readouterr()
    (line,) = printed.err.splitlines()
    assert message in line
    assert (printed.out, list(tmp_path.iterdir()), children()) == ("", [], before)


def test_causal_streams_any_length_with_a_change_of_prompt(ranks, folder, tmp_path, monkeypatch, capsys):
    ranks(3)
    written, picture = [], models.picture()
    picture.save(tmp_path / "first.png")
    monkeypatch.setattr(video_maker, "write_video", lambda file, frames, *_: written.extend(frames))
    flags = ["--causal", "--frames", 19, "--block-frames", 2, "--window-frames", 3, "--sink-frames", 1]
    flags += ["--prompt-at", 2, "it lands", "--image", tmp_path / "first.png", "--sp-degree", 3]
    request = models.request(prompt={0: "a heron takes off", 2: "it lands"}, image=picture, num_frames=19)
    pipe = WanSPCausalPipeline.from_pretrained(folder())
    frames = pipe.stream(**request, recipe="plain", block_frames=2, window_frames=3, sink_frames=1)
    expected = torch.stack(list(frames)).permute(0, 2, 3, 1) * 255
    assert main(command(folder(), tmp_path / "out.mp4", *flags)) == 0
    assert "warning: This checkpoint was not trained" in capsys.readouterr().err
    models.assert_same(torch.tensor(np.stack(written)).float(), expected, 0.5 + 255 * models.TOLERANCE)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--block-frames 2", "only for --causal"),
        ("--causal --block-frames 0", "not a whole number, 1 or more"),
        ("--causal --block-frames 4 --window-frames 3", "cannot hold a block of 4"),
        ("--causal --prompt-at 1 later", "blocks 0 to 0"),
        ("--causal --prompt-at 0 again", "two prompts"),
        ("--causal --prompt-at later 1", "number first"),
        ("--causal --recipe longlive --negative-prompt blur", "no effect"),
        ("--causal --recipe longlive --shift 3", "has its own solver and shift"),
        ("--causal --guidance-2 3", "does not work with --causal"),
        ("--causal --recipe live", "use one of"),
        ("--causal --video a.mp4", "does not work with --causal"),
        ("--causal --cfg-parallel on --sp-degree 2", "share all ranks"),
    ],
)
def test_a_stream_that_makes_no_sense_is_refused_before_any_work(
    folder, tmp_path, monkeypatch, capsys, flags, words
):
    monkeypatch.setattr(generation, "download", lambda *_: pytest.fail("work was begun"))
    assert main(command(folder(), tmp_path / "out.mp4", *flags.split())) == 2
    assert words in capsys.readouterr().err
