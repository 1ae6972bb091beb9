"""The variants of `wan-sp selftest`. Steps and the VAE go through the pipeline, as in a user's script."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from torch import Tensor

from wan_sp.models.catalog import SIZES
from wan_sp.models.loading.checkpoint import skeleton
from wan_sp.models.patching import stays_in_fp32
from wan_sp.models.source import Source
from wan_sp.models.transformer.parallelize import parallelize_transformer
from wan_sp.models.transformer.weights import WeightOptions, set_up_weights
from wan_sp.models.vae.parallelize import codec_of
from wan_sp.models.video_size import latent_frames
from wan_sp.pipelines.wan import WanSPPipeline
from wan_sp.sp_backend.gradients import reduce_gradients
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.memory import DeviceMemory
from wan_sp.sp_backend.mesh import Mesh
from wan_sp.sp_backend.pool.pool import Pool, RemoteHandle
from wan_sp.sp_backend.pool.worker import Worker
from wan_sp.sp_backend.units import GIB
from wan_sp.tools.measure.case import Case, noise, random_model
from wan_sp.tools.measure.delays import warming_up_delayed
from wan_sp.tools.measure.files import ModelFiles, Tensors, quantized
from wan_sp.tools.measure.on_ranks import Bench, OnRanks, TimedFn
from wan_sp.tools.measure.runner import FP32_TOLERANCE, Outcome, Reference, Variant, Work, take_turns, timed

BLOCKS = 3
"""The fewest with which `shard` and `offload` use a slot twice."""

_ABSENT = dict.fromkeys(("tokenizer", "text_encoder", "vae"))
_LORA_RANKS = (16, 17)
_BYTES_FOR_14B = 10 * GIB
"""The GPU memory that each rank needs at the width of 14B. Stock needs as much again."""
_APPROXIMATE_TOLERANCE = 0.15
"""The relative error allowed to approximate options. fp8 inputs cost about 0.06, half the keys lost 0.3."""
_VAE_TOLERANCES = {"cpu": FP32_TOLERANCE, "cuda": 0.01}
"""The relative error allowed to the VAE. A GPU convolves in TF32, as it does for users."""
_VAE_FRAMES = 9
_MAX_VAE_SIDE = 400
"""In pixels, so that stock's decode fits a small GPU beside the ranks."""


def case_on(devices: Sequence[torch.device]) -> Case:
    """Return the widest case that fits. The video's patches divide among no usual number of ranks."""
    if devices[0].type == "cpu":
        config = {
            "num_attention_heads": 3,
            "ffn_dim": 64,
            "text_dim": 32,
            "freq_dim": 32,
            "num_layers": BLOCKS,
        }
        return Case("a miniature", config, {"base_dim": 4, "num_res_blocks": 1}, 80, 48, 9, text_tokens=8)
    memory = {x: torch.cuda.get_device_properties(x).total_memory for x in devices}
    fits = all(memory[x] >= _BYTES_FOR_14B * (1 + devices.count(x)) for x in devices)
    return case_as_wide_as("14B" if fits else "1.3B")


def case_as_wide_as(model: str) -> Case:
    config = skeleton(WanTransformer3DModel, {**SIZES[model].config, "num_layers": BLOCKS}).config
    sizes = {key: config[key] for key in ("num_attention_heads", "ffn_dim", "num_layers")}
    return Case(f"the width of Wan {model}", sizes, {}, 848, 464, 33)


