"""Find the samples of earlier releases, and compare a recorded interface with today's.

Each folder here is named after a release, and was written by `scripts/write_release_samples.py`. The stored
files of every release must open. Only the latest one's interface must still hold, so only it has that sample.
"""

import json
from pathlib import Path

SAMPLES = Path(__file__).parent
RELEASES = sorted(file.parent for file in SAMPLES.glob("*/training.json"))
(LATEST,) = (folder for folder in RELEASES if (folder / "interface.json").exists())


def read_json(file):
    return json.loads(file.read_bytes())


def incompatibilities(old, new, path=()):
    """List what `new` has removed or changed. Additions are allowed.

    A list is a set that may grow, except under two keys: "order" may grow only at its end, and
    "required" may only shrink. "min" may fall, and "max" may rise.
    """
    if isinstance(old, dict) and isinstance(new, dict):
        found = [f"{' > '.join((*path, key))} is gone" for key in old if key not in new]
        for key in (key for key in old if key in new):
            found += incompatibilities(old[key], new[key], (*path, key))
        return found
    return [] if _is_compatible(path[-1], old, new) else [f"{' > '.join(path)} was {old!r}, and is {new!r}"]


def _is_compatible(key, old, new):
    if key == "order":
        return new[: len(old)] == old
    if key == "required":
        return set(new) <= set(old)
    if key in ("min", "max"):
        return new <= old if key == "min" else new >= old
    if isinstance(old, list) and isinstance(new, list):
        return set(old) <= set(new)
    return old == new


def describe_node(info):
    """Reduce a node's entry in ComfyUI's `/object_info` to what a saved workflow relies on."""
    inputs, widgets, sockets = {}, [], []
    for section in ("required", "optional"):
        for name in info["input_order"].get(section, ()):
            kind, options = info["input"][section][name]
            inputs[name] = {"type": kind} | {
                key: options[key] for key in ("default", "options", "min", "max") if key in options
            }
            (widgets if kind in ("BOOLEAN", "COMBO", "FLOAT", "INT", "STRING") else sockets).append(name)
    return {
        "display_name": info["display_name"],
        "inputs": inputs,
        "required": info["input_order"].get("required", []),
        "widgets": {"order": widgets},
        "sockets": {"order": sockets},
        "outputs": {"order": list(info["output"])},
    }
