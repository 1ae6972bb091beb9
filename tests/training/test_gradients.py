"""The loss and every gradient, against stock diffusers in one process."""

import warnings
from pathlib import Path

import pytest
import torch
from diffusers import WanTransformer3DModel
from peft import LoraConfig, inject_adapter_in_model

import wan_sp
from support import models
from support.matrix import exhaustive, matrix
from support.training import assert_same_gradients, example, reference_loss
from testbed import files
from wan_sp.models.loading.checkpoint import read_model
from wan_sp.sp_backend import gradients
from wan_sp.sp_backend.mesh import build_mesh
from wan_sp.tools.planner.counting import PeakMemory
from wan_sp.training.config import TrainingConfig
from wan_sp.training.loss import Objective
from wan_sp.training.trainer import Trainer, full_tensor

CPU = torch.device("cpu")


def by_hand(mesh, kind, size, checkpointing):
    model = models.transformer(kind)
    wan_sp.parallelize_transformer(model, mesh)
    if checkpointing:
        model.enable_gradient_checkpointing()
    loss = model(**models.transformer_inputs(kind, *size)).sample.sin().mean()
    loss.backward()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gradients, "_BUCKET", 5000)
        wan_sp.reduce_gradients(model, mesh)
    return loss.item(), {name: x.grad for name, x in model.named_parameters()}


@pytest.mark.parametrize(
    ("kind", "degree", "size", "checkpointing"),
    [
        ("t2v", 4, (1, 3, 6, 10), False),
        ("t2v", 2, (2, 3, 6, 10), True),
        ("i2v", 3, (1, 3, 6, 10), True),
        ("5b", 3, (2, 3, 6, 10), True),
        ("vace", 3, (1, 3, 6, 10), True),
        ("animate", 3, (1, 3, 6, 10), False),
        ("t2v", 4, (1, 3, 2, 4), True),
        ("t2v", 8, (1, 3, 6, 10), True),
    ],
    ids=str,
)
def test_a_script_of_ones_own_gets_the_one_process_gradients(ranks, kind, degree, size, checkpointing):
    stock = models.transformer(kind)
    loss = stock(**models.transformer_inputs(kind, *size)).sample.sin().mean()
    loss.backward()
    results = ranks(degree).run(by_hand, kind, size, checkpointing)
    for ours, found in results:
        assert ours == pytest.approx(loss.item(), rel=1e-4)
        assert_same_gradients(found, stock)
        assert all(torch.equal(x, results[0][1][name]) for name, x in found.items())


def with_parameters_that_some_ranks_leave_out(mesh):
    layers = torch.nn.ParameterList([torch.ones(3), torch.ones(2)])
    if mesh.sp.is_leader:
        (2 * layers[0]).sum().backward()
    wan_sp.reduce_gradients(layers, mesh)
    return layers[0].grad.tolist(), layers[1].grad


def test_a_gradient_that_a_rank_lacks_is_zero_and_one_that_all_lack_stays_none(ranks):
    assert ranks(2).run(with_parameters_that_some_ranks_leave_out) == [([2, 2, 2], None)] * 2


def trainer_of(mesh, folder, **settings):
    config = TrainingConfig("", Path(), Path(), **{"method": "full", "sharding": "none", **settings})
    hint = models.transformer().config  # A single file does not say how many heads it has.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCAL_WORLD_SIZE", "2")  # The ranks on each host, for hybrid sharding.
        return Trainer(read_model(WanTransformer3DModel, folder, hint), config, mesh)


def one_backward(mesh, folder, objective, by_replica, settings):
    """`by_replica[replica][turn]` is a batch."""
    size = mesh.sp.size // len(by_replica)
    layout = [range(first, first + size) for first in range(0, mesh.sp.size, size)]
    own = build_mesh(layout, CPU, is_supervised=True) if len(by_replica) > 1 else mesh
    trainer = trainer_of(own, folder, **settings)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "FSDP2-wrapped module")  # It says that gradients may be wrong.
        loss = trainer.backward(objective, by_replica[own.dp.rank])
    held = sum(getattr(x, "_local_tensor", x).numel() for x in trainer.trained.values())
    return loss, {name: full_tensor(x.grad) for name, x in trainer.trained.items()}, held


