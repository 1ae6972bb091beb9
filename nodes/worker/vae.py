"""ComfyUI's own VAE on one rank. `protocol.VAERunner` says what each of its methods does."""

import pickle
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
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
from wan_sp.vae.network import Network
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
        return not self._weights.leaves_room_for(activations + sum(self._leaders_bytes()))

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
        return Survey(len(loop.tiles), loop.result_like.shape, loop.result_like.dtype)

    def _leaders_bytes(self) -> tuple[int, int]:
        """Estimate this rank's bytes for the surveyed tiles: of results that wait, and for blending."""
        loop, group = self._worker.state.get(TileLoop), self._worker.mesh.sp
        if loop is None or not group.is_leader:
            return 0, 0
        rounds = [sum(loop.tiles[key].input.numel() for key in each) for each in rounds_of(loop.tiles, group)]
        size = loop.result_like.nbytes
        return sum(sorted(rounds)[-2:]) * size // loop.input_size, 2 * size

    def run_tiles(self, call: VAECall, result: SharedTensor, random_state: RandomState) -> RandomState | str:
        worker, loop, target = self._worker, self._worker.state[TileLoop], result.tensor
        if worker.mesh.sp.is_leader:
            threading.Thread(target=result.prefault, daemon=True).start()
        with self._running(call), vae_tiles.working_on(self._device), self._with_fused_layers(call.encodes):
            waiting, blending = self._leaders_bytes()
            fits = self._weights.leaves_room_for(call.activations + waiting + blending)
            self._weights.load(call.activations + waiting + (blending if fits else 0))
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
        name, stack = "encode" if encodes else "decode", ExitStack()
        if wan_vae.is_wan_vae(self.model):
            with suppress(UnsupportedError):
                fused = partial(_run_alone, wan_vae.describe(self.model, encodes))
                stack.enter_context(patch_attr(self.model, name, fused))
        with stack:
            yield


def _run_alone(network: Network, x: Tensor) -> Tensor:
    result = x.new_empty(network.output_shape(x.shape))
    for piece in run_clip(network, x, Group(x.device), SplitOptions(), dtype=x.dtype):
        result[piece.index] = piece.tensor
    return result


def _write(target: Tensor, source: Tensor) -> None:
    if source.is_cpu:
        target.copy_(source)
        return
    with HostWriter() as writer:
        for places, values in zip(target, source, strict=True):
            step = max(1, _SLAB_BYTES // places[0].nbytes)
            for place, slab in zip(places.split(step), values.split(step), strict=True):
                writer.write(place, slab.contiguous())
