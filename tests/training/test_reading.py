"""Configs and data sets, as people, spreadsheets and Windows save them."""

import wave

import numpy as np
import pytest
from PIL import Image

from wan_sp.sp_backend.errors import InputError
from wan_sp.training.config import TrainingConfig, read_config
from wan_sp.training.data import text as text_files
from wan_sp.training.data.captions import Clip, list_clips
from wan_sp.training.data.clips import ClipSpec, inspect_clip, read_clip

FIRST, SECOND = 'un héron; il dit "non", et part', "two\nlines"
CSV = 'video,caption\nclips/a.mp4,"un héron; il dit ""non"", et part"\nclips/B.mp4,"two\nlines"\n'
JSONL = '{"video": "clips/a.mp4", "caption": "un héron; il dit \\"non\\", et part"}\n'
JSONL += '{"Path": "clips/B.mp4", "Text": "two\\nlines", "tags": ["x"]}\n'
TOML = "model = 'Wan-AI/x'\ndata = 'clips'\noutput = 'héron'\nmethod = 'full'\ncausal = true\nsteps = 2000\n"
SAVED = {
    "clean": str.encode,
    "a BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16, big-endian, with CR": lambda text: ("\ufeff" + text.replace("\n", "\r")).encode("utf-16-be"),
    "blank lines at both ends": lambda text: f"\n \n{text}\n\n".encode(),
}


@pytest.fixture
def clips(tmp_path):
    (tmp_path / "clips").mkdir()
    for name in ("a.mp4", "B.mp4"):
        (tmp_path / "clips" / name).touch()
    return [Clip(tmp_path / "clips/a.mp4", {0: FIRST}), Clip(tmp_path / "clips/B.mp4", {0: SECOND})]


def written(file, content):
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return file


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
def test_however_text_is_saved_it_reads_the_same(tmp_path, clips, saved):
    assert list_clips(written(tmp_path / "a.csv", saved(CSV))) == (clips, [])
    assert list_clips(written(tmp_path / "a.JSONL", saved(JSONL))) == (clips, [])
    written(tmp_path / "clips/a.txt", saved(FIRST))
    written(tmp_path / "clips/b.TXT", saved(SECOND))
    written(tmp_path / "clips/._a.mp4", b"")
    assert list_clips(tmp_path / "clips") == (clips, [])
    expected = TrainingConfig(
        "Wan-AI/x", tmp_path / "clips", tmp_path / "héron", method="full", causal=True, steps=2000
    )
    assert read_config(written(tmp_path / "a.toml", saved(TOML))) == expected


@pytest.mark.parametrize(
    ("caption", "encoding"),
    [("苍鹭起飞", "gbk"), ("a woman in 汉服", "gbk"), ("アオサギが飛ぶ", "shift_jis"), ("héron", "cp1252")],
)
def test_a_legacy_encoding_is_refused_and_the_same_text_in_unicode_is_read(
    tmp_path, clips, caption, encoding
):
    table = f"video,caption\nclips/a.mp4,{caption}\n"
    with pytest.raises(InputError, match=r"a\.csv' is in a legacy encoding.* save it as UTF-8"):
        list_clips(written(tmp_path / "a.csv", table.encode(encoding)))
    written(tmp_path / "clips/a.txt", caption.encode(encoding))
    written(tmp_path / "clips/B.txt", caption.encode("utf-16"))
    found, (problem,) = list_clips(tmp_path / "clips")
    assert found == [Clip(clips[1].file, {0: caption})]
    assert "a.txt' is in a legacy encoding" in problem


@pytest.mark.parametrize(
    "text",
    [
        CSV.replace("o,c", "o;c").replace("4,", "4;"),
        "sep=;\n" + CSV.replace("o,c", "o;c").replace("4,", "4;"),
        CSV.replace("o,c", "o\tc").replace("4,", "4\t"),
        CSV.replace("o,c", "o, c").replace("4,", "4, "),
        CSV.replace("video,caption", '"File Name", PROMPT ,,'),
        'My "video, caption list,,\n,,\n' + CSV,
        CSV.replace("\nclips", "\n,\n\nclips"),
        CSV.replace("clips/a", ".\\Clips\\A"),
        CSV.replace("video", "id,video").replace("clips", "1,clips").replace("caption", "caption,text"),
    ],
)
def test_a_table_from_a_spreadsheet_reads_like_a_clean_one(tmp_path, clips, text):
    assert list_clips(written(tmp_path / "a.csv", text)) == (clips, [])