def check(ranks, tmp_path, objective, by_replica, stock=None, **settings):
    stock = stock or models.transformer()
    stock.save_pretrained(tmp_path)
    examples = [x for replica in by_replica for batch in replica for x in batch]
    loss = reference_loss(stock, examples, objective.gives_first, objective.block_frames)
    loss.backward()
    results = ranks.run(one_backward, tmp_path, objective, by_replica, settings)
    for ours, found, _ in results:
        assert ours == pytest.approx(loss.item(), rel=1e-4)
        assert_same_gradients(found, stock)
    return sum(held for *_, held in results) / stock.num_parameters()


@matrix(gives_first=[False, True], degree=[1, 2, 3, 4])
def test_clips_of_unequal_length_learn_as_each_would_alone(ranks, tmp_path, degree, gives_first):
    batches = [[example(3), example(2, 2)], [example(1, 4), example(4, 6)]]
    check(ranks(degree), tmp_path, Objective(gives_first=gives_first), [batches])


def test_a_condition_and_an_image_are_padded_with_their_clip(ranks, tmp_path):
    def with_picture(x):
        given = {"condition": models.randn(20, x.frames, 6, 10), "image": models.randn(5, models.IMAGE_WIDTH)}
        return x._replace(texts={0: models.randn(512, 32)}, **given)

    batch = [with_picture(example(2)), with_picture(example(3, 2))]
    check(ranks(3), tmp_path, Objective(), [[batch]], models.transformer("i2v"))


@pytest.mark.parametrize(
    ("sharding", "copies"), [("full", 1), exhaustive("hybrid", 2), exhaustive("none", 4)]
)
def test_two_replicas_of_two_ranks_average_over_all_their_tokens(ranks, tmp_path, sharding, copies):
    by_replica = [
        [[example(3), example(2, 2)], [example(4, 4), example(4, 6)]],
        [[example(1, 8), example(1, 10)], [example(2, 12), example(1, 14)]],
    ]
    assert check(ranks(4), tmp_path, Objective(gives_first=True), by_replica, sharding=sharding) == copies


@pytest.mark.parametrize("sharding", ["full", exhaustive("none")])
def test_replicas_may_have_clips_of_other_sizes_in_other_numbers_of_batches(ranks, tmp_path, sharding):
    portrait, landscape = [example(3, size=(10, 6))], [example(2, 2)]
    by_replica = [[portrait, landscape, [example(1, 4, (6, 6))]], [[example(3, 6), example(3, 8)]]]
    check(ranks(2), tmp_path, Objective(), by_replica, sharding=sharding)


def test_a_replica_with_no_valid_token_adds_zero(ranks, tmp_path):
    check(
        ranks(2), tmp_path, Objective(gives_first=True), [[[example(1)]], [[example(3, 2)]]], sharding="full"
    )


def test_a_step_with_no_valid_token_at_all_is_zero_too(ranks, folder):
    arguments = folder() / "transformer", Objective(gives_first=True), [[[example(1)]]], {}
    for loss, found, _ in ranks(2).run(one_backward, *arguments):
        assert loss == 0
        assert not any(x.any() for x in found.values())


