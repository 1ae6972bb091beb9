import gc
import socket
import wave
from fractions import Fraction
from functools import partial
from itertools import islice
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from wan_sp.media import video_decode
from wan_sp.media.images import as_mask, read_image
from wan_sp.media.video_read import read_frames, video_shape
from wan_sp.sp_backend.errors import InputError

NOISE = np.random.default_rng(0).integers(0, 256, (3, 15, 21, 3), np.uint8)
COLOURS = np.array([[200, 30, 40], [20, 180, 60], [30, 60, 220], [10, 10, 10], [245, 245, 245]], np.uint8)
LOSSLESS = {"options": {"qp": "0"}}


def flat(colours, height=16, width=32):
    return [np.full((height, width, 3), colour, np.uint8) for colour in colours]


def read(file, fps=16, size=None):
    return np.stack(list(read_frames(file, fps, size or tuple(map(round, video_shape(file))))))


def test_a_tag_that_is_not_utf8_does_not_matter(film):
    file = film(NOISE)
    before, after = file.read_bytes().split(b"VideoHandler")
    file.write_bytes(before + b"Vid\xe9oHandler" + after)
    assert np.array_equal(read(file), NOISE)


def numbered(count):
    return flat(range(0, 8 * count, 8))


def numbers(file, fps):
    return (read(file, fps).mean((1, 2, 3)) / 8).round().astype(int).tolist()


@pytest.mark.parametrize("name", ["clip.mov", "鷺 é %d.mov", "concat:a|b.mov", "pipe:0.mov", "-x.mov"])
def test_odd_sizes_and_names(film, tmp_path, monkeypatch, name):
    film(NOISE, name)
    monkeypatch.chdir(tmp_path)
    assert np.array_equal(read(Path(name)), NOISE)


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_a_phone_video_is_turned_upright(film, quarters, is_mirrored):
    stored = np.rot90(NOISE[:, :, ::-1] if is_mirrored else NOISE, -quarters, (1, 2))
    assert np.array_equal(read(film(stored, turn=(90 * quarters, is_mirrored))), NOISE)


@pytest.mark.parametrize(("turn", "aspect"), [(None, 4), ((90,), 1 / 4)])
def test_pixels_that_are_not_square_count_in_the_shape(film, turn, aspect):
    file = film(flat(COLOURS), "a.mp4", "libx264", "yuv420p", turn=turn, sample_aspect_ratio=Fraction(2))
    width, height = video_shape(file)
    assert width / height == aspect


@pytest.mark.parametrize("pixels", ["yuv420p", "yuv444p", "yuv420p10le"])
@pytest.mark.parametrize(("extent", "color_range"), [("tv", 1), ("pc", 2)])
@pytest.mark.parametrize(("matrix", "colorspace"), [("bt709", 1), ("bt601", 6), ("bt2020", 9)])
def test_each_matrix_range_and_depth_gives_the_same_colours(
    film, pixels, extent, color_range, matrix, colorspace
):
    tags = {"color_range": color_range, "colorspace": colorspace, **LOSSLESS}
    scale = f"out_color_matrix={matrix}:out_range={extent}"
    file = film(flat(COLOURS), "a.mp4", "libx264", pixels, scale=scale, **tags)
    assert np.abs(read(file).astype(int) - flat(COLOURS)).max() <= 2


@pytest.mark.parametrize(("size", "matrix"), [((480, 832), "bt601"), ((720, 1280), "bt709")])
def test_a_matrix_that_is_not_named_is_guessed_as_players_do(film, size, matrix):
    frames = flat(COLOURS[:2], *size)
    file = film(frames, "a.y4m", "wrapped_avframe", "yuv420p", scale=f"out_color_matrix={matrix}")
    assert np.abs(read(file).astype(int) - frames).max() <= 2


@pytest.mark.parametrize("pixels", ["gray", "gray16le"])
def test_grey(film, pixels):
    frames = flat([0, 10, 128, 245, 255])
    assert np.abs(read(film(frames, "a.mkv", "ffv1", pixels)).astype(int) - frames).max() <= 1


