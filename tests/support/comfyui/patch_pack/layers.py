"""Patches that replace or surround the model's layers, methods, functions and weights."""

import threading
from contextlib import ExitStack
from unittest import mock

import comfy.ldm.wan.model as wan
import torch
from comfy.ldm.flux.layers import DoubleStreamBlock, EmbedND
from comfy.ldm.flux.math import apply_rope1
from comfy.ldm.lightricks import av_model
from comfy.ldm.modules.attention import optimized_attention
from comfy.patcher_extension import PatcherInjection
from torch.utils._pytree import tree_map

from . import kernels
from .registry import after_forward, around_forward, inside_blocks, network, patch, replace_forward

FRAMES = 3


@patch
def self_attention(model, _):
    def forward(self, x, freqs, transformer_options):
        """With the keys as queries too. It gives attention no options, as many packs do not."""
        keys = apply_rope1(self.norm_k(self.k(x)).unflatten(2, (self.num_heads, -1)), freqs).flatten(2)
        return self.o(optimized_attention(keys, keys, self.v(x), heads=self.num_heads))

    replace_forward(model, "self_attn", forward)


@patch
def self_attention_that_mixes_frames(model, _):
    def forward(self, x, freqs, transformer_options):
        """Scaled by how much each place attends to itself in other frames, as in Enhance-A-Video."""
        frames = transformer_options["grid_sizes"][0]
        q, k = (layer(x).unflatten(1, (frames, -1)).transpose(1, 2) for layer in (self.q, self.k))
        weights = (q @ k.transpose(2, 3) / 8).softmax(-1) * (1 - torch.eye(frames, device=x.device))
        return type(self).forward(self, x, freqs, transformer_options) * weights.mean() * 12

    replace_forward(model, "self_attn", forward)


@patch
def cross_attention(model, text):
    """Guides each cross-attention away from a prompt that the node itself embeds, as WanVideoNAG does."""
    negative = network(model).text_embedding(text)

    def forward(self, x, context, **options):
        toward = type(self).forward(self, x, context, **options)
        away = type(self).forward(self, x, negative.to(x).expand(len(x), -1, -1), **options)
        guided = toward + 8 * (toward - away)
        return guided * (2 * toward.norm(1, -1, keepdim=True) / guided.norm(1, -1, keepdim=True)).clamp(max=1)

    replace_forward(model, "cross_attn", forward)


@patch
def feed_forward(model, _):
    replace_forward(model, "ffn", lambda self, x: self[2](self[0](x).tanh()))


@patch
def feed_forward_in_chunks(model, _):
    def forward(self, x):
        chunks = enumerate(x.chunk(4, dim=1))
        return torch.cat([type(self).forward(self, chunk) * index for index, chunk in chunks], dim=1)

    replace_forward(model, "ffn", forward)


class FrameMixer(torch.nn.Module):
    """A feed-forward with weights of its own, along time."""

    def __init__(self):
        super().__init__()
        self.mixing = torch.nn.Parameter(torch.linspace(-1, 1, FRAMES**2).view(FRAMES, FRAMES))

    def forward(self, x):
        frames = x.unflatten(1, (FRAMES, -1))
        return torch.einsum("gf,bfpc->bgpc", self.mixing.to(x), frames).flatten(1, 2)


@patch
def feed_forward_that_mixes_frames(model, _):
    def forward(self, x):
        return type(self).forward(self, x + x.unflatten(1, (FRAMES, -1)).roll(1, 1).flatten(1, 2))

    replace_forward(model, "ffn", forward)


@patch
def layer_with_its_own_weights(model, _):
    # Not in place of the activation: from 0.33 that is folded into the next layer, and never called.
    model.add_object_patch("diffusion_model.blocks.1.norm2", FrameMixer())


class StretchedRope(EmbedND):
    def forward(self, ids):
        return super().forward(ids * ids.new_tensor([3.0, 1.0, 0.5]))


@patch
def rope_embedder(model, _):
    stock = network(model).rope_embedder
    model.add_object_patch("diffusion_model.rope_embedder", StretchedRope(stock.dim, 100.0, stock.axes_dim))


def during_forward(model, owner, name, value):
    def monkeypatched(forward, _):
        with mock.patch.object(owner, name, value):
            return forward()

    around_forward(model, monkeypatched)


