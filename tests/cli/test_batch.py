"""`wan-sp generate --prompts` and `--count`."""

import errno
import json
import os
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from support import models
from support.hub import publish
from support.matrix import exhaustive
from testbed import faults, files
from wan_sp.cli import batch, record, record_v1, video_maker
from wan_sp.cli.main import main
from wan_sp.cli.prompt_file import read_prompts
from wan_sp.cli.record import differences, digest_of
from wan_sp.media.comments import read_comment
from wan_sp.pipelines import generate
from wan_sp.sp_backend.errors import InputError, WanSPError

PROMPTS = ['a heron, "grey", takes off', "../../鷺: $HOME/a\\b %s {0} " + "and on " * 200 + "it flies"]
ANIMATE = "--image first.png --pose-video clip.mov --face-video clip.mov --segment-frames 5"


@pytest.fixture
def run(folder, tmp_path, monkeypatch):
    """`run(flags, *words)`: the status of a small run in a fresh folder, which has a `prompts.txt`."""

    def run(flags, *words, kind="t2v"):
        small = "generate --height 32 --width 32 --frames 5 --steps 2 --devices cpu --model"
        return main([*small.split(), str(folder(kind)), *flags.split(), *words])

    monkeypatch.chdir(tmp_path)
    Path("prompts.txt").write_text("\n".join(PROMPTS), "utf-8")
    return run


def read(file):
    """The frames of an mp4, and its record."""
    with av.open(str(file)) as container:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
        return frames, json.loads(Path(f"{file}.json").read_bytes())


def names(folder="out"):
    """All that is in a folder, but for the records of its videos."""
    found = {file.name for file in Path(folder).iterdir()}
    return sorted(found - {f"{name}.json" for name in found})


def stamps(folder="out"):
    states = {name: Path(folder, name).stat() for name in names(folder)}
    return {name: (x.st_ino, x.st_mtime_ns) for name, x in states.items()}


def before_each_call(monkeypatch, owner, name, action):
    """Call `action` with the number of each call of a function. Returns the list of those numbers."""
    function, calls = getattr(owner, name), []

    def wrapper(*args, **kwargs):
        calls.append(len(calls) + 1)
        action(len(calls))
        return function(*args, **kwargs)

    monkeypatch.setattr(owner, name, wrapper)
    return calls


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("a14b", "--sp-degree 2 --guidance-2 2"),
        exhaustive("5b-i2v", "--sp-degree 2 --image first.png --solver dpm++"),
        exhaustive("v2v", "--video clip.mov --solver euler"),
        exhaustive("vace", "--video clip.mov --reference first.png --shift 5"),
        exhaustive("animate", f"{ANIMATE} --frames 7 --solver euler"),
        exhaustive("t2v", "--sp-degree 2 --causal --block-frames 1 --prompt-at 1 later --solver euler"),
    ],
)
def test_each_video_is_the_one_of_a_single_run(run, ranks, film, monkeypatch, kind, flags):
    ranks(2)
    models.picture().save("first.png")
    film([np.asarray(frame) for frame in models.clip(7)], "clip.mov", rate=30 if kind == "animate" else 16)
    loads = before_each_call(monkeypatch, generate, "load_pipeline", lambda _: None)
    assert run(f"{flags} --prompts prompts.txt --count 2 --seed 7 --output a/b", kind=kind) == 0
    assert names("a/b") == ["0001-seed7.mp4", "0001-seed8.mp4", "0002-seed7.mp4", "0002-seed8.mp4"]
    assert loads == [1]
    assert len({read(Path("a/b", name))[0].tobytes() for name in names("a/b")}) == 4

    assert run(f"{flags} --seed 8 --prompt", PROMPTS[1], kind=kind) == 0
    (frames, record), (alone, its_record) = read("a/b/0002-seed8.mp4"), read("out.mp4")
    assert np.array_equal(frames, alone)
    assert record == {**its_record, "digest": record["digest"]}
    assert record.items() >= {"prompt": PROMPTS[1], "seed": 8, "steps": 2, "width": 32}.items()


