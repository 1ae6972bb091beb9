"""Describe the public interface of the `wan_sp` that is imported, as JSON values.

It runs on every release, so it imports only the root package and the command's entry point.
"""

import argparse
import dataclasses
import inspect
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

from torch.distributed import run as torchrun

import wan_sp
from wan_sp.cli.main import main

PACKAGE = Path(wan_sp.__file__).parent
TOY = PACKAGE / "pipelines" / "toy"

# What the docs name.
PIPELINE_METHODS = (
    "from_pretrained from_pipe save_pretrained close to __call__ __enter__ __exit__ load_lora_weights "
    "set_adapters unload_lora_weights enable_model_cpu_offload enable_sequential_cpu_offload stream"
)
MEMBERS = {
    "Mesh": "sp dp device close __enter__ __exit__",
    "Group": "rank size",
    "Profile": "read reset stop span write_trace __enter__ __exit__",
    "Report": "ranks write_trace",
    "a rank of a Report": "work collectives",
    "a figure of a Report": "count bytes seconds waiting",
}
OPTION_VALUES = {
    "cfg_parallel": ["auto", False],  # True needs two ranks.
    "device_speeds": ["auto", "measure", "1"],
    "vae_split": ["auto", "rows", "cache", "halo", "off"],
    "weight_placement": ["auto", "replicate", "shard", "offload"],
}
TASKS = ("t2v", "i2v", "v2v", "vace", "animate")


def describe(with_stock_signatures):
    """Describe it all. A recording leaves out the signatures that diffusers owns, and may change."""
    return {
        "names": {name: _root_name(getattr(wan_sp, name), with_stock_signatures) for name in wan_sp.__all__},
        **_live_objects(),
        "commands": _commands(),
        "training keys": _training_keys(),
        "environment variables": _environment_variables(),
        "toy": sorted(file.relative_to(TOY).as_posix() for file in TOY.rglob("*") if file.is_file()),
        "custom_pipeline": {task: _custom_pipeline(task) for task in TASKS},
    }


def _signature(function):
    parameters = [x for x in inspect.signature(function).parameters.values() if x.name != "self"]
    named = [x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    return {
        "order": [x.name for x in named if x.kind != x.KEYWORD_ONLY],
        "keywords": [x.name for x in named if x.kind != x.POSITIONAL_ONLY],
        "required": [x.name for x in named if x.default is x.empty],
        "defaults": {x.name: repr(x.default) for x in named if x.default is not x.empty},
        "variadic": [x.kind.name for x in parameters if x not in named],
    }


def _is_ours(thing):
    return inspect.unwrap(thing).__module__.startswith("wan_sp")


def _members(owner, names, with_stock_signatures=False):
    members = {}
    for name in (name for name in names.split() if hasattr(owner, name)):
        member = getattr(owner, name)
        is_called_by_users = inspect.isroutine(member) and name not in ("__enter__", "__exit__")
        has_signature = is_called_by_users and (with_stock_signatures or _is_ours(member))
        members[name] = _signature(member) if has_signature else {}
    return members


def _root_name(thing, with_stock_signatures):
    if not inspect.isclass(thing):
        return _signature(thing)
    bases = [base.__name__ for base in thing.__mro__ if not _is_ours(base)]
    if issubclass(thing, Exception):
        return {"bases": bases}
    parameters = inspect.signature(thing.__init__).parameters.values()
    return {
        "bases": bases if with_stock_signatures else [x for x in bases if x.endswith("Pipeline")],
        "options": {x.name: repr(x.default) for x in parameters if x.kind == x.KEYWORD_ONLY},
        "methods": _members(thing, PIPELINE_METHODS, with_stock_signatures),
    }


def _live_objects():
    """Describe the classes that are only ever returned, and check the options' values on a pipeline."""
    one_rank = {"sp_degree": 1, "devices": "cpu"}
    with wan_sp.WanSPPipeline.from_pretrained(TOY, **one_rank) as pipe, wan_sp.init_mesh(**one_rank) as mesh:
        with wan_sp.profile(pipe) as profile:
            pipe("a ball", height=32, width=32, num_frames=1, num_inference_steps=1, max_sequence_length=8)
        for name, values in OPTION_VALUES.items():
            for value in values:
                wan_sp.WanSPPipeline.from_pipe(pipe, **one_rank, **{name: value}).close()
        report = profile.read()
        rank = report.ranks[0]
        owners = (mesh, mesh.sp, profile, report, rank, rank.work["transformer forward"])
        members = {kind: _members(x, MEMBERS[kind]) for kind, x in zip(MEMBERS, owners, strict=True)}
    return {
        "members": members,
        "option values": OPTION_VALUES,
        "profile keys": {"work": sorted(rank.work), "collectives": sorted(rank.collectives)},
    }


def _parser_for(*words):
    """Return the parser that the command would give these words to."""
    stop = mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=StopIteration)
    with stop as parse_args:
        try:
            main(words)
        except StopIteration:
            return parse_args.call_args.args[0]
    raise AssertionError("The command parsed no arguments.")


def _flags(parser, foreign=()):
    flags, required = {}, []
    for action in parser._actions:
        for name in action.option_strings or [action.metavar or action.dest]:
            if name in foreign or action.help == argparse.SUPPRESS:
                continue
            default = action.default.as_posix() if isinstance(action.default, Path) else action.default
            flags[name] = {"action": type(action).__name__, "nargs": action.nargs, "default": repr(default)}
            if action.choices:
                flags[name]["choices"] = list(action.choices)
            required += [name] * action.required
    return {"flags": flags, "required": required}


def _commands():
    top = _parser_for("--help")
    (commands,) = (x.choices for x in top._actions if isinstance(x, argparse._SubParsersAction))
    torchruns = {name for x in torchrun.get_args_parser()._actions for name in x.option_strings or [x.dest]}
    described = {name: _flags(parser) for name, parser in {"wan-sp": top, **commands}.items()}
    return described | {"run": _flags(_parser_for("run", "--help"), torchruns)}


def _training_keys():
    """Read the dataclass behind the TOML file. It is found by its fields, as its module is not public."""
    assert main(["train", "no such file.toml", "--devices", "cpu"]) == 2  # This imports the trainer.
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("wan_sp.")]
    (config,) = {
        x
        for module in modules
        for x in vars(module).values()
        if inspect.isclass(x) and {"data", "lora_rank"} <= getattr(x, "__dataclass_fields__", {}).keys()
    }
    keys, required = {}, []
    for field in dataclasses.fields(config):
        key = keys[field.name] = {}
        if field.default is dataclasses.MISSING:
            required.append(field.name)
        else:
            key["default"] = repr(field.default)
        if "choices" in field.metadata:
            key["choices"] = list(field.metadata["choices"])
        if "range" in field.metadata:
            key["min"], key["max"] = field.metadata["range"]
    return {"keys": keys, "required": required}


def _environment_variables():
    """List the `WAN_SP_*` strings in the source. Those in `nodes` are types of sockets."""
    packages = [x.parent for x in PACKAGE.glob("*/__init__.py") if x.parent.name != "nodes"]
    source = "".join(file.read_text("utf-8") for package in packages for file in package.rglob("*.py"))
    return sorted(set(re.findall(r'"(WAN_SP_[A-Z_]+)"', source)))


def _custom_pipeline(task):
    file = Path(wan_sp.custom_pipeline(task))
    classes = [name for name, x in runpy.run_path(str(file)).items() if inspect.isclass(x)]
    return {"file": file.relative_to(PACKAGE).as_posix(), "classes": classes}
