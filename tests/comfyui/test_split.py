"""The splitter on real ranks, with ComfyUI's model classes and no server. The oracle is the stock forward."""

import functools
import importlib
import inspect
import sys
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from support.matrix import exhaustive

OVERRIDE = "optimized_attention_override"
TOLERANCE = 1e-5


def assert_right(case, group, options=(), **transformer_options):
    """Return the report of a split forward, if it gives the stock result."""
    from testbed.comfyui.split import distance

    output, report = case.split(group, options, **transformer_options)
    assert type(output) is torch.Tensor
    assert report.refusals == []
    assert distance(output, case.stock(**transformer_options)) < TOLERANCE
    return report


def ramp(x):
    return torch.linspace(0, 3, x.shape[1])[:, None]


def raw_attention(stock, q, k, v, heads, **options):
    """As SageAttention does, it reads the tensors' memory, and treats all tokens and heads alike."""
    assert {type(q), type(k), type(v)} == {torch.Tensor}
    q, k, v = (torch.from_numpy(x.numpy()).unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, scale=0.5).transpose(1, 2).flatten(2)


def split_unevenly(mesh, kind, speeds, latents):
    from testbed.comfyui.split import Case

    return assert_right(Case(kind, latents=latents, batch=2), mesh.at_speeds(speeds).sp).gathers


@pytest.mark.parametrize(
    ("kind", "speeds", "latents"),
    [
        ("i2v", (1.0, 2.5, 0.7), (3, 9, 14)),
        ("frame timesteps", (1.0, 1.0, 1.0), (9, 2, 4)),
        ("s2v", (3.0, 1.0, 1.0), (3, 16, 20)),
        ("humo", (1.0, 1.0, 2.0), (3, 10, 14)),
    ],
)
def test_unequal_and_empty_shares_give_the_stock_result_with_no_gather(workers, kind, speeds, latents):
    assert workers(3).run(split_unevenly, kind, speeds, latents) == [{}] * 3


def bytes_and_distance(mesh, fp8_exchange=False, override=None):
    from testbed.comfyui.split import Case, counting_bytes, distance

    case, options = Case(size={"num_heads": 6}), {OVERRIDE: globals()[override]} if override else {}
    with counting_bytes() as sent:
        output, _ = case.split(mesh.sp, [fp8_exchange], **options)
    return sent["bytes"], distance(output, case.stock(**options))


def test_fp8_exchange_sends_less_and_is_close(workers):
    (exact, _), (in_fp8, distance) = (workers(3).run(bytes_and_distance, x)[0] for x in (False, True))
    assert in_fp8 < exact / 2
    assert TOLERANCE < distance < 1e-2


def test_an_override_like_sage_adds_no_exchange(workers):
    plain, _ = workers(3).run(bytes_and_distance)[0]
    overridden, distance = workers(3).run(bytes_and_distance, False, "raw_attention")[0]
    assert overridden == plain
    assert distance < TOLERANCE


def by_place(stock, q, k, v, heads, **options):
    return stock(q * ramp(q), k, v * ramp(v), heads, **options)


def by_place_at_the_videos_length(stock, q, k, v, heads, **options):
    """As regional prompting does. It passes over queries that it does not recognise."""
    is_video = q.shape[1] == options["transformer_options"]["grid_sizes"].numel()
    return stock(q, k, v, heads, **options) * (ramp(q) if is_video else 1)


def by_a_table_of_places(stock, q, k, v, heads, **options):
    """It raises at any other length."""
    frames, height, width = options["transformer_options"]["grid_sizes"]
    return stock(q.view(len(q), frames, height * width, -1).roll(1, 1).flatten(1, 2), k, v, heads, **options)


def mixes_heads_in_the_last_block(stock, q, k, v, heads, **options):
    output = stock(q, k, v, heads, **options).unflatten(2, (heads, -1))
    return output.roll(int(options["transformer_options"]["block_index"] == 2), 2).flatten(2)


