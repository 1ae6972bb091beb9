"""Which kernel a split forward runs, and what it costs the host. The oracle is the stock forward."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

OVERRIDE = "optimized_attention_override"


def selecting(kernel):
    """Return the options that ModelAttentionBackend sets, or their like on a ComfyUI that is older."""
    from comfy.model_patcher import ModelPatcher

    if hasattr(ModelPatcher, "set_model_optimized_attention"):
        patcher = mock.Mock(model_options={"transformer_options": {}})
        ModelPatcher.set_model_optimized_attention(patcher, kernel)
        return patcher.model_options["transformer_options"]

    def optimized_attention_override(stock, *inputs, **keywords):
        return kernel(*inputs, **keywords)

    optimized_attention_override.__module__ = ModelPatcher.__module__
    return {OVERRIDE: optimized_attention_override}


def with_a_selected_kernel(mesh, name):
    """Return the kernel's name, whether it was probed, and whether the passes may run apart."""
    from testbed.comfyui.split import Case, attention, distance
    from wan_sp.nodes.comfy.attention import name_in_use
    from wan_sp.nodes.families import family_of
    from wan_sp.nodes.host.planning import _keeps_videos_apart
    from wan_sp.nodes.protocol import Call
    from wan_sp.nodes.worker.split.probes import Prober

    def foreign(*args, **kwargs):
        return attention.attention_pytorch(*args, **kwargs)

    if (kernel := foreign if name == "foreign" else getattr(attention, name, None)) is None:
        return None
    case, options = Case(), selecting(kernel)
    with (
        mock.patch("comfy_kitchen.int8_attention", F.scaled_dot_product_attention, create=True),
        mock.patch.object(Prober, "_decide", autospec=True, side_effect=Prober._decide) as probe,
    ):
        output, report = case.split(mesh.sp, **options)
        assert distance(output, case.stock(**options)) < 1e-5
    assert report.gathers == {}
    call = Call("_forward", case.args, {}, options, {}, {}, {}, None, [])
    return name_in_use("auto", options), probe.called, _keeps_videos_apart(family_of(case.model), call, 2)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("attention_pytorch", ("native", False, True)),
        ("attention_comfy_kitchen_int8", ("int8", False, True)),
        ("foreign", ("a node's attention", True, False)),
    ],
)
def test_a_node_that_selects_a_kernel_of_the_table_is_not_probed(workers, name, expected):
    results = workers(3).run(with_a_selected_kernel, name)
    if results[0] is None:
        pytest.skip("this ComfyUI has no int8 attention")
    assert results == [expected] * 3


def with_int8(mesh):
    """Return whether the setting runs the kernel, and the name for a file that prefers it."""
    import comfy_kitchen

    from testbed.comfyui.split import Case, attention, distance
    from wan_sp.nodes.comfy.attention import check_attention, name_in_use
    from wan_sp.sp_backend.errors import UnsupportedError

    def attention_comfy_kitchen_int8(): ...

    case, kernel, layer = Case(), mock.Mock(side_effect=F.scaled_dot_product_attention), torch.nn.Module()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(comfy_kitchen, "int8_attention", kernel, raising=False)
        patch.setattr(comfy_kitchen, "int8_attention_is_available", lambda: True, raising=False)
        assert distance(case.split(mesh.sp, [False, "int8"])[0], case.stock()) < 1e-5
        layer.function = attention_comfy_kitchen_int8
        patch.setattr(attention, layer.function.__name__, layer.function, raising=False)
        name = name_in_use("auto", {}, [case.model, layer])
        patch.delattr(comfy_kitchen, "int8_attention")
        with pytest.raises(UnsupportedError, match=r"0\.2\.31 or later"):
            check_attention("int8")
    return kernel.called, name


def test_int8_by_the_setting_and_by_the_file(workers):
    assert workers(3).run(with_int8) == [(True, "int8 and pytorch")] * 3


def with_a_faster_kernel(mesh):
    """Only the last rank has one. Return what replaces stock's: unasked, under `native`, by a flag."""
    from testbed.comfyui.split import Case, comfy, distance
    from wan_sp.nodes.comfy import attention as comfy_attention
    from wan_sp.ops import fastest_attention
    from wan_sp.ops.attention import CUDNN

    exact, case, used = Case().stock(), Case(size={"dtype": torch.bfloat16}), []
    for backend, has_flag in ("auto", False), ("native", False), ("auto", True):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(comfy.cli_args.args, "use_pytorch_cross_attention", has_flag)
            for module in comfy_attention, fastest_attention:
                patch.setattr(module, "MIN_TOKENS", 64)
            patch.setattr(fastest_attention, "_candidates", lambda _: [CUDNN] * (mesh.sp.next is None))
            patch.setattr(fastest_attention, "_seconds", mock.Mock(side_effect=[2, 1]))
            comfy_attention.function_for.cache_clear()
            output, report = case.split(mesh.sp, [False, backend])
        assert distance(output.float(), exact) < 2 * distance(case.stock().float(), exact)
        used.append(list(report.kernels))
    comfy_attention.fastest.cache_clear()
    return used


def test_each_rank_takes_its_own_fastest_kernel_unless_the_user_has_chosen(workers):
    assert workers(3).run(with_a_faster_kernel) == [[[], [], []], [[], [], []], [["cudnn"], [], []]]


def status_line(mesh):
    from wan_sp.nodes.host.run_report import RunReport
    from wan_sp.weights.division import Division

    status = mock.Mock(in_use=lambda *choices, ranks: ", ".join(choices))
    report = RunReport(status, [])
    report.begin(Division.explicit("shard", 2), "pytorch", is_cfg_parallel=True)
    report.name_kernels([["cudnn"], [], ["cudnn"]])
    with mock.patch("wan_sp.nodes.host.usage.figures", return_value=[]):
        report.show_progress([])
    return [call.args[0] for call in status.show.call_args_list]


def test_the_status_names_the_kernels_that_the_ranks_have_taken(workers):
    lines = ["shard, pytorch, CFG parallel", "shard, cudnn and pytorch, CFG parallel"]
    assert workers(3).run(status_line)[0] == lines


def calls_in_a_block(mesh):
    from testbed.comfyui.split_cost import python_calls_in_a_block

    return python_calls_in_a_block(2) if mesh.sp.is_leader else None


def test_a_split_block_makes_at_most_2000_python_calls(workers):
    assert 600 < workers(3).run(calls_in_a_block)[0] <= 2000
