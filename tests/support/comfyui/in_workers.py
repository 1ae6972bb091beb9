"""Jobs by which the tests look into the workers, or make trouble there."""

import sys
from unittest import mock

import comfy.model_management
import comfy.model_prefetch
import torch
from torch._dynamo.utils import counters

from testbed.comfyui.weight_traffic import count_traffic, limit_room, models_of  # noqa: F401
from testbed.faults import count_attentions, plant  # noqa: F401
from wan_sp.nodes.comfy.weights import layers as comfy_layers
from wan_sp.nodes.worker import runner
from wan_sp.nodes.worker.split import projections
from wan_sp.sp_backend.attention.input_exchange import InputExchange
from wan_sp.sp_backend.rates import GroupRates


def _tensors(worker):
    for held in models_of(worker):
        if held.weights.current == "replicate":
            yield from (("weights", x) for x in held.model.blocks.parameters())
        yield from (("loras", x) for x in held.patch_tensors.values())


def survey(worker, _):
    """How many tensors it holds, and how many of those it did not hold at the survey before."""
    counts = dict.fromkeys(("weights", "loras", "new weights", "new loras", "new models"), 0)
    for kind, x in _tensors(worker):
        counts[kind] += 1
        counts[f"new {kind}"] += not hasattr(x, "surveyed")
        x.surveyed = True
    for held in models_of(worker):
        counts["new models"] += not hasattr(held, "surveyed")
        held.surveyed = True
    models = sum(x is not None for x in worker.objects.values())  # None only keeps the workers up.
    return {**counts, "models": models, "sessions": len(worker.sessions)}


def modules(worker, _):
    return sorted({name.partition(".")[0] for name in sys.modules})


def comfyuis_prefetch_queue(worker, _):
    """What a model gets that asks for ComfyUI's prefetcher, as it does on a GPU with dynamic VRAM."""
    with mock.patch.object(comfy.model_management, "NUM_STREAMS", 2):
        options = {"prefetch_dynamic_vbars": True}
        return comfy.model_prefetch.make_prefetch_queue([], torch.device("cuda"), options)


def watch(worker, _):
    """What the forwards since the call before have run with."""
    seen = vars(worker).pop("seen", {})

    def note(layer, args):
        worker.seen = {
            "dtype": str(args[0].dtype),
            "weight": str(getattr(layer.weight, "_qdata", layer.weight).dtype),
            "fp8 matmul": bool(comfy_layers.fp8_matmul_of(layer, layer.weight))
            and not layer.comfy_force_cast_weights,
            "placement": held.weights.current,
        }

    held = models_of(worker)[-1]
    held.model.blocks[0].self_attn.q.register_forward_pre_hook(note)
    return seen


def note_tokens(worker, _):
    """How many each forward since the call before has had."""
    seen, worker.tokens = vars(worker).get("tokens"), []
    for handle in vars(worker).get("noting", ()):
        handle.remove()

    def note(layer, args):
        worker.tokens.append(getattr(args[0], "share", args[0]).numel() // args[0].shape[-1])

    worker.noting = [held.model.blocks[-1].register_forward_pre_hook(note) for held in models_of(worker)]
    return seen


def count_loads(worker, _):
    """How often the weights have come to the device since the call before."""
    loads, worker.loads = vars(worker).get("loads"), 0
    weights = models_of(worker)[-1].weights

    def set_up(*arguments):
        worker.loads += 1
        type(weights)._set_up(weights, *arguments)

    weights._set_up = set_up
    return loads


def count_graphs(worker, _):
    """How many graphs were compiled since the call before, and how many of them by inductor."""
    by_inductor = sum(counters["inductor"][f"fxgraph_cache_{x}"] for x in ("hit", "miss", "bypass"))
    counts = {"graphs": counters["stats"]["unique_graphs"], "by inductor": by_inductor}
    counters.clear()
    return counts


def forget_graphs(worker, _):
    torch.compiler.reset()
    counters.clear()


def mark_compiled(worker, _):
    """From now on, compiled code alone gives NaN, in the last block."""

    def spoil(layer, args, output):
        return output * torch.nan if torch.compiler.is_compiling() else output

    models_of(worker)[-1].model.blocks[-1].ffn.register_forward_hook(spoil)


def set_free(worker, size):
    if size < 0:
        del worker.memory.free_bytes
    else:
        worker.memory.free_bytes = lambda: size


def swap_rates(worker, rates):
    """Have the ranks believe that they have measured these. Return those that they had."""
    state = worker.mesh.sp.state
    before, state.rates = state.rates, rates and GroupRates(*rates)
    return before


def send_inputs(worker, is_forced):
    """Force the input exchange, or cease to. Return the dtypes of the inputs that were sent meanwhile."""

    def noted(x, *args):
        worker.inputs_sent.add(str(x.dtype))
        return InputExchange(x, *args)

    sent, worker.inputs_sent = vars(worker).get("inputs_sent", ()), set()
    projections.InputExchange = noted if is_forced else InputExchange
    worker.mesh.sp.state.exchange = "input" if is_forced else "auto"
    return sorted(sent)


def count_forwards(worker, _):
    """How many forwards the rank has run since the call before."""
    count, worker.forwards = vars(worker).get("forwards"), 0

    def counted(*args, stock=runner.run_forward):
        worker.forwards += 1
        return stock(*args)

    if count is None:
        runner.run_forward = counted
    return count
