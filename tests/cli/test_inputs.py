"""`wan-sp generate` with videos: video-to-video, VACE and Animate."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from support import models
from support.matrix import exhaustive
from support.processes import children
from wan_sp.cli import video_maker
from wan_sp.cli.main import main
from wan_sp.models.catalog import ModelDefaults

SIZE = (80, 48)
CLIP, FACES, MASKS = models.clip(11, size=(101, 61)), models.clip(11, 1, (21, 21)), models.masks(11)
FIRST, LAST = models.picture(1), models.picture(2)
GREY, BLACK, WHITE = Image.new("RGB", SIZE, (128,) * 3), Image.new("L", SIZE, 0), Image.new("L", SIZE, 255)
FITTED = [frame.resize(SIZE, Image.Resampling.LANCZOS) for frame in CLIP[:9]]
ANIMATE = "--image first.png --pose-video clip.mov --face-video faces.mov --segment-frames 5"
slow = pytest.mark.exhaustive


@pytest.fixture
def run(film, folder, tmp_path, monkeypatch):
    """`run(kind, flags)`: the status, and the rate and frames that were written."""

    def run(kind, flags):
        written = []
        monkeypatch.setattr(
            video_maker, "write_video", lambda _, x, fps, comment: written.extend((fps, np.stack([*x])))
        )
        for name, frames in (("clip", CLIP), ("faces", FACES), ("masks", MASKS), ("short", CLIP[:3])):
            arrays = [np.asarray(frame.convert("RGB")) for frame in frames]
            film(arrays, f"{name}.mov", rate=30 if kind == "animate" else 16)
        for name, picture in (("first", FIRST), ("last", LAST), ("mask", MASKS[1]), ("black", BLACK)):
            picture.save(f"{name}.png")
        words = ["generate", "--model", str(folder(kind)), "--prompt", "a heron takes off"]
        return main(
            [*words, *f"--height 48 --steps 2 --seed 7 --devices cpu --output out.mp4 {flags}".split()]
        ), *written

    monkeypatch.chdir(tmp_path)
    return run


def assert_stock(frames, pipe, **arguments):
    request = {name: x for name, x in models.request().items() if name != "num_frames"}
    expected = pipe(**request | arguments).frames[0].permute(0, 2, 3, 1) * 255
    models.assert_same(torch.tensor(frames).float(), expected, 0.5 + 255 * models.TOLERANCE)


@pytest.mark.parametrize(
    ("kind", "flags", "arguments"),
    [
        (
            "v2v",
            "--video clip.mov --strength 0.5 --steps 4",
            {"video": CLIP[:9], "strength": 0.5, "num_inference_steps": 4},
        ),
        exhaustive("v2v", "--video clip.mov --fps 8 --frames 5", {"video": CLIP[:9:2]}),
        exhaustive(
            "vace",
            "--video clip.mov --mask masks.mov --control-scale 0.5 "
            "--reference first.png --reference last.png",
            {
                "video": FITTED,
                "mask": MASKS[:9],
                "reference_images": [FIRST, LAST],
                "conditioning_scale": 0.5,
            },
        ),
        exhaustive(
            "vace",
            "--image first.png --last-image last.png --width 80 --frames 9",
            {
                "video": [FIRST.resize(SIZE), *[GREY] * 7, LAST.resize(SIZE)],
                "mask": [BLACK, *[WHITE] * 7, BLACK],
            },
        ),
        exhaustive(
            "vace",
            "--video clip.mov --mask mask.png --image first.png",
            {"video": [FIRST.resize(SIZE), *FITTED[1:]], "mask": [BLACK, *[MASKS[1]] * 8]},
        ),
        exhaustive("vace", "--reference first.png --frames 9", {"reference_images": [FIRST]}),
        exhaustive("animate", f"{ANIMATE} --frames 7", {"pose_video": CLIP[:7], "face_video": FACES[:7]}),
        exhaustive(
            "animate",
            f"{ANIMATE} --video clip.mov --mask masks.mov --guidance 2",
            {"pose_video": CLIP, "face_video": FACES, "background_video": CLIP, "mask_video": MASKS}
            | {"mode": "replace", "guidance_scale": 2.0},
        ),
    ],
    ids=lambda x: x[-30:] if isinstance(x, str) else "",
)
def test_the_frames_are_the_stock_ones(run, ranks, stock, kind, flags, arguments):
    ranks(2)
    status, fps, frames = run(kind, f"{flags} --sp-degree 2")
    assert (status, fps) == (0, 8 if "--fps" in flags else 30 if kind == "animate" else 16)
    fixed = {"vace": {"num_frames": 9}, "animate": {"image": FIRST, "segment_frame_length": 5}}
    assert_stock(frames, stock(kind), **arguments, **fixed.get(kind, {}))


@slow
def test_a_vace_file_and_a_lora_go_into_a_text_to_video_model(run, stock):
    oracle = stock("vace", transformer=models.transformer("vace", num_layers=4))  # Evenly spaced controls.
    save_file(oracle.transformer.state_dict(), "vace.safetensors")
    layer = "vace_blocks.0.attn1.to_v"
    weight = oracle.transformer.get_submodule(layer).weight
    down, up = models.randn(2, len(weight)), models.randn(len(weight), 2, seed=1)
    save_file({f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up}, "lora.safetensors")
    weight.data += up @ down
    plain = stock("t2v")
    oracle.text_encoder, oracle.vae = plain.text_encoder, plain.vae
    *_, frames = run("t2v", "--transformer vace.safetensors --lora lora.safetensors --video clip.mov")
    assert_stock(frames, oracle, video=FITTED, num_frames=9)


@slow
def test_a_long_video_is_cut_to_the_models_length_with_a_warning(run, capsys):
    status, _, frames = run("t2v", "--video clip.mov --fps 160 --height 16")
    assert (status, len(frames)) == (0, 81)
    assert "Only the first 81 frames of 'clip.mov' are used" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "config", "expected"),
    [
        ("vace", {}, (480, 832, 81, 16, 50, 5)),
        ("vace", {"num_attention_heads": 40, "attention_head_dim": 128}, (720, 1280, 81, 16, 50, 5)),
        ("animate", {}, (720, 1280, 77, 30, 20, 1)),
    ],
)
def test_the_defaults_are_the_models_own(folder, tmp_path, kind, config, expected):
    file = shutil.copytree(folder(kind), tmp_path / "model") / "transformer" / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    defaults = ModelDefaults.read(str(tmp_path / "model"), {})
    assert (
        defaults.height,
        defaults.width,
        defaults.frames,
        defaults.fps,
        defaults.steps,
        defaults.guidance,
    ) == expected


@pytest.mark.parametrize(
    ("kind", "flags", "message"),
    [
        ("t2v", "--strength 0.5", "--strength is only for video-to-video"),
        ("t2v", "--video clip.mov --mask mask.png", "--mask is only for VACE and Animate"),
        ("t2v", "--video clip.mov --image first.png", "--image is only for"),
        ("t2v", "--reference first.png", "--reference is only for VACE"),
        ("t2v", "--control-scale 0", "--control-scale is only for VACE"),
        ("t2v", "--video clip.mov --strength 1.5", "out of range"),
        ("t2v", "--video clip.mov --strength 0.4", "leaves none of the 2 steps"),
        ("t2v", "--video clip.mov --frames 13", "lasts 11 frames at 16 a second, but 13 are needed"),
        ("t2v", "--video clip.mov --frames 8", "try 9"),
        ("t2v", "--video clip.mov --frames 40001", "above the limit"),
        ("t2v", "--video first.png", "is a still image"),
        ("t2v", "--video missing.mp4", "'missing.mp4' does not exist"),
        ("i2v", "--image first.png --video clip.mov", "--video is only for"),
        ("i2v", "--last-image last.png", "add --image"),
        ("a14b", "--video clip.mov", "--video is only for"),
        ("5b", "--video clip.mov", "--video is only for"),
        ("vace", "--video clip.mov --strength 0.5", "--strength is only for"),
        ("vace", "--pose-video clip.mov", "--pose-video is only for Animate"),
        ("vace", "--mask mask.png", "add --video"),
        ("vace", "--video clip.mov --mask short.mov", "'short.mov' lasts 3 frames"),
        ("vace", "--video clip.mov --mask black.png", "is dark all over"),
        ("vace", "--video short.mov --image first.png --last-image last.png", "but 5 are needed"),
        ("vace", "--frames 1 --reference first.png --reference last.png", "need at least 5 frames"),
        ("animate", "--image first.png", "add --pose-video and --face-video"),
        ("animate", f"{ANIMATE} --last-image last.png", "--last-image is only for"),
        ("animate", f"{ANIMATE} --video clip.mov", "add --mask"),
        ("animate", f"{ANIMATE} --mask mask.png", "add --video"),
        ("animate", f"{ANIMATE} --face-video short.mov", "'short.mov' lasts 3 frames at 30"),
        ("animate", f"{ANIMATE} --face-video first.png", "is a still image"),
        ("animate", f"{ANIMATE} --segment-frames 10", "try 9"),
        ("animate", f"{ANIMATE} --frames 1", "cannot make a single frame"),
        ("animate", f"{ANIMATE} --negative-prompt blur", "has no effect at a guidance of 1"),
    ],
    ids=lambda text: text[-20:],
)
def test_bad_input_gets_one_sentence_before_the_long_work(run, folder, capsys, kind, flags, message):
    folder(kind)
    before = children()
    capsys.readouterr()
    assert run(kind, f"{flags} --sp-degree 5") == (2,)
    printed = capsys.readouterr()
    (line,) = printed.err.splitlines()
    assert message in line
    assert (printed.out, children()) == ("", before)


@pytest.mark.parametrize(
    ("kind", "file", "message"),
    [
        ("a14b", "vace", "of one kind"),
        ("5b", "vace", "does not suit VACE"),
        ("t2v", "animate", "no image encoder"),
    ],
)
def test_a_file_that_does_not_suit_the_model_is_refused(run, capsys, kind, file, message):
    models.transformer(file).save_pretrained("other")
    assert run(kind, "--transformer other") == (2,)
    assert message in capsys.readouterr().err
