"""The stand-in for a transformer."""

import math
from typing import Any

from diffusers import WanTransformer3DModel
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor

from wan_sp.pipelines.ambient import Ambient, output_dtype
from wan_sp.pipelines.checkpoints.adapters import METHODS as LORA_METHODS
from wan_sp.pipelines.remote import jobs
from wan_sp.pipelines.remote.pending import PendingTensor
from wan_sp.pipelines.remote.stand_in import StandIn
from wan_sp.pipelines.transformer.parallelize import check_inputs
from wan_sp.pipelines.transformer.placement import activation_bytes
from wan_sp.pipelines.transformer.variation import Variation
from wan_sp.pipelines.transformer.weights import WeightOptions

_KERNELS = "set_attention_backend reset_attention_backend fuse_qkv_projections unfuse_qkv_projections"


class TransformerStandIn(
    StandIn,
    WanTransformer3DModel,
    kept=frozenset({"cache_context"}),
    forwarded=frozenset({*LORA_METHODS, *_KERNELS.split()}),
):
    stock = WanTransformer3DModel
    _has_claimed = False
    _options: WeightOptions | None = None

    def forward(
        self,
        hidden_states: Tensor,
        timestep: Tensor,
        encoder_hidden_states: Tensor,
        encoder_hidden_states_image: Tensor | None = None,
        return_dict: bool = True,
        attention_kwargs: dict[str, Any] | None = None,
    ) -> Transformer2DModelOutput | tuple[Tensor]:
        """Start a forward in the workers, and return without waiting for it."""
        arguments = {
            "hidden_states": hidden_states,
            "timestep": timestep,
            "encoder_hidden_states": encoder_hidden_states,
            "encoder_hidden_states_image": encoder_hidden_states_image,
            "attention_kwargs": attention_kwargs,
        }
        sample = self.start(arguments, Ambient.capture(hidden_states.device), Variation())
        return Transformer2DModelOutput(sample=sample) if return_dict else (sample,)

    def start(self, arguments: dict[str, Any], ambient: Ambient, variation: Variation) -> PendingTensor:
        config, hidden_states, timestep = self.config, arguments["hidden_states"], arguments["timestep"]
        check_inputs(config, hidden_states)
        self._check_call(*(x for x in arguments.values() if isinstance(x, Tensor)))
        if not self._has_claimed:  # Only once, since it waits for the workers.
            self._has_claimed = True
            tokens = (
                hidden_states[:, 0].numel() // math.prod(config.patch_size) // len(self.resident.pool.devices)
            )
            self.claim_room(activation_bytes(config, tokens, hidden_states.dtype, timestep.ndim == 2))
        results = self.resident.submit(jobs.forward, arguments, ambient, variation)

        sizes = (
            size - size % side for size, side in zip(hidden_states.shape[2:], config.patch_size, strict=True)
        )
        shape = (len(hidden_states), config.out_channels or config.in_channels, *sizes)
        return PendingTensor(results, shape, output_dtype(hidden_states), hidden_states.device)

    def compile_repeated_blocks(self, **options: Any) -> None:
        """The exchange between ranks is never compiled, so a block cannot be one graph."""
        self._change("compile_repeated_blocks", **{**options, "fullgraph": False})

    compile = compile_repeated_blocks

    def set_up(self, options: WeightOptions) -> None:
        """Before each generation."""
        self._has_claimed = False
        if options != self._options:
            self._options = None  # If the wait is cancelled, the workers make the change all the same.
            self._run_change(jobs.set_up, options)
            self._options = options

    def active_adapters(self) -> list[str]:
        self.wait_until_loaded()
        return self.facts.active_adapters if self.facts else []
