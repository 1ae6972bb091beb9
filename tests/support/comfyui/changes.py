"""Graphs for each format of weights, each way to change them, and each patch of `patch_pack`."""

from testbed.comfyui.graphs import Stock, lora, pack, sample, t2v, text
from testbed.comfyui.server import Node


def from_file(name, change=lambda model: model, weight_dtype="default"):
    return lambda loaders: sample(change(loaders.model(name, weight_dtype, dequantized=True)))


def with_patch(how, name="t2v"):
    return from_file(name, lambda model: pack(model, how))


def bypass(model):
    return Node("LoraLoaderBypassModelOnly", model=model, lora_name="style.safetensors", strength_model=1.0)


def hooked(name="t2v", keyframes=(), sides=("positive", "negative")):
    """A LoRA as a hook on these conditionings. `keyframes` are pairs of a start and a strength."""
    hooks, schedule = (
        Node("CreateHookLora", lora_name="style.safetensors", strength_model=1.0, strength_clip=0.0),
        None,
    )
    for start, strength in keyframes:
        schedule = Node(
            "CreateHookKeyframe", start_percent=start, strength_mult=strength, prev_hook_kf=schedule
        )
    if schedule:
        hooks = Node("SetHookKeyframes", hooks=hooks, hook_kf=schedule)
    prompts, area = {"positive": text(1), "negative": text(2)}, {"strength": 1.0, "set_cond_area": "default"}
    inputs = {
        side: Node("ConditioningSetProperties", cond_NEW=prompts[side], hooks=hooks, **area) for side in sides
    }
    return lambda loaders: sample(loaders.model(name), **inputs)


def merged(first, second):
    return Node(
        "ModelMergeSimple", model1=first.model("t2v"), model2=lora(second.model("other t2v")), ratio=0.7
    )


def one_forward(name, change=lambda model: model):
    return lambda loaders: sample(change(loaders.model(name)), steps=1, cfg=1.0)


# Each case with the one that it must differ from: what would come out if its last change were ignored.
FP8, ON_ONE_SIDE = from_file("t2v fp8"), hooked(sides=["positive"])
FORMATS = {
    "a LoRA": (from_file("t2v", lora), t2v),
    "LoKr": (from_file("t2v", lambda model: lora(model, "lokr")), t2v),
    "DoRA": (
        from_file("t2v", lambda model: lora(model, "dora")),
        from_file("t2v", lambda model: lora(model, "style")),
    ),
    "a bypass LoRA": (from_file("t2v", bypass), t2v),
    "a hook LoRA": (hooked(), t2v),
    "a hook LoRA on one conditioning": (ON_ONE_SIDE, hooked()),
    "a hook LoRA with keyframes": (
        hooked(keyframes=[(0.0, 0.3), (0.3, 1.5)], sides=["positive"]),
        ON_ONE_SIDE,
    ),
    "a merge": (lambda loaders: sample(merged(loaders, loaders)), t2v),
    "a merge with a stock model": (lambda loaders: sample(merged(loaders, Stock())), t2v),
    "a weight wrapper": (with_patch("weight_wrapper"), t2v),
    "a LoRA whose weights a wrapper reads": (
        from_file("t2v", lambda model: pack(lora(model), "weights_read_by_a_wrapper")),
        from_file("t2v", lora),
    ),
    "weight_dtype fp8 with a LoRA": (from_file("t2v", lora, "fp8_e4m3fn"), from_file("t2v", lora)),
    "scaled fp8 with a LoRA": (from_file("t2v fp8", lora), FP8),
    "scaled fp8 with a bypass LoRA": (from_file("t2v fp8", bypass), FP8),
    "mxfp8": (from_file("mxfp8"), t2v),
    "nvfp4": (from_file("nvfp4"), t2v),
    "nvfp4 with a LoRA": (from_file("nvfp4", lora), from_file("nvfp4")),
    "nvfp4 activations, scaled by the largest of all tokens": (
        one_forward("nvfp4", lambda model: pack(model, "low_bit_activations")),
        one_forward("nvfp4"),
    ),
}

PATCHES = {
    how: with_patch(how)
    for how in (
        "override",
        "override_with_a_raw_kernel",
        "override_by_place_in_self_attention",
        "override_by_place_in_cross_attention",
        "override_by_place_in_a_later_self_attention",
        "override_by_place_in_a_later_cross_attention",
        "override_by_place_from_the_second_step",
        "self_attention",
        "self_attention_that_mixes_frames",
        "cross_attention",
        "feed_forward",
        "feed_forward_in_chunks",
        "feed_forward_that_mixes_frames",
        "layer_with_its_own_weights",
        "rope_embedder",
        "monkeypatched_class",
        "monkeypatched_function",
        "monkeypatched_attention",
        "forward_hooks",
        "injected_hooks",
        "block_replacement",
        "attn2_patch",
        "tokens_written_in_place",
        "unused_lock",
        "draws_from_torch",
        "draws_from_a_generator",
        "draws_from_random",
        "draws_from_numpy",
        "counter",
        "growing_list",
        "small_tensor",
        "token_sized_tensor",
        "large_tensor",
        "small_tensor_written_in_place",
        "large_tensor_written_in_place",
        "shared_closure_cell",
        "module_globals",
        "class_attribute",
        "step_cache",
    )
}
