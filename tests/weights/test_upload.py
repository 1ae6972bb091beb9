"""The pinned ring, and reading files ahead."""

import gc
import weakref

import psutil
import pytest
import torch

from support import uploads
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.torch_internals import FakeTensorMode
from wan_sp.weights import read_ahead, upload
from wan_sp.weights.upload import Uploader


def sources():
    x = torch.randn(37, 129, generator=torch.Generator().manual_seed(0))
    unaligned = torch.frombuffer(bytearray(b" " + x.numpy().tobytes()), dtype=x.dtype, offset=1)
    fp8 = x.to(torch.float8_e4m3fn)
    return [x, x.T, x[0, 0], x[:1, 3], x[:0], x[:, 0], unaligned, fp8, torch.nn.Parameter(x)]


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad])
def test_any_tensor_arrives_whole_through_a_ring_that_does_not_grow(monkeypatch, dtype, mode):
    uploads.delay(monkeypatch, seed=0)
    empty, pieces, uploader = torch.empty, [], Uploader(CPU)

    def noted(*args, **kwargs):
        pieces.append((weakref.ref(x := empty(*args, **kwargs)), x.nbytes))
        return x

    with mode():
        copies = [(torch.zeros(x.shape, dtype=dtype or x.dtype), x) for x in sources()]
        monkeypatch.setattr(torch, "empty", noted)
        for each in [uploader.start(copies[:4]), uploader.start(copies[4:])]:
            uploader.wait(each)
    uploader.close()
    assert all(torch.equal(x.float(), source.to(x.dtype).float()) for x, source in copies)
    assert [(piece(), size) for piece, size in pieces] == [(None, upload.PIECE_BYTES)] * upload.PIECES
    assert uploads.threads() == []


def test_tensors_go_back_to_host_memory_through_the_same_ring(monkeypatch):
    monkeypatch.setattr(upload, "PIECE_BYTES", 2**10)
    copies, uploader = (
        [(x.detach().contiguous(), torch.zeros(x.shape, dtype=x.dtype)) for x in sources()],
        Uploader(CPU),
    )
    uploader.start(copies, to_host=True).result()
    uploader.close()
    assert all(
        torch.equal(copy.float(), x.float())
        for copy, x in zip((x for _, x in copies), sources(), strict=True)
    )


def test_dropping_an_uploader_cancels_what_has_not_begun(monkeypatch):
    gate, uploader = uploads.Gate(monkeypatch, after=0), Uploader(CPU)
    *_, last = (uploader.start([(torch.zeros(1), torch.ones(1))]) for _ in range(2))
    uploader = None
    gc.collect()
    gate.open()
    uploads.join()
    assert last.cancelled()


def test_traced_tensors_are_not_copied(monkeypatch):
    monkeypatch.setattr(upload._Ring, "_copy", None)
    uploader, source = Uploader(CPU), torch.ones(3)
    with FakeTensorMode():
        uploader.wait(uploader.start([(torch.empty(3), source)]))
    uploader.wait(uploader.start([(torch.empty(3, device="meta"), source)]))
    uploader.close()


@pytest.mark.skipif(not psutil.LINUX, reason="counts the bytes that the process has read")
@pytest.mark.parametrize("fits", [True, False])
def test_a_file_is_read_ahead_only_if_the_cache_can_keep_it(tmp_path, fits):
    (file := tmp_path / "model").write_bytes(bytes(size := 5 * 2**20))
    before = psutil.Process().io_counters().read_chars
    reader = read_ahead.ReadAhead([file], cached_bytes=0 if fits else psutil.virtual_memory().total)
    uploads.join()
    reader.stop()
    assert (psutil.Process().io_counters().read_chars - before >= size) == fits
