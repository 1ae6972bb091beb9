"""Predict the other families' leading templates on RTX 4090s, from traces of the real models.

A prompt has a new seed, and ends with the saved file. The rates are the planner's, and the choices of ranks,
exchange, placement and tiles are made by the nodes' own code. Importing this imports ComfyUI.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple
from unittest import mock

import torch

from testbed.comfyui.family_cost import RealCase
from testbed.comfyui.split_cost import work_of
from testbed.comfyui.templates import H3_STEPS, LTX_LORA_RANK, LTX_STEPS
from testbed.comfyui.vae_cost import Call, Decode, decode_of, ltx_upscale, weight_bytes
from wan_sp.nodes.families import blocks_of, family_of, widths_of
from wan_sp.nodes.families.family import linear_layers
from wan_sp.nodes.protocol import SplitOptions
from wan_sp.nodes.worker.activations import Activations
from wan_sp.nodes.worker.block_size import BlockSize
from wan_sp.nodes.worker.runner import MIN_GAIN
from wan_sp.nodes.worker.split import whole_input
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.memory import HEADROOM_BYTES, spared_for
from wan_sp.sp_backend.partition import Speeds
from wan_sp.sp_backend.rates import LAUNCH_SECONDS, GroupRates
from wan_sp.tools.measure.table import markdown
from wan_sp.tools.planner.baseline import stock_forward, stock_room
from wan_sp.tools.planner.counting import Work
from wan_sp.tools.planner.hardware import SAVE_RATE, Machine, Rates, named_machine
from wan_sp.tools.planner.predictor import Predictor, group_rates
from wan_sp.tools.planner.simulator import Trace
from wan_sp.tools.planner.tracing import merging_work
from wan_sp.vae.tiles import plan_rounds
from wan_sp.weights import placement_choice
from wan_sp.weights.division import Division, Footprint
from wan_sp.weights.placement_choice import Demand, Run


class Template(NamedTuple):
    vae: str
    weights: str | None
    """The format of the model's file, or None for 16 bits."""
    samplers: tuple[tuple[str, int], ...]
    """Each one's form in `family_cost.py`, and its steps. Between two, the latents are upscaled."""
    is_guided: bool = False
    """Its two prompts differ in length, so ComfyUI cannot join the passes, and each is split by token."""
    lora_rank: int = 0


TEMPLATES = {
    "H3": Template("h3", "int8", (("H3's template", H3_STEPS),)),
    "H3 at 1344x768": Template("h3", "int8", (("H3's template at 1344x768", H3_STEPS),)),
    "LTX-2.3": Template(
        "ltx",
        "fp8",
        (("LTX-2.3's first stage", LTX_STEPS[0]), ("LTX-2.3 from an image", LTX_STEPS[1])),
        lora_rank=LTX_LORA_RANK,
    ),
    "HunyuanVideo 1.5": Template("hunyuan", None, (("HunyuanVideo 1.5 from an image", 20),), is_guided=True),
}
ATTENTIONS = ("native", "int8", "sparse")
"""The last is H3's only: int8, and after `DENSE_SHARE` of the steps the stand-in in `sparse_kernels.py`."""
DENSE_SHARE = 0.2
SLOTS = ("x16", "x16,x4")
FORWARDS = {
    "ltxv": ("LTXV from an image", None),
    "ltx23": ("LTX-2.3 from an image", None),
    "h3": ("H3 from text", "int8"),
    "h3 small": ("H3 at its template's size", "int8"),
    "hunyuan": ("HunyuanVideo 1.5 from an image", None),
}
"""The real form and file for which each of the benchmarks' small models stands."""

_case = functools.cache(RealCase)


class Prompt(NamedTuple):
    """Its parts, in seconds."""

    samplers: Sequence[float]
    upscale: float
    decode: float
    save: float
    choices: Sequence[str] = ()
    """How each sampler has run."""

    @property
    def seconds(self) -> float:
        return sum(self.samplers) + self.upscale + self.decode + self.save