@pytest.mark.parametrize(
    ("primaries", "red"),  # BT.709's red, in linear light.
    [(9, (0.6274, 0.0691, 0.0164)), (12, (0.8225, 0.0332, 0.0171))],
)
def test_a_wide_gamut_is_converted(film, primaries, red):
    stored = ((0.5 * np.array(red) + 0.1) ** (1 / 2.4) * 255).round()
    file = film(flat([stored]), "a.mp4", "libx264rgb", color_primaries=primaries, **LOSSLESS)
    assert np.abs(read(file) - np.array([0.6, 0.1, 0.1]) ** (1 / 2.4) * 255).max() <= 2


@pytest.mark.parametrize(("transfer", "name"), [(16, "PQ"), (18, "HLG")])
def test_hdr_is_refused_by_name(film, transfer, name):
    with pytest.raises(InputError, match=rf"is HDR video \({name}\)"):
        video_shape(film(flat(COLOURS), "a.mp4", "libx264", "yuv420p10le", color_trc=transfer))


@pytest.mark.parametrize("how", [("a.mov", "png", "rgba"), ("a.webm", "libvpx-vp9", "yuva420p")])
def test_what_is_transparent_is_white_whatever_it_hides(film, how):
    frames = np.stack([np.dstack([x, np.full(x.shape[:2], 255, np.uint8)]) for x in flat(COLOURS)])
    frames[:, :, :16, 3] = 0
    seen = read(film(frames, *how, options={"lossless": "1"})).astype(int)
    assert (seen[:, :, :16] == 255).all()
    assert np.abs(seen - frames[..., :3])[:, :, 16:].max() <= 2


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi", "a.flv", "a.h264"])
@pytest.mark.parametrize(
    ("rate", "expected"),
    [
        (16, list(range(12))),
        (32, [0, 2, 4, 6, 8, 10]),
        (8, sorted([*range(12)] * 2)),
        (Fraction(30000, 1001), [0, 1, 3, 5, 7, 9, 11]),
    ],
)
def test_other_rates_are_resampled_by_time(film, name, rate, expected):
    file = film(numbered(12), name, "libx264", "yuv420p", rate=rate, options={"qp": "4", "b_strategy": "0"})
    assert numbers(file, 16) == expected


def test_a_variable_rate_holds_each_frame_until_the_next(film):
    file = film(numbered(5), "a.mkv", "ffv1", "bgr0", rate=10, times=[500, 530, 600, 1000, 1100])
    assert numbers(file, 10) == [0, 2, 2, 2, 2, 3, 4]


def test_joined_recordings_play_on(film):
    file = film(numbered(6), "a.ts", "libx264", "yuv420p", **LOSSLESS)
    file.write_bytes(file.read_bytes() * 2)
    assert numbers(file, 16) == [*range(6)] * 2


@pytest.mark.parametrize("suffix", ["gif", "png", "webp", "avif"])
def test_an_animated_picture_is_a_video(tmp_path, suffix):
    first, *rest = map(Image.fromarray, numbered(3))
    file = tmp_path / f"a.{suffix}"
    first.save(file, save_all=True, append_images=rest, duration=[100, 300, 200], lossless=True)
    assert numbers(file, 10) == [0, 1, 1, 1, 2, 2]


