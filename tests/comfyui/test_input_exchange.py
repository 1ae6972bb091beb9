"""ComfyUI's own model by the input exchange, on real ranks. The oracle is the stock forward."""

import functools
import json
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from support.matrix import exhaustive

OVERRIDE = "optimized_attention_override"
TOKENS = 3 * 5 * 7
WIDTH = 96


def bytes_of_inputs(case, group, options=(), tolerance=1e-5, gathering=(), **transformer_options):
    """Return the bytes of inputs that this rank sent, and of all else, if the result is stock's."""
    from testbed.comfyui.split import counting_bytes, distance

    with mock.patch.object(group.state, "exchange", "input"), counting_bytes() as sent:
        output, report = case.split(group, options, **transformer_options)
    assert ([name.split()[0] for name in report.gathers], report.refusals) == (list(gathering), [])
    assert distance(output, case.stock(**transformer_options)) < tolerance
    return sent["of inputs"], sent["bytes"]


def of_kind(mesh, kind):
    from testbed.comfyui.split import Case

    case = Case(kind, batch=2, latents=(3, 16, 20) if kind == "s2v" else (3, 10, 14))
    return bytes_of_inputs(case, mesh.at_speeds((1.0, 2.5, 0.7)).sp)[0]


@pytest.mark.parametrize("kind", ["i2v", "frame timesteps", "vace", "scail", "s2v"])
def test_each_kind_of_model_gives_the_stock_result(workers, kind):
    assert all(workers(3).run(of_kind, kind))


def like_sage(stock, q, k, v, heads, **options):
    q, k, v = (torch.from_numpy(x.numpy()).unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, scale=0.5).transpose(1, 2).flatten(2)


def by_place(stock, q, k, v, heads, **options):
    return stock(q * torch.linspace(0, 3, q.shape[1])[:, None], k, v, heads, **options)


def blocks_that_send_their_input(mesh, patch):
    from testbed.comfyui.split import Case

    case, options = Case(), {OVERRIDE: globals()[patch]} if patch in globals() else {}
    if patch == "a hook that writes to the input":
        case.model.blocks[1].self_attn.k.register_forward_pre_hook(lambda _, args: args[0].mul_(2))
    settings = (False, "auto", {"backend": "eager"}) if patch == "compiled" else ()
    sent = [bytes_of_inputs(case, mesh.sp, settings, **options) for _ in range(2)]
    return [inputs for inputs, _ in sent], sent[1][1]


@pytest.mark.parametrize(
    ("patch", "blocks"),
    [(None, 3), ("like_sage", 3), ("by_place", 1), ("a hook that writes to the input", 2), ("compiled", 0)],
)
def test_a_block_sends_its_input_unless_a_node_needs_ulysses(workers, patch, blocks):
    inputs, others = zip(*workers(3).run(blocks_that_send_their_input, patch), strict=True)
    to_two_peers = 2 * TOKENS * WIDTH * 4
    assert [sum(run) for run in zip(*inputs, strict=True)] == [blocks * to_two_peers] * 2
    assert (sum(others) == 3 * TOKENS * 64 * 4) == (blocks == 3)  # Nothing else but the output.


def in_fp8(mesh, case_name):
    """The key and value layers are ComfyUI's for an fp8 file, on a GPU that can multiply in fp8 or not."""
    from testbed.comfyui.split import Case, comfy
    from wan_sp.nodes.worker.split import whole_input

    case = Case()
    is_able = not (case_name == "no fp8 matmul" or (case_name == "one rank cannot" and mesh.sp.rank == 1))
    operations = comfy.ops.mixed_precision_ops({}, torch.float32, full_precision_mm=not is_able)
    note = torch.tensor(list(json.dumps({"format": "float8_e4m3fn"}).encode()), dtype=torch.uint8)
    for attention in (block.self_attn for block in case.model.blocks):
        for name in "kv":
            plain, layer = getattr(attention, name), operations.Linear(WIDTH, WIDTH, device="cpu")
            state = {
                "weight": (8 * plain.weight).to(torch.float8_e4m3fn),
                "weight_scale": torch.tensor(1 / 8),
            }
            if case_name != "no scale":  # Twice the scale rounds alike, and saturates later.
                scale = 0.01 if (case_name, name) == ("two scales", "v") else 0.005
                state["input_scale"] = torch.tensor(scale)
            layer.load_state_dict(state | {"bias": plain.bias, "comfy_quant": note}, strict=False)
            setattr(attention, name, layer)
    # The ranks' results differ by fp8's rounding if only some multiply in it.
    tolerance, trial = 0.05 if case_name == "one rank cannot" else 1e-4, whole_input.rounding_shows
    with mock.patch.object(whole_input, "rounding_shows", side_effect=trial) as tried:
        first, second = (bytes_of_inputs(case, mesh.sp, (), tolerance, uuids=["a run"])[0] for _ in range(2))
    assert (first, tried.call_count) == (second, len(case.model.blocks))
    return first