class FamilyTracer:
    """A `Tracer` for one of ComfyUI's models."""

    def __init__(self, form: str, weights: str | None, attention: str, lora_rank: int = 0) -> None:
        self.case, self._attention = _case(form, weights), attention
        model, blocks = self.case.model, blocks_of(self.case.model)
        self.blocks = [weight_bytes(block) for block in blocks]
        values = sum(x.in_features * x.out_features for block in blocks for x in linear_layers(block))
        values *= lora_rank > 0
        self.merging = merging_work(values, lora_rank, is_quantized=weights is not None)
        unused = sum(weight_bytes(getattr(model, name)) for name in family_of(model).before_sampling)
        size = sum(self.blocks)
        others = weight_bytes(model) - unused - size
        self.footprint = Footprint(self.blocks, size, others, widths_of(model), merged_values=values)
        self.trace = functools.cache(self._trace)

    def _trace(
        self, speeds: Speeds = (1.0,), rank: int = 0, rates: GroupRates | None = None, exchange: str = "auto"
    ) -> Trace:
        is_8_bit = self._attention != "native"
        options = self.case.options_for("sol-attn" if self._attention == "sparse" else None)
        with mock.patch.object(whole_input, "attends_in_8_bits", return_value=is_8_bit):
            return work_of(self.case, rank, len(speeds), exchange, rates, is_8_bit, **options)[0].trace


_tracer = functools.cache(FamilyTracer)


def _rates_for(rates: Rates, is_8_bit: bool) -> Rates:
    """Return a GPU's rates for a model in 16 or 8 bits. int8 is taken to multiply at fp8's rate."""
    rates = rates._replace(convolution=2 * rates.convolution)  # They are in 16 bits.
    return rates._replace(matmul=rates.fp8_matmul) if is_8_bit else rates


class Sampler:
    """One run of a sampler, on a machine of two equal GPUs or on its first."""

    def __init__(self, template: Template, index: int, attention: str, machine: Machine) -> None:
        (form, self._steps), vae = template.samplers[index], _decode(template)
        self._passes, self._machine, self._vae = 1 + template.is_guided, machine, vae
        self._attention = "native" if attention == "native" else "int8"
        self._is_sparse = attention == "sparse"
        kernels = [self._attention] * round(self._steps * DENSE_SHARE)
        kernels += [attention] * (self._steps - len(kernels))
        self._tracers = [_tracer(form, template.weights, x, template.lora_rank) for x in kernels]
        self._case, self._footprint = self._tracers[0].case, self._tracers[0].footprint
        self._memory = machine.gpus[0].memory
        # The last decode's work has evicted blocks that the first sampler needs again.
        beside_vae = self._memory - vae.weights - _peak(vae) - HEADROOM_BYTES
        self._at_first = max(0, beside_vae) if index == 0 else self._memory
        launches = 1 / (len(linear_layers(blocks_of(self._case.model)[0])) * LAUNCH_SECONDS)
        self._rates = [
            _rates_for(x.rates, template.weights is not None)._replace(launches=launches)
            for x in machine.gpus
        ]
        self._measured = group_rates([x.rates for x in machine.gpus], machine.link)

    def stock(self) -> float:
        gpu, seconds = self._machine.gpus[0]._replace(rates=self._rates[0]), 0.0
        for index, tracer in enumerate(x for x in self._tracers for _ in range(self._passes)):
            room = stock_room(tracer, gpu)
            seconds += stock_forward(tracer, gpu, room if index else min(room, self._at_first))
        return seconds

    def ours(self) -> tuple[float, str]:
        """Return the seconds, and the nodes' choices in words."""
        is_split = self.estimated_gain() >= MIN_GAIN
        seconds, division = self.on(2 if is_split else 1)
        return seconds, f"{'split' if is_split else 'one card'}, {division}"

    @mock.patch.object(placement_choice, "can_cache", mock.Mock(return_value=True))
    def on(self, ranks: int) -> tuple[float, Division]:
        """Return the seconds on so many cards, and where "auto" puts the weights, given ample RAM."""
        footprint, demand, vae = self._footprint, self._demand(ranks), self._vae
        room = self._memory - demand.activations
        spared = spared_for([vae.weights], [_peak(vae) + HEADROOM_BYTES], room, demand.activations)
        run = Run(self._steps * self._passes, is_whole=False, may_stream=lambda: True)
        division = placement_choice.best_division(footprint, demand, room, spared, ranks, self._measured, run)
        evicted = division.held_bytes(footprint.blocks, ranks) + footprint.others - self._at_first

        def step(tracer: FamilyTracer, absent: float = 0) -> float:
            how = {"is_guided": self._passes == 2, "placement": division, "absent": absent}
            predictor, link = Predictor(tracer, self._measured), self._machine.link
            return predictor.step(self._rates[:ranks], link, **how).seconds

        first, *others = self._tracers
        absent = min(division.resident / division.blocks, max(0, evicted) / footprint.source)
        return step(first, absent) + sum(map(functools.cache(step), others)), division

    def estimated_gain(self) -> float:
        """Return what a worker expects of splitting the model over both cards."""
        is_resident = self._footprint.sizes(1)["replicate"] + self._demand(1).activations <= self._memory
        options = SplitOptions(attention=self._attention)
        load = self._case.load._replace(is_sparse=self._is_sparse)
        return BlockSize(self._case.model).gain(load, options, self._group(2), is_resident)

    def _group(self, ranks: int) -> Group:
        group = Group(torch.device("cuda"), tuple(range(ranks)))
        group.state.rates = self._measured
        return group

    def _demand(self, ranks: int) -> Demand:
        load, group = self._case.load, self._group(ranks)
        return Demand(Activations(self._case.model).bytes_for(load, group), load.own_tokens(group))


