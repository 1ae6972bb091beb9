"""A user's script that sets no seed. Each rank saves its random state, its video and its arguments."""

import os
import sys
from pathlib import Path

import torch
from diffusers import DiffusionPipeline

import wan_sp
from support.models import request

model, results, *words = sys.argv[1:]
rank = int(os.environ["RANK"])
torch.seed()
route = {"custom_pipeline": wan_sp.custom_pipeline("t2v"), "trust_remote_code": True}
pipe = DiffusionPipeline.from_pretrained(model, **route)
state = torch.get_rng_state()
frames = pipe(**request(generator=None)).frames
torch.save({"state": state, "frames": frames, "words": words}, Path(results, f"{rank}.pt"))
