"""The MODEL: ComfyUI's own wrapper of a Wan transformer, around a forward that runs in the workers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from diffusers import WanTransformer3DModel
from diffusers.models.attention_dispatch import attention_backend
from torch import Tensor

from wan_sp.models.cfg_policy import CfgPolicy
from wan_sp.models.loading.checkpoint import Checkpoint
from wan_sp.models.loading.key_mapping import transformer_name
from wan_sp.models.loading.lora_files import LoraDeltas
from wan_sp.models.source import Source
from wan_sp.models.torch_settings import TorchSettings
from wan_sp.models.transformer.overrides import Compiler
from wan_sp.models.transformer.weights import WeightOptions
from wan_sp.nodes import comfy_compat, loras, translate, variants
from wan_sp.nodes.patcher import ModuleStub, Patcher, refuse
from wan_sp.nodes.pooled_model import PooledModel
from wan_sp.nodes.settings import CFG_PARALLEL, COMPUTE_DTYPES, FP8_MATMUL, Settings, home_device
from wan_sp.remote.lora_sync import LoraSync
from wan_sp.remote.transformer import BaseTransformerProxy, proxy_for
from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.pool.pool import Session

_WEIGHT_DTYPES = {
    "default": None,
    "fp8_e4m3fn": torch.float8_e4m3fn,
    "fp8_e4m3fn_fast": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


def load_model(path: Path, weight_dtype: str, settings: Settings) -> "ModelPatcher":
    """Build the MODEL from the file's header. The workers start, and load it, at the first forward."""
    devices = settings.pool_devices(comfy_compat.model_device())
    variants.check_file(path)
    checkpoint = Source(WanTransformer3DModel, path).read()
    header = _header_of(checkpoint)
    dtypes = _WEIGHT_DTYPES[weight_dtype], COMPUTE_DTYPES[settings.compute_dtype]
    empty = comfy_compat.empty_model(header, checkpoint.stored.metadata, *dtypes, checkpoint.has_scales)
    if empty is None or not variants.agree(empty, checkpoint):
        variants.refuse_file(path)
    checkpoint.warn_of_unused()

    rounded_to = empty.weight_dtype if empty.weight_dtype.itemsize < empty.compute_dtype.itemsize else None
    fp8_matmul = if_cast = FP8_MATMUL[settings.fp8_matmul]
    if fp8_matmul is None:
        fp8_matmul = _stock_uses_fp8_matmul(checkpoint, rounded_to, weight_dtype)
        if_cast = fp8_matmul and not checkpoint.has_scales
    source = Source(checkpoint.model_cls, path, rounded_to=rounded_to)
    pooled_model = PooledModel(proxy_for(checkpoint.model_cls), source, devices, settings.speeds)
    kernels = _Kernels(_attention(settings), settings.weight_placement, fp8_matmul, bool(if_cast))
    empty.model.diffusion_model = Transformer(pooled_model, header, empty.weight_dtype, kernels, settings)
    return ModelPatcher.around(empty.model, home_device(devices, comfy_compat.model_device()))


