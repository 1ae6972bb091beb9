"""All of a model's weights are compared with its file only after another pack's node has had the model."""

import sys
from types import SimpleNamespace

import pytest

import testbed.comfyui.in_process  # noqa: F401
from testbed.comfyui.graphs import Node, Stock
from wan_sp.nodes.comfy import server as comfy_server
from wan_sp.nodes.host import whole_weights


def loaded_from_a_path(folder, output):
    """A node's class, as ComfyUI leaves its extra nodes' and the packs'."""
    attributes = {"RETURN_TYPES": (output,), "RELATIVE_PYTHON_MODULE": f"{folder}.some_nodes"}
    return type("Some", (), attributes | {"__module__": f"/ComfyUI/{folder}/some_nodes"})


@pytest.mark.parametrize(
    ("folder", "output", "used_as", "count"),
    [
        ("comfy_extras", "MODEL", "model", 0),
        ("custom_nodes", "MODEL", "model1", 1),
        ("custom_nodes", "*", "model", 1),
        ("custom_nodes", "*", "sigmas", 0),
    ],
)
def test_which_nodes_count(monkeypatch, folder, output, used_as, count):
    prompt = Node("User", **{used_as: Node("Some", value=Stock().model("t2v"))}).prompt()
    classes = {"Some": loaded_from_a_path(folder, output), "UNETLoader": object, "User": object}
    monkeypatch.setitem(sys.modules, "nodes", SimpleNamespace(NODE_CLASS_MAPPINGS=classes))
    monkeypatch.setattr(comfy_server, "running", lambda: SimpleNamespace(prompt=prompt))
    assert len(whole_weights._other_packs_nodes()) == count
