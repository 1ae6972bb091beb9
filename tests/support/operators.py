"""Operators to try on sharded tensors."""

import torch
import torch.nn.functional as F

STEPS = {}
"""Each takes a `random.Random` and two plain tensors. It returns a function of two such, or None."""

_MAX_VALUES = 2000


def random_like(shape, chance):
    generator = torch.Generator().manual_seed(chance.getrandbits(32))
    return torch.randn(tuple(shape), generator=generator, dtype=torch.float64)


def step(make):
    def fitting(chance, x, y):
        is_fit = x.ndim and 0 < x.numel() < _MAX_VALUES and x.dtype == y.dtype == torch.float64
        return make(chance, x, y) if is_fit else None

    STEPS[make.__name__] = fitting
    return make


def _broadcast(*shapes):
    try:
        return torch.broadcast_shapes(*shapes)
    except RuntimeError:
        return None


def _operand(chance, x, y):
    """A function that gives `y` if it broadcasts to the shape of `x`, or else a tensor that does."""
    if _broadcast(x.shape, y.shape) == x.shape and chance.random() < 0.8:
        return lambda y: y
    other = random_like([chance.choice([1, n]) for n in x.shape[chance.randrange(x.ndim) :]], chance)
    return lambda _: other


def _slice(chance, x):
    dim = chance.randrange(x.ndim)
    size = x.shape[dim]
    start = chance.choice([0, size // 3, chance.randrange(size)])
    stop = chance.choice([size, 2 * size // 3 + 1, chance.randint(start + 1, size)])
    return (*[slice(None)] * dim, slice(start, max(stop, start + 1), chance.choice([1, 1, 1, 2, 3])))


def _is_writable(x):
    """Whether no two of its elements share memory."""
    addresses = torch.arange(x.untyped_storage().size()).as_strided(x.shape, x.stride())
    return addresses.unique().numel() == x.numel()


# Views.


@step
def sliced(chance, x, y):
    index = _slice(chance, x)
    return lambda x, y: x[index]


@step
def selected(chance, x, y):
    dim = chance.randrange(x.ndim)
    index = chance.randrange(x.shape[dim])
    return lambda x, y: x.select(dim, index)


@step
def permuted(chance, x, y):
    order = chance.sample(range(x.ndim), x.ndim)
    return lambda x, y: x.permute(order)


@step
def unflattened(chance, x, y):
    dim = chance.randrange(x.ndim)
    factor = chance.choice([n for n in range(1, x.shape[dim] + 1) if x.shape[dim] % n == 0])
    return (lambda x, y: x.unflatten(dim, (factor, -1))) if x.ndim < 6 else None


@step
def flattened(chance, x, y):
    """Strides may differ from a plain tensor's, so whether `flatten` copies is settled first."""
    first = chance.randrange(x.ndim)
    last = chance.randrange(first, x.ndim)
    return lambda x, y: x.clone(memory_format=torch.contiguous_format).flatten(first, last)


@step
def chunked(chance, x, y):
    dim, count, which = chance.randrange(x.ndim), chance.randint(1, 4), chance.choice([0, -1])
    return lambda x, y: x.chunk(count, dim)[which]


@step
def expanded(chance, x, y):
    dim = chance.randint(0, x.ndim)
    size = [*x.shape[:dim], 2, *x.shape[dim:]]
    return (lambda x, y: x.unsqueeze(dim).expand(size)) if x.ndim < 6 else None


@step
def windows(chance, x, y):
    dim = chance.randrange(x.ndim)
    size, stride = chance.randint(1, min(3, x.shape[dim])), chance.randint(1, 3)
    return lambda x, y: x.unfold(dim, size, stride) if x.ndim < 6 else x.diagonal()


@step
def reshaped_in_place(chance, x, y):
    dim = chance.randrange(x.ndim)
    return chance.choice([lambda x, y: x.unsqueeze_(dim).squeeze_(0), lambda x, y: x.transpose_(0, dim)])


# Operators.


@step
def unary(chance, x, y):
    function = chance.choice([torch.sin, F.gelu, F.silu, torch.zeros_like, torch.randn_like, torch.clone])
    if function is torch.randn_like:  # Its values depend on the strides.
        return lambda x, y: function(x.contiguous())
    return lambda x, y: function(x)


@step
def binary(chance, x, y):
    other = _operand(chance, x, y)
    return chance.choice(
        [
            lambda x, y: other(y) - x,
            lambda x, y: torch.addcmul(other(y), x, x.cos()),
            lambda x, y: torch.where(x > 0.01, x, other(y)),
            lambda x, y: torch.maximum(x, other(y)),
        ]
    )


@step
def outer(chance, x, y):
    return (lambda x, y: x + y) if (shape := _broadcast(x.shape, y.shape)) and shape.numel() < 9999 else None


@step
def reduced(chance, x, y):
    dim, keepdim = chance.randrange(-x.ndim, x.ndim), chance.random() < 0.5
    return chance.choice(
        [
            lambda x, y: x.sum(dim, keepdim),
            lambda x, y: x.max(dim, keepdim).values,
            lambda x, y: x.norm(2, dim, keepdim),
            lambda x, y: x.softmax(dim),
            lambda x, y: x.cumsum(dim),
            lambda x, y: x - x.mean(),
        ]
    )


@step
def layer(chance, x, y):
    weight = random_like((3, x.shape[-1]), chance)
    return chance.choice(
        [
            lambda x, y: F.linear(x, weight, weight[:, 0]),
            lambda x, y: F.layer_norm(x, x.shape[-1:], weight[0], weight[1]),
            lambda x, y: F.layer_norm(x, x.shape[-2:]),
            lambda x, y: F.rms_norm(x, x.shape[-1:], weight[0], 1e-6),
        ]
    )


@step
def multiplied(chance, x, y):
    if x.ndim < 2:
        return None
    left, right = random_like((2, x.shape[-2]), chance), random_like((*x.shape[:-2], x.shape[-1], 2), chance)
    return chance.choice([lambda x, y: left @ x, lambda x, y: x @ right, lambda x, y: x.sin() @ x.cos().mT])


@step
def joined(chance, x, y):
    dim = chance.randrange(x.ndim)
    fits = x.ndim == y.ndim and all(x.shape[d] == y.shape[d] for d in range(x.ndim) if d != dim)
    if fits:
        return lambda x, y: torch.cat([y, x], dim)
    times = [chance.choice([1, 1, 2]) for _ in range(x.ndim + chance.randint(0, 1))]
    return chance.choice([lambda x, y: torch.stack([x, -x], dim), lambda x, y: x.repeat(times)])


@step
def moved(chance, x, y):
    dim = chance.randrange(x.ndim)
    index = torch.tensor([chance.randrange(x.shape[dim]) for _ in range(3)])
    return chance.choice(
        [lambda x, y: x.roll(1, dim), lambda x, y: x.flip(dim), lambda x, y: x.index_select(dim, index)]
    )


# Writes.


@step
def written(chance, x, y):
    other, dim = _operand(chance, x, y), chance.randrange(x.ndim)
    writes = [
        lambda x, y: x.mul_(other(y).cos()),
        lambda x, y: x.copy_(other(y) + 1),
        lambda x, y: x.masked_fill_(other(y) > 0.01, 2),
        lambda x, y: torch.add(x.sin(), other(y).clone(), out=x),
        lambda x, y: x.index_fill_(dim, torch.tensor([0]), 3),
        lambda x, y: x.cumsum_(dim),
    ]
    return chance.choice(writes) if _is_writable(x) else None


@step
def written_in_part(chance, x, y):
    index = _slice(chance, x)
    is_from_y = x.shape == y.shape

    def write(x, y):
        x[index] += (y if is_from_y else x)[index].sin()
        return x

    return write if _is_writable(x) else None


def _add_to_first_frame(x):
    x[:, : x.shape[1] // 3] += 1
    return x


def _by_frame(x):
    frames = x.reshape(len(x) * 3, -1, x.shape[2])
    return (frames * torch.arange(len(frames))[:, None, None]).reshape(x.shape)


LOCAL = {
    "modulation": lambda x: torch.addcmul(x.new_ones(2, 1, 4), F.layer_norm(x, [4]), x.new_full([4], 3)),
    "a table for each token": lambda x: x * torch.arange(x.shape[1])[:, None],
    "a feed-forward": lambda x: F.gelu(F.linear(x, x.new_ones(6, 4)), approximate="tanh"),
    "a cast": lambda x: x.float().to(x),
    "heads": lambda x: F.rms_norm(x.unflatten(2, (2, 2)), [2]).transpose(1, 2).contiguous(),
    "a view after arithmetic on a transpose": lambda x: (x.transpose(1, 2) * 2).transpose(1, 2).view(-1, 4),
    "frames as a batch": _by_frame,
    "a write to some frames": _add_to_first_frame,
    "a write by out": lambda x: torch.mul(x, 2, out=x),
    "more tokens": lambda x: torch.cat([x.new_ones(2, 5, 4), x, x[:, 1:]], 1),
    "chunks of tokens": lambda x: torch.cat([each * i for i, each in enumerate(x.chunk(3, 1))], 1),
    "a norm for each token": lambda x: x / x.norm(1, -1, keepdim=True).clamp(min=1),
    "a low-rank product": lambda x: x @ x.new_ones(4, 2) @ x.new_ones(2, 4),
    "pairs": lambda x: torch.stack(x.unflatten(2, (2, 2)).unbind(3)[::-1], -1).flatten(2),
}
"""Functions of (2, tokens of 3 frames, 4) that need no gather."""