def _header_of(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Return meta tensors under the original names, whatever the file's format and naming."""
    header = {}
    for name, data in checkpoint.tensors.items():
        kind = checkpoint.formats[name].kind if name in checkpoint.formats else data.dtype
        dtype = kind if isinstance(kind, torch.dtype) else torch.float16
        header[transformer_name(name, original=True)] = torch.empty(
            checkpoint.shape(name), dtype=dtype, device="meta"
        )
    return header


def _stock_uses_fp8_matmul(checkpoint: Checkpoint, rounded_to: torch.dtype | None, weight_dtype: str) -> bool:
    """Whether the stock loader would multiply in fp8. For a file with scales it does so unasked."""
    if checkpoint.has_scales:
        is_allowed = any(each.allows_fp8_matmul for each in checkpoint.formats.values())
        return is_allowed and comfy_compat.uses_fp8_matmul(is_asked_for=True)
    return rounded_to == torch.float8_e4m3fn and comfy_compat.uses_fp8_matmul(weight_dtype.endswith("_fast"))


def _attention(settings: Settings) -> str:
    name = comfy_compat.attention() if settings.attention_backend == "auto" else settings.attention_backend
    try:
        with attention_backend(name):
            return name
    except RuntimeError as error:
        if name == "xformers" and settings.attention_backend == "auto":
            return "native"  # Nobody asked for it: ComfyUI takes any version that it finds.
        raise UnsupportedError(f"{error} Or choose another attention_backend in Wan SP Settings.") from error


class _Kernels(NamedTuple):
    attention: str
    placement: str
    fp8_matmul: bool
    fp8_matmul_if_cast: bool
    """The `fp8_matmul` to use once a ModelComputeDtype node has cast the model."""

    def weights(self, is_cast: bool) -> WeightOptions:
        return WeightOptions(self.placement, self.fp8_matmul_if_cast if is_cast else self.fp8_matmul)


class Transformer(ModuleStub):
    """Replaces ComfyUI's WanModel, and forwards to the workers. Each sampler run is one `Session`."""

    def __init__(
        self,
        pooled_model: PooledModel[BaseTransformerProxy],
        header: Mapping[str, Tensor],
        dtype: torch.dtype,
        kernels: _Kernels,
        settings: Settings,
    ) -> None:
        super().__init__(pooled_model, frozenset(name.partition(".")[0] for name in header))
        self.header = header
        self.dtype = dtype
        self.patch_embedding = SimpleNamespace(weight=header["patch_embedding.weight"])
        self.dim = len(self.patch_embedding.weight)  # By this, nodes tell that it is a Wan model.
        self._kernels = kernels
        self._settings = settings
        self._cfg_policy: CfgPolicy | None = None  # That of this run.
        self._compiler: Compiler | None = None
        self._weights = kernels.weights(is_cast=False)
        self._lora_sync = LoraSync()
        self._changes: LoraDeltas = {}
        self._run: tuple[BaseTransformerProxy, Session] | None = None
        self._leaves_after_run = False

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """List meta tensors in the state dict, from which the LoRA loaders read the names."""
        destination.update((prefix + name, x) for name, x in self.header.items())

    def use(self, patches: Mapping[str, Any], is_cast: bool, compiler: Compiler | None) -> None:
        """Use these weight patches and this compiler from the next forward on."""
        self._leaves_after_run = False
        self.end_run()
        self._changes = loras.changes_of(patches, self.header)
        self._weights = self._kernels.weights(is_cast)
        self._compiler = compiler

    def unload(self) -> None:
        """Free the workers' weights, or during a run, once it ends.

        A preview's decoder may ask for memory at each step, and the model would be loaded again each time.
        """
        self._leaves_after_run = self._run is not None
        if self._leaves_after_run:
            self.pooled_model.empty_cache()
        else:
            self.pooled_model.unload()

    def end_run(self) -> None:
        run, self._run, self._cfg_policy = self._run, None, None
        if run:
            run[1].close()
        if self._leaves_after_run:  # ComfyUI has taken it off its list, and would never ask again.
            self.unload()

    def forward(
        self,
        x: Tensor,
        timestep: Tensor,
        context: Tensor,
        clip_fea: Tensor | None = None,
        time_dim_concat: Tensor | None = None,
        transformer_options: Mapping[str, Any] | None = None,
        **extras: Any,
    ) -> Tensor:
        inputs = x, timestep, context, clip_fea, time_dim_concat, transformer_options or {}
        return comfy_compat.run_wrapped(self, self._forward, *inputs, **extras)

    def _forward(
        self,
        x: Tensor,
        timestep: Tensor,
        context: Tensor,
        clip_fea: Tensor | None,
        time_dim_concat: Tensor | None,
        transformer_options: Mapping[str, Any],
        vace_context: Tensor | None = None,
        vace_strength: Sequence[float] = (),
        **extras: Any,
    ) -> Tensor:
        translate.check_call(transformer_options, extras)
        if torch.is_grad_enabled() and x.requires_grad:
            refuse("Training")
        parts = (part for part in (x, time_dim_concat) if part is not None)
        patch = self.patch_embedding.weight.shape[2:]
        video = torch.cat([translate.padded(part, patch) for part in parts], dim=2)

        # The fast kernels take no fp32, and ComfyUI too falls back on torch's.
        attention = "native" if x.dtype == torch.float32 else self._kernels.attention
        torch_settings = TorchSettings.capture(x.device)._replace(
            attention=attention, sdpa_priority=comfy_compat.sdpa_priority()
        )
        outputs = []
        with self.pooled_model.acquire(x.dtype) as proxy, self._session(proxy).resumed():
            # A video at a time, or one on each CFG group: the memory needed does not depend on the batch.
            for row in range(len(x)):
                one = slice(row, row + 1)
                inputs = video[one], timestep[one], context[one], None if clip_fea is None else clip_fea[one]
                arguments, overrides = translate.translate(proxy.config, *inputs, transformer_options)
                if vace_context is not None:
                    controls = translate.padded(vace_context[row], patch)
                    arguments, overrides = translate.with_controls(
                        arguments, overrides, controls, vace_strength
                    )
                overrides = overrides._replace(compiler=self._compiler)
                cfg_rank = row % 2 if len(x) % 2 == 0 and self._is_cfg_parallel(proxy, arguments) else None
                outputs.append(proxy.start(arguments, torch_settings, overrides, cfg_rank))
            output = torch.cat([each.resolve() for each in outputs])
        frames, rows, columns = x.shape[2:]
        return output[:, :, :frames, :rows, :columns]

    def _is_cfg_parallel(self, proxy: BaseTransformerProxy, arguments: dict[str, Any]) -> bool:
        """Whether to give the two guidance passes, which ComfyUI batches, to the two CFG groups."""
        if self._cfg_policy is None:
            self._cfg_policy = CfgPolicy(CFG_PARALLEL[self._settings.cfg_parallel], proxy.speeds)
        shape = arguments["hidden_states"].shape
        return self._cfg_policy.allows(proxy, lambda: proxy.fits_cfg_parallel(arguments), key=shape)

    def _session(self, proxy: BaseTransformerProxy) -> Session:
        """Return this run's session, and send it the LoRAs. It fails if a worker dies and loses them."""
        if self._run is None or self._run[0] is not proxy:
            self.end_run()
            proxy.set_up(self._weights)
            proxy.fp8_exchange = self._settings.fp8_exchange
            session = self.pooled_model.pool.session()
            with session.resumed():
                self._lora_sync.put(proxy.handle, self._changes)
            self._run = proxy, session
        return self._run[1]


class ModelPatcher(Patcher):
    @property
    def pooled_model(self) -> PooledModel[Any]:
        return self.model.diffusion_model.pooled_model

    def add_patches(
        self, patches: Mapping[Any, Any], strength_patch: float = 1.0, strength_model: float = 1.0
    ) -> Any:
        loras.check_new(patches, strength_model, self.model.diffusion_model.header)
        return super().add_patches(patches, strength_patch, strength_model)

    def add_object_patch(self, name: str, obj: object) -> None:
        if name.partition(".")[0] == "diffusion_model":
            refuse(f"Replacing {name!r}")
        super().add_object_patch(name, obj)

    def add_wrapper_with_key(self, wrapper_type: str, key: str, wrapper: object) -> None:
        """Add a wrapper, except TorchCompileModel's: the workers compile the blocks instead."""
        compiling, _ = comfy_compat.compile_keys()
        if key != compiling:
            super().add_wrapper_with_key(wrapper_type, key, wrapper)

    def patch_model(self, *args: Any, **kwargs: Any) -> Any:
        """Apply this clone's patches and options. ComfyUI calls it before each use."""
        try:
            if self.load_device != home_device(self.pooled_model.pool.devices, comfy_compat.model_device()):
                refuse(f"Moving the model to {self.load_device}", "and set devices in Wan SP Settings")
            translate.check_model_options(self.model_options)
            compiler = translate.compiler_of(self.model_options)
            self.model.diffusion_model.use(self.patches, self.force_cast_weights, compiler)
        except UnsupportedError:
            self.unload()  # ComfyUI has taken the clone before off its list, and will not list this one.
            raise
        return super().patch_model(*args, **kwargs)

    def unload(self) -> None:
        self.model.diffusion_model.unload()

    def cleanup(self) -> None:
        self.model.diffusion_model.end_run()
        super().cleanup()
