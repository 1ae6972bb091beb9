"""What the videos of one `wan-sp generate` have in common: the part of their records that is not their own.

A file is recorded by its name and a digest. Its path is left out, since records are shared and folders move.
"""

import contextlib
import functools
import threading
from argparse import Namespace
from collections.abc import Collection, Mapping
from pathlib import Path

from wan_sp.cli import record_v1
from wan_sp.cli.console import say
from wan_sp.cli.outputs import INPUTS, input_files
from wan_sp.cli.record import Record
from wan_sp.models.loading.digests import describe_lora, describe_model, remembered_digest
from wan_sp.models.patching import active_attention_backend
from wan_sp.sp_backend.errors import InputError

_LORAS = ("lora", "high_noise_lora", "low_noise_lora")
_FLAGS = (
    *("negative_prompt", "width", "height", "frames", "fps", "steps", "guidance", "guidance_2"),
    *("solver", "shift", "text_tokens", "strength", "control_scale", "segment_frames"),
    *("causal", "prompt_at", "recipe", "recipe_sampling", "block_frames", "window_frames", "sink_frames"),
    *("dtype", "fp8_matmul", "low_bit_matmul", "fp8_exchange", "vae_halo_latents"),
)
"""All that changes a video by more than rounding. The ranks, and how they share the work, do not."""
_QUIET_SECONDS = 2


class Settings:
    """A run's settings. Its files are hashed in the background, since new weights take minutes to read."""

    def __init__(
        self, args: Namespace, folder: str, files: Mapping[str, Path], components: Collection[str]
    ) -> None:
        """Start on flags whose defaults have been filled in.

        Args:
            folder: The model's folder, which for a hub id is that of the revision that was fetched.
            files: The single files, by the component that each replaces.
            components: The model's components.
        """
        self._args, self._folder, self._files, self._components = args, folder, files, components
        self._flags = {name: getattr(args, name) for name in _FLAGS}
        self._flags["attention_backend"] = (
            active_attention_backend().value
        )  # diffusers' variable sets it too.
        self._describe_files = functools.cache(self._hash_files)
        self._hashing = threading.Thread(target=self._hash_ahead, name="wan-sp hashing", daemon=True)
        self._hashing.start()

    @functools.cached_property
    def record(self) -> Record:
        """The settings. The first use waits until the files are hashed."""
        self._hashing.join(_QUIET_SECONDS)
        if self._hashing.is_alive():
            say("Still reading the weights, to record which they are. Later runs will remember them.")
        while self._hashing.is_alive():
            self._hashing.join(0.2)  # On Windows, Ctrl-C does not end a wait.
        return _given(self._flags | self._describe_files())

    @functools.cached_property
    def record_v1(self) -> Record:
        """The settings as a record of format 1 has them."""
        args = self._args
        settings = {name: x for name, x in self._flags.items() if name != "recipe_sampling"}
        settings["model"] = record_v1.describe_model(args.model, set(self._components) - self._files.keys())
        settings |= {name: record_v1.describe_weights(file) for name, file in self._files.items()}
        for name in _LORAS:
            loras = getattr(args, name)
            settings[name] = [{**record_v1.describe_weights(file), "strength": x} for file, x in loras]
        for name in INPUTS:
            settings[name] = list(map(record_v1.describe_input, input_files(args, name)))
        return _given(settings)

    def _hash_ahead(self) -> None:
        with contextlib.suppress(InputError):  # `record` tries again, and raises it.
            self._describe_files()

    def _hash_files(self) -> Record:
        """Describe the files. The model comes last, since the others are more often replaced meanwhile."""
        args = self._args
        described: Record = {}
        for name in INPUTS:
            files = input_files(args, name)
            described[name] = [{"name": file.name, "digest": remembered_digest(file)} for file in files]
        for name in _LORAS:
            described[name] = [{**describe_lora(file), "strength": x} for file, x in getattr(args, name)]
        model = describe_model(self._folder, self._files)
        if self._folder != args.model:
            model["model"]["name"] = f"{args.model}@{Path(self._folder).name}"
        return model | described


def _given(settings: Record) -> Record:
    return {name: x for name, x in settings.items() if x is not False and x not in (None, "", [])}
