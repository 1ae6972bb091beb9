"""ComfyUI's own VAE on one rank. `protocol.VAERunner` says what each of its methods does."""

import pickle
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from wan_sp.nodes.comfy import memory as comfy_memory
from wan_sp.nodes.comfy import vae as comfy_vae
from wan_sp.nodes.comfy import vae_tiles, wan_vae
from wan_sp.nodes.comfy.vae_tiles import TileLoop
from wan_sp.nodes.mirror.state import RandomState
from wan_sp.nodes.protocol import Survey, VAECall, VAEContents, VAERecipe
from wan_sp.nodes.worker.vae_weights import VAEWeights
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.patching import patch_attr
from wan_sp.sp_backend.pool.host_writer import HostWriter
from wan_sp.sp_backend.pool.shared_tensor import SharedTensor
from wan_sp.sp_backend.pool.worker import Worker
from wan_sp.vae.runner import run_clip
from wan_sp.vae.schedule import SplitOptions
from wan_sp.vae.tiles import rounds_of, run_tiles
from wan_sp.vae.tiles_noise import Noise

_SLAB_BYTES = 2**25
"""A blended result leaves the GPU in pieces of about this size."""


class RankVAE(nn.Module):
    """One VAE in one worker. The pool looks for layers in a module, to free them when it is dropped."""

    def __init__(self, worker: Worker, recipe: VAERecipe) -> None:
        super().__init__()
        comfy_memory.turn_off()
        self._worker, self._device = worker, worker.mesh.device
        try:
            contents: VAEContents = pickle.loads(recipe.body)
        except (AttributeError, ImportError) as error:
            raise UnsupportedError(f"it holds something that only ComfyUI's process has ({error})") from error
        self._vae = vae = contents.vae
        self._constants = contents.constants
        self.model = vae.first_stage_model
        self._weights = VAEWeights(contents.tensors, recipe.weights(), worker.memory)
        comfy_vae.set_device(vae, self._device)
        self._noise = {encodes: Noise(self._device) for encodes in (False, True)}

    def lacks_memory(self, activations: int) -> bool:
        others = self._worker.memory.reclaimable_bytes() - self._weights.resident_bytes
        return others < self._weights.missing_bytes + activations

    def get_head_start(self) -> None:
        self._weights.get_head_start()

    def unload(self) -> None:
        self._weights.evict()
        torch.cuda.empty_cache()

    def run_whole(self, call: VAECall, options: SplitOptions, result: SharedTensor) -> None:
        vae, worker = self._vae, self._worker
        with self._running(call), HostWriter() as writer:
            self._weights.load(call.activations)
            x, target, prepare = call.input.tensor, result.tensor, None
            if call.encodes:
                x, prepare = x.movedim(-1, 1), vae.process_input
            else:
                target = target.movedim(-1, 1)
            network = wan_vae.describe(self.model, call.encodes)
            steps = {"dtype": vae.vae_dtype, "prepare": prepare, "before_round": worker.check_cancelled}
            for piece in run_clip(network, x, worker.mesh.sp, options, **steps):
                # Laid out as its place is, so that the host copies whole rows.
                layout = torch.contiguous_format if call.encodes else torch.channels_last_3d
                values = piece.tensor.to(target.dtype, memory_format=layout)
                writer.write(target[piece.index], values if call.encodes else vae.process_output(values))

    def survey(self, call: VAECall) -> Survey:
        memory, x = self._worker.memory, call.input.tensor
        with self._running(call), vae_tiles.working_on(self._device):
            self._weights.make_room(call.activations)
            if memory.free_bytes() > self._weights.missing_bytes + call.activations + 3 * x.nbytes:
                x = x.to(self._device)  # ComfyUI then scales the pixels there.
            loop = self._worker.state[TileLoop] = TileLoop(self._vae, call.method, x, call.arguments)
        like = loop.result_like
        return Survey(len(loop.tiles), like.shape, like.dtype, self._held_bytes(loop, x))

    def _held_bytes(self, loop: TileLoop, x: Tensor) -> int:
        """Estimate the results that the leader holds: a round that is blended, and one that arrives."""
        sizes = (
            sum(loop.tiles[key].input.numel() for key in x)
            for x in rounds_of(loop.tiles, self._worker.mesh.sp)
        )
        return sum(sorted(sizes)[-2:]) * loop.result_like.nbytes // max(1, x.numel())

    def run_tiles(self, call: VAECall, result: SharedTensor, random_state: RandomState) -> RandomState | str:
        worker, loop, target = self._worker, self._worker.state.pop(TileLoop), result.tensor
        if worker.mesh.sp.is_leader:
            threading.Thread(target=result.prefault, daemon=True).start()
        with self._running(call), vae_tiles.working_on(self._device), self._with_fused_layers(call.encodes):
            self._weights.load(call.activations)
            # Beside the result, ComfyUI's loops keep a sum of weights, and a tile's product with its own.
            fits = worker.memory.free_bytes() > call.activations + 3 * target.nbytes
            blend = partial(loop.blend, self._device if fits else CPU)
            random_state.apply(self._device)
            try:
                blended = run_tiles(
                    loop.tiles, blend, worker.mesh.sp, self._noise[call.encodes], worker.check_cancelled
                )
            except UnsupportedError as error:  # All ranks raise it at one point.
                return str(error)
            if blended is not None and blended.shape != target.shape:
                return "its tiles have a size that wan-sp does not expect"
            if blended is not None:
                _write(target, blended)
        return RandomState.capture(self._device)

    @contextmanager
    def _running(self, call: VAECall) -> Iterator[None]:
        self._worker.set_speeds(call.speeds)
        with ExitStack() as stack, call.settings.applied(self._device), torch.inference_mode():
            for (module, name), x in self._constants.items():
                stack.enter_context(patch_attr(sys.modules[module], name, x))
            yield

    @contextmanager
    def _with_fused_layers(self, encodes: bool) -> Iterator[None]:
        """Have Wan's VAE run each tile with our kernels, unless a node has changed its layers."""
        try:
            network = wan_vae.describe(self.model, encodes) if wan_vae.is_wan_vae(self.model) else None
        except UnsupportedError:
            network = None

        def run(x: Tensor) -> Tensor:
            assert network is not None
            result = x.new_empty(network.output_shape(x.shape))
            for piece in run_clip(network, x, Group(self._device), SplitOptions(), dtype=x.dtype):
                result[piece.index] = piece.tensor
            return result

        with patch_attr(self.model, "encode" if encodes else "decode", run) if network else ExitStack():
            yield


def _write(target: Tensor, source: Tensor) -> None:
    if source.is_cpu:
        target.copy_(source)
        return
    with HostWriter() as writer:
        for places, values in zip(target, source, strict=True):
            step = max(1, _SLAB_BYTES // places[0].nbytes)
            for place, slab in zip(places.split(step), values.split(step), strict=True):
                writer.write(place, slab.contiguous())