VIDEOS, PROMPTS = "clips/a.mp4\nclips/B.mp4\n", "un héron\ntwo, wading\n"
LAYOUTS = {
    "metadata.csv": {"metadata.csv": 'video,prompt\nclips/a.mp4,un héron\nclips/B.mp4,"two, wading"\n'},
    "an image column": {"Metadata.CSV": "image;prompt\nclips/a.mp4;un héron\nclips/B.mp4;two, wading\n"},
    "both columns": {
        "metadata.csv": "image;path;text\nthumbnail.png;clips/a.mp4;un héron\nclips/B.mp4;;two, wading\n"
    },
    "metadata.jsonl": {
        "metadata.jsonl": '{"video_path": "clips/a.mp4", "caption": "un héron", "image": {"id": 1}}\n'
        '{"image_path": "clips/B.mp4", "caption": "two, wading"}\n'
    },
    "two lists": {"videos.txt": VIDEOS, "prompt.txt": PROMPTS},
    "two spaced lists": {"captions.txt": PROMPTS, "Images.txt": '".\\clips\\a.mp4"\n\nclips/B.mp4'},
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_other_trainers_layouts_are_read_from_their_folder_or_any_of_their_files(tmp_path, clips, layout):
    expected = [Clip(clips[0].file, {0: "un héron"}), Clip(clips[1].file, {0: "two, wading"})]
    for saved in SAVED.values():
        files = [written(tmp_path / name, saved(text)) for name, text in layout.items()]
        for data in (tmp_path, *files):
            assert list_clips(data) == (expected, [])


def test_a_listing_gives_way_to_a_full_set_of_caption_files_and_either_way_says_so(tmp_path, clips):
    written(tmp_path / "metadata.csv", "video,caption\nclips/a.mp4,listed\n")
    with pytest.warns(UserWarning, match=r"leaves out 1 .* 'B\.mp4'"):
        assert list_clips(tmp_path) == ([Clip(clips[0].file, {0: "listed"})], [])
    written(tmp_path / "clips/a.txt", FIRST)
    choice, missing = list_clips(tmp_path)[1]
    assert ("give it as data" in choice, "B.mp4' has no caption" in missing) == (True, True)
    (tmp_path / "clips/B.txt").write_bytes("猫在草地上".encode("gbk"))
    assert "B.txt' is in a legacy encoding" in list_clips(tmp_path)[1][1]
    written(tmp_path / "clips/B.txt", SECOND)
    with pytest.warns(UserWarning, match=r"metadata\.csv' is not used"):
        assert list_clips(tmp_path) == (clips, [])


@pytest.mark.filterwarnings("error")
def test_every_picture_and_video_in_a_folder_is_a_clip_and_nothing_else_is(tmp_path, film):
    draws = np.random.default_rng(0)
    frames = draws.integers(0, 256, (5, 16, 16, 3), np.uint8)
    formats = {"a.avif": "AVIF", "b.JFIF": "JPEG", "c.jpg_large": "JPEG", "d": "PNG", "e.tga": "TGA"}
    for name, kind in formats.items():
        Image.fromarray(frames[0]).save(tmp_path / name, kind)
    film(frames).rename(tmp_path / "f.qt")
    film(frames, "g.mpg", "mpeg2video", "yuv420p", rate=25).rename(tmp_path / "g.vob")
    files = sorted(tmp_path.iterdir())
    for file in files:
        written(file.with_suffix(".txt"), file.stem)
    np.savez(tmp_path / "a.npz", draws.normal(size=2**16))
    for name, content in {
        "a.json": "{}",
        "README.md": "BMX",
        "a.pt": draws.bytes(2**18),
        "empty": "",
    }.items():
        written(tmp_path / name, content)
    with wave.open(str(tmp_path / "a.wav"), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(1600))
    assert list_clips(tmp_path) == ([Clip(file, {0: file.stem}) for file in files], [])
    assert [inspect_clip(file, ClipSpec(16, 16, 13, 16)).frames for file in files[:6]] == [1] * 5 + [5]


def test_a_picture_that_cannot_be_read_is_named_rather_than_left_out(tmp_path):
    for name in ("a.heic", "b"):
        written(tmp_path / name, b"\0\0\0\x18ftypheic" + bytes(64))
    written(tmp_path / "a.txt", "a heron")
    (clip,), (problem,) = list_clips(tmp_path)
    assert "b' has no caption" in problem
    with pytest.raises(InputError, match=r"a\.heic' cannot be read .* give a PNG or JPEG"):
        inspect_clip(clip.file, ClipSpec(16, 16, 13, 16))


def test_an_avif_in_a_table_gives_what_its_png_gives(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (16, 16, 4), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.avif")
    with Image.open(tmp_path / "a.avif") as decoded:
        decoded.save(tmp_path / "a.png")
    found, _ = list_clips(written(tmp_path / "a.csv", "image,caption\na.avif,a\na.png,a\n"))
    avif, png = (read_clip(clip.file, ClipSpec(16, 16, 13, 16)) for clip in found)
    assert len(avif) == 1
    assert np.array_equal(avif, png)


def test_names_in_another_letter_case_are_found_in_linear_time(tmp_path, monkeypatch):
    (tmp_path / "clips").mkdir()
    files = [written(tmp_path / f"clips/clip{number}.mp4", "") for number in range(200)]
    table = "video,caption\n" + "".join(f"Clips/{file.name.upper()},a\n" for file in files)
    fold, calls = text_files.folded, []
    monkeypatch.setattr(text_files, "folded", lambda name: calls.append(name) or fold(name))
    found, problems = list_clips(written(tmp_path / "a.csv", table))
    assert not problems
    assert all(clip.file.samefile(file) for clip, file in zip(found, files, strict=True))
    assert len(calls) < 4 * len(files)


def test_lists_that_do_not_pair_up_are_refused(tmp_path, clips):
    written(tmp_path / "videos.txt", VIDEOS)
    written(tmp_path / "prompt.txt", "only one\n")
    with pytest.raises(InputError, match=r"has 2 lines and 'prompt\.txt' has 1"):
        list_clips(tmp_path)
    written(tmp_path / "prompt.txt", "\ntwo\n")
    found, (problem,) = list_clips(tmp_path)
    assert (found, problem[:6]) == ([Clip(clips[1].file, {0: "two"})], "Line 1")
    written(tmp_path / "metadata.csv", CSV)
    with pytest.raises(InputError, match="give the one to use as data"):
        list_clips(tmp_path)


def test_captions_may_change_within_a_clip(tmp_path, clips):
    table = written(
        tmp_path / "a.csv", "video;caption;From Frame\nclips/a.mp4;then;13,0\nclips/a.mp4;first;\n"
    )
    assert list_clips(table) == ([Clip(clips[0].file, {0: "first", 13: "then"})], [])


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.csv", "clips/a.mp4,a heron\n", "no header"),
        ("a.csv", "video,caption\nclips/a.mp4,a heron, wading\n", "Line 2 .* more cells"),
        ("a.csv", 'video,caption\nclips/a.mp4,"a heron\nclips/B.mp4,two\n', "Line 2 .* close its quotes"),
        ("a.csv", "video,prompt,text\n", "both 'prompt' and 'text'"),
        ("a.csv", "video,caption\n", "no clips"),
        ("a.csv", "PK\3\4\0\0", "not plain text"),
        ("a.xlsx", "", "not a folder, .csv or .jsonl"),
        ("a.jsonl", JSONL + "{video}", "Line 3 .* not JSON"),
        ("a.jsonl", '["clips/a.mp4"]', "Line 1 .* is not like"),
    ],
)
def test_a_table_that_cannot_be_read_is_refused_by_line(tmp_path, clips, name, text, words):
    with pytest.raises(InputError, match=words):
        list_clips(written(tmp_path / name, text))


