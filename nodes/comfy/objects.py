"""The types of ComfyUI's objects, as they are at run time. `objects.pyi` declares their attributes."""

from typing import Any

BaseModel = Patcher = Prompt = VAE = Any
