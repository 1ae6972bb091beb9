"""A node that applies comfy-kitchen's sparse attention in the ways that ComfyUI's newer one does.

Any model gets an attention override. H3's blocks also get a patch that feeds their projections to the chunked
kernel, and keeps its statistics from step to step. The method `vsa` reorders the video into padded cubes, and
fills a gate as it goes. Copy this file into `custom_nodes`.
"""

import importlib
import weakref

import comfy_kitchen
import torch

BLOCK, CUBE = 64, 4
OVERRIDE = "optimized_attention_override"
METHODS = {"sol-attn": {"tau": 1.3}, "sla": {"topk_ratio": 0.1}, "vsa": {"topk_ratio": 0.1, "tail": False}}


class Sparsity:
    """The settings of one patched model, and what it keeps for the length of a run."""

    def __init__(self, method, first_sigma=float("inf"), chunk=4096):
        self.method, self.first_sigma, self.chunk = method, first_sigma, chunk
        if not torch.cuda.is_available():  # A worker imports it too, when it gets this object.
            self.stand_ins = importlib.import_module("testbed.comfyui.sparse_kernels")
        self.forget()

    def forget(self, *_):
        self.statistics, self.shapes_seen, self.cubes, self.rope = {}, set(), None, None

    def has_begun(self, options):
        return "sigmas" not in options or float(options["sigmas"][0]) <= self.first_sigma

    def override(self, previous=None):
        def sparse_attention(dense, q, k, v, heads, mask=None, skip_reshape=False, **more):
            self.shapes_seen.add(tuple(q.shape))
            is_plain = mask is None and q.shape == k.shape and self.method != "vsa"
            if not (is_plain and self.has_begun(more.get("transformer_options") or {})):
                more |= {"mask": mask, "skip_reshape": skip_reshape}
                return previous(dense, q, k, v, heads, **more) if previous else dense(q, k, v, heads, **more)
            q, k, v = (x.transpose(1, 2) if skip_reshape else x.unflatten(2, (heads, -1)) for x in (q, k, v))
            return comfy_kitchen.sol_attn(q, k, v, **METHODS[self.method]).flatten(2)

        return sparse_attention

    def options_for(self, model, latents):
        """The `transformer_options` that the node would give one of H3's forwards."""
        patches = {("double_block", i): self.block_patch(x.attn, i) for i, x in enumerate(model.blocks)}
        return {
            OVERRIDE: self.override(),
            "patches_replace": {"dit": patches},
            "video_grid": grid_of(latents),
        }

    def block_patch(self, layer, index):
        def attention(x, rope_freqs, transformer_options):
            return self.attend(layer, index, x, rope_freqs, transformer_options)

        def patch(inputs, extra):
            if not self.has_begun(inputs["transformer_options"]):
                return extra["original_block"](inputs)
            layer.forward = attention
            try:
                return extra["original_block"](inputs)
            finally:
                del layer.forward

        return patch

    def attend(self, layer, index, x, rope, options):
        from comfy.model_management import cast_to

        heads, size, prefix = layer.heads, layer.head_dim, len(x) - options["video_grid"].numel()
        norms = [cast_to(n.weight, device=x.device) for n in (layer.q_norm, layer.k_norm)]
        sinks, tokens = [0, -(-prefix // BLOCK)], len(x)
        more = {"sink_blocks": sinks, "sink_q": sinks, "rope_eps": layer.q_norm.eps, **METHODS[self.method]}
        if is_in_cubes := self.method == "vsa":
            self.cubes = self.cubes or in_cubes(prefix, options["video_grid"], x.device)
            sources, places, lengths = self.cubes
            if self.rope is None or self.rope[0]() is not rope:
                self.rope = weakref.ref(rope), rope[:, sources.clamp(min=0)]
            rope, tokens = self.rope[1], len(sources)
            gate = x.new_empty(tokens, heads * size)
            more |= {"block_len": lengths, "coarse_gate": gate.view(1, tokens, heads, size)}

        def chunks():
            for start in range(0, tokens, self.chunk):
                rows = slice(start, start + self.chunk)
                if not is_in_cubes:
                    yield layer.qkv_proj(x[rows])
                    continue
                tokens_here = x[sources[rows].clamp(min=0)] * (sources[rows, None] >= 0).to(x)
                # Only files that were trained so have a layer for the gate.
                gate[rows] = tokens_here.repeat(1, -(-heads * size // x.shape[1]))[:, : heads * size]
                yield layer.qkv_proj(tokens_here)

        key = index, tokens, tuple(options.get("uuids", ()))
        last = dict(zip(("kmean", "vscale"), self.statistics.get(key, ()), strict=False))
        output, *found = comfy_kitchen.sol_attn_chunked(chunks, tokens, heads, rope, norms, **last, **more)
        if not last:
            self.statistics[key] = [torch.empty(heads, size, device=x.device) for _ in found]
        for kept, new in zip(self.statistics[key], found, strict=True):
            kept.copy_(new)
        output = output.view(tokens, -1)
        return layer.out_proj(output[places] if is_in_cubes else output)


def in_cubes(prefix, grid, device):
    """Return each padded row's token or -1, each token's row, and the tokens in each block."""
    video = torch.arange(prefix, prefix + grid.numel()).view(grid)
    blocks = list(torch.arange(prefix).split(BLOCK))
    blocks += [z.flatten() for x in video.split(CUBE) for y in x.split(CUBE, 1) for z in y.split(CUBE, 2)]
    sources = torch.cat([torch.nn.functional.pad(x, (0, BLOCK - len(x)), value=-1) for x in blocks])
    places = sources.argsort()[-(prefix + grid.numel()) :]
    lengths = torch.tensor([len(x) for x in blocks], dtype=torch.int32)
    return [x if device.type == "meta" else x.to(device) for x in (sources, places, lengths)]


def grid_of(latents):
    frames, height, width = latents.shape[2:]
    return torch.Size((frames, -(-height // 2), -(-width // 2)))


def note_grid(run, x, timestep, context, options, **more):
    options["video_grid"] = grid_of(x[0])
    return run(x, timestep, context, options, **more)


class ProbeSparseAttention:
    RETURN_TYPES, FUNCTION = ("MODEL",), "patch"

    @classmethod
    def INPUT_TYPES(cls):
        optional = {"start_percent": ("FLOAT", {"default": 0.2}), "chunk": ("INT", {"max": 1 << 20})}
        return {"required": {"model": ("MODEL",), "method": (list(METHODS),)}, "optional": optional}

    def patch(self, model, method, start_percent=0.2, chunk=4096):
        from comfy.patcher_extension import CallbacksMP, WrappersMP

        model = model.clone()
        first_sigma = float(model.get_model_object("model_sampling").percent_to_sigma(start_percent))
        sparsity, options = Sparsity(method, first_sigma, chunk), model.model_options["transformer_options"]
        options[OVERRIDE] = sparsity.override(options.get(OVERRIDE))
        model.add_callback(CallbacksMP.ON_CLEANUP, sparsity.forget)
        network = model.get_model_object("diffusion_model")
        if hasattr(network, "video_patch_proj"):
            model.add_wrapper(WrappersMP.DIFFUSION_MODEL, note_grid)
            for index, block in enumerate(network.blocks):
                model.set_model_patch_replace(
                    sparsity.block_patch(block.attn, index), "dit", "double_block", index
                )
        return (model,)


NODE_CLASS_MAPPINGS = {"ProbeSparseAttention": ProbeSparseAttention}
