"""ComfyUI's own model on one rank. `protocol.Runner` says what each of its methods does."""

import functools

import torch
from torch import Tensor, nn

from wan_sp.nodes.comfy import memory as comfy_memory
from wan_sp.nodes.comfy.objects import Patcher
from wan_sp.nodes.common import watched
from wan_sp.nodes.common.weights.loading import sample_weights
from wan_sp.nodes.families import blocks_of
from wan_sp.nodes.mirror import baseline
from wan_sp.nodes.mirror.callee import Incoming
from wan_sp.nodes.mirror.stand_ins import RetryState
from wan_sp.nodes.mirror.state import RandomState
from wan_sp.nodes.mirror.tensors import TensorStore
from wan_sp.nodes.protocol import Fresh, Outcome, PayingRanks, Payloads, Plan, Recipe, Usage
from wan_sp.nodes.worker.activations import Activations
from wan_sp.nodes.worker.block_hooks import install_block_hooks
from wan_sp.nodes.worker.block_size import BlockSize
from wan_sp.nodes.worker.forward import MirroredModel, group_for, run_forward
from wan_sp.nodes.worker.meter import Meter
from wan_sp.nodes.worker.split import bindings
from wan_sp.nodes.worker.split.splitter import Splitter
from wan_sp.nodes.worker.weights.placement import PlacedWeights
from wan_sp.sp_backend.consistency import have_all_failed_here
from wan_sp.sp_backend.errors import UnsupportedError, WanSPError
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.pool.worker import Cancelled, Worker
from wan_sp.sp_backend.sharded.tensor import gathered
from wan_sp.sp_backend.torch_settings import TorchSettings
from wan_sp.weights.division import Division
from wan_sp.weights.placement_choice import Demand

MIN_GAIN = 1.05
"""More ranks must be estimated to be this many times faster than fewer. It covers the estimate's error."""


@functools.cache
def _prepare_comfyui() -> tuple[baseline.Namespaces, baseline.Marks]:
    """Make ComfyUI's code fit for split tokens. Return it, with the marks that it had before."""
    comfy_memory.turn_off()
    code = watched.code_of()
    marks = baseline.marks_of(code, watched.is_code_state)
    bindings.install()
    return code, marks


