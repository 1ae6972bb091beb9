"""The pipelines. diffusers reads their components and options from the signature of `__init__`."""

from diffusers import (
    AutoencoderKLWan,
    FlowMatchEulerDiscreteScheduler,
    WanImageToVideoPipeline,
    WanPipeline,
    WanTransformer3DModel,
)
from transformers import AutoTokenizer, BaseImageProcessor, CLIPVisionModel, UMT5EncoderModel

from wan_sp.pipelines.base import ParallelPipeline, generation, once
from wan_sp.pipelines.options import Options
from wan_sp.sp_backend.devices import Devices


class WanSPPipeline(ParallelPipeline, WanPipeline):
    """`WanPipeline`, with each video made by several ranks. It takes these options too.

    Args:
        sp_degree: How many ranks share a video. Default: the torchrun world, else every GPU, else 1.
        devices: One device for each rank, such as "cuda:0,cuda:2".
        cfg_parallel: "auto" or False: each guidance pass runs on all the ranks.
        vae_split: "auto", "rows", "cache", "halo" or "off".
        vae_halo_latents: For "halo": less history than the default, which is exact.
        weight_placement: "auto", or "replicate", "shard" or "offload": each rank holds all the
            transformer's weights, a share, or none.
        fp8_matmul: Multiply fp8 weights in fp8, on cards that can. Faster, and approximate.
    """

    stock = WanPipeline

    def __init__(
        self,
        tokenizer: AutoTokenizer,
        text_encoder: UMT5EncoderModel,
        vae: AutoencoderKLWan,
        scheduler: FlowMatchEulerDiscreteScheduler,
        transformer: WanTransformer3DModel | None = None,
        transformer_2: WanTransformer3DModel | None = None,
        boundary_ratio: float | None = None,
        expand_timesteps: bool = False,
        *,
        sp_degree: int | None = None,
        devices: Devices | None = None,
        cfg_parallel: bool | str = "auto",
        vae_split: str = "auto",
        vae_halo_latents: int | None = None,
        weight_placement: str = "auto",
        fp8_matmul: bool = False,
    ) -> None:
        with self._starting(
            Options(
                sp_degree, devices, cfg_parallel, vae_split, vae_halo_latents, weight_placement, fp8_matmul
            )
        ):
            super().__init__(
                tokenizer,
                text_encoder,
                vae,
                scheduler,
                transformer,
                transformer_2,
                boundary_ratio,
                expand_timesteps,
            )

    __call__ = generation(WanPipeline.__call__)
    encode_prompt = once(WanPipeline.encode_prompt)


class WanSPImageToVideoPipeline(ParallelPipeline, WanImageToVideoPipeline):
    """`WanImageToVideoPipeline`, with each video made by several ranks. Options: see `WanSPPipeline`."""

    stock = WanImageToVideoPipeline

    def __init__(
        self,
        tokenizer: AutoTokenizer,
        text_encoder: UMT5EncoderModel,
        vae: AutoencoderKLWan,
        scheduler: FlowMatchEulerDiscreteScheduler,
        image_processor: BaseImageProcessor | None = None,
        image_encoder: CLIPVisionModel | None = None,
        transformer: WanTransformer3DModel | None = None,
        transformer_2: WanTransformer3DModel | None = None,
        boundary_ratio: float | None = None,
        expand_timesteps: bool = False,
        *,
        sp_degree: int | None = None,
        devices: Devices | None = None,
        cfg_parallel: bool | str = "auto",
        vae_split: str = "auto",
        vae_halo_latents: int | None = None,
        weight_placement: str = "auto",
        fp8_matmul: bool = False,
    ) -> None:
        with self._starting(
            Options(
                sp_degree, devices, cfg_parallel, vae_split, vae_halo_latents, weight_placement, fp8_matmul
            )
        ):
            super().__init__(
                tokenizer,
                text_encoder,
                vae,
                scheduler,
                image_processor,
                image_encoder,
                transformer,
                transformer_2,
                boundary_ratio,
                expand_timesteps,
            )

    __call__ = generation(WanImageToVideoPipeline.__call__)
    encode_prompt = once(WanImageToVideoPipeline.encode_prompt)
    encode_image = once(WanImageToVideoPipeline.encode_image)