@pytest.mark.parametrize(
    ("case", "itemsize"),
    [("no scale", 1), ("one scale", 1), ("two scales", 4), ("no fp8 matmul", 4), ("one rank cannot", 4)],
)
def test_the_input_travels_in_fp8_only_where_that_changes_nothing(workers, case, itemsize):
    assert sum(workers(3).run(in_fp8, case)) == 3 * 2 * TOKENS * WIDTH * itemsize


def h3_in_two_steps(mesh, weights, patch, speeds, exchange="input", fp8_exchange=False):
    """Return the distance from stock, and the bytes of inputs and of all else for each value of the input."""
    from testbed.comfyui import family_models, sparse_nodes
    from testbed.comfyui.split import (
        SplitOptions,
        Splitter,
        comfy,
        counting_bytes,
        distance,
        quantize,
        randomized,
    )

    # isort: split
    from testbed.comfyui.random_tensors import in_fp8, in_int8
    from wan_sp.nodes.worker.split import projections

    heads, width, blocks = 7, 128, 2
    config = family_models.h3(heads, width, 192, blocks)
    model = randomized(family_models.build(*config, operations=comfy.ops.manual_cast))
    model.rope.inv_freq.copy_(torch.logspace(0, -2, 16))
    for block in model.blocks if weights else ():
        quantize(block.attn, in_int8 if weights == "int8" else lambda x: in_fp8(x, "blocks."))
    generator, splitter = torch.Generator().manual_seed(1), Splitter.standalone(model)
    group, (ours, stocks) = mesh.at_speeds(speeds).sp, (sparse_nodes.Sparsity(patch, chunk=128) for _ in "ab")

    def options(sparsity, latents):
        if patch in sparse_nodes.METHODS:
            return sparsity.options_for(model, latents)
        return {OVERRIDE: globals()[patch]} if patch else {}

    distances = []
    for _ in range(2):
        *x, text = (
            torch.randn(1, *size, generator=generator) for size in ((24, 2, 22, 26), (32, 2, 5), (7, 128))
        )
        args = x, torch.tensor([500.0]), text
        with (
            torch.inference_mode(),
            mock.patch.object(group.state, "exchange", exchange),
            counting_bytes() as sent,
            mock.patch.object(projections, "with_rows", side_effect=projections.with_rows) as cut,
        ):
            keywords = {"transformer_options": options(ours, x[0])}
            outputs, report = splitter.run(group, SplitOptions(fp8_exchange), model, args, keywords)
            expected = model(*args, transformer_options=options(stocks, x[0]))
        distances += map(distance, outputs, expected)
        assert bool(report.gathers) == (patch == "by_head_number")
        assert cut.call_count == blocks * (
            exchange == "input"
        )  # However many chunks the sparse kernel takes.
    tokens = 2 * 11 * 13 + 2 * 5 + 7
    return max(distances), *(
        sent[x] / (blocks * tokens * width * (group.size - 1)) for x in ("of inputs", "bytes")
    )


def sage_on_heads(stock, q, k, v, heads, **options):
    q, k, v = (torch.from_numpy(x.numpy()) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, scale=0.1).transpose(1, 2).flatten(2)


def by_head_number(stock, q, k, v, heads, **options):
    return stock(q * torch.linspace(0, 3, heads)[:, None, None], k, v, heads, **options)