def silences_the_third_head(stock, q, k, v, heads, **options):
    output = stock(q, k, v, heads, **options).unflatten(2, (heads, -1))
    return (output * (torch.arange(heads) != 2)[:, None]).flatten(2)


def gathers_under_override(mesh, name):
    from testbed.comfyui.split import Case

    case, options = Case(), {OVERRIDE: globals()[name], "uuids": ["a run"]}
    first, later = (assert_right(case, mesh.sp, **options).gathers for _ in range(2))
    assert first == later
    return {cause.partition(" ")[0]: count for cause, count in first.items()}


@pytest.mark.parametrize(
    ("name", "gathers"),
    [
        ("by_place", 0),
        ("by_place_at_the_videos_length", 0),
        ("by_a_table_of_places", 0),
        ("mixes_heads_in_the_last_block", 3),
        ("silences_the_third_head", 9),
    ],
)
def test_an_override_is_right_and_gathers_only_where_it_needs_all_heads(workers, name, gathers):
    assert workers(3).run(gathers_under_override, name) == [{name: gathers} if gathers else {}] * 3


def override_that_starts_late(mesh):
    from testbed.comfyui.split import Case

    def from_the_second_step(stock, *args, **options):
        is_late = options["transformer_options"]["step"] > 0
        return by_place(stock, *args, **options) if is_late else stock(*args, **options)

    case, options = Case(), {OVERRIDE: from_the_second_step, "uuids": ["a run"]}
    assert_right(case, mesh.sp, **options, step=0)
    _, report = case.split(mesh.sp, **options, step=1)
    assert_right(case, mesh.sp, **options, step=1)
    return report.refusals, report.may_repeat


def test_an_override_that_changes_within_a_run_is_refused_once_and_then_right(workers):
    for (refusal,), may_repeat in workers(3).run(override_that_starts_late):
        assert "from_the_second_step" in refusal
        assert may_repeat


def override_that_refuses(mesh):
    from testbed.comfyui.split import Case
    from wan_sp.sp_backend.errors import UnsupportedError

    def in_the_last_block(stock, q, k, v, heads, **options):
        if options["transformer_options"]["block_index"] == 2 and q.shape[1] == k.shape[1] == 105:
            raise UnsupportedError("Not here.")
        return stock(q, k, v, heads, **options)

    case = Case(size={"num_heads": 2})  # So that one rank has none.
    _, report = case.split(mesh.sp, **{OVERRIDE: in_the_last_block})
    assert_right(case, mesh.sp)
    return set(report.refusals), report.may_repeat


def test_a_refusal_inside_an_override_is_reported_and_leaves_the_ranks_in_step(workers):
    assert workers(3).run(override_that_refuses) == [({"Not here."}, False)] * 3


def replace_attention(mesh):
    from testbed.comfyui.split import Case, wan

    def replacement(q, k, v, heads, **options):
        return raw_attention(None, q * ramp(q), k, v, heads)

    with mock.patch.object(wan, "optimized_attention", replacement):
        gathers = assert_right(Case(), mesh.sp).gathers
        assert wan.optimized_attention is replacement
    return gathers


def test_a_replacement_of_the_attention_function_is_the_kernel(workers):
    assert workers(3).run(replace_attention) == [{}] * 3


def choose_a_kernel(mesh, is_alone):
    from testbed.comfyui.split import Case
    from wan_sp.sp_backend.group import Group

    def flash_attn_func(q, k, v, softmax_scale):
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)

    case, group = Case(), Group(mesh.device) if is_alone else mesh.sp
    package = types.SimpleNamespace(flash_attn_func=mock.Mock(side_effect=flash_attn_func))
    sys.modules["flash_attn_interface"] = package
    assert_right(case, group, [False, "native"])
    assert not package.flash_attn_func.called
    assert_right(case, group, [False, "_flash_3"])
    return sys.modules.pop("flash_attn_interface").flash_attn_func.call_count


@pytest.mark.parametrize("is_alone", [True, False])
def test_the_settings_choose_the_kernel(workers, is_alone):
    assert min(workers(3).run(choose_a_kernel, is_alone)) >= 6


