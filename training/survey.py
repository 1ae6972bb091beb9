"""Read every clip before a run starts: find the faults, choose each clip's size, and say what is lost."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm
from transformers import AutoTokenizer

from wan_sp.models.loading.digests import content_digest
from wan_sp.models.video_size import video_frames, whole_latent_frames
from wan_sp.pipelines.generate import quiet_loading
from wan_sp.pipelines.text_length import token_count
from wan_sp.sp_backend.errors import InputError
from wan_sp.sp_backend.mesh import Mesh
from wan_sp.training.cache_index import CacheIndex
from wan_sp.training.data.buckets import Size, cropped_share
from wan_sp.training.data.clips import ClipInfo, ClipSpec, inspect_clip
from wan_sp.training.data.text import refuse_if_any
from wan_sp.training.run_spec import RunSpec, cache_folder

_NOTICEABLE = 0.005
"""A crop of less than this share is only rounding."""
_SEVERE = 0.2


class SurveyedClip(NamedTuple):
    file: Path
    captions: dict[int, str]
    digest: str
    """Of the file's content."""
    info: ClipInfo
    clip_spec: ClipSpec
    """The run's, at the size of this clip's bucket."""
    is_skipped: bool
    """Whether none of it would enter the loss."""

    @property
    def size(self) -> Size:
        return Size(self.clip_spec.height, self.clip_spec.width)

    @property
    def frames(self) -> int:
        """How many of its frames are used."""
        return video_frames(whole_latent_frames(min(self.info.frames, self.clip_spec.frames)))


def survey(spec: RunSpec, mesh: Mesh) -> list[SurveyedClip]:
    """Describe every clip, or raise on every rank with all that is wrong. The ranks share the reading."""
    index, problems = CacheIndex(cache_folder(spec.config)), dict[Path, str]()

    def on_all_ranks(work: Callable[[Path], Any], files: list[Path], title: str) -> dict[Path, Any]:
        found = _shared_out(work, files, title, mesh)
        problems.update({file: str(x) for file, x in found.items() if isinstance(x, InputError)})
        return {file: x for file, x in found.items() if file not in problems}

    def key(digest: str) -> str:
        return f"{digest} {spec.clip_spec.fps} {spec.clip_spec.frames}"

    slots = {clip.file: index.digest_slot(clip.file) for clip in spec.clips}
    unread = [file for file, (_, digest) in slots.items() if not digest]
    for file, digest in on_all_ranks(content_digest, unread, "Reading").items():
        slots[file][1] = digest
    digests = mesh.all_gather_object({file: x for file, (_, x) in slots.items() if x and mesh.is_leader})[0]
    # A cache of format 2 may hold an AVIF as a frozen clip, under its plain digest.
    digests |= {file: f"{x} picture" for file, x in digests.items() if file.suffix.lower() == ".avif"}
    unseen = [file for file, digest in digests.items() if key(digest) not in index.clips]
    inspect = partial(inspect_clip, clip_spec=spec.clip_spec)
    for file, info in on_all_ranks(inspect, unseen, "Checking").items():
        index.clips[key(digests[file])] = list(info)
    if mesh.is_leader and cache_folder(spec.config).is_dir():  # A fault is not to cost all this reading.
        index.save()
    refuse_if_any([*spec.problems, *sorted(problems.values())])

    known = {file: index.clips[key(digest)] for file, digest in digests.items()} if mesh.is_leader else {}
    infos = {file: ClipInfo(*x) for file, x in mesh.all_gather_object(known)[0].items()}
    clips = []
    for file, captions in spec.clips:
        info = infos[file]
        is_skipped = spec.objective.gives_first and whole_latent_frames(info.frames) == 1
        clips.append(SurveyedClip(file, captions, digests[file], info, spec.fitted(info.aspect), is_skipped))
    if all(clip.is_skipped for clip in clips):
        raise InputError(
            "This run can learn nothing: with task = 'i2v' the first frame is given, and the data set has "
            f"only pictures, or clips of under 5 frames at {spec.clip_spec.fps} a second; add longer clips, "
            "or set task = 't2v'."
        )
    if mesh.is_leader:
        index.save()
    return clips


