"""Callers that interrupt, share the workers, or ask too much."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support import models
from support.matrix import exhaustive
from support.models import assert_same, request
from testbed import faults
from testbed.waiting import eventually
from wan_sp import WanSPError
from wan_sp.models.limits import check_request
from wan_sp.sp_backend.pool.future import polling


def cancel():
    raise KeyboardInterrupt


@pytest.mark.parametrize("through", ["the pipeline", "the transformer"])
def test_ctrl_c_does_not_wait_for_the_workers_and_no_further_block_runs(
    pipe, pool, plant, right_video, through
):
    pool.submit(faults.count_attentions, local=True).result()
    mark, pids = plant("dawdle", 0, "first block"), pool.pids  # It waits until the mark is removed.

    def press():
        assert eventually(mark.exists)
        os.kill(os.getpid(), signal.SIGINT)

    def call():
        if through == "the pipeline":
            return pipe(**request())
        return pipe.transformer(**models.transformer_inputs("t2v", 1, 2, 4, 4)).sample.sum()

    threading.Thread(target=press).start()
    with pytest.raises(KeyboardInterrupt):
        call()
    counts = pool.submit(faults.count_attentions, local=True)  # By now the workers have been told.
    mark.unlink()
    assert counts.result() == [0, 0]
    assert_same(pipe(**request()).frames, right_video)
    assert pool.submit(faults.count_attentions, local=True).result() == [4, 4]
    assert pool.pids == pids


@pytest.mark.parametrize("fault", ["dawdle", exhaustive("kill")])
def test_a_cancel_or_a_death_in_one_cfg_group_ends_the_call_and_the_next_is_right(load, plant, video, fault):
    pipe, is_cancel = load(cfg_parallel=True), fault == "dawdle"
    mark = plant(fault, 1, "first block")
    ending = pytest.raises(KeyboardInterrupt) if is_cancel else pytest.raises(WanSPError, match="ank 1")
    with polling(lambda: is_cancel and mark.exists() and cancel()), ending:
        pipe(**request())
    mark.unlink()
    assert_same(pipe(**request()).frames, video())


@pytest.mark.parametrize("placement", ["shard", "offload"])
def test_streamed_weights_are_right_after_a_forward_was_abandoned(load, plant, video, placement):
    pipe = load(weight_placement=placement)
    mark = plant("dawdle", 1, "first block")
    with polling(lambda: mark.exists() and cancel()), pytest.raises(KeyboardInterrupt):
        pipe(**request())
    pipe.transformer.handle.pool.session().close()
    mark.unlink()
    assert_same(pipe(**request()).frames, video())


def test_a_callback_that_raises(pipe, pool, right_video):
    pids = pool.pids
    with pytest.raises(ZeroDivisionError):
        pipe(**request(callback_on_step_end=lambda *_: 1 / 0))
    assert_same(pipe(**request()).frames, right_video)
    assert pool.pids == pids


def test_a_change_whose_wait_was_interrupted_is_known_afterwards(load, lora):
    pipe = load()
    with polling(cancel), pytest.raises(KeyboardInterrupt):
        pipe.load_lora_weights(lora[0], "fast")
    assert pipe.get_active_adapters() == []  # A LoRA is loaded whole or not at all.
    with polling(cancel), pytest.raises(KeyboardInterrupt):
        pipe.transformer.to(torch.float64)
    assert pipe.transformer.dtype == torch.float64


def test_threads_get_their_own_videos_from_one_pipeline_one_pool_and_two_pools(load, video):
    first, second, third = load(), load(), load(degree=3)
    changes = [{}, {"num_inference_steps": 3}, {"num_frames": 5}, {"prompt": "a heron lands"}]
    with ThreadPoolExecutor(4) as threads:
        pipes = [first, first, second, third]
        videos = list(threads.map(lambda pipe, change: pipe(**request(**change)).frames, pipes, changes))
    for ours, change in zip(videos, changes, strict=True):
        assert_same(ours, video(**change))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_is_refused_rather_than_left_waiting(pool):
    if not (child := os.fork()):
        try:
            pool.submit(print)
        except WanSPError:
            os._exit(7)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


@pytest.mark.parametrize(
    ("latents", "message"),
    [((1, 16, 1, 4096, 4096), "tokens is 4,194,304"), ((1, 16, 1025, 2, 2), "latent frames is 1,025")],
)
def test_latents_that_are_too_large_never_reach_the_workers(load, latents, message):
    inputs = models.transformer_inputs("t2v", 1, 1, 2, 2) | {"hidden_states": torch.zeros(()).expand(latents)}
    with pytest.raises(WanSPError, match=f"{message}, above the limit"):
        load().transformer(**inputs)


@pytest.mark.parametrize("latents", [(1, 16, 1, 4096, 2), (1, 16, 10**6, 90, 160)])
def test_a_decode_that_is_too_large_is_refused(load, latents):
    with pytest.raises(WanSPError, match="above the limit"):
        load().vae.decode(torch.zeros(()).expand(latents))


def test_the_largest_videos_that_people_make_are_within_the_limits():
    config = models.transformer().config
    for height, width, frames in ((2160, 3840, 241), (1088, 1920, 1001), (480, 832, 4093)):
        size = {"height": height, "width": width, "num_frames": frames, "num_videos_per_prompt": 4}
        check_request(size | {"num_inference_steps": 1000}, config, 8)
        with pytest.raises(WanSPError, match="above the limit"):
            check_request(size | {"num_frames": 2 * frames}, config, 8)