def give_tokens_to_raw_kernels(mesh):
    from testbed.comfyui.split import Case
    from wan_sp.sp_backend.errors import UnsupportedError

    def in_python(inputs):
        return torch.from_numpy(inputs["x"].numpy().cumsum(1))

    def in_cpp(inputs):
        return torch.from_dlpack(torch.utils.dlpack.to_dlpack(inputs["x"]))

    case = Case()
    with pytest.raises(UnsupportedError, match=r"in_cpp \(.*test_split.py\).*a kernel outside torch"):
        case.split(mesh.sp, patches={"attn2_patch": [in_cpp]})
    return assert_right(case, mesh.sp, patches={"attn2_patch": [in_python]}).gathers


def test_a_raw_kernel_gets_all_the_tokens_or_is_refused_by_name(workers):
    assert workers(3).run(give_tokens_to_raw_kernels) == [{f"in_python ({__file__})": 3}] * 3


def change_upstream(mesh):
    """Blocks that get their tokens in another shape, and an operator that has no rule."""
    from testbed.comfyui.split import Case, wan

    def without_attention(block, x, **options):
        return x + block.ffn(x)

    def with_attention(block, x, **options):
        return x + wan.optimized_attention(*[block.ffn(x).flatten(1, 2)] * 3, heads=4).view(x.shape)

    def new_rope(x, freqs):
        return x.take(torch.arange(x.numel())).view(x.shape)

    with mock.patch.object(wan, "apply_rope1", new_rope):
        found = [assert_right(Case(), mesh.sp).gathers]
    by_frame = Case()
    by_frame.model.blocks[0].register_forward_pre_hook(lambda _, args: args[0].unflatten(1, (3, -1)))
    by_frame.model.head.register_forward_pre_hook(lambda _, args: (args[0].flatten(1, 2), args[1]))
    for forward in without_attention, with_attention:
        with mock.patch.object(wan.WanAttentionBlock, "forward", forward):
            found.append(assert_right(by_frame, mesh.sp).gathers)
    return found


def test_the_first_forward_says_if_a_change_in_comfyui_defeats_the_split(workers):
    counts = {"new_rope": 6, "without_attention": 3, "with_attention": 3}
    assert workers(3).run(change_upstream)[0] == [{f"{name} ({__file__})": n} for name, n in counts.items()]


def as_in_newer_comfyui(mesh, is_sparse):
    """Newer blocks call a fused norm on GPUs, box attention's inputs, and name a kernel for each layer."""
    import comfy_kitchen

    from testbed.comfyui.split import Case, attention, wan
    from wan_sp.nodes.worker.split.attention import split_aware

    class Box:
        def __init__(self, tensor):
            self.held = [tensor]

        def take(self):
            return self.held.pop()

    def unboxing(*boxes, heads, preferred_attention):
        q, k, v = (box.take() for box in boxes)
        if preferred_attention.function:
            return preferred_attention.function(attention.attention_pytorch, q, k, v, heads)
        return raw_attention(None, q, k, v, heads)

    preferred, boxed_attention = torch.nn.Module(), split_aware(unboxing)
    preferred.function = by_place if is_sparse else None

    def forward(block, x, e, **options):
        shift, scale = (wan.repeat_e(each, x) for each in e.unbind(2)[:2])
        y, layers = comfy_kitchen.adaln(x, scale, shift, block.eps), block.self_attn
        boxes = [Box(layer(y)) for layer in (layers.q, layers.k, layers.v)]
        x = x + boxed_attention(*boxes, heads=layers.num_heads, preferred_attention=preferred)
        return x + wan.comfy.ops.linear_input_act(block.ffn[2], block.ffn[0](x), "gelu_tanh")

    with mock.patch.object(wan.WanAttentionBlock, "forward", forward):
        return [assert_right(Case(kind), mesh.sp).gathers for kind in ("t2v", "frame timesteps")]