class Selftest:
    """What the checks share: the ranks, the case with its files, and stock's results."""

    def __init__(self, pool: Pool, folder: Path) -> None:
        self.pool, self.folder, self.device = pool, folder, pool.devices[0]
        self.case = case_on(pool.devices)
        self.repeats = 3 if self.device.type == "cuda" else 1
        self.obstacle_to_cfg_parallel = "the number of ranks is odd" if len(pool.devices) % 2 else None
        self._files = ModelFiles(folder / "diffusers", self._random_weights, self.device)
        self._exact: dict[bool, Tensor] = {}
        self._stock: dict[tuple[bool, torch.dtype], Reference] = {}

    def checks(self) -> Iterator[Variant]:
        """Yield the checks, the slowest last, so that they take no other's time."""
        fp16, bf16 = torch.float16, torch.bfloat16
        has_bf16 = all(
            x.type == "cpu" or torch.cuda.get_device_capability(x) >= (8, 0) for x in self.pool.devices
        )
        usual, no_bf16 = (bf16, None) if has_bf16 else (fp16, "a GPU has no bf16")

        def step(
            name: str, dtype: torch.dtype, set_up: Any = self._step, is_fp8: bool = False, **options: Any
        ) -> Variant:
            """An exact option has no tolerance of its own: it may be twice as far from fp32 as stock is."""
            tolerance = _APPROXIMATE_TOLERANCE if options.keys() & {"fp8_matmul", "fp8_exchange"} else 0.0
            stock = partial(self._stock_step, is_fp8, dtype)
            return Variant(name, partial(set_up, is_fp8, dtype, **options), tolerance, reference=stock)

        yield step("fp16", fp16)
        yield step("bf16", bf16)._replace(obstacle=no_bf16)
        yield step("CFG parallel", usual, cfg_parallel=True)._replace(obstacle=self.obstacle_to_cfg_parallel)
        yield step("scaled fp8, two LoRAs", fp16, is_fp8=True)
        yield step("shard, scaled fp8, two LoRAs", usual, is_fp8=True, weight_placement="shard")
        yield step("offload", usual, weight_placement="offload")
        yield step("fp8_matmul, two LoRAs", usual, is_fp8=True, fp8_matmul=True)
        yield step("fp8_exchange", usual, fp8_exchange=True)
        yield step("input exchange", usual, self._step_by_input_exchange)
        for name, encodes in (("VAE decode", False), ("VAE encode", True)):
            tolerance, stock = _VAE_TOLERANCES[self.device.type], partial(self._stock_vae, encodes)
            yield Variant(name, partial(self._vae, encodes), tolerance, reference=stock)
        yield Variant("training step", self._training, 0.0, no_bf16, self._stock_training)
        yield step("one rank, fp16", fp16, self._step_alone)
        yield step("one rank, scaled fp8, two LoRAs", fp16, self._step_alone, is_fp8=True)
        yield step("compiled, scaled fp8, two LoRAs", usual, is_fp8=True, is_compiled=True)

    def run(self, check: Variant) -> Outcome:
        """Run one check. A worker's failure is raised, since its delays may have been left on."""
        return take_turns([check], self.repeats, keeps_going=False)[0]

    # One guided step of denoising: on the bf16 file, or on the fp8 file with the LoRAs.

    @contextmanager
    def _step(
        self, is_fp8: bool, dtype: torch.dtype, is_compiled: bool = False, **options: Any
    ) -> Iterator[Work]:
        file, loras = self._file_and_loras(is_fp8)
        options = {
            "cfg_parallel": False,
            "weight_placement": "replicate",
            "dtype": dtype,
            **_ABSENT,
            **options,
        }
        folder, devices = self._pipeline_folder, self.pool.devices
        with WanSPPipeline.from_pretrained(folder, transformer=file, devices=devices, **options) as pipe:
            _load_loras(pipe.transformer, loras)
            work = timed(partial(_denoise, pipe.to(self.device), self.case, self.device), self.device)
            if is_compiled:
                backend = "inductor" if self.device.type == "cuda" else "aot_eager"
                pipe.transformer.compile_repeated_blocks(backend=backend)
            yield warming_up_delayed(
                work, None if is_compiled else self.pool
            )  # Delays would stop compilation.

    @contextmanager
    def _step_by_input_exchange(self, is_fp8: bool, dtype: torch.dtype) -> Iterator[Work]:
        """Use the exchange for slow links, whatever this link's speed. A failure replaces the workers."""
        before = self.pool.submit(_set_exchange, "input", local=True).result()[0]
        with self._step(is_fp8, dtype) as work:
            yield work
        self.pool.submit(_set_exchange, before, local=True).result()

    @contextmanager
    def _step_alone(self, is_fp8: bool, dtype: torch.dtype) -> Iterator[Work]:
        """Run on the first worker alone. A CUDA fault in this process would fail every later check."""
        build = partial(_build_step_alone, self.case, *self._file_and_loras(is_fp8), dtype)
        with closing(RemoteHandle(self.pool, Bench)) as bench, OnRanks(bench, build, is_alone=True)() as work:
            yield work

    def _stock_step(self, is_fp8: bool, dtype: torch.dtype) -> Reference:
        def step_in(dtype: torch.dtype) -> TimedFn:
            merged = {name: self._merged(name).to(dtype) for name in self._files.linears if is_fp8}
            model = _stock_model(self.case.transformer, self._files.weights | merged, dtype)
            return partial(_denoise, _stock_pipeline(model).to(self.device), self.case, self.device)

        if is_fp8 not in self._exact:
            self._exact[is_fp8] = step_in(torch.float32)()
        if (is_fp8, dtype) not in self._stock:
            stock = Reference.of(timed(step_in(dtype), self.device), self.repeats)
            self._stock[is_fp8, dtype] = stock.against(self._exact[is_fp8])
        torch.cuda.empty_cache()
        return self._stock[is_fp8, dtype]

    def _random_weights(self) -> Tensors:
        model = random_model(WanTransformer3DModel, self.case.transformer, torch.float32, Group(self.device))
        state = {name: x.bfloat16().cpu() for name, x in model.state_dict().items()}
        return state | {name: (noise(len(x)) / 10).bfloat16() for name, x in state.items() if "bias" in name}

    @cached_property
    def _loras(self) -> list[Tensors]:
        return [self._files.lora(rank) for rank in _LORA_RANKS]

    def _file_and_loras(self, is_fp8: bool) -> tuple[Path, list[Tensors]]:
        return (self._files.fp8, self._loras) if is_fp8 else (self._files.plain, [])

    def _merged(self, name: str) -> Tensor:
        """Return a weight of the fp8 file, dequantized and with the LoRAs merged."""
        data, scale = (x.to(self.device) for x in quantized(self._files.weights[name], self.device))
        weight = data.float() * scale
        for lora in self._loras:
            down, up = (lora[name.replace("weight", f"lora_{x}.weight")].to(weight) for x in "AB")
            weight += up @ down
        return weight

    @cached_property
    def _pipeline_folder(self) -> Path:
        """A saved pipeline that holds only the scheduler."""
        _stock_pipeline(None).save_pretrained(self.folder / "pipeline")
        return self.folder / "pipeline"

    # The VAE.

    @contextmanager
    def _vae(self, encodes: bool) -> Iterator[Work]:
        parts = {**_ABSENT, "vae": self._random_vae(), "scheduler": None}
        with WanSPPipeline(**parts, devices=self.pool.devices) as pipe:
            codec_of(pipe.vae).progress["disable"] = True
            yield warming_up_delayed(self._coding(pipe.vae, encodes), self.pool)

    def _stock_vae(self, encodes: bool) -> Reference:
        stock = Reference.of(self._coding(self._random_vae(), encodes), self.repeats)
        torch.cuda.empty_cache()
        return stock

    def _random_vae(self) -> AutoencoderKLWan:
        return random_model(AutoencoderKLWan, self.case.vae, torch.float32, Group(self.device))

    def _coding(self, vae: AutoencoderKLWan, encodes: bool) -> Work:
        rows, columns = (min(side, _MAX_VAE_SIDE) // 8 | 1 for side in (self.case.height, self.case.width))
        video, latents = (
            (3, _VAE_FRAMES, 8 * rows, 8 * columns),
            (16, latent_frames(_VAE_FRAMES), rows, columns),
        )
        x = noise(1, *(video if encodes else latents)).clamp(-1, 1).to(self.device)

        @torch.no_grad()
        def run() -> Tensor:
            return vae.encode(x).latent_dist.mode() if encodes else vae.decode(x).sample

        return timed(run, self.device)

    # The gradients of one block in bf16.

    @contextmanager
    def _training(self) -> Iterator[Work]:
        with self._gradients(torch.bfloat16, is_split=True) as work:
            yield warming_up_delayed(work, self.pool)

    def _stock_training(self) -> Reference:
        with self._gradients(torch.bfloat16, is_split=False) as work:
            stock = Reference.of(work, self.repeats)
        with self._gradients(torch.float32, is_split=False) as work:
            exact = work(0).output
        assert exact is not None
        return stock.against(exact)

    @contextmanager
    def _gradients(self, dtype: torch.dtype, is_split: bool) -> Iterator[Work]:
        build = partial(_build_gradients, self.case, dtype, is_split)
        with closing(RemoteHandle(self.pool, Bench)) as bench, OnRanks(bench, build, not is_split)() as work:
            yield work


def _build_step_alone(
    case: Case, file: Path, loras: list[Tensors], dtype: torch.dtype, _: Bench, mesh: Mesh
) -> TimedFn:
    if not mesh.sp.is_leader:
        return partial(torch.empty, 0)
    mesh = Mesh.solo(mesh.device)
    model = Source(WanTransformer3DModel, file, dtype).load(mesh.device)
    set_up_weights(model, WeightOptions("replicate"), mesh.sp, DeviceMemory(mesh.device))
    parallelize_transformer(model, mesh)
    _load_loras(model, loras)
    return partial(_denoise, _stock_pipeline(model), case, mesh.device)


def _build_gradients(case: Case, dtype: torch.dtype, is_split: bool, _: Bench, mesh: Mesh) -> TimedFn:
    device, config = mesh.device, {**case.transformer, "num_layers": 1}
    weights = random_model(WanTransformer3DModel, config, torch.bfloat16, mesh.sp).state_dict()
    if not (is_split or mesh.sp.is_leader):
        return partial(torch.empty, 0)
    model = _stock_model(config, weights, dtype).to(device).requires_grad_(False)
    model.blocks.requires_grad_(True)
    model.enable_gradient_checkpointing()
    if is_split:
        parallelize_transformer(model, mesh)

    @torch.enable_grad()
    def gradients() -> Tensor:
        video, text = noise(1, 16, 3, *case.latents[1:]), noise(1, case.text_tokens, model.config.text_dim)
        video, text = (x.to(device, model.dtype) for x in (video, text))
        model.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=model.dtype == torch.bfloat16):
            sample = model(video, torch.tensor([500.0], device=device), text).sample
        sample.float().square().mean().backward()
        if is_split:
            reduce_gradients(model, mesh)
        return torch.cat([x.grad.flatten() for x in model.blocks[0].attn1.parameters()])

    return gradients