@pytest.mark.parametrize(
    ("degree", "block", "gives_first", "sharding"),
    [
        exhaustive(1, 2, False, "none"),
        (2, 2, True, "full"),
        (3, 2, False, "none"),
        (4, 3, True, "none"),
        exhaustive(3, 1, True, "full"),
        exhaustive(2, 9, False, "none"),
    ],
)
def test_teacher_forcing_equals_a_dense_mask(ranks, tmp_path, degree, block, gives_first, sharding):
    def clip(frames, seed, change):
        blocks = -(-frames // block)
        return example(frames, seed, blocks=blocks, changes=[change] * (change < blocks))

    batches = [[clip(5, 0, 2), clip(4, 2, 1)], [clip(7, 4, 9)]]
    objective = Objective(gives_first=gives_first, block_frames=block)
    stock = models.transformer(num_attention_heads=5)
    check(ranks(degree), tmp_path, objective, [batches], stock, sharding=sharding)


def outputs_under_forcing(mesh, folder, examples):
    trainer, seen = trainer_of(mesh, folder), []
    trainer.model.register_forward_hook(lambda model, args, output: seen.append(output[0].detach()))
    for x in examples:
        Objective(block_frames=2).error(trainer.model, [x], CPU)
    return [output[0].unflatten(1, (2, -1)) for output in seen]


def test_a_later_block_or_its_prompt_leaves_earlier_outputs_unchanged(ranks, folder):
    x = example(5, blocks=3, changes=[2])
    later = torch.arange(5)[:, None, None] >= 4
    changed = [
        x._replace(latents=x.latents + later),
        x._replace(noise=x.noise + later),
        x._replace(levels=[*x.levels[:2], 0.123]),
        x._replace(texts={**x.texts, 2: -x.texts[2]}),
    ]
    first, *others = ranks(3).run(outputs_under_forcing, folder() / "transformer", [x, *changed])[0]
    for other in others:
        assert torch.equal(other[:, :, :4], first[:, :, :4])
        assert models.distance(other[:, 1, 4], first[:, 1, 4]) > 1e-3


def twenty_steps(mesh, folder, steps, settings):
    trainer = trainer_of(mesh, folder, **settings)
    start, losses = {name: full_tensor(x).detach().clone() for name, x in trainer.trained.items()}, []
    for batch in steps:
        losses.append(trainer.backward(Objective(), [batch]))
        trainer.update(3e-3)
    return start, losses


@pytest.mark.exhaustive
@pytest.mark.parametrize(("method", "sharding"), [("full", "full"), ("lora", "none"), ("lora", "full")])
def test_twenty_steps_follow_one_process(ranks, folder, method, sharding):
    steps = [[example(3, step % 3), example(2, 5)] for step in range(20)]
    settings = {
        "method": method,
        "sharding": sharding,
        "max_grad_norm": 0.05,
        "lora_rank": 4,
        "lora_alpha": 8,
    }
    start, ours = ranks(3).run(twenty_steps, folder() / "transformer", steps, settings)[0]

    stock, losses = models.transformer(), []
    if method == "lora":
        layers = [n for n, x in stock.blocks.named_modules(prefix="blocks") if isinstance(x, torch.nn.Linear)]
        inject_adapter_in_model(LoraConfig(r=4, lora_alpha=8, target_modules=layers), stock)
        assert not stock.load_state_dict(start, strict=False).unexpected_keys
    trained = [x for x in stock.parameters() if x.requires_grad]
    assert len(trained) == len(start)
    optimizer = torch.optim.AdamW(trained, 3e-3, weight_decay=0.01)
    for batch in steps:
        optimizer.zero_grad()
        losses.append(reference_loss(stock, batch))
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(trained, 0.05)
        optimizer.step()
    assert losses[-1] < 0.97 * losses[1]
    assert ours == pytest.approx([loss.item() for loss in losses], rel=1e-4)


def over_a_frozen_base(mesh, file, settings):
    """Also the bytes of the blocks' frozen matrices, and those that a forward leaves for the backward."""
    trainer = trainer_of(mesh, file, method="lora", lora_rank=4, **settings)
    for seed, parameter in enumerate(trainer.trained.values()):  # Or half of the gradients would be zero.
        own = getattr(parameter, "_local_tensor", parameter).detach()
        own += models.randn(*own.shape, seed=seed) / 20
    start = {name: full_tensor(x).detach().clone() for name, x in trainer.trained.items()}
    loss = trainer.backward(Objective(), [[example(3), example(2, 2)]])
    found = {name: full_tensor(x.grad).clone() for name, x in trainer.trained.items()}
    frozen = [x for name, x in trainer.model.named_parameters() if name.endswith("base_layer.weight")]
    stored = sum(getattr(x, "_local_tensor", x).nbytes for x in frozen)
    with PeakMemory() as memory, trainer.autocast():
        error = Objective().error(trainer.model, [example(1, size=(4, 4))], CPU)
        kept = memory.alive
    error.backward()
    return start, loss, found, stored, kept


@pytest.mark.parametrize(
    ("form", "degree", "sharding", "checkpointing"),
    [
        ("fp8", 1, "none", False),
        ("scaled fp8", 2, "full", False),
        exhaustive("comfy fp8", 3, "full", True),
        exhaustive("scaled fp8", 2, "none", True),
        exhaustive("fp8", 4, "hybrid", True),
    ],
)
def test_an_fp8_base_stays_in_fp8_and_gives_the_gradients_of_its_values(
    ranks, tmp_path, form, degree, sharding, checkpointing
):
    stock, settings = models.transformer(), {"sharding": sharding, "gradient_checkpointing": checkpointing}
    file = files.write_transformer(tmp_path / "wan.safetensors", stock, form)
    stock.save_pretrained(tmp_path / "dense")
    layers = {n: x for n, x in stock.blocks.named_modules(prefix="blocks") if isinstance(x, torch.nn.Linear)}
    results, dense = (ranks(degree).run(over_a_frozen_base, x, settings) for x in (file, tmp_path / "dense"))

    inject_adapter_in_model(LoraConfig(r=4, lora_alpha=4, target_modules=list(layers)), stock)
    stock.load_state_dict(results[0][0], strict=False)
    loss = reference_loss(stock, [example(3), example(2, 2)])
    loss.backward()
    for (_, ours, found, stored, kept), (*_, dense_stored, dense_kept) in zip(results, dense, strict=True):
        assert ours == pytest.approx(loss.item(), rel=1e-4)
        assert_same_gradients(found, stock)
        assert 4 * stored == dense_stored
        assert kept < dense_kept + min(x.weight.nbytes for x in layers.values())


def test_in_bf16_an_fp8_base_gives_the_bits_of_its_unpacked_copy(ranks, tmp_path):
    stock, settings = models.transformer(), {"sharding": "full", "precision": "bf16"}
    file = files.write_transformer(tmp_path / "wan.safetensors", stock, "scaled fp8")
    stock.save_pretrained(tmp_path / "dense")
    ours, dense = (ranks(2).run(over_a_frozen_base, x, settings)[0] for x in (file, tmp_path / "dense"))
    torch.testing.assert_close(ours[1:3], dense[1:3], rtol=0, atol=0)
    assert 2 * ours[3] == dense[3]


def in_mixed_precision(mesh, folder, settings):
    trainer, seen = trainer_of(mesh, folder, precision="bf16", **settings), []
    trainer.model.blocks[1].ffn.register_forward_hook(lambda layer, args, output: seen.append(output.dtype))
    loss = trainer.backward(Objective(), [[example(3), example(2, 2)]])
    kinds = {(x.dtype, x.grad.dtype) for x in trainer.trained.values()}
    frozen = trainer.model.blocks[1].ffn.net[2].weight.dtype
    return loss, trainer.update(1e-3), set(seen), kinds, frozen


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("sharding", ["none", "full"])
def test_bf16_computes_narrow_and_keeps_what_it_trains_in_fp32(ranks, folder, method, sharding):
    settings = {"method": method, "sharding": sharding}
    loss, norm, computed, kinds, kept = ranks(2).run(in_mixed_precision, folder() / "transformer", settings)[
        0
    ]
    assert loss == pytest.approx(
        reference_loss(models.transformer(), [example(3), example(2, 2)]).item(), rel=2e-2
    )
    assert norm > 0
    assert (computed, kinds) == ({torch.bfloat16}, {(torch.float32, torch.float32)})
    assert kept == (torch.bfloat16 if method == "lora" else torch.float32)
