"""Latents and text embeddings, made once and kept in a folder that all ranks see.

Each is a safetensors file, named by a hash of the content that went into it. So a changed clip, size or model
is encoded again, a moved or copied one is not, and several runs can share a folder. Nothing in it is needed
to resume a run.

Format 1 named its entries by paths and dates. One that still matches is used where it lies, and the index
notes which content it stands for.
"""

import gc
import hashlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save_file
from torch import Tensor
from tqdm import tqdm
from transformers import CLIPImageProcessor, CLIPVisionModel

from wan_sp.models.loading.digests import remembered_digest
from wan_sp.pipelines.generate import encode_prompts, quiet_loading
from wan_sp.sp_backend.atomic import atomic_save
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.mesh import Mesh
from wan_sp.training.cache_index import FORMAT, CacheIndex
from wan_sp.training.data.clips import read_clip
from wan_sp.training.data.encode import ClipEncoder, as_video
from wan_sp.training.failures import failing_together
from wan_sp.training.run_spec import RunSpec, cache_folder
from wan_sp.training.survey import SurveyedClip

_MODEL_FILES = (".safetensors", ".bin", ".json", ".model")


class LatentCache:
    def __init__(self, spec: RunSpec, clips: Sequence[SurveyedClip], mesh: Mesh) -> None:
        """Open the cache, on every rank. The leader names the entries, from its own copy of the model."""
        self.folder = cache_folder(spec.config)
        self._spec, self._mesh = spec, mesh
        self._clip_specs = {clip.file: clip.clip_spec for clip in clips}
        texts, files = mesh.all_gather_object(_entry_names(spec, clips) if mesh.is_leader else ({}, {}))[0]
        self._texts = {caption: _path(self.folder, name) for caption, name in texts.items()}
        self._clips = {file: _path(self.folder, name) for file, name in files.items()}

    def clip(self, file: Path) -> dict[str, Tensor]:
        """Load a clip's "latents", and for the models that take them, its "condition" and "image"."""
        return _read(self._clips[file])

    def text(self, caption: str) -> Tensor:
        """Load a caption's embedding, (tokens, width). The zeros with which Wan pads it are not stored."""
        text = _read(self._texts[caption])["text"]
        return F.pad(text, (0, 0, 0, self._spec.config.text_tokens - len(text)))

    def missing_clips(self) -> list[Path]:
        """List the clips to encode. Of several with one content, one is enough."""
        return list({entry: file for file, entry in self._clips.items() if not _is_whole(entry)}.values())

    def fill(self, dtype: torch.dtype) -> None:
        """Encode what is missing.

        Every rank calls this: replicas divide the entries, and a group shares each.
        """
        mesh = self._mesh
        lacking = (caption for caption, entry in self._texts.items() if not _is_whole(entry))
        missing = (list(lacking), self.missing_clips()) if mesh.is_leader else ([], [])
        texts, files = mesh.all_gather_object(missing)[0]
        with failing_together(mesh):
            if own := texts[mesh.dp.rank :: mesh.dp.size]:
                self._encode_texts(own, mesh, dtype)
            if own_files := files[mesh.dp.rank :: mesh.dp.size]:
                self._encode_clips(own_files, mesh)
        gc.collect()
        torch.cuda.empty_cache()

    def _encode_texts(self, captions: list[str], mesh: Mesh, dtype: torch.dtype) -> None:
        texts: Iterable[Tensor | None] = [None] * len(captions)
        if mesh.sp.is_leader:
            texts = encode_prompts(
                str(self._spec.folder), captions, mesh.device, dtype, self._spec.config.text_tokens
            )
        for caption, text in zip(_shown(captions, "caption", mesh), texts, strict=True):
            # Its barrier keeps the others from waiting for all captions at once, and timing out.
            with failing_together(Mesh(mesh.sp, Group(mesh.device))):
                if text is not None:
                    self._store(self._texts[caption], text=text[0, : int(text.any(2).nonzero().max()) + 1])

    def _encode_clips(self, files: list[Path], mesh: Mesh) -> None:
        spec = self._spec
        encoder = ClipEncoder(spec.sources["vae"].load(mesh.device), mesh.sp, spec.config.vae_split)
        if not mesh.sp.is_leader:
            encoder.serve()
            return
        image_encoder = _ImageEncoder(spec.folder, mesh.device) if spec.sees_image else None
        for file in _shown(files, "clip", mesh):
            with encoder.between_clips():
                frames = read_clip(file, self._clip_specs[file])
            entry = {"latents": encoder.encode(as_video(frames))}
            if spec.has_condition:
                entry["condition"] = _with_mask(encoder.encode(as_video(frames[:1], len(frames))))
            if image_encoder:
                entry["image"] = image_encoder.encode(frames[0])
            with encoder.between_clips():
                self._store(self._clips[file], **entry)
        encoder.stop_peers()

    def _store(self, entry: Path, **tensors: Tensor) -> None:
        with atomic_save(entry.parent, {}) as draft:
            packed = {name: x.cpu().contiguous() for name, x in tensors.items()}
            save_file(packed, draft / entry.name, {"wan_sp.format": str(FORMAT)})


