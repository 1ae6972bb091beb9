"""Latents and text embeddings, made once and kept in a folder that all ranks see.

Each is a safetensors file, named by a hash of all that went into it. So a changed clip, size or model
is encoded again, and several runs can share a folder. Nothing in it is needed to resume a run.
"""

import gc
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from tqdm import tqdm
from transformers import CLIPImageProcessor, CLIPVisionModel

from wan_sp.pipelines.generate import encode_prompts, quiet_loading
from wan_sp.sp_backend.atomic import atomic_save
from wan_sp.sp_backend.mesh import Mesh
from wan_sp.training.data.clips import read_clip
from wan_sp.training.data.encode import ClipEncoder, as_video
from wan_sp.training.run_spec import RunSpec, cache_folder

FORMAT = 1


class LatentCache:
    def __init__(self, spec: RunSpec, mesh: Mesh) -> None:
        """Open the cache, on every rank.

        The leader names the entries, as hosts' model files differ in date.
        """
        self.folder = cache_folder(spec.config)
        self._spec, self._mesh = spec, mesh
        self._of_texts, of_clips = mesh.all_gather_object(_origins(spec) if mesh.is_leader else ([], []))[0]
        self._clips = {clip.file: self._entry(x) for clip, x in zip(spec.clips, of_clips, strict=True)}

    def clip(self, file: Path) -> dict[str, Tensor]:
        """Load a clip's "latents", and for the models that take them, its "condition" and "image"."""
        return load_file(self._clips[file])

    def text(self, caption: str) -> Tensor:
        """Load a caption's embedding, (tokens, width). The zeros with which Wan pads it are not stored."""
        text = load_file(self._entry(caption, self._of_texts))["text"]
        return F.pad(text, (0, 0, 0, self._spec.config.text_tokens - len(text)))

    def missing_clips(self) -> list[Path]:
        return [file for file, entry in self._clips.items() if not _is_whole(entry)]

    def fill(self, dtype: torch.dtype) -> None:
        """Encode what is missing.

        Every rank calls this: replicas divide the entries, and a group shares each.
        """
        mesh = self._mesh
        captions = {text for clip in self._spec.clips for text in clip.captions.values()}
        captions |= {"", *self._spec.config.sample_prompts}
        lacking = (text for text in sorted(captions) if not _is_whole(self._entry(text, self._of_texts)))
        missing = (list(lacking), self.missing_clips()) if mesh.is_leader else ([], [])
        texts, files = mesh.all_gather_object(missing)[0]
        if own := texts[mesh.dp.rank :: mesh.dp.size]:
            self._encode_texts(own, mesh, dtype)
        if own_files := files[mesh.dp.rank :: mesh.dp.size]:
            self._encode_clips(own_files, mesh)
        gc.collect()
        torch.cuda.empty_cache()
        mesh.all_gather_object(None)

    def _encode_texts(self, captions: list[str], mesh: Mesh, dtype: torch.dtype) -> None:
        texts: Iterable[Tensor | None] = [None] * len(captions)
        if mesh.sp.is_leader:
            texts = encode_prompts(
                str(self._spec.folder), captions, mesh.device, dtype, self._spec.config.text_tokens
            )
        for caption, text in zip(_shown(captions, "caption", mesh), texts, strict=True):
            if text is not None:
                self._store(
                    self._entry(caption, self._of_texts), text=text[0, : int(text.any(2).nonzero().max()) + 1]
                )
            mesh.sp.barrier()  # Or the others would wait for all of them at once, and time out.

    def _encode_clips(self, files: list[Path], mesh: Mesh) -> None:
        spec = self._spec
        encoder = ClipEncoder(spec.sources["vae"].load(mesh.device), mesh.sp, spec.config.vae_split)
        if not mesh.sp.is_leader:
            encoder.serve()
            return
        image_encoder = _ImageEncoder(spec.folder, mesh.device) if spec.sees_image else None
        for file in _shown(files, "clip", mesh):
            frames = read_clip(file, spec.clip_spec)
            entry = {"latents": encoder.encode(as_video(frames))}
            if spec.has_condition:
                entry["condition"] = _with_mask(encoder.encode(as_video(frames[:1], len(frames))))
            if image_encoder:
                entry["image"] = image_encoder.encode(frames[0])
            self._store(self._clips[file], **entry)
        encoder.stop_peers()

    def _entry(self, *made_from: object) -> Path:
        name = hashlib.sha256(json.dumps([FORMAT, made_from]).encode()).hexdigest()
        return self.folder / name[:2] / f"{name[2:32]}.safetensors"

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


def _origins(spec: RunSpec) -> tuple[list[Any], list[Any]]:
    """Return the inputs to the cache keys: those of every text, and those of each clip."""
    encoders = [_stamp(spec.folder / name) for name in ("vae", *["image_encoder"] * spec.sees_image)]
    of_clips = [
        (str(x.file.resolve()), _stamp(x.file), spec.clip_spec, spec.has_condition, encoders)
        for x in spec.clips
    ]
    return [spec.config.text_tokens, spec.config.precision, _stamp(spec.folder / "text_encoder")], of_clips


def _stamp(path: Path) -> list[tuple[str, int, int]]:
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return [(x.name, x.stat().st_size, x.stat().st_mtime_ns) for x in files if x.is_file()]


def _is_whole(entry: Path) -> bool:
    """Whether an entry exists and is complete. A loss of power may cut one short."""
    try:
        with safe_open(entry, "numpy"):
            return True
    except (OSError, SafetensorError):
        return False


def _shown(items: list[Any], unit: str, mesh: Mesh) -> Iterable[Any]:
    return tqdm(items, desc="Encoding", unit=unit, delay=1.0, disable=not mesh.is_leader)