def summary(spec: RunSpec, clips: Sequence[SurveyedClip], ranks: str) -> list[str]:
    """Return the lines that say what is trained on, and how many clips were cropped, cut or skipped."""
    used, (height, width, frames, fps) = [x for x in clips if not x.is_skipped], spec.clip_spec
    by_size = defaultdict(list)
    for clip in used:
        by_size[clip.size].append(clip.frames)
    buckets = _count(len({(x.size, x.frames) for x in used}), "bucket")
    where = f"in {buckets}" if spec.config.buckets else f"at {width}x{height}"
    lines = [f"{_count(len(used), 'clip')} {where}, up to {frames} frames at {fps} a second, on {ranks}"]
    for size, lengths in sorted(by_size.items()) if spec.config.buckets else ():
        span = f"{min(lengths)} to " * (min(lengths) < max(lengths)) + _count(max(lengths), "frame")
        lines.append(f"  {size.width}x{size.height}: {_count(len(lengths), 'clip')} of {span}")

    crops = [share for x in used if (share := cropped_share(x.size, x.info.aspect)) >= _NOTICEABLE]
    cut, skipped = sum(x.frames < x.info.frames for x in used), [x.file for x in clips if x.is_skipped]
    lines.append(f"{len(crops)} cropped, {cut} cut, {len(skipped)} skipped")
    if crops:
        remedy = "; buckets = true keeps each clip's aspect" * (
            max(crops) > _SEVERE and not spec.config.buckets
        )
        lines.append(f"  Cropping takes up to {max(crops):.0%} of the picture{remedy}")
    if skipped:
        lines.append(
            f"  Under 5 frames leave nothing to learn beyond the given one, as in {str(skipped[0])!r}"
        )
    return lines


def warn_of_long_texts(spec: RunSpec, clips: Sequence[SurveyedClip]) -> None:
    """Warn of the captions and sample prompts whose ends the text encoder will not see."""
    with quiet_loading():
        tokenizer = AutoTokenizer.from_pretrained(spec.folder / "tokenizer")
    limit = spec.config.text_tokens
    captions = [(f"that of {str(x.file)!r}", text) for x in clips for text in x.captions.values()]
    prompts = [(f"number {number}", text) for number, text in enumerate(spec.config.sample_prompts, 1)]
    for noun, texts in (("caption", captions), ("sample prompt", prompts)):
        lengths = ((token_count(tokenizer, x), name) for name, x in texts)
        if too_long := [(length, name) for length, name in lengths if length > limit]:
            length, name = max(too_long)
            warnings.warn(
                f"The end of {_count(len(too_long), noun)} is cut off at text_tokens = {limit}, and the "
                f"longest, {name}, has {length} tokens; shorten the text, or put what matters first.",
                stacklevel=1,
            )


def _shared_out(work: Callable[[Path], Any], files: list[Path], title: str, mesh: Mesh) -> dict[Path, Any]:
    """Run `work` on the leader's `files`, a share on each rank. Return each result or its `InputError`."""

    def attempt(file: Path) -> Any:
        try:
            return work(file)
        except InputError as error:
            return error

    files = mesh.all_gather_object(files if mesh.is_leader else [])[0]
    own = files[mesh.dp.rank * mesh.sp.size + mesh.sp.rank :: mesh.size]
    with ThreadPoolExecutor(8) as threads:
        bar = {"desc": title, "unit": "clip", "delay": 1.0, "disable": not mesh.is_leader}
        found = dict(zip(own, tqdm(threads.map(attempt, own), total=len(own), **bar), strict=True))
    return {file: x for each in mesh.all_gather_object(found) for file, x in each.items()}


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