@pytest.mark.parametrize(
    ("weights", "patch", "speeds", "itemsize"),
    [
        (None, "sage_on_heads", (1.0, 2.5, 0.7), 4),
        (None, "by_head_number", (1.0, 1.0, 1.0), 4),
        ("fp8", None, (1.0, 1.0, 1.0), 1),
        ("int8", "sol-attn", (1.0, 2.5, 0.7), 1 + 4 / 128),
        exhaustive("int8", None, (1.0, 1.0), 1 + 4 / 128),
        exhaustive("fp8", "sla", (1.0, 1.5), 1),
        exhaustive(None, "sol-attn", (1.0, 1.0), 4),
    ],
)
def test_h3_projects_its_own_heads_from_an_input_in_as_few_bits_as_its_layers_read(
    workers, weights, patch, speeds, itemsize
):
    distances, inputs, _ = zip(
        *workers(len(speeds)).run(h3_in_two_steps, weights, patch, speeds), strict=True
    )
    assert max(distances) < 1e-5
    assert sum(inputs) == pytest.approx(itemsize)


@pytest.mark.parametrize(
    ("exchange", "patch"),
    [
        ("input", None),
        ("ulysses", "sol-attn"),
        exhaustive("input", "sol-attn"),
        exhaustive("input", "sage_on_heads"),
    ],
)
def test_fp8_exchange_rounds_h3s_heads_by_either_exchange_and_never_its_input(workers, exchange, patch):
    (_, *exact), (distances, *rounded) = (
        zip(*workers(3).run(h3_in_two_steps, None, patch, (1.0, 2.5, 0.7), exchange, x), strict=True)
        for x in (False, True)
    )
    assert 1e-5 < max(distances) < 0.03
    assert rounded[0] == exact[0]
    heads = 7 * (1 if exchange == "input" else 4)  # The output alone, or with queries, keys and values.
    assert sum(exact[1]) - sum(rounded[1]) == pytest.approx(heads * (4 - 129 / 128) / 2)


def blurred_keys(q, k, v, **_):
    return {"k": k + k.roll(1, 2) / 2}


def mask_by_head(q, k, v, **_):
    return {
        "attn_mask": torch.randn(1, q.shape[1], 1, q.shape[2], generator=torch.Generator().manual_seed(0))
    }


def hunyuan_by_head(mesh, form, weights, patch, speeds):
    """Return the bytes of inputs sent for each value that a peer lacks, if the result is stock's."""
    from testbed.comfyui import family_models
    from testbed.comfyui.split import Case, comfy, quantize, randomized

    # isort: split
    from testbed.comfyui.random_tensors import in_fp8, in_int8

    heads, blocks, batch = 5, 2, 2
    more = {"depth_single_blocks": 1} if form == "single blocks" else {}
    config = family_models.hunyuan(heads, blocks, mlp_ratio=1.0, **more)
    model = randomized(family_models.build(*config, operations=comfy.ops.manual_cast))
    for block in model.double_blocks if weights else ():
        quantize(block.img_attn, in_int8 if weights == "int8" else lambda x: in_fp8(x, "blocks."))
    generator, words = torch.Generator().manual_seed(1), 1 if form == "one word" else 7
    x, text = (torch.randn(batch, *size, generator=generator) for size in ((65, 3, 5, 7), (words, 32)))
    keywords = {"attention_mask": (torch.arange(words) < 4).long()[None]} if form == "masked" else {}
    case = Case.of(model, (x, torch.tensor([500.0, 300.0]), text), keywords)
    options = (
        {"patches": {"attn1_patch": [globals()[patch]]}} if patch in ("blurred_keys", "mask_by_head") else {}
    )
    options |= {OVERRIDE: sage_on_heads} if patch == "sage_on_heads" else {}
    gathering = [patch] if patch == "blurred_keys" else []  # Attention itself stays split.
    tolerance = 1e-3 if weights else 1e-5
    sent = bytes_of_inputs(case, mesh.at_speeds(speeds).sp, (), tolerance, gathering, **options)[0]
    return sent / (blocks * batch * TOKENS * 128 * heads * (mesh.sp.size - 1))


