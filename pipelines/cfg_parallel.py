"""CFG parallel where every rank runs the sampling loop.

Each rank makes both calls to the transformer, and runs one. They return at once. When the loop first uses a
result, each rank swaps its own with its peer in the other CFG group.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor, nn

from wan_sp.models.cfg_scheduler import CfgScheduler, SamplingLoop
from wan_sp.models.transformer.input_checks import output_shape
from wan_sp.models.transformer.memory_estimate import ForwardShape, fits_cfg_parallel
from wan_sp.models.transformer.parallelize import moved_to, settings_of
from wan_sp.models.transformer.weight_placement import placement_of
from wan_sp.remote.async_tensor import PendingTensor
from wan_sp.sp_backend.cfg_policy import CfgPolicy
from wan_sp.sp_backend.consistency import check_same
from wan_sp.sp_backend.errors import WanSPError
from wan_sp.sp_backend.memory import DeviceMemory
from wan_sp.sp_backend.mesh import Mesh
from wan_sp.sp_backend.patching import wrap_call
from wan_sp.sp_backend.torch_settings import output_dtype


class CfgParallel:
    """Routes the transformer calls of one pipeline call to the CFG groups."""

    def __init__(
        self, pipe: SamplingLoop, cfg_parallel: bool | str, mesh: Mesh, memory: DeviceMemory
    ) -> None:
        self._policy = CfgPolicy(cfg_parallel, mesh.sp.speeds, agree=lambda own: not mesh.sp.any(not own))
        self._scheduler, self._mesh, self._memory = CfgScheduler(pipe, self._policy), mesh, memory
        self._pending: list[tuple[int, Tensor]] = []  # Each pass's CFG group, and its result.

    @contextmanager
    def routing(self, models: Iterable[nn.Module]) -> Iterator[None]:
        with ExitStack() as undo:
            for model in set(models) if self._policy.is_possible else ():
                undo.callback(self._rejoin_all_ranks, model)
                undo.enter_context(wrap_call(model, partial(self._call, model)))
            yield
            self._swap()

    def _rejoin_all_ranks(self, model: nn.Module) -> None:
        if placement := placement_of(model):
            placement.join(self._mesh.sp, self._memory)

    def _call(self, model: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(type(model).forward).bind(model, *args, **kwargs).arguments
        if not self._pending:  # Otherwise the other CFG group is busy.
            check_same("the transformer", settings_of(model, arguments), self._mesh.sp)
        cfg_rank = self._scheduler.next_cfg_rank(
            model, lambda: fits_cfg_parallel(model, ForwardShape.of(arguments), self._mesh, self._memory)
        )
        if cfg_rank is None:
            return call(*args, **kwargs)

        x, cfg_mesh = arguments["hidden_states"], self._mesh.cfg_mesh()
        shape, dtype = output_shape(model.config, x), output_dtype(x)
        sample = torch.empty(shape, dtype=dtype, device=self._mesh.device)
        # Weights stay sharded by CFG group even for unguided steps, to avoid resharding.
        if placement := placement_of(model):
            placement.join(cfg_mesh.sp, self._memory)
        if cfg_rank == self._mesh.cfg_rank:
            try:
                with moved_to(model, cfg_mesh):
                    sample.copy_(call(*args, **kwargs)[0])
            except Exception as error:
                self._mesh.sp.all_gather_object(f"{type(error).__name__}: {error}")
                raise
        self._pending.append((cfg_rank, sample))

        def fetch() -> Tensor:
            if any(sample is each for _, each in self._pending):
                self._swap()
            return sample

        pending = PendingTensor(fetch, shape, dtype, x.device)
        return Transformer2DModelOutput(sample=pending) if arguments.get("return_dict", True) else (pending,)

    def _swap(self) -> None:
        passes, self._pending, group = self._pending, [], self._mesh.sp
        if not passes:
            return
        # This also waits for the slower group on gloo, where NCCL could time out.
        for rank, failure in zip(group.ranks, group.all_gather_object(""), strict=True):
            if failure:
                raise WanSPError(f"The guidance pass of rank {rank} raised {failure}")
        cfg_peer, transfers = (group.rank + group.size // 2) % group.size, []
        for cfg_rank, sample in passes:
            flat = {cfg_peer: sample.view(-1)}
            is_ours = cfg_rank == self._mesh.cfg_rank
            transfers.append(group.start_send_recv(flat, {}) if is_ours else group.start_send_recv({}, flat))
        for transfer in transfers:
            transfer.wait()