def test_every_faulty_row_is_named(tmp_path, clips):
    rows = [
        "clips/a.mp4,,0",
        ",b,0",
        "clips/c.mp4,c,0",
        "clips/a.mp4,d,1.5",
        "clips/a.mp4,e,4",
        "clips/a.mp4,f,4",
    ]
    found, problems = list_clips(written(tmp_path / "a.csv", "\n".join(["video,caption,from_frame", *rows])))
    words = [
        "no caption",
        "no video",
        "not there",
        "whole number",
        "second caption",
        "no caption from frame 0",
    ]
    assert found == []
    assert [word in problem for word, problem in zip(words, problems, strict=True)] == [True] * 6
    assert [problem.split()[1] for problem in problems[:5]] == ["2", "3", "4", "5", "7"]


def test_keys_and_words_may_be_in_any_case(tmp_path, clips):
    odd = TOML.replace("method = 'full'", "Method = 'FULL'").replace("true", "TRUE").replace("2000", "2e3")
    assert read_config(written(tmp_path / "a.toml", odd)) == read_config(written(tmp_path / "b.toml", TOML))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("lerning_rate = 1e-4", "'lerning_rate' .* did you mean 'learning_rate'"),
        ("[optimizer]", "'optimizer' .* no tables"),
        ("STEPS = 3", "given twice"),
        ("batch_size = 0", "whole number from 1"),
        ("batch_size = 1.5", "whole number"),
        ("batch_size = true", "whole number"),
        ("learning_rate = '1e-4'", "without quotes"),
        ("learning_rate = nan", "number from 0 to 1"),
        ("learning_rate = 0,001", "line 7"),
        ("precision = 'fp16'", "use one of 'auto', 'bf16', 'fp32'"),
        ('cache = "C:\\new\\tmp"', "single quotes"),
        ('cache = "C:\\Users"', "single quotes"),
        ("epochs = 3", "both steps and epochs"),
        ("init_lora = 'a.safetensors'", "no effect without method = 'lora'"),
        ("lora_rank = 8", "no effect without method = 'lora'"),
        ("sample_every = 8", "no effect without sample_prompts"),
    ],
)
def test_a_faulty_key_is_named(tmp_path, line, words):
    with pytest.raises(InputError, match=words):
        read_config(written(tmp_path / "a.toml", TOML + line))