@pytest.mark.parametrize("is_sparse", [False, True])
def test_what_newer_comfyui_does_on_gpus_needs_no_gather(workers, is_sparse):
    assert workers(3).run(as_in_newer_comfyui, is_sparse) == [[{}, {}]] * 3


def fuse_norms_in_hunyuan(mesh, text_tokens):
    """Newer blocks call the fused norm on the text too, which is split, and may leave a rank no token."""
    import comfy_kitchen

    from testbed.comfyui import family_models
    from testbed.comfyui.split import SplitOptions, Splitter, distance, randomized, wan

    model = randomized(family_models.build(*family_models.hunyuan(2), operations=wan.comfy.ops.manual_cast))
    for block in model.double_blocks:
        scale, shift = torch.randn(2, 2, 1, 256, generator=torch.Generator().manual_seed(2))
        for norm in (block.img_norm1, block.img_norm2, block.txt_norm1, block.txt_norm2):
            norm.forward = functools.partial(comfy_kitchen.adaln, scale=scale, shift=shift, eps=norm.eps)
    generator = torch.Generator().manual_seed(1)
    x, text = (torch.randn(2, *size, generator=generator) for size in ((65, 3, 5, 7), (text_tokens, 32)))
    args = x, torch.tensor([300.0, 600.0]), text
    with torch.inference_mode():
        output, report = Splitter.standalone(model).run(mesh.sp, SplitOptions(), model, args, {})
        assert distance(output, model(*args)) < TOLERANCE
    return report.gathers


@pytest.mark.parametrize("text_tokens", [1, 2, 7])
def test_fused_norms_on_a_text_that_joins_the_video_need_no_gather(workers, text_tokens):
    assert workers(3).run(fuse_norms_in_hunyuan, text_tokens) == [{}] * 3


def add_a_residual_in_int8(mesh, batch):
    """There are as many tokens as the weight has rows, so only its name tells it from the residual."""
    from testbed.comfyui.split import distance
    from wan_sp.sp_backend.sharded.sharding import Sharding
    from wan_sp.sp_backend.sharded.tensor import gathered, is_split, shard

    generator, sharding = torch.Generator().manual_seed(0), Sharding.by_frame(32, 32, mesh.sp)
    x, residual = torch.randn(2, *batch, 32, 32, generator=generator)
    weight = torch.randint(-127, 128, (32, 32), generator=generator, dtype=torch.int8)
    gate = torch.randn(32, generator=generator)

    def linear(x, residual):
        arguments = weight, torch.tensor(0.01), None, 0  # The last stands for fp32.
        return torch.ops.comfy_kitchen.int8_linear(x, *arguments, residual=residual, residual_scale=gate)

    output = linear(*(shard(each, len(batch), sharding) for each in (x, residual)))
    assert is_split(output)
    assert distance(gathered(output), linear(x, residual)) < TOLERANCE


@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
def test_an_int8_linear_that_adds_a_residual_needs_no_gather(workers, batch):
    if "residual" not in inspect.signature(importlib.import_module("comfy_kitchen").int8_linear).parameters:
        pytest.skip("This comfy-kitchen's int8_linear takes no residual.")
    workers(3).run(add_a_residual_in_int8, batch)


def attend_from_a_short_sound(mesh):
    """Return the bytes sent, over those of the keys."""
    from testbed.comfyui.split import Case, counting_bytes, wan

    sizes = []

    def listen(inputs):
        x, sound = inputs["x"], torch.linspace(-3, 3, 2 * 3 * 96).sin().view(2, 3, 96)
        with counting_bytes() as sent:
            heard = wan.optimized_attention(sound, x, x * 2, heads=4)
        sizes.append(sent["bytes"] / x.nbytes)
        return x + heard.sum(1, keepdim=True)

    group = mesh.at_speeds((1.0, 2.5, 0.7)).sp
    assert assert_right(Case(batch=2), group, patches={"attn2_patch": [listen]}).gathers == {}
    return max(sizes)