def _set_exchange(worker: Worker, exchange: str) -> str:
    state = worker.mesh.sp.state
    before, state.exchange = state.exchange, exchange
    return before


def _load_loras(transformer: Any, loras: list[Tensors]) -> None:
    names = [f"lora_{index}" for index in range(len(loras))]
    for name, lora in zip(names, loras, strict=True):
        transformer.set_adapters([])  # Or loading would warn that it turns the last one off.
        transformer.load_lora_adapter(lora, adapter_name=name)
    transformer.set_adapters(names)


def _denoise(pipe: Any, case: Case, device: torch.device) -> Tensor:
    """Run one guided step of denoising."""
    prompt, negative = noise(2, 1, case.text_tokens, pipe.transformer.config.text_dim).to(device)
    pipe.set_progress_bar_config(disable=True)
    video = {"width": case.width, "height": case.height, "num_frames": case.frames}
    options = {"latents": noise(1, 16, *case.latents), "num_inference_steps": 1, "guidance_scale": 2.0}
    texts = {"prompt_embeds": prompt, "negative_prompt_embeds": negative}
    return pipe(**video, **options, **texts, output_type="latent").frames.cpu()


def _stock_model(config: Mapping[str, Any], weights: Mapping[str, Tensor], dtype: torch.dtype) -> Any:
    """Build the stock model from these weights, in the dtypes in which diffusers would load it."""
    model = skeleton(WanTransformer3DModel, config)
    cast = {name: x.to(torch.float32 if stays_in_fp32(model, name) else dtype) for name, x in weights.items()}
    model.load_state_dict(cast, assign=True)
    return model.eval()


def _stock_pipeline(transformer: WanTransformer3DModel | None) -> WanPipeline:
    scheduler = UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
    )
    return WanPipeline(**_ABSENT, scheduler=scheduler, transformer=transformer)