def test_a_clip_is_cropped_about_its_middle_and_cut_to_whole_latent_frames(film, tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (24, 16, 48, 3), np.uint8)
    file = film(frames, rate=32)
    assert np.array_equal(read_clip(file, ClipSpec(16, 32, 81, 16)), frames[:18:2, :, 8:40])
    assert len(read_clip(file, ClipSpec(16, 32, 5, 16))) == 5
    Image.fromarray(frames[0]).save(tmp_path / "still.png")
    assert np.array_equal(read_clip(tmp_path / "still.png", ClipSpec(16, 16, 81, 16)), frames[:1, :, 16:32])


def test_damage_in_the_middle_of_a_clip_is_found(film):
    frames = np.random.default_rng(0).integers(0, 256, (9, 16, 16, 3), np.uint8)
    good, bad = film(frames, "good.mov"), film(frames, "bad.mov")
    data = bad.read_bytes()
    bad.write_bytes(data[: len(data) // 2] + bytes(1500) + data[len(data) // 2 + 1500 :])
    assert inspect_clip(good, ClipSpec(16, 16, 9, 16)) == (1, 9)
    with pytest.raises(InputError, match=r"bad\.mov' is damaged"):
        inspect_clip(bad, ClipSpec(16, 16, 9, 16))
    assert inspect_clip(bad, ClipSpec(16, 16, 1, 16)) == (1, 2)


def test_a_phones_clip_has_the_aspect_at_which_it_is_shown(film):
    file = film(np.zeros((5, 16, 32, 3), np.uint8), turn=(90,))
    assert inspect_clip(file, ClipSpec(16, 16, 9, 16)) == (0.5, 5)


def test_a_cell_that_is_no_path_is_named_and_a_tilde_is_only_a_letter(tmp_path):
    (tmp_path / "~a.mp4").touch()
    found, (problem,) = list_clips(
        written(tmp_path / "a.csv", f"video,caption\n~a.mp4,a\n{'a heron ' * 99},b\n")
    )
    assert found == [Clip(tmp_path / "~a.mp4", {0: "a"})]
    assert "not there" in problem
