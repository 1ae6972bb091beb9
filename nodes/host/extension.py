"""The nodes, as ComfyUI shows them. The loaders keep the stock ones' inputs, in their order."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from types import ModuleType
from typing import Any

from comfy_api.latest import ComfyExtension, io

from wan_sp.models.options import OPTIONS, VAE_HALO_LATENTS, VAE_SPLIT, Option
from wan_sp.nodes.comfy import folders as comfy_folders
from wan_sp.nodes.comfy import memory as comfy_memory
from wan_sp.nodes.comfy import server as comfy_server
from wan_sp.nodes.comfy.names import MissingNameError
from wan_sp.nodes.host import first_use, prompt_graph
from wan_sp.nodes.host.settings import Settings
from wan_sp.sp_backend.errors import InputError, UnsupportedError, WanSPError

_CATEGORY = "wan-sp"
_PARALLEL = ["parallel", "sequence parallel", "multi-GPU"]
_LOADING = ["Load Diffusion Model", "unet", "gguf"]
_VAE_OUTPUT = "For the stock encode, decode and conditioning nodes."
_MAX_NUMBER = 1024
_Settings = io.Custom("WAN_SP_SETTINGS")


def _option_input(option: Option[Any]) -> Any:
    """Build the node input for one entry of the table of options."""
    node, default = option.node, option.node_default
    assert node is not None
    name = node.name or option.name
    common = {"default": default, "optional": node.optional, "tooltip": node.tooltip}
    if isinstance(default, bool):
        return io.Boolean.Input(name, **common)
    if isinstance(default, int):  # The default stands for None, just below the option's own minimum.
        return io.Int.Input(name, min=default, max=_MAX_NUMBER, **common)
    if choices := node.choices or option.choices:
        return io.Combo.Input(name, options=list(choices), **common)
    return io.String.Input(name, **common)


def _settings_input() -> Any:
    return _Settings.Input(
        "settings",
        optional=True,
        tooltip="Unconnected, it is the workflow's settings node, or else every GPU.",
    )


class WanSPSettings(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> Any:
        return io.Schema(
            node_id="WanSPSettings",
            display_name="Wan SP Settings",
            search_aliases=_PARALLEL,
            category=_CATEGORY,
            description="Which GPUs share a video, and how. Put it anywhere: it needs no wires.",
            inputs=[_option_input(OPTIONS[field.name]) for field in fields(Settings)],
            outputs=[
                _Settings.Output(display_name="settings", tooltip="For Use All GPUs and multi-GPU loaders.")
            ],
        )

    @classmethod
    def execute(cls, **options: Any) -> Any:
        settings = Settings(**options)
        with _refusing_together():
            settings.pool_devices(comfy_memory.model_device())  # So that a mistake shows on this node.
        return io.NodeOutput(settings)


class WanSPParallelize(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> Any:
        return io.Schema(
            node_id="WanSPParallelize",
            display_name="Use All GPUs",
            search_aliases=[*_PARALLEL, *_LOADING, "LTX", "MiniMax H3", "HunyuanVideo"],
            category=_CATEGORY,
            description="Between a model's loader and its sampler: all of your GPUs sample one video.",
            inputs=[
                io.Model.Input(
                    "model",
                    tooltip="Wan, LTX, MiniMax H3 or HunyuanVideo, with any LoRAs and patches.",
                    lazy=True,
                ),
                _settings_input(),
            ],
            outputs=[io.Model.Output(tooltip="For the samplers, and for more LoRAs and patches.")],
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> None:
        _start_early()

    @classmethod
    def check_lazy_status(cls, model: Any = None, **_: Any) -> list[str]:
        """Check the prompt before the loader runs, whose own error for a wrong file would name no remedy."""
        with suppress(MissingNameError):
            first_use.module("preflight").refuse_all()
        return ["model"] if model is None else []

    @classmethod
    def execute(cls, model: Any, settings: Settings | None = None) -> Any:
        with _refusing_together(), _unless_a_name_is_missing():
            model = first_use.module("model").parallelize(model, settings or Settings())
        return io.NodeOutput(model)


class WanSPModelLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> Any:
        return io.Schema(
            node_id="WanSPModelLoader",
            display_name="Load Wan Model (multi-GPU)",
            search_aliases=[*_LOADING, *_PARALLEL],
            category=_CATEGORY,
            description="In place of Load Diffusion Model: all of your GPUs sample one Wan video.",
            inputs=[
                io.Combo.Input(
                    "unet_name",
                    options=comfy_folders.file_names("diffusion_models"),
                    tooltip="Any Wan model in models/diffusion_models: safetensors or GGUF.",
                ),
                io.Combo.Input(
                    "weight_dtype",
                    options=["default", "fp8_e4m3fn", "fp8_e4m3fn_fast", "fp8_e5m2"],
                    tooltip="As in the stock loader: an fp8 type halves the memory of a 16-bit file.",
                ),
                _settings_input(),
            ],
            outputs=[io.Model.Output(tooltip="For the stock samplers and LoRA loaders.")],
        )

    @classmethod
    def fingerprint_inputs(cls, unet_name: str | None = None, **_: Any) -> object:
        _start_early()
        return _version_of("diffusion_models", unet_name)

    @classmethod
    def execute(cls, unet_name: str, weight_dtype: str, settings: Settings | None = None) -> Any:
        with _refusing_together():
            path = comfy_folders.file_path("diffusion_models", unet_name)
            if path.suffix == ".gguf":
                first_use.library("diffusers.quantizers.gguf.utils")
            return io.NodeOutput(
                first_use.module("model").load_model(path, weight_dtype, settings or Settings())
            )


class WanSPParallelizeVAE(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> Any:
        return io.Schema(
            node_id="WanSPParallelizeVAE",
            display_name="Use All GPUs (VAE)",
            search_aliases=["Load VAE", *_PARALLEL],
            category=_CATEGORY,
            description="After a VAE's loader or a checkpoint's: all of your GPUs encode and decode.",
            inputs=[
                io.Vae.Input("vae", tooltip="Wan's or MiniMax H3's, or any VAE that feeds a tiled node."),
                _option_input(VAE_SPLIT),
                _option_input(VAE_HALO_LATENTS),
                _settings_input(),
            ],
            outputs=[io.Vae.Output(tooltip=_VAE_OUTPUT)],
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> None:
        _start_early()

    @classmethod
    def execute(cls, vae: Any, **options: Any) -> Any:
        with _unless_a_name_is_missing():
            vae = _parallel_vae(lambda module: module.parallelize(vae, *_vae_options(**options)))
        return io.NodeOutput(vae)


class WanSPVAELoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> Any:
        return io.Schema(
            node_id="WanSPVAELoader",
            display_name="Load Wan VAE (multi-GPU)",
            search_aliases=["Load VAE", *_PARALLEL],
            category=_CATEGORY,
            description="Load VAE and Use All GPUs (VAE) in one node.",
            inputs=[
                io.Combo.Input(
                    "vae_name",
                    options=comfy_folders.file_names("vae"),
                    tooltip="Any VAE in models/vae.",
                ),
                _option_input(VAE_SPLIT),
                _option_input(VAE_HALO_LATENTS),
                _settings_input(),
            ],
            outputs=[io.Vae.Output(tooltip=_VAE_OUTPUT)],
        )

    @classmethod
    def fingerprint_inputs(cls, vae_name: str | None = None, **_: Any) -> object:
        _start_early()
        return _version_of("vae", vae_name)

    @classmethod
    def execute(cls, vae_name: str, **options: Any) -> Any:
        def load(module: Any) -> Any:
            return module.load_vae(comfy_folders.file_path("vae", vae_name), *_vae_options(**options))

        return io.NodeOutput(_parallel_vae(load))


def _vae_options(
    split: str = VAE_SPLIT.node_default,
    halo_latents: int = VAE_HALO_LATENTS.node_default,
    settings: Settings | None = None,
) -> tuple[str, int | None, Settings]:
    return (
        split,
        None if halo_latents == VAE_HALO_LATENTS.node_default else halo_latents,
        settings or Settings(),
    )


def _parallel_vae(make: Callable[[ModuleType], Any]) -> Any:
    first_use.module("preflight").refuse_all()  # Before a wrong file is read, or a picture is encoded.
    with _refusing_together():
        return make(first_use.module("vae"))


class Extension(ComfyExtension):
    async def on_load(self) -> None:
        comfy_server.on_each_prompt(prompt_graph.share_settings)
        comfy_server.on_post("/wan-sp/families", _families_of_files)

    async def get_node_list(self) -> list[Any]:
        return [WanSPSettings, WanSPParallelize, WanSPParallelizeVAE, WanSPModelLoader, WanSPVAELoader]


async def _families_of_files(request: Any) -> Any:
    from wan_sp.nodes.host import model_files  # It uses torch's private names, so it waits until it is asked.

    return await model_files.answer(request)


def _start_early() -> None:
    """Start the workers. ComfyUI asks for every node's fingerprint before a prompt's first node runs."""
    with suppress(WanSPError):  # The node raises it again.
        first_use.module("early_start").begin()


def _version_of(kind: str, name: str | None) -> object:
    """Return a file's date and size. Workers keep it mapped, so a replaced one must be loaded again."""
    if name is None:  # It comes from another node.
        return None
    state = comfy_folders.file_path(kind, name).stat()
    return f"{state.st_mtime_ns} {state.st_size}"


@contextmanager
def _unless_a_name_is_missing() -> Iterator[None]:
    """Leave the block, and say why, if this ComfyUI is too new for it. The node then passes its input on."""
    try:
        yield
    except MissingNameError as reason:
        status = first_use.module("status")
        status.Status(()).say(status.ON_ONE_GPU, str(reason))


@contextmanager
def _refusing_together() -> Iterator[None]:
    """Add the prompt's other mistakes, if it has any, to one that the block raises."""
    try:
        yield
    except (InputError, UnsupportedError) as error:
        first_use.module("preflight").refuse_with_others(str(error))
        raise
