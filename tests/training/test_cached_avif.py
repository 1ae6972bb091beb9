"""Caches of format 2 exist in which an AVIF still is a frozen clip."""

import json

from PIL import Image

from support.training import opened, pixels, write_config
from wan_sp.models.loading.digests import content_digest


def test_an_avif_that_was_cached_as_a_clip_is_read_again(folder, tmp_path):
    Image.fromarray(pixels("a")[0]).save(still := tmp_path / "a.avif")
    (tmp_path / "a.csv").write_text("image,caption\na.avif,a heron\n")
    clips = {f"{content_digest(still)} 16 9": [80 / 48, 10]}
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/index.json").write_text(
        json.dumps({"format": 2, "digests": {}, "clips": clips, "adopted": {}})
    )
    plan, _, _ = opened(write_config(tmp_path, folder(), data="a.csv", cache="cache"))
    (clip,) = plan.clips
    assert clip.frames == 1
    assert clip.digest != content_digest(still)  # Which names the frozen clip's latents.
