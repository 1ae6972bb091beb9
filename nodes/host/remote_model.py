"""A handle to one model in a pool's workers, through which its methods are called on every rank."""

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch

from wan_sp.nodes.comfy import flags as comfy_flags
from wan_sp.nodes.comfy import memory as comfy_memory
from wan_sp.nodes.common.weights.loading import Loader
from wan_sp.nodes.host import plugins, workers
from wan_sp.nodes.mirror.caller import Outgoing
from wan_sp.nodes.mirror.stand_ins import suspects_in
from wan_sp.nodes.mirror.tensors import TensorRegistry
from wan_sp.nodes.protocol import COLLECTIVE, Payloads, Recipe, Runner, call_by_name, load_model
from wan_sp.sp_backend.errors import UnsupportedError, WorkerError
from wan_sp.sp_backend.pool.future import CallFuture
from wan_sp.sp_backend.pool.pool import Pool, RemoteHandle
from wan_sp.weights.fingerprint import Fingerprint

P = ParamSpec("P")
R = TypeVar("R")
_Receive = Callable[[Runner, Payloads, list[int]], None]


class RemoteModel(RemoteHandle):
    """The workers start to load the model at once, from its files."""

    def __init__(self, pool: Pool, loader: Loader, fingerprint: Fingerprint) -> None:
        packed = Outgoing(loader, plugins.policy(), TensorRegistry(), comfy_memory.model_device())
        tensors = {key: payload for payloads, _ in packed.updates() for key, payload in payloads.items()}
        flags, reserved = comfy_flags.pickled(), comfy_flags.reserved_bytes()
        recipe = Recipe(flags, packed.body, tensors, loader.files, fingerprint, reserved)
        super().__init__(pool, load_model, recipe)

    def call(self, method: Callable[Concatenate[Runner, P], R], *args: P.args, **kwargs: P.kwargs) -> list[R]:
        """Call a method of `Runner`, and return each rank's result."""
        return self._start(method, *args, **kwargs).result()

    def call_with(
        self, outgoing: Outgoing, receive: _Receive, method: Callable[..., R], *args: object
    ) -> list[R]:
        """Give `receive` a value's tensors, and then call a method with its body and `args`.

        Raises:
            UnsupportedError: The workers have failed, and the value has a plugin's code, which may be why.
        """
        try:
            self._send_tensors(receive, outgoing)
            return self._start(method, outgoing.body, *args).result()
        except WorkerError as error:
            if not outgoing.plugin_files or error.is_caused_by(torch.OutOfMemoryError):
                raise
            suspects = suspects_in(outgoing.plugin_files)
            raise UnsupportedError(f"{suspects} has failed in the workers. {error.summary}") from error

    def _send_tensors(self, method: _Receive, outgoing: Outgoing) -> None:
        """Send the tensors that the workers lack, with at most two messages' copies in memory."""
        earlier = None
        for update in outgoing.updates():
            sent = self._start(method, *update)
            if earlier:
                earlier.result()
            earlier = sent

    def free(self, method: Callable[Concatenate[Runner, P], None], *args: P.args, **kwargs: P.kwargs) -> None:
        """Call a method that frees memory, if the workers hold the model. It never raises."""
        workers.free(self, call_by_name, method.__name__, *args)

    def _start(self, method: Callable[..., Any], *args: Any) -> CallFuture:
        return self.submit(call_by_name, method.__name__, *args, local=method not in COLLECTIVE)
