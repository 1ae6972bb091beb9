import pytest

from support import models
from support.models import request
from testbed import faults, files


@pytest.fixture(autouse=True)
def _nccl_rules_hold(referee):
    """Faults break them on purpose."""
    yield
    referee.forgive()


@pytest.fixture(scope="session")
def lora():
    return files.distillation_lora(models.transformer())


@pytest.fixture(scope="session")
def right_video(stock, lora):
    pipe = stock()
    pipe.transformer = files.changed(pipe.transformer, (0.5, lora[1]))
    return pipe(**request()).frames


@pytest.fixture
def pipe(load, lora):
    """On two workers that share each forward, with a LoRA that their successors must get too."""
    pipe = load(cfg_parallel=False)
    pipe.load_lora_weights(lora[0], "fast")
    pipe.set_adapters("fast", 0.5)
    return pipe


@pytest.fixture
def pool(ranks):
    return ranks(2).pool


@pytest.fixture
def plant(pool, tmp_path):
    """`plant(fault, rank, place)` gives the file that is made when it strikes."""

    def plant(fault, rank=1, place="attention"):
        pool.submit(faults.plant, (fault, rank, place, tmp_path / "mark"), local=True).result()
        return tmp_path / "mark"

    return plant