@patch
def monkeypatched_class(model, _):
    stock = wan.WanAttentionBlock.forward

    def forward(self, x, *inputs, **options):
        return stock(self, x, *inputs, **options) * kernels.ramp(x)

    during_forward(model, wan.WanAttentionBlock, "forward", forward)


@patch
def monkeypatched_function(model, _):
    during_forward(model, wan, "apply_rope1", lambda x, freqs: apply_rope1(x, freqs.flip(1)) * 1.5)


@patch
def monkeypatched_ltx(model, _):
    stock = av_model.apply_cross_attention_adaln
    during_forward(model, av_model, "apply_cross_attention_adaln", lambda *inputs: stock(*inputs) * 3)


@patch
def monkeypatched_flux(model, _):
    """As some packs for Flux do for good. HunyuanVideo has these blocks too, and Wan has none."""
    stock = DoubleStreamBlock.forward

    def forward(self, *inputs, **options):
        video, text = stock(self, *inputs, **options)
        return video + video.flip(0), text

    during_forward(model, DoubleStreamBlock, "forward", forward)


@patch
def monkeypatched_attention(model, _):
    """As the older Sage nodes do. The workers rebind this name too."""
    stock = wan.optimized_attention
    during_forward(
        model, wan, "optimized_attention", lambda q, *rest, **options: stock(q * 2, *rest, **options)
    )


def add_hooks(layers, stack):
    before = layers.blocks[0].ffn.register_forward_pre_hook(lambda _, inputs: (inputs[0] * 2,))
    after = layers.blocks[1].register_forward_hook(lambda _, inputs, output: output * kernels.ramp(output))
    stack.enter_context(before)
    stack.enter_context(after)


@patch
def forward_hooks(model, _):
    layers = network(model)

    def hooked(forward, _):
        with ExitStack() as stack:
            add_hooks(layers, stack)
            return forward()

    around_forward(model, hooked)


@patch
def injected_hooks(model, _):
    stack = ExitStack()
    injection = PatcherInjection(lambda patcher: add_hooks(network(patcher), stack), lambda _: stack.close())
    model.set_injections("hooks", [injection])


@patch
def block_replacement(model, _):
    def twice(inputs, extras):
        run = extras["original_block"]
        return run(inputs | {"img": run(inputs)["img"].flip(1)})

    model.set_model_patch_replace(twice, "dit", "double_block", 1)


@patch
def attn2_patch(model, _):
    inside_blocks(model, lambda x: x - x.mean(1, keepdim=True) * kernels.ramp(x))


@patch
def tokens_written_in_place(model, _):
    def add(inputs):
        inputs["img"][:, 7:22, ::2] += 1
        return inputs

    model.set_model_double_block_patch(add)


@patch
def unused_lock(model, _):
    """Only the sampler's side takes the lock."""
    model.model_options["transformer_options"]["their_lock"] = threading.Lock()

    def locked(forward, options):
        with options["their_lock"]:
            return forward() * 0.9

    around_forward(model, locked)


@patch
def weight_wrapper(model, _):
    for layer in ("blocks.1.ffn.0", "head.head"):
        model.add_weight_wrapper(f"diffusion_model.{layer}.weight", lambda weight: weight * 0.5)


@patch
def weights_read_by_a_wrapper(model, _):
    """On the sampler's side, and without calling their layers, as a fused kernel reads them."""
    layers = network(model)

    def scale(output):
        matrix, bias = layers.blocks[1].ffn[2].weight, layers.state_dict()["head.head.bias"]
        return output * (1 + matrix[:16].sum(1).to(output) + 4 * bias[:16].to(output)).view(-1, 1, 1, 1)

    after_forward(model, scale)


@patch
def low_bit_activations(model, _):
    """Multiply in the weights' own format, as ComfyUI does on the GPUs that have it.

    In the last layer alone, or one activation that rounds the other way would move thousands after it.
    """
    model.add_object_patch("diffusion_model.blocks.2.ffn.2._full_precision_mm", False)


@patch
def nudge(model, _):
    """Moves the model's inputs by a few units in the last place, to show what rounding does to a result."""

    def nudged(executor, x, timestep, context, *rest, **options):
        generator = torch.Generator().manual_seed(0)
        x, context = tree_map(
            lambda each: each * (1 + 1e-6 * torch.randn(each.shape, generator=generator).to(each.device)),
            (x, context),
        )
        return executor(x, timestep, context, *rest, **options)

    model.add_wrapper_with_key("diffusion_model", "nudge", nudged)