@pytest.mark.parametrize(
    ("form", "weights", "patch", "speeds", "itemsize"),
    [
        ("masked", None, None, (1.0, 2.5, 0.7), 4),
        ("one word", "fp8", None, (1.0, 1.0, 1.0), 1),
        ("single blocks", None, "blurred_keys", (1.0, 1.0, 1.0), 4),
        exhaustive("plain", None, "mask_by_head", (1.0, 2.5, 0.7), 4),
        exhaustive("plain", "int8", None, (1.0, 1.5), 1 + 4 / 640),
        exhaustive("plain", None, "sage_on_heads", (1.0, 1.0), 4),
    ],
)
def test_so_does_hunyuan_video_whose_text_joins_them(workers, form, weights, patch, speeds, itemsize):
    sent = workers(len(speeds)).run(hunyuan_by_head, form, weights, patch, speeds)
    assert sum(sent) == pytest.approx(itemsize)


def animate_2(mesh, pose, patch):
    """Return the bytes of inputs and of all else that the second of two forwards has sent."""
    from testbed.comfyui.split import KINDS, Case, counting_bytes, distance

    if "animate 2" not in KINDS:
        return None
    from comfy.ldm.wan.model_animate2 import PoseBranchCache

    case, group = Case("animate 2", batch=1 if pose == "cached" else 2), mesh.at_speeds((1.0, 2.5, 0.7)).sp
    case.keywords |= {"pose_latents": None} if pose == "none" else {"reference_strength": 0.5}
    options = {OVERRIDE: globals()[patch]} if patch else {}
    ours, stocks = ({"animate2_cache": PoseBranchCache()} if pose == "cached" else {} for _ in "ab")
    for _ in range(2):
        with mock.patch.object(group.state, "exchange", "input"), counting_bytes() as sent:
            output, report = case.split(group, **options, **ours)
        assert (report.gathers, report.refusals) == ({}, [])
        assert distance(output, case.stock(**options, **stocks)) < 1e-5
    return sent["of inputs"] / len(output), sent["bytes"] / len(output)


@pytest.mark.parametrize(
    ("pose", "patch", "frames"),
    [
        ("running", None, 3 * (3 + 2)),
        ("cached", "like_sage", 3 * (3 + 2)),
        ("none", None, 3 * 3),
        ("running", "by_place", 2),
    ],
)
def test_animate_2_sends_the_inputs_of_the_video_and_of_the_pose(workers, pose, patch, frames):
    found = workers(3).run(animate_2, pose, patch)
    inputs, others = zip(*found, strict=True) if found[0] else pytest.skip("this ComfyUI has no Animate 2")
    assert sum(inputs) == 2 * frames * 5 * 7 * WIDTH * 4
    assert (sum(others) == 3 * TOKENS * 64 * 4) == (patch != "by_place")  # Nothing else but the output.