class RankModel(nn.Module):
    """One model in one worker. The pool looks for layers in a module, to free them when it is dropped."""

    def __init__(self, worker: Worker, recipe: Recipe) -> None:
        super().__init__()
        all_code, code_marks = _prepare_comfyui()
        self._worker, self._device = worker, worker.mesh.device
        self.patch_tensors = TensorStore()
        self.patch_tensors.update_from(recipe.tensors, (), self._device)
        patcher: Patcher = Incoming(recipe.loader, self.patch_tensors, self._device).value.load()
        self.patch_tensors.clear()
        self.model = model = patcher.model.diffusion_model

        layers, modules = watched.layers_of(model), watched.modules_of(model)
        code = {path: x for path, x in all_code.items() if path[0] in modules}  # type: ignore[index]
        self._fresh = Fresh(
            baseline.marks_of(layers, watched.is_layer_state),
            {path: code_marks[path] for path in code},
            sample_weights(watched.layers_in_forward(layers)),
            watched.own_modules_of(model),
            {path: marks for path, marks in code_marks.items() if path not in code},
            watched.parts_of(layers),
        )
        self._activations, self._block = Activations(model), BlockSize(model)
        self.weights = PlacedWeights(patcher, worker.memory)
        self._mirrored = MirroredModel(
            layers,
            code,
            self._fresh.own_modules,
            self._fresh.parts,
            set(self._fresh.other_code),
            blocks_of(model),
            Splitter(model),
        )
        install_block_hooks(model, worker.check_cancelled, self.weights)

    @property
    def _tensors(self) -> TensorStore:
        """The tensors of the pool's session, which is one run of a sampler."""
        return self._worker.state.setdefault(TensorStore, TensorStore())

    @property
    def _meter(self) -> Meter:
        state = self._worker.state
        if Meter not in state:
            state[Meter] = Meter(self._device)
        return state[Meter]

    def fresh(self) -> Fresh | None:
        return self._fresh if self._worker.mesh.sp.is_leader else None

    def receive_patches(self, payloads: Payloads, dropped: list[int]) -> None:
        self.patch_tensors.update_from(payloads, dropped, self._device)

    def set_patches(self, body: bytes) -> None:
        patches = Incoming(body, self.patch_tensors, self._device, self._mirrored.layers)
        self.weights.set_patches(patches.value)

    def receive(self, payloads: Payloads, dropped: list[int]) -> None:
        self._tensors.update_from(payloads, dropped, self._device)

    @torch.inference_mode()
    def fetch(self, key: int) -> Tensor | None:
        if self._worker.mesh.sp.is_leader:
            return gathered(self._tensors[key])
        gathered(self._tensors.get(key))  # A rank that has rested lacks it.
        return None

    @torch.inference_mode()
    def roll_back(self) -> None:
        self._tensors.roll_back()

    def paying_ranks(self, plan: Plan) -> PayingRanks | None:
        self._worker.set_speeds(plan.speeds)
        mesh = self._worker.mesh
        if not mesh.sp.is_leader or (rates := mesh.sp.state.rates) is None:
            return None
        alone = Group(self._device)
        is_resident = self.weights.fits(1, "replicate", self._demand(plan, alone))
        gain_of = functools.partial(self._block.gain, plan.load, plan.split, is_resident=is_resident)
        best, best_gain = mesh.sp, gain_of(mesh.sp)
        for group in filter(None, (mesh.cfg_group, alone)):
            gain, demand = gain_of(group), self._demand(plan, group)
            if gain * MIN_GAIN > best_gain and self.weights.fits(group.size, plan.placement, demand):
                best, best_gain = group, gain
        return PayingRanks(best.size, rates.link) if best.size < mesh.sp.size else None

    def _works(self, plan: Plan) -> bool:
        """Give this job the plan's ranks and speeds, and return whether this rank is among them."""
        self._worker.set_speeds(plan.speeds)
        return plan.ranks is None or self._worker.keep_first(plan.ranks)

    def lacks_memory(self, plan: Plan) -> bool:
        if not self._works(plan):
            return False
        group = self._worker.mesh.sp
        return self.weights.lacks(group.size, plan.placement, self._demand(plan, group))

    def fits_cfg_parallel(self, plan: Plan) -> bool:
        self._worker.set_speeds(plan.speeds)
        mesh = self._worker.mesh
        among_all, in_cfg_group = (self._demand(plan, each.sp) for each in (mesh, mesh.cfg_mesh()))
        return self.weights.fits_cfg_parallel(mesh.sp, plan.placement, among_all, in_cfg_group.activations)

    def _demand(self, plan: Plan, group: Group) -> Demand:
        activations = self._activations.bytes_for(plan.load, group) + self.weights.decoded_bytes
        return Demand(activations, plan.load.own_tokens(group), plan.share)

    def place(self, plan: Plan, settings: TorchSettings) -> Division | None:
        if not self._works(plan):
            return None
        group = group_for(plan, self._worker.mesh)
        demand = self._demand(plan, group)
        inputs = plan.input_shapes and (plan.input_shapes, repr(plan.split), plan.fp8_matmul)
        with settings.applied(self._device):  # As for the blocks that the forward merges.
            self.weights.prepare(group, plan.placement, plan.fp8_matmul, demand, plan.may_overlap, inputs)
        return self.weights.division

    def run(self, body: bytes, plan: Plan, settings: TorchSettings, random_state: RandomState) -> Outcome:
        if not self._works(plan):
            return Outcome()
        self._tensors.commit()
        layers = self._mirrored.layers
        shared = layers | watched.parts_at(layers, self._fresh.parts, {})
        incoming = Incoming(body, self._tensors, self._device, shared)
        retry = RetryState(list(incoming.value.answers), ids=incoming.ids)
        try:
            with retry.active():
                meter = self._meter  # It resets torch's peak, from which the weights' plan measures.
                self.place(plan, settings)
                mesh = self._worker.mesh
                with settings.applied(self._device), torch.inference_mode():
                    outcome = run_forward(self._mirrored, incoming, plan, random_state, retry, mesh, meter)
        except UnsupportedError as error:  # All ranks run one program, so they raise it at one point.
            outcome = Outcome(refusals=[str(error)])
        except Exception as error:
            if not (incoming.modules and self._has_failed_on_all(error, plan)):
                raise
            outcome = Outcome(refusals=[f"{incoming.suspects} raises {error!r} in the workers."])
        finally:
            was_written = self.weights.finish()
        if was_written:
            retry.refusals.append(
                f"{incoming.suspects} writes to a weight inside the model, which the workers cannot keep."
            )
        reply = outcome.reply if self._worker.mesh.sp.is_leader else None
        refusals = [*retry.refusals, *outcome.refusals]
        return outcome._replace(reply=reply, refusals=refusals)

    def _has_failed_on_all(self, error: Exception, plan: Plan) -> bool:
        """Whether all the ranks have met a patch's error at one point, so that their groups are sound."""
        if isinstance(error, (Cancelled, WanSPError, torch.OutOfMemoryError)):
            return False
        mesh = self._worker.mesh
        return all(x.size == 1 or have_all_failed_here(x) for x in (mesh.sp, group_for(plan, mesh)))

    def reserved_bytes(self) -> int:
        return torch.cuda.memory_reserved()

    def usage(self) -> Usage:
        return self._meter.read()

    def give_up(self, size: int, ranks: list[int]) -> None:
        if self._worker.mesh.sp.rank in ranks:
            reserved = torch.cuda.memory_reserved()
            self.empty_cache()
            if (size := size - (reserved - torch.cuda.memory_reserved())) > 0:
                self.weights.give_up(size)
                self.empty_cache()

    def unload(self) -> None:
        self.weights.evict()
        self.empty_cache()

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()
