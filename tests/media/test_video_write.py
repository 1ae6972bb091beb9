import base64
import json
import os
import re
import shutil
import signal
import subprocess
import threading

import numpy as np
import pytest

from wan_sp import WanSPError
from wan_sp.media.video_read import read_frames
from wan_sp.media.video_write import write_video

COLOURS = np.array(
    [[200, 30, 40], [20, 180, 60], [30, 60, 220], [10, 10, 10], [128] * 3, [245] * 3], np.uint8
)
PAGE = """<video muted autoplay src="data:video/mp4;base64,%s"></video><script>
const video = document.querySelector("video"), report = x => console.log(`SEEN ${JSON.stringify(x)} END`)
video.onerror = () => report(video.error.message)
video.onended = () => {
    const [width, height] = [video.videoWidth, video.videoHeight]
    const canvas = new OffscreenCanvas(width, height).getContext("2d")
    canvas.drawImage(video, 0, 0)
    const bar = n => [...canvas.getImageData((n + 0.5) * width / 6, height / 2, 1, 1).data.slice(0, 3)]
    report([width, height, video.duration, [0, 1, 2, 3, 4, 5].map(bar)])
}</script>"""


def test_colours_survive_the_file(tmp_path):
    frames = np.broadcast_to(COLOURS[:, None, None], (6, 32, 32, 3)).copy()
    write_video(tmp_path / "out.mp4", frames, 16)
    seen = np.stack(list(read_frames(tmp_path / "out.mp4", 16, (32, 32))))
    assert np.abs(seen.astype(int) - frames).max() <= 3


@pytest.mark.exhaustive
@pytest.mark.parametrize(("height", "width"), [(480, 832), (720, 1280)])  # Untagged, they would differ.
def test_a_browser_plays_it_in_the_right_colours(tmp_path, height, width):
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not chromium:
        pytest.skip("needs Chromium or Chrome on the PATH")
    bars = np.tile(COLOURS[np.arange(width) * 6 // width], (height, 1, 1))
    write_video(file := tmp_path / "out.mp4", [np.zeros_like(bars), *[bars] * 7], 16)
    (page := tmp_path / "page.html").write_text(PAGE % base64.b64encode(file.read_bytes()).decode())

    flags = ["--headless", "--no-sandbox", "--disable-dev-shm-usage", "--enable-logging=stderr"]
    flags += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"]
    # As with a GPU. Chromium's fallback caps BT.709's weight for blue at 2, and so dims strong blues by 4%.
    flags += ["--use-gl=angle", "--use-angle=swiftshader", "--ignore-gpu-blocklist", "--enable-gpu"]
    words = [chromium, *flags, f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, start_new_session=True) as browser:
        (deadline := threading.Timer(90, os.killpg, (browser.pid, signal.SIGKILL))).start()
        try:
            found = next(filter(None, (re.search("SEEN (.*) END", line) for line in browser.stderr)), None)
        finally:
            deadline.cancel()
            os.killpg(browser.pid, signal.SIGKILL)
    assert found, "The video never played to its end."
    *facts, colours = json.loads(found[1])
    assert facts == [width, height, 0.5], found[1]
    assert np.abs(np.array(colours) - COLOURS).max() <= 3


def test_a_failure_leaves_the_earlier_video_and_nothing_else(tmp_path):
    def frames():
        yield np.zeros((32, 32, 3), np.uint8)
        raise WanSPError("A worker died.")

    (output := tmp_path / "out.mp4").write_text("earlier")
    with pytest.raises(WanSPError):
        write_video(output, frames(), 16)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_the_same_frames_give_the_same_file_whatever_was_in_the_memory(tmp_path):
    random, file = np.random.default_rng(0), tmp_path / "out.mp4"

    def written(frames):
        [random.random(size, np.float32) * 1e6 for size in random.integers(1, 20_000, 100)]
        write_video(file, frames, 16)
        return file.read_bytes()

    for noise in range(5, 25):
        frames = (random.normal(128, noise, (32, 32, 3)) + random.normal(0, noise, (5, 32, 32, 3))).clip(
            0, 255
        )
        assert len({written(frames.astype(np.uint8)) for _ in range(8)}) == 1
