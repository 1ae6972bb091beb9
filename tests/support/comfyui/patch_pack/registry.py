"""The table of patches, and the ways in which they attach to a model."""

from types import MethodType

PATCHES = {}


def patch(function):
    """Register `function(model, text)`, which patches a clone. `text` is an encoded prompt."""
    PATCHES[function.__name__] = function
    return function


def network(model):
    return model.get_model_object("diffusion_model")


def override_attention(model, function):
    model.model_options["transformer_options"]["optimized_attention_override"] = function


def replace_forward(model, name, function):
    """Make `function` the method `forward` of the layer of this name in each block."""
    for index, block in enumerate(network(model).blocks):
        method = MethodType(function, getattr(block, name))
        model.add_object_patch(f"diffusion_model.blocks.{index}.{name}.forward", method)


def inside_blocks(model, function):
    """Pass the tokens through `function` after each cross-attention."""
    model.set_model_patch(lambda inputs: function(inputs["x"]), "attn2_patch")


def around_forward(model, function):
    """Call `function(forward, options)` on the sampler's side, where `forward()` runs the model."""

    def wrapper(apply_model, call):
        def forward():
            return apply_model(call["input"], call["timestep"], **call["c"])

        return function(forward, call["c"]["transformer_options"])

    model.set_model_unet_function_wrapper(wrapper)


def after_forward(model, function):
    """Pass the model's output through `function` on the sampler's side."""
    around_forward(model, lambda forward, _: function(forward()))