def _peak(vae: Decode) -> int:
    return max(x.peak for x in vae.tiles)


@functools.cache
def _decode(template: Template) -> Decode:
    return decode_of(template.vae, _case(template.samplers[-1][0], template.weights).latents)


def _decode_seconds(vae: Decode, rates: Rates, cards: int, link: float) -> float:
    """A round of tiles takes as long as its busiest rank, or as the last round's results take to arrive."""

    def seconds_of(tile: Call) -> float:
        return max(rates.seconds(tile.work), vae.linear_layers * LAUNCH_SECONDS)

    seconds = transfer = 0.0
    for ranks in plan_rounds(vae.sizes, (1.0,) * (cards if len(vae.tiles) > 1 else 1)):
        own = [[vae.tiles[key] for key in ranks if ranks[key] == rank] for rank in range(cards)]
        seconds += max(transfer, *(sum(map(seconds_of, tiles)) for tiles in own))
        transfer = sum(x.result.nbytes for tiles in own[1:] for x in tiles) / link
    return seconds + transfer + rates.seconds(vae.blend.work) + vae.blend.result.nbytes / rates.from_host


def predict(template: Template, attention: str, slots: str | None = None) -> Prompt:
    """Predict a prompt on two cards in these slots, or with none, in stock ComfyUI on one."""
    machine, forms = named_machine("2x4090", slots or SLOTS[0]), [form for form, _ in template.samplers]
    vae, rates = _decode(template), machine.gpus[0].rates
    samplers = [Sampler(template, index, attention, machine) for index in range(len(forms))]
    seconds, choices = zip(*(x.ours() if slots else (x.stock(), "stock") for x in samplers), strict=True)
    upscale = sum((ltx_upscale(_case(form, template.weights).latents) for form in forms[:-1]), Work())
    decode = _decode_seconds(vae, _rates_for(rates, vae.is_int8), 2 if slots else 1, machine.link.rate)
    save = math.prod(vae.blend.result.shape[:-1]) / SAVE_RATE
    return Prompt(seconds, _rates_for(rates, is_8_bit=False).seconds(upscale), decode, save, choices)


def print_tables(parts: bool) -> None:
    """Print each template's speed-ups, and with `parts`, where its seconds go."""
    rows, details = [], []
    for name, template in TEMPLATES.items():
        for attention in ATTENTIONS if template.vae == "h3" else ATTENTIONS[:-1]:
            stock, *ours = prompts = [predict(template, attention, slots) for slots in (None, *SLOTS)]
            gains = (f"{stock.seconds / x.seconds:.2f}x" for x in ours)
            rows.append([name, attention, f"{stock.seconds:.0f} s", *gains])
            for slots, x in zip(("One card", *SLOTS), prompts, strict=True):
                samplers = "; ".join(f"{a:.1f} ({b})" for a, b in zip(x.samplers, x.choices, strict=True))
                details.append([name, attention, slots, samplers, *(f"{each:.1f}" for each in x[1:4])])
    print(markdown(["Predicted", "Attention", "Stock", *SLOTS], rows))
    if parts:
        columns = ["Seconds", "Attention", "Slots", "Samplers", "Upscale", "Decode", "Save"]
        print(f"\n{markdown(columns, details)}")


def link_over_one_card(family: str) -> float:
    """Return for how long the input exchange keeps an x4 slot busy, over the time of one tuned RTX 4090."""
    machine, tracer = named_machine("2x4090", SLOTS[-1]), _tracer(*FORWARDS[family], "int8")
    rates = machine.gpus[0].rates
    sent = tracer.trace((1.0, 1.0), 0, group_rates([rates], machine.link), "input").sent
    return sent / machine.link.rate / _rates_for(rates, is_8_bit=True).seconds(tracer.trace().work)