class _ImageEncoder:
    """The image encoder of Wan 2.1, read where the stock pipeline reads it."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        with quiet_loading():
            self._processor = CLIPImageProcessor.from_pretrained(folder / "image_processor")
            self._model = CLIPVisionModel.from_pretrained(folder / "image_encoder", dtype=torch.float32).to(
                device
            )

    @torch.no_grad()
    def encode(self, image: Image.Image) -> Tensor:
        pixels = self._processor(images=image, return_tensors="pt").to(self._model.device)
        return self._model(**pixels, output_hidden_states=True).hidden_states[-2][0]


def _with_mask(latents: Tensor) -> Tensor:
    """Prepend the four channels that say which frames are given."""
    mask = latents.new_zeros(4, *latents.shape[1:])
    mask[:, 0] = 1
    return torch.cat([mask, latents])


def _entry_names(spec: RunSpec, clips: Sequence[SurveyedClip]) -> tuple[dict[str, str], dict[Path, str]]:
    """Return the name of each caption's entry, and of each clip's."""
    config, folder = spec.config, cache_folder(spec.config)
    index = CacheIndex(folder)
    stand_ins = {new: old for old, new in index.adopted.items()}

    def digests(*parts: str) -> list[list[tuple[str, str]]]:
        files = (sorted((spec.folder / part).glob("[!.]*")) for part in parts)
        return [[(x.name, remembered_digest(x)) for x in each if x.suffix in _MODEL_FILES] for each in files]

    def name(made_from: list[Any], in_format_1: list[Any]) -> str:
        new, old = _name(FORMAT, made_from), _name(1, in_format_1)
        if old not in index.adopted and _is_whole(_path(folder, old)):
            index.adopted[old], stand_ins[new] = new, old
        return stand_ins[new] if new in stand_ins and _is_whole(_path(folder, stand_ins[new])) else new

    captions = {"", *config.sample_prompts, *(text for clip in clips for text in clip.captions.values())}
    of_text = [config.text_tokens, config.precision]
    now, before = digests("text_encoder", "tokenizer"), _stamp(spec.folder / "text_encoder")
    texts = {x: name([x, *of_text, now], [x, [*of_text, before]]) for x in sorted(captions)}

    now = digests("vae", *["image_encoder", "image_processor"] * spec.sees_image)
    stamps = [_stamp(spec.folder / part) for part in ("vae", *["image_encoder"] * spec.sees_image)]
    files = {
        x.file: name(
            [x.digest, x.clip_spec, spec.has_condition, now],
            [[str(x.file.resolve()), _stamp(x.file), x.clip_spec, spec.has_condition, stamps]],
        )
        for x in clips
    }
    index.save()
    return texts, files


def _name(version: int, made_from: list[Any]) -> str:
    return hashlib.sha256(json.dumps([version, made_from]).encode()).hexdigest()[:32]


def _path(folder: Path, name: str) -> Path:
    return folder / name[:2] / f"{name[2:]}.safetensors"


def _stamp(path: Path) -> list[tuple[str, int, int]]:
    """Return what format 1 knew a file, or a folder's files, by."""
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return [(x.name, x.stat().st_size, x.stat().st_mtime_ns) for x in files if x.is_file()]


def _read(entry: Path) -> dict[str, Tensor]:
    """Read an entry into memory. `load_file` opens it twice and maps it, and the cache may go at any time."""
    return load(entry.read_bytes())


def _is_whole(entry: Path) -> bool:
    """Whether an entry exists and is complete. A loss of power may cut one short."""
    try:
        with safe_open(entry, "numpy"):
            return True
    except (OSError, SafetensorError):
        return False


def _shown(items: list[Any], unit: str, mesh: Mesh) -> Iterable[Any]:
    return tqdm(items, desc="Encoding", unit=unit, delay=1.0, disable=not mesh.is_leader)
