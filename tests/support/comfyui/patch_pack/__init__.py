"""A custom node pack that patches a Wan model by each mechanism that real packs use.

It is installed under a folder name that cannot be imported, as theirs are. Each patch changes the video, and
so does any state that it keeps.
"""

from . import caching, carried, chance, direct, layers, overrides, state, unsupported  # noqa: F401 - they register
from .registry import PATCHES


class PackPatch:
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "patch"

    @classmethod
    def INPUT_TYPES(cls):
        """A new `session` makes ComfyUI run the node again."""
        inputs = {"model": ("MODEL",), "how": (list(PATCHES),), "conditioning": ("CONDITIONING",)}
        return {"required": inputs | {"session": ("STRING", {})}}

    def patch(self, model, how, conditioning, session):
        model = model.clone()
        PATCHES[how](model, conditioning[0][0])
        return (model,)


NODE_CLASS_MAPPINGS = {"PackPatch": PackPatch}
