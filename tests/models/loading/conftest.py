import functools

import pytest
import torch

from support import models
from testbed import files


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def single_file(tmp_path_factory):
    """`single_file(form)`: a transformer's file, and the stock model with the same weights, dequantized."""

    @functools.cache
    def write(form):
        model = models.transformer(**files.REAL_HEADS)
        path = tmp_path_factory.mktemp("files") / ("wan.gguf" if form == "gguf" else "wan.safetensors")
        return files.write_transformer(path, model, form), model

    return write


@pytest.fixture
def load_only(load):
    """`load_only(transformer, degree)`: a pipeline of nothing else, which is quick to load."""
    absent = dict.fromkeys(("vae", "text_encoder", "tokenizer"))
    return lambda transformer, degree=2, **options: load(
        "t2v", degree, transformer=transformer, **absent, **options
    )


@pytest.fixture
def forward():
    inputs = models.transformer_inputs("t2v", 1, 3, 6, 10)
    return lambda model, **more: model(**inputs, **more).sample + 0