class Proxy(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __getattr__(self, name):
        return self._modules["inner"] if name == "inner" else getattr(self.inner, name)


def pose_that_writes_to_its_input(layer, x, freqs, **_):
    q = layer.q(x)
    k, v = layer.kv(x.mul_(0.5), freqs)
    return q, k, v


def animate_2_with(mesh, change):
    """Return the gathers and the distance from stock at each of some links, across the break-even."""
    from testbed.comfyui.split import KINDS, Case, distance
    from wan_sp.sp_backend.rates import GroupRates

    if "animate 2" not in KINDS:
        return None
    from comfy.ldm.wan.model_animate2 import PoseBranchCache

    case, found = Case("animate 2", {"dim": 192}, latents=(6, 10, 14)), []
    block, rates = (
        case.model.blocks[1],
        functools.partial(GroupRates, from_host=1e9, matmul=1e15, attention=1e15),
    )
    if change == "a proxy":
        block.self_attn = Proxy(block.self_attn)
    elif change == "a patched pose":
        block.self_attn.forward_pose = functools.partial(pose_that_writes_to_its_input, block.self_attn)
    ours, stocks = (
        {"animate2_cache": PoseBranchCache(dtype=change[:4])} if "cache" in change else {} for _ in "ab"
    )
    for link in (12e6, 18e6, 24e6):
        with mock.patch.object(mesh.sp.state, "rates", rates(link)):
            output, report = case.split(mesh.sp, **ours)
        found.append((report.gathers, distance(output, case.stock(**stocks))))
    return found


@pytest.mark.parametrize("change", ["nothing", "a proxy", "a patched pose", "int8 cache", "int4 cache"])
def test_animate_2_never_gathers_whichever_exchange_the_pose_takes(workers, change):
    found = workers(3).run(animate_2_with, change)[0] or pytest.skip("this ComfyUI has no Animate 2")
    for gathers, distance in found:
        assert gathers == {}
        assert distance < 1e-5


def with_sage_on(mesh, ranks, folder):
    """At these rates Ulysses hides enough of its transfer behind attention, unless that is in 8 bits."""
    from testbed.comfyui.split import Case, counting_bytes, distance
    from wan_sp.nodes.worker.split import whole_input
    from wan_sp.sp_backend.group import Group
    from wan_sp.sp_backend.rates import GroupRates

    case, group = Case(size={"dim": 288, "num_heads": 24}), mesh.sp
    with (
        pytest.MonkeyPatch.context() as patch,
        mock.patch.object(Group, "all", autospec=True, side_effect=Group.all) as vote,
        counting_bytes() as sent,
    ):
        patch.setattr(group.state, "rates", GroupRates(1.1e5, 1e9, 1e15, 1.1e7))
        patch.setattr(whole_input, "attends_in_8_bits", whole_input.attends_in_8_bits.__wrapped__)
        if group.rank in ranks:
            patch.syspath_prepend(folder)
        output, _ = case.split(group)
    assert distance(output, case.stock()) < 1e-5
    return sent["of inputs"] > 0, vote.call_count


@pytest.mark.parametrize(("ranks", "sends_input"), [((1,), False), ((0, 1, 2), True)])
def test_ranks_with_unlike_kernels_vote_once_and_send_alike(workers, tmp_path, ranks, sends_input):
    (tmp_path / "sageattention.py").touch()
    assert workers(3).run(with_sage_on, ranks, tmp_path) == [(sends_input, 1)] * 3


def with_nvfp4_on(mesh, ranks):
    """Return the distances from stock with and without nvfp4 activations, and between those two."""
    from testbed.comfyui.split import Case, comfy, distance

    case = Case()
    plain = case.model.blocks[-1].ffn[2]
    layer = comfy.ops.mixed_precision_ops({}, torch.float32).Linear(plain.in_features, WIDTH, device="cpu")
    weight = comfy.quant_ops.QuantizedTensor.from_float(plain.weight, "TensorCoreNVFP4Layout")
    note = torch.tensor(list(json.dumps({"format": "nvfp4"}).encode()), dtype=torch.uint8)
    layer.load_state_dict(
        weight.state_dict("weight") | {"bias": plain.bias, "comfy_quant": note}, strict=False
    )
    case.model.blocks[-1].ffn[2] = layer
    stock = []
    for layer._full_precision_mm in (False, True):  # As ComfyUI sets it on an RTX 5090, and on a 4090.
        stock.append(case.stock())
    layer._full_precision_mm = mesh.sp.rank not in ranks
    case.split(mesh.sp, uuids=[0])
    with mock.patch.object(type(mesh.sp), "all_gather_object", None):  # The run's vote has been taken.
        output, _ = case.split(mesh.sp, uuids=[0])
    return *(distance(output, x) for x in stock), distance(*stock)


def test_ranks_share_the_scale_of_nvfp4_activations_only_if_all_quantize_them(workers):
    for from_quantized, _, rounding in workers(3).run(with_nvfp4_on, (0, 1, 2)):
        assert from_quantized < rounding / 10
    for _, from_full_precision, rounding in workers(3).run(with_nvfp4_on, (1,)):
        assert 0 < from_full_precision < rounding


def names_in_use(mesh):
    import testbed.comfyui.split  # noqa: F401 - it has ComfyUI choose torch's kernel
    from wan_sp.nodes.comfy.attention import name_in_use

    asked = ("auto", {}), ("flash", {}), ("flash", {OVERRIDE: like_sage}), ("auto", {OVERRIDE: by_place})
    return [name_in_use(*each) for each in asked]


def test_the_kernel_in_use_is_a_nodes_or_the_settings_or_comfyuis(workers):
    assert workers(3).run(names_in_use)[0] == ["pytorch", "flash", "sage", "a node's attention"]
