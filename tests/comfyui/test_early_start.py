"""Workers start beside the text encoder, and sooner for each library that they do without."""

from testbed.comfyui.graphs import Ours, Parallelized, assert_same, decode, lora, sample, text
from testbed.comfyui.imports import HAS_IMPORTED
from testbed.comfyui.server import Node, Server
from testbed.waiting import eventually


def graph(loaders, positive=None):
    sampled = sample(lora(loaders.model("t2v fp8")), positive=positive or text(1), steps=1)
    return decode(loaders.vae(), sampled)


def test_workers_are_ready_before_a_slow_text_encoder_ends_and_no_process_imports_diffusers(
    base, stock, tmp_path
):
    slow = Node("ProbeWait", value=text(1), until=str(tmp_path / "go"))
    with Server(base) as server:
        prompt = server.queue(Node("ProbeSave", value=graph(Parallelized(2), slow), name="slow").prompt())
        assert eventually(lambda: len(server.workers) == 2, 60)
        assert eventually(lambda: server.ask_workers(HAS_IMPORTED, "comfy.sd") == [True, True], 60)
        (tmp_path / "go").touch()
        server.wait(prompt)
        for loaders in (Parallelized(2), Ours(2)):
            assert_same(server.run(graph(loaders)), stock(graph))
        for library in ("diffusers", "transformers", "scipy"):
            assert server.ask_workers(HAS_IMPORTED, library) == [False, False]
        assert not server.ask_workers("imported in comfyui", "diffusers")