def test_a_few_queries_attend_to_each_ranks_keys_and_those_do_not_travel(workers):
    assert all(0 < sent < 0.1 for sent in workers(3).run(attend_from_a_short_sound))


def stay_split_by_head(mesh, heads, override):
    """As Animate 2 does: each frame attends to all the keys."""
    from testbed.comfyui.split import Case, wan
    from wan_sp.sp_backend.sharded.heads import split_by_head, split_by_token
    from wan_sp.sp_backend.sharded.tensor import is_split

    def forward(layer, x, freqs, transformer_options):
        inputs = [each(x).unflatten(2, (heads, -1)) for each in (layer.q, layer.k, layer.v)]
        q, k, v = (y.flatten(2) for y in (split_by_head(inputs, mesh.sp) if is_split(x) else inputs))
        options = {"heads": heads, "transformer_options": transformer_options}
        output = torch.cat([wan.optimized_attention(frame, k, v, **options) for frame in q.chunk(3, 1)], 1)
        return layer.o(split_by_token(output, x.sharding) if is_split(x) else output)

    options = {OVERRIDE: globals()[override]} if override else {}
    with mock.patch.object(wan.WanSelfAttention, "forward", forward):
        return assert_right(Case(size={"num_heads": heads}, batch=2), mesh.sp, **options).gathers


@pytest.mark.parametrize(("heads", "override"), [(2, None), (4, "by_place")])
def test_attention_on_tensors_that_are_split_by_head_needs_no_gather(workers, heads, override):
    assert workers(3).run(stay_split_by_head, heads, override) == [{}] * 3


def compile_blocks(mesh, kind, patches):
    from testbed.comfyui.split import Case

    case, calls = Case(kind, latents=(3, 16, 20)), []
    options = {"patches": {"attn2_patch": [lambda inputs: inputs["x"] * ramp(inputs["x"])] * patches}}

    def counting(graph, example_inputs):
        return lambda *inputs: (calls.append(graph), graph(*inputs))[1]

    torch.compiler.reset()
    reports = [
        assert_right(case, mesh.sp, [False, "auto", {"backend": counting}], **options) for _ in range(2)
    ]
    return bool(calls), [note.partition(" run ")[0] for note in reports[1].notes]


def graphs_for_more_blocks(mesh):
    from testbed.comfyui.split import Case
    from wan_sp.sp_backend.group import Group

    graphs, counts = [], []
    options = [False, "auto", {"backend": lambda graph, _: graphs.append(graph) or graph, "dynamic": False}]
    torch.compiler.reset()
    for layers in 3, 6:
        assert_right(Case(size={"num_layers": layers}), Group(mesh.device), options)
        counts.append(len(graphs))
    return counts


def test_blocks_share_their_compiled_code_even_with_static_shapes(workers):
    ((few, more),) = workers(1).run(graphs_for_more_blocks)
    assert few == more > 0


@pytest.mark.parametrize(
    ("kind", "patches", "notes"),
    [
        ("frame timesteps", 0, []),
        exhaustive("vace", 0, []),
        ("s2v", 0, ["3 of 3 blocks"]),
        ("t2v", 1, ["3 of 3 blocks"]),
    ],
    ids=str,
)
def test_blocks_are_compiled_only_if_they_treat_each_token_alone(workers, kind, patches, notes):
    assert workers(3).run(compile_blocks, kind, patches) == [(not notes, notes)] * 3


def rebound_after_each_family(mesh):
    from testbed.comfyui.split import Splitter, build
    from wan_sp.nodes.comfy.names import find
    from wan_sp.nodes.families import LTX2, WAN
    from wan_sp.nodes.worker.split import bindings

    def rebound():
        return [hasattr(find(family.rebindings[0].name), "__wrapped__") for family in (WAN, LTX2)]

    Splitter.standalone(build("t2v"))
    with_wan = rebound()
    bindings.install_family(LTX2)
    return with_wan, rebound()


def test_a_familys_functions_are_rebound_only_for_its_models(workers):
    assert workers(2).run(rebound_after_each_family) == [([True, False], [True, True])] * 2