def test_a_rerun_makes_only_what_is_missing_and_replaces_nothing_else(run, stock, capsys):
    def rerun(more=""):
        before = stamps()
        assert run(f"--prompts prompts.txt --seed 7 --lora lora.safetensors {more}") == 0
        return sorted(name for name, _ in stamps().items() - before.items())

    Path("out").mkdir()
    Path("out/0001-seed7.mp4").write_text("the user's own")
    save_file(files.distillation_lora(stock().transformer, 0)[0], "lora.safetensors")
    assert rerun() == ["0001-seed7-2.mp4", "0002-seed7.mp4"]
    assert rerun("--weight-placement offload --shift 3") == []  # That shift is the model's.

    whole = Path("out/0002-seed7.mp4").read_bytes()
    Path("out/0002-seed7.mp4").write_bytes(whole[:-10])
    assert rerun() == ["0002-seed7.mp4"]
    assert Path("out/0002-seed7.mp4").stat().st_size == len(whole)

    Path("prompts.txt").write_text(f"{PROMPTS[0]}\nit lands\n")
    assert rerun() == ["0002-seed7-2.mp4"]
    assert "0002-seed7.mp4 (another prompt)" in capsys.readouterr().err
    assert read("out/0002-seed7-2.mp4")[1]["prompt"] == "it lands"

    Path("prompts.txt").write_text(PROMPTS[0])
    assert rerun("--guidance 2") == ["0001-seed7-3.mp4"]
    save_file(files.distillation_lora(stock().transformer, 1)[0], "lora.safetensors")  # It was trained on.
    assert rerun() == ["0001-seed7-4.mp4"]


def test_a_failure_and_ctrl_c_cost_one_video_each_and_a_random_seed_resumes(run, monkeypatch, capsys):
    def fail(call):
        if error := {1: RuntimeError("a bug"), 3: KeyboardInterrupt(), 4: WanSPError("NaN")}.get(call):
            raise error

    before_each_call(monkeypatch, video_maker, "write_image", fail)
    flags = "--prompt heron --count 3 --frames 1"
    assert run(flags) == 130
    (second,) = names()
    seed = int(second.removeprefix("0001-seed").removesuffix(".png")) - 1
    assert "RuntimeError: a bug" in capsys.readouterr().err
    assert run(flags) == 1
    assert "1 of 2 videos failed" in capsys.readouterr().err
    before = stamps()
    assert run(flags) == 0
    assert names() == [f"0001-seed{seed + step}.png" for step in range(3)]
    assert stamps().items() > before.items()


@pytest.mark.parametrize("frames", [1, 5])
def test_a_file_holds_no_prompt_and_resumes_without_its_record(run, capsys, frames):
    flags = f"--count 1 --seed 7 --frames {frames} --prompt"
    assert run(flags, "a heron") == 0
    (file,) = (Path("out", name) for name in names())
    assert b"heron" not in file.read_bytes()
    assert json.loads(read_comment(file)).keys() == {"digest", "first_seed", "format", "wan_sp"}
    Path(f"{file}.json").unlink()
    assert run(flags, "a heron") == run(flags, "a heron", "--embed-settings") == 0
    assert names() == [file.name]
    assert run(flags, "a crane", "--embed-settings") == run(flags, "a crane") == 0
    assert "(another prompt or setting)" in capsys.readouterr().err
    other = file.with_stem(f"{file.stem}-2")
    assert set(Path("out").iterdir()) == {file, other}
    assert json.loads(read_comment(other))["prompt"] == "a crane"


@pytest.fixture
def is_made_again(run, monkeypatch):
    """`is_made_again(flags)`: whether a run finds its picture missing. The first one makes it."""

    def stop(*_, **__):
        raise KeyboardInterrupt

    def is_made_again(flags):
        status = run(f"--prompt heron --count 1 --seed 7 --frames 1 {flags}")
        assert status in (0, 130)
        monkeypatch.setattr(generate, "encode_prompts", stop)
        return status == 130

    return is_made_again


def test_another_key_of_a_torch_file_is_another_model(is_made_again, stock):
    state = {files.original(name): x for name, x in stock().transformer.state_dict().items()}
    torch.save({"generator": state, "generator_ema": {name: x * 0.9 for name, x in state.items()}}, "m.pt")
    keys = "generator", "generator", "generator_ema"
    assert [is_made_again(f"--transformer m.pt:{key}") for key in keys] == [False, False, True]


def test_a_loras_alpha_and_each_of_its_bytes_count(is_made_again, stock):
    def save(alpha, weight):
        down = torch.zeros(rank, width)
        down[rank // 3, 1] = weight
        layer = "base_model.model.blocks.0.attn1.to_q"
        tensors = {f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": torch.ones(width, rank)}
        save_file(tensors, "adapter_model.safetensors")
        Path("adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": alpha}))
        return is_made_again("--lora adapter_model.safetensors")

    width = stock().transformer.blocks[0].attn1.to_q.in_features
    rank = 5_000_000 // width  # 40 MB
    assert [save(4, 1), save(4, 1), save(8, 1), save(4, 2)] == [False, False, True, True]


