"""Files for `DiffusionPipeline.from_pretrained(custom_pipeline=...)`, which wants one class in each."""

from pathlib import Path

from wan_sp.sp_backend.errors import check_choice


def custom_pipeline(task: str) -> str:
    """The `custom_pipeline` argument for "t2v", "i2v", "v2v", "vace" or "animate".

    diffusers also needs `trust_remote_code=True`.
    """
    check_choice("task", task, ("t2v", "i2v", "v2v", "vace", "animate"))
    return str(Path(__file__).with_name(f"wan_sp_{task}.py"))