@pytest.mark.parametrize("suffix", ["avif", "jp2", "qoi", "tga"])
def test_a_still_in_any_format_gives_what_its_png_gives(tmp_path, suffix):
    paint = np.dstack([np.full_like(NOISE[0], 255), NOISE[1, ..., 0] // 128 * 255])
    Image.fromarray(paint).save(still := tmp_path / f"mask.{suffix}", quality=100)
    Image.fromarray(paint).save(png := tmp_path / "mask.png")
    found, expected = (
        np.stack(list(islice(read_frames(file, 16, (21, 15), partial(as_mask, file=file)), 40)))
        for file in (still, png)
    )
    assert np.array_equal(found, expected)
    assert np.array_equal(found, [paint[..., 3]] * 40)
    with pytest.raises(InputError, match="is a still image"):
        video_shape(still)


def test_a_picture_that_we_do_not_read_is_not_taken_for_a_video_or_for_its_thumbnail(tmp_path):
    Image.fromarray(NOISE[0]).save(avif := tmp_path / "a.avif")
    (tmp_path / "a.heic").write_bytes(avif.read_bytes().replace(b"avif", b"heic"))
    (tmp_path / "a.jxl").write_bytes(b"\xff\x0a" + bytes(64))
    avif.write_bytes(avif.read_bytes()[:-100])
    Image.fromarray(NOISE[0]).save(tmp_path / "a.DNG", "TIFF")
    for file in tmp_path.iterdir():
        for reader in (read_image, video_shape):
            with pytest.raises(InputError, match="give a PNG or JPEG"):
                reader(file)


def test_only_what_is_used_is_decoded_and_converted(film, monkeypatch):
    file, converted = film([*NOISE] * 100, rate=64), []
    damaged = bytearray(file.read_bytes())
    damaged[100_000:200_000] = bytes(100_000)
    file.write_bytes(damaged)
    convert = video_decode._as_image
    monkeypatch.setattr(video_decode, "_as_image", lambda *given: converted.append(0) or convert(*given))
    assert [frame.size for frame in islice(read_frames(file, 16, (8, 4)), 5)] == [(8, 4)] * 5
    assert len(converted) == 5
    with pytest.raises(InputError, match="is damaged"):
        read(file)


def test_decoded_frames_do_not_wait_for_the_garbage_collector(film):
    def held():
        return sum(type(x) in (av.VideoFrame, av.filter.Graph) for x in gc.get_objects())

    file = film(numbered(30), "a.mp4", "libx264", "yuv420p", turn=(90,))
    gc.disable()
    try:
        before = held()
        assert len(read(file, size=(8, 4))) == 30
        assert held() - before < 5
    finally:
        gc.enable()


def test_a_size_that_changes_midway(film):
    file, other = (
        film(flat(COLOURS, side, side), f"{side}.ts", "libx264", "yuv420p", **LOSSLESS) for side in (16, 64)
    )
    file.write_bytes(file.read_bytes() + other.read_bytes())
    assert np.abs(read(file).astype(int) - flat(COLOURS, 16, 16) * 2).max() <= 2


def test_neither_a_path_nor_a_playlist_reaches_anything_else(film, tmp_path):
    other = film(numbered(6), "other.ts", "libx264", "yuv420p")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/other.ts"
        for path in (url, f"file:{other}", f"concat:{other}|{other}"):
            with pytest.raises(InputError, match="give the path of a local file"):
                video_shape(Path(path))
        hls = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        for text in (hls.format(url), hls.format(other), "ffconcat version 1.0\nfile other.ts\n"):
            for file in (tmp_path / "list.m3u8", tmp_path / "list.mp4"):
                file.write_text(text)
                with pytest.raises(InputError, match="is not a video"):
                    video_shape(file)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_what_is_no_video_is_refused(film, tmp_path, capfd):
    whole = film(flat(COLOURS), "a.mp4", "libx264", "yuv420p").read_bytes()
    for content in (b"", b"a heron", whole[: len(whole) // 2], NOISE.tobytes()):
        (file := tmp_path / "bad.mp4").write_bytes(content)
        with pytest.raises(InputError, match="is damaged, or is not a video"):
            video_shape(file)
    with wave.open(str(file), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(1600))
    with pytest.raises(InputError, match="only sound"):
        video_shape(file)
    Image.fromarray(NOISE[0]).save(file, "JPEG")
    with pytest.raises(InputError, match="is a still image"):
        video_shape(file)
    with pytest.raises(InputError, match="at a slant"):
        video_shape(film(NOISE, turn=(30,)))
    assert capfd.readouterr().err == ""
