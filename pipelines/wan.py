"""The public pipelines. Each is its diffusers counterpart, with our options added."""

from diffusers import (
    WanAnimatePipeline,
    WanAnimateTransformer3DModel,
    WanImageToVideoPipeline,
    WanPipeline,
    WanVACEPipeline,
    WanVACETransformer3DModel,
    WanVideoToVideoPipeline,
)

from wan_sp.pipelines.base import ParallelPipeline, generation, run_on_rank0, with_options


class WanSPPipeline(ParallelPipeline, WanPipeline):
    """`WanPipeline`, with each video made by several ranks. It takes these options too.

    Args:
        sp_degree: How many ranks share a video. Default: the torchrun world, else every GPU, else 1.
        devices: One device for each rank, such as "cuda:0,cuda:2".
        cfg_parallel: Run the guided and the unguided pass at once, each on half of the ranks: True,
            False, or "auto", which does so where it is faster and fits.
        vae_split: "auto", "rows", "cache", "halo" or "off".
        vae_halo_latents: For "halo": less history than the default, which is exact.
        weight_placement: "auto", or "replicate", "shard" or "offload": each rank holds all the
            transformer's weights, a share, or none.
        fp8_matmul: Multiply fp8 weights in fp8, on GPUs that can. Faster, and approximate.
        low_bit_matmul: The same for int8, mxfp8 and nvfp4 weights.
        device_speeds: A number for each rank, which its share of the work follows; "measure"; or
            "auto", which measures if the GPUs are of different models.
        fp8_exchange: Send attention's tensors in fp8. Half the bytes of bf16, and approximate.
    """

    stock = WanPipeline
    __init__ = with_options(stock.__init__)
    __call__ = generation(stock.__call__)
    encode_prompt = run_on_rank0(stock.encode_prompt)


class WanSPImageToVideoPipeline(ParallelPipeline, WanImageToVideoPipeline):
    """`WanImageToVideoPipeline`, with each video made by several ranks. Options: see `WanSPPipeline`."""

    stock = WanImageToVideoPipeline
    __init__ = with_options(stock.__init__)
    __call__ = generation(stock.__call__)
    encode_prompt = run_on_rank0(stock.encode_prompt)
    encode_image = run_on_rank0(stock.encode_image)


class WanSPVideoToVideoPipeline(ParallelPipeline, WanVideoToVideoPipeline):
    """`WanVideoToVideoPipeline`, with each video made by several ranks. Options: see `WanSPPipeline`."""

    stock = WanVideoToVideoPipeline
    __init__ = with_options(stock.__init__)
    __call__ = generation(stock.__call__)
    encode_prompt = run_on_rank0(stock.encode_prompt)


class WanSPVACEPipeline(ParallelPipeline, WanVACEPipeline):
    """`WanVACEPipeline`, with each video made by several ranks. Options: see `WanSPPipeline`."""

    stock, transformer_cls = WanVACEPipeline, WanVACETransformer3DModel
    __init__ = with_options(stock.__init__)
    __call__ = generation(stock.__call__)
    encode_prompt = run_on_rank0(stock.encode_prompt)


class WanSPAnimatePipeline(ParallelPipeline, WanAnimatePipeline):
    """`WanAnimatePipeline`, with each video made by several ranks. Options: see `WanSPPipeline`."""

    stock, transformer_cls = WanAnimatePipeline, WanAnimateTransformer3DModel
    __init__ = with_options(stock.__init__)
    __call__ = generation(stock.__call__)
    encode_prompt = run_on_rank0(stock.encode_prompt)
    encode_image = run_on_rank0(stock.encode_image)