def test_a_new_hub_revision_is_another_model(is_made_again, folder, tmp_path, monkeypatch):
    publish(monkeypatch, tmp_path, "some/wan", "a" * 40, folder())
    assert [is_made_again("--model some/wan") for _ in range(2)] == [False, False]
    assert json.loads(Path("out/0001-seed7.png.json").read_bytes())["model"]["name"] == f"some/wan@{'a' * 40}"
    snapshot = publish(monkeypatch, tmp_path, "some/wan", "b" * 40, folder())
    weights = snapshot / "transformer" / "diffusion_pytorch_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    assert is_made_again("--model some/wan")


def test_the_recipe_beside_a_lora_counts(is_made_again, stock):
    def save(shift):
        Path("lora/causal.json").write_text(json.dumps({"format": 1, "shift": shift}))
        return is_made_again("--causal --lora lora")

    Path("lora").mkdir()
    save_file(files.distillation_lora(stock().transformer)[0], "lora/lora.safetensors")
    assert [save(3), save(3.0), save(5)] == [False, False, True]


def test_a_given_seed_resumes_without_being_given_again(run):
    flags = "--prompt heron --count 3 --frames 1 --profile"
    assert run(f"{flags} --seed 10001") == 0
    Path("out/0001-seed10001.png").unlink()
    assert run(flags) == 0
    assert names() == [*(f"0001-seed1000{x}.png" for x in (1, 2, 3)), "run-2.trace.json", "run.trace.json"]


@pytest.mark.parametrize(
    ("seeds", "first"),
    [([10001], 10001), ([7, 8], 7), ([51230001, 51230002], 51230000), ([51230001, 51230003], 51230001)],
)
def test_names_alone_tell_a_drawn_seed_from_a_given_one(tmp_path, seeds, first):
    for seed in seeds:
        (tmp_path / f"0001-seed{seed}.mp4").touch()
    assert batch.first_seed(tmp_path, 3) == first


@pytest.mark.parametrize(
    ("frames", "owner", "name"), [(5, av, "open"), (1, Image.Image, "save"), (1, record, "as_json")]
)
def test_a_full_disk_stops_the_batch(run, monkeypatch, capsys, frames, owner, name):
    def write(*args, **kwargs):
        if len(made) > 1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return function(*args, **kwargs)

    made, function = before_each_call(monkeypatch, generate, "denoise", lambda _: None), getattr(owner, name)
    monkeypatch.setattr(owner, name, write)
    assert run(f"--prompt heron --count 12 --seed 7 --frames {frames}") == 1
    last = capsys.readouterr().err.splitlines()[-1]
    assert "Stopped at video 2 of 12" in last
    assert os.strerror(errno.ENOSPC) in last
    assert (made, len(names())) == ([1, 2], 1)


def test_prompts_beyond_the_text_length_are_said_once(run, capsys):
    Path("prompts.txt").write_text("heron\na heron takes off\na heron lands again\n")
    assert run("--prompts prompts.txt --count 2 --frames 1 --text-tokens 8") == 0
    (line,) = (x for x in capsys.readouterr().err.splitlines() if "text length" in x)
    assert "'a heron takes off' has 19 tokens" in line
    assert "2 prompts are too long" in line


def test_a_name_that_another_run_takes_meanwhile_is_left_to_it(run, monkeypatch):
    theirs = Path("out/0001-seed7.mp4")
    before_each_call(monkeypatch, video_maker, "write_video", lambda _: theirs.write_text("theirs"))
    assert run("--prompt heron --count 1 --seed 7") == 0
    assert (theirs.read_text(), names()) == ("theirs", ["0001-seed7-2.mp4", theirs.name])


@pytest.mark.exhaustive
@pytest.mark.parametrize(("lost", "kept"), [(1, 2), (2, 1)])
def test_a_dead_worker_costs_one_video(run, ranks, referee, stock, tmp_path, monkeypatch, capsys, lost, kept):
    def plant(call):
        if call == lost:
            ranks(2).pool.submit(
                faults.plant, ("kill", 1, "attention", tmp_path / "mark"), local=True
            ).result()

    ranks(2)
    save_file(files.distillation_lora(stock().transformer)[0], "lora.safetensors")
    before_each_call(monkeypatch, generate, "denoise", plant)
    flags = "--prompts prompts.txt --seed 7 --sp-degree 2 --lora lora.safetensors --profile"
    assert run(flags) == 1
    referee.forgive()
    assert f"000{lost}-seed7.mp4 failed: " in capsys.readouterr().err
    assert names() == [name := f"000{kept}-seed7.mp4", "run.trace.json"]
    shutil.move("out", "after a death")
    assert run(flags) == 0
    assert np.array_equal(read(f"after a death/{name}")[0], read(f"out/{name}")[0])


