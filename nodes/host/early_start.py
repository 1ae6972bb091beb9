"""Start the workers, and read the models' files, as a prompt begins: beside its text encoder."""

import functools
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing

from wan_sp.nodes.comfy import memory as comfy_memory
from wan_sp.nodes.comfy import server as comfy_server
from wan_sp.nodes.host import next_model, preflight, prompt_graph, workers
from wan_sp.nodes.host.prompt_graph import MODEL_LOADER, PARALLELIZE, USERS_OF_SETTINGS
from wan_sp.sp_backend.pool.pool import RemoteHandle
from wan_sp.weights.read_ahead import ReadAhead

_POLL_SECONDS = 1.0


def begin() -> None:
    """Start what the running prompt is sure to need, without waiting. It acts once in a prompt."""
    _begin(comfy_server.prompt_id())


@functools.lru_cache(maxsize=1)
def _begin(prompt_id: str | None) -> None:
    if not (now := comfy_server.running()) or preflight.has_problems():
        return
    needed = prompt_graph.sure_to_run(now.prompt, now.outputs, comfy_server.is_lazy)
    nodes = [key for key in prompt_graph.ids_of(now.prompt, *USERS_OF_SETTINGS) if key in needed]
    settings = {key: each for key in nodes if (each := preflight.settings_in_workers(now.prompt, key))}
    pools = {workers.pool_on(each.pool_devices(comfy_memory.model_device())) for each in settings.values()}
    if anchors := workers.start(pools):
        models = [
            key for key in prompt_graph.ids_of(now.prompt, PARALLELIZE, MODEL_LOADER) if key in settings
        ]
        files = next_model.unloaded_files(
            now.prompt, prompt_graph.in_order_of_use(now.prompt, models, needed)
        )
        threading.Thread(target=_hold, args=(now.prompt_id, anchors, ReadAhead(files)), daemon=True).start()


def _hold(prompt_id: str, anchors: Sequence[RemoteHandle], reader: ReadAhead) -> None:
    """Keep the workers until the prompt ends, however long its first nodes take."""
    with ExitStack() as stack:
        stack.callback(reader.stop)
        for anchor in anchors:
            stack.enter_context(closing(anchor))
        while comfy_server.is_running(prompt_id):
            time.sleep(_POLL_SECONDS)
