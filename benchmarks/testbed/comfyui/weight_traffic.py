"""Jobs that limit a worker's room for its last two models, and count what their weights then cost."""

from collections import Counter

import pytest

from testbed.room import limit
from wan_sp.nodes.common.weights.patches import WeightPatches
from wan_sp.nodes.worker.activations import Activations
from wan_sp.nodes.worker.runner import RankModel
from wan_sp.weights.upload import Uploader


def models_of(worker):
    return [held for held in worker.objects.values() if isinstance(held, RankModel)]


def limit_room(worker, share):
    """Leave room for this share of the models' blocks, or with 0 for all. Activations take none."""
    patch = vars(worker).setdefault("patch", pytest.MonkeyPatch())
    patch.undo()
    if not share:
        return
    footprints = [held.weights.footprint() for held in models_of(worker)[-2:]]
    for held in models_of(worker):
        held.unload()
    limit(patch, sum(share * sum(x.blocks) + x.others for x in footprints))
    patch.setattr(Activations, "bytes_for", lambda *_: 0)
    worker.traffic, start, merge = Counter(), Uploader.start, WeightPatches.merge

    def upload(uploader, copies, to_host=False):
        if not to_host:
            worker.traffic.update(blocks=1, bytes=sum(x.nbytes for x, _ in copies))
        return start(uploader, copies, to_host)

    patch.setattr(Uploader, "start", upload)
    patch.setattr(WeightPatches, "merge", lambda *args: worker.traffic.update(merges=1) or merge(*args))


def count_traffic(worker, _):
    """What was uploaded and merged since the call before, and the models' resident blocks."""
    counts, worker.traffic = worker.traffic, Counter()
    weights = [held.weights for held in models_of(worker)[-2:]]
    return {
        "blocks": counts["blocks"],
        "merges": counts["merges"],
        "resident": [sorted(x._placed.resident.indices) for x in weights],
        "share": counts["bytes"] / sum(sum(x.footprint().blocks) for x in weights),
    }
