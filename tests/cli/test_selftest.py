import re
import time
import weakref

import pytest
import torch

from support.processes import python
from support.ranks import job, spin
from wan_sp.cli.main import main
from wan_sp.sp_backend.attention.messages import MessageFormat
from wan_sp.sp_backend.pool.pool import Pool
from wan_sp.tools.measure import delays, specimens, time_limit
from wan_sp.tools.measure.runner import Variant
from wan_sp.tools.measure.selftest import Selftest, case_as_wide_as

ROWS = re.compile(r"^\| (?!Check)(.+?) \| (.+?) \|", re.MULTILINE)


def test_the_rehearsal_passes_every_check(tmp_path):
    report = python("-m", "wan_sp", "selftest", "--devices", "cpu", cwd=tmp_path).stdout
    results = dict(ROWS.findall(report))
    assert set(results.values()) == {"ok"}
    for word in ("fp16", "bf16", "fp8", "LoRA", "shard", "offload", "compiled", "CFG", "training", "VAE"):
        assert any(word in name for name in results)
    assert "2 x CPU" in report
    assert "The ComfyUI nodes were not checked: no ComfyUI was found" in report
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("name", "width", "others"), [("14B", 5120, 2048), ("1.3B", 1536, 1536)])
def test_a_gpus_models_have_the_real_widths(name, width, others):
    size = case_as_wide_as(name)
    assert specimens.wan(size).config["dim"] == width
    assert {x.config.get("hidden_size", others) for x in specimens.other_families(size)} == {others}


def lose_the_peers_parts(worker):
    unpack = MessageFormat.unpack
    MessageFormat.unpack = lambda self, message, *rest: unpack(
        self, message.index_fill(0, torch.arange(len(message) // 2), 0), *rest
    )


@pytest.mark.exhaustive
def test_a_check_that_is_wrong_raises_or_hangs_does_not_stop_the_others(monkeypatch, capsys):
    def chosen(selftest):
        sound = {check.name: check for check in every_check(selftest)}
        pool = selftest.pool

        def broken():
            pool.submit(*job(lose_the_peers_parts)).result()
            return sound["fp8_exchange"].set_up()

        def hang():
            pool.submit(spin).result()

        yield sound["fp8_exchange"]._replace(name="wrong", set_up=broken)
        yield Variant("raises", lambda: 1 / 0)
        monkeypatch.setattr(time_limit, "CHECK_SECONDS", 10.0)
        yield Variant("hangs", hang)
        monkeypatch.setattr(time_limit, "CHECK_SECONDS", 180.0)
        yield sound["bf16"]
        monkeypatch.setattr(time_limit, "MIN_SECONDS", time_limit.SECONDS)
        yield sound["fp16"]

    every_check = Selftest.checks
    monkeypatch.setattr(Selftest, "checks", chosen)
    monkeypatch.setattr(Pool, "_shared", weakref.WeakValueDictionary())  # The other tests keep their workers.
    assert main(["selftest", "--devices", "cpu", "--sp-degree", "2"]) == 1
    assert dict(ROWS.findall(capsys.readouterr().out)) == {
        "wrong": "FAIL: not stock's result",
        "raises": "FAIL: ZeroDivisionError: division by zero",
        "hangs": "FAIL: it was stopped after 10 s",
        "bf16": "ok",
        "fp16": "not run: the time was up",
    }


def test_under_delays_a_buffer_that_is_read_too_early_holds_nan(monkeypatch):
    slept = []
    monkeypatch.setattr(time, "sleep", slept.append)
    with delays.Delays(torch.device("cpu"), seed=0):
        assert all(torch.ones(3, dtype=torch.bfloat16).new_empty(5).isnan().all() for _ in range(20))
    assert slept


def test_one_rank_is_refused(capsys):
    assert main(["selftest", "--sp-degree", "1"]) == 2
    assert "needs two ranks or more" in capsys.readouterr().err


def test_a_folder_that_is_not_comfyuis_is_refused(tmp_path, capsys):
    assert main(["selftest", "--devices", "cpu", "--comfyui", str(tmp_path)]) == 2
    assert "is not ComfyUI's folder" in capsys.readouterr().err