@pytest.mark.parametrize(
    ("name", "encoding", "text"),
    [
        ("notepad.txt", "utf-8-sig", '\r\n a heron, "grey" \r\n\r\n \t\r\n"Kō" 鷺\r\n\r\n'),
        ("old mac.txt", "utf-8", 'a heron, "grey"\r"Kō" 鷺'),
        ("unicode text.txt", "utf-16", '"a heron, ""grey"""\t\r\n\t\r\n"""Kō"" 鷺"\t\r\n'),
        ("semicolons.csv", "utf-8", 'Text;\r\na heron, "grey";\r\n;\r\n"""Kō"" 鷺";\r\n'),
        ("notes.txt", "utf-8-sig", '# "birds --w 8\na heron, "grey"\n  #a crane\n"Kō" 鷺\n#'),
        ("notes.csv", "utf-8", '# birds, "all\nprompt\n"a heron, ""grey"""\n# a, b\n"""Kō"" 鷺"'),
        ("sheet.CSV", "utf-8-sig", 'Prompt,\r\n"a heron, ""grey""",\r\n,\r\n"""Kō"" 鷺",\r\n'),
    ],
    ids=lambda x: x[:9],
)
def test_a_prompt_file_reads_the_same_however_it_was_saved(tmp_path, name, encoding, text):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_prompts(tmp_path / name) == ['a heron, "grey"', '"Kō" 鷺']


@pytest.mark.parametrize(("name", "end"), [("a.txt", "\r\n"), ("a.csv", "\n")])
def test_a_spreadsheets_cell_of_several_lines_is_one_prompt_and_other_marks_are_text(tmp_path, name, end):
    plain = ['it "lands" on 12" of snow', "heron #2 --grey and tall-- flies -- 3 times"]
    (tmp_path / name).write_bytes(end.join(['"a heron\n# at dawn"', '"#1 fan"', *plain]).encode("utf-16"))
    assert read_prompts(tmp_path / name) == ["a heron\n# at dawn", "#1 fan", *plain]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "\n \n", "has no prompts"),
        ("a.txt", "1\ta heron\n2\tit lands\n", "several columns"),
        ("a.csv", "a heron\nit lands,7\n", "Line 2 .* has 2 columns"),
        ("a.csv", "seed;prompt\n7;a heron\n", "Line 1 .* has 2 columns"),
        ("a.csv", "a heron;7\nit lands;8\n", "Line 1 .* has 2 columns"),
        ("a.jsonl", '{"prompt": "a heron"}\n', "is JSON"),
        ("a.csv", "My herons\n\nprompt\na heron\n", "text above its heading"),
        ("a.csv", '"a heron" lands\n', "Line 1 .* is not valid"),
        ("a.txt", "# only this\n", "has no prompts"),
        ("a.txt", "# sizes\n\na heron --w 832 --h 480\nb\nc --d 1\n", "Line 3 .* option --w.*options: 5"),
        ("a.txt", "a heron --n blur\n", "Line 1 .* option --n"),
        ("a.csv", 'prompt\n"a heron, grey --ar 16:9"\n', "Line 2 .* option --ar"),
        ("a.txt", 'a\n"a heron\nit lands\non 12"\n', "Line 2 .* opens a quote"),
        ("a.txt", 'a\r\n"a heron\r\non 12"\r\n', "Line 2 .* opens a quote"),
        ("a.csv", 'a\n"a heron', "Line 2 .* opens a quote"),
        ("a.csv", '"a"\n"a heron\n"it lands"\n', "Line 2 .* opens a quote"),
        *(
            (x, 'a\n"a heron\n' + "it lands\n" * 100_000, "Line 2 .* opens a quote")
            for x in ("a.txt", "a.csv")
        ),
    ],
    ids=lambda x: x[:20],
)
def test_a_file_that_is_no_list_of_prompts_is_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_prompts(tmp_path / name)


def test_a_file_is_known_by_its_content_and_not_by_its_name():
    def made(**changes):
        return {"seed": 1, "lora": [{"name": "a.pt:x", "digest": "12", "strength": 1.0} | changes]}

    others = made(name="b.pt:x", strength=1), made(digest="34"), made(strength=0.5)
    assert [differences(made(), each) for each in others] == [[], ["lora"], ["lora"]]
    assert [digest_of(made()) == digest_of(each) for each in others] == [True, False, False]
    assert [record_v1.differences(made(), made(name=x)) for x in ("b.pt:x", "a.pt:y")] == [[], ["lora"]]
