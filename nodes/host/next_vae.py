"""Have the running prompt's VAEs loaded while its last sampler runs."""

import weakref
from typing import TYPE_CHECKING

from wan_sp.nodes.comfy import server as comfy_server
from wan_sp.nodes.host import prompt_graph
from wan_sp.sp_backend.pool.pool import Pool

if TYPE_CHECKING:
    from wan_sp.nodes.host.vae import ParallelVAE

_vaes: "weakref.WeakValueDictionary[str, ParallelVAE]" = weakref.WeakValueDictionary()
"""By the signatures of the nodes that made them. ComfyUI keeps them for later prompts."""


def register(vae: "ParallelVAE") -> None:
    """Note the VAE that the executing node has made."""
    if (now := comfy_server.running()) and now.node in now.prompt:
        _vaes[prompt_graph.signatures(now.prompt)(now.node)] = vae


def give_head_start(pool: Pool) -> None:
    """Start to load each VAE of this pool that is going to decode, into memory that the model leaves free."""
    if not (now := comfy_server.running()):
        return
    signature = prompt_graph.signatures(now.prompt)
    for decoder in prompt_graph.ids_of(now.prompt, *prompt_graph.DECODERS):
        source = prompt_graph.source_of(now.prompt[decoder]["inputs"].get("vae"))
        parallel = _vaes.get(signature(source)) if source and source in now.prompt else None
        if parallel is not None and parallel.engine.pool is pool:
            parallel.engine.get_head_start(parallel, prompt_graph.DECODERS[now.prompt[decoder]["class_type"]])
