"""A step cache that works as TeaCache and MagCache do, outside the patcher."""

from types import MethodType
from unittest import mock

from .registry import around_forward, network, patch


def cached_forward(self, *inputs, transformer_options, **options):
    """On every second step, adds what each block added last time in place of running it."""
    cache = self.step_cache.setdefault(tuple(transformer_options["cond_or_uncond"]), {"steps": 0})
    cache["steps"] += 1

    def run_or_reuse(inputs, extras):
        index, before = inputs["transformer_options"]["block_index"], inputs["img"]
        if cache["steps"] % 2:
            cache[index] = extras["original_block"](inputs)["img"] - before
        return {"img": before + cache[index]}

    blocks = {("double_block", index): run_or_reuse for index in range(len(self.blocks))}
    transformer_options = transformer_options | {"patches_replace": {"dit": blocks}}
    return type(self).forward_orig(self, *inputs, transformer_options=transformer_options, **options)


@patch
def step_cache(model, _):
    layers = network(model)

    def swapped(forward, _):
        with mock.patch.object(layers, "forward_orig", MethodType(cached_forward, layers)):
            return forward()

    def reset(executor, *inputs, **options):
        """The last run's residuals stay on the model until the next run starts."""
        layers.step_cache = {}
        return executor(*inputs, **options)

    around_forward(model, swapped)
    model.add_wrapper_with_key("outer_sample", "reset", reset)
