"""A compiled function gives torch's numbers, and its library is kept where only its user can write."""

import errno
import os
from pathlib import Path

import pytest
import torch
from needs import need_program
from torch.nn import functional

from corral import fused
from corral.policy.torch.compiling.inspection import Unrepeatable
from corral.policy.torch.compiling.program import Compiled

ODD_VALUES = [0.0, -0.0, 1.0, -1.0, 1e-6, 0.3, -20.0, 88.0, 100.0, -110.0, torch.inf, -torch.inf, torch.nan]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    need_program("c++")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "corral/programs"


def drawn(seed, *shapes):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def with_gradients(function):
    def run(*inputs):
        leaves = [one.detach().requires_grad_() for one in inputs]
        results = function(*leaves)
        total = sum(one.sin().sum() for one in results if one.requires_grad)
        return (*(one.detach() for one in results), *torch.autograd.grad(total, leaves))

    return run


def assert_as_torch(function, *calls, atol):
    """The first call is recorded, and the later ones have other values."""
    compiled = Compiled(function, [])
    for inputs in calls:
        torch.testing.assert_close(compiled(*inputs), function(*inputs), atol=atol, rtol=1e-5, equal_nan=True)
    assert len(compiled.programs) == 1
    return compiled


def test_functions_of_values_agree_also_on_infinities_and_nans():
    def many(x, y):
        whole = x.nan_to_num(0, 0, 0).long()
        return (
            *(
                x.exp(),
                x.tanh(),
                x.sigmoid(),
                x.relu(),
                x.abs().log1p(),
                x.sqrt(),
                x.sign(),
                x**2,
                x**-1,
                2**y,
            ),
            *(
                functional.silu(x),
                functional.leaky_relu(x, 0.1),
                1 - x,
                x / y,
                x.sub(y, alpha=2),
                x * y - x * y,
            ),
            *(x.maximum(y), x.minimum(y), x.clamp(-y, y), x.clamp(max=0.5), (x + y).amax(0), (x * y).amin(1)),
            *(
                x.where(x > y, 3),
                x.masked_fill(~(x <= 0) & (y != 1), -torch.inf),
                x.logical_or(y),
                x.double() + y,
            ),
            *(
                whole < 0.5,
                whole / 2,
                whole // 3,
                whole.clamp(min=0.5),
                whole * 2**40,
                (x > 0) + (y > 0),
                x.bool(),
            ),
        )

    odd = torch.tensor(ODD_VALUES)
    assert_as_torch(many, drawn(0, (13, 1), (13,)), (odd[:, None], odd), atol=0)


def test_views_and_changes_in_place_keep_their_order():
    def tangled(x, y):
        total = torch.tensor(1.0)
        total += x.mean()
        square = x * y
        square += square.T.clone()
        before = square[1:, ::2] * 2
        square[:, 0] = y
        square.T.mul_(y).unsqueeze_(0)
        choices = (x > 0).sum(dim=1) % 9
        looked_up = (x[choices - 4], x[choices[:, None], choices], x.gather(1, choices[:4, None]))
        joined = torch.cat([before.T, x[:5, :0], torch.stack([y[:5], total.expand(5)], dim=1)], dim=1)
        activated = functional.elu(x) + functional.silu(x) + x.sigmoid() + functional.layer_norm(x, (9,))
        sums = (square.sum(0), x.norm(dim=1), x.mean((0, 1), keepdim=True))
        ramps = (y * torch.linspace(0, 1, 9), y * torch.linspace(x.detach().min(), 1, 9))
        return (joined, activated, functional.one_hot(choices, 9) * y, *looked_up, *sums, *ramps)

    assert_as_torch(with_gradients(tangled), *(drawn(seed, (9, 9), (9,)) for seed in range(3)), atol=1e-5)


@pytest.mark.parametrize(
    "instructions",
    [pytest.param(one, marks=[pytest.mark.heavy] * (one == "baseline")) for one in fused.supported()],
)
def test_products_and_convolutions_agree_on_any_number_of_threads(instructions, monkeypatch):
    monkeypatch.setenv("CORRAL_INSTRUCTION_SET", instructions)

    def network(grids, first, bias, second, wide, narrow, stacked):
        maps = functional.conv2d(grids.movedim(-1, 1), first / 8, bias, padding=1).relu()
        maps = functional.conv2d(maps, second / 16, padding=(1, 0))
        flat = maps.movedim(1, -1).flatten(1)
        hidden = functional.linear(flat, wide / 64, wide[:, 0])
        few_rows = functional.linear(flat[:3, 5:], wide[:, 5:] / 64)
        return hidden @ narrow / 8, few_rows, hidden[:, :34].view(-1, 2, 17).transpose(0, 1) @ stacked / 4

    shapes = ((43, 4, 14, 7), (16, 7, 3, 3), (16,), (32, 16, 2, 3), (83, 1920), (83, 3), (2, 17, 70))
    compiled = assert_as_torch(with_gradients(network), drawn(0, *shapes), drawn(1, *shapes), atol=2e-4)
    threads, results = torch.get_num_threads(), []
    for count in (1, 3):
        torch.set_num_threads(count)
        results.append(compiled(*drawn(2, *shapes))[0].clone())
    torch.set_num_threads(threads)
    assert torch.equal(*results)


def test_an_index_that_is_out_of_range_raises():
    compiled = Compiled(lambda table, rows: table[rows], [])
    assert compiled(torch.arange(3.0), torch.tensor([2, -3])).tolist() == [2, 0]
    with pytest.raises(IndexError, match="out of range"):
        compiled(torch.arange(3.0), torch.tensor([2, 3]))


@pytest.mark.parametrize("read", [lambda one: one.tolist()[0], lambda one: float(one.numpy()[0])])
def test_a_backward_pass_that_reads_values_is_not_recorded(read):
    def with_hook(x):
        doubled = 2 * x
        doubled.register_hook(lambda gradient: gradient / read(gradient))
        return (doubled,)

    with pytest.raises(Unrepeatable, match=r"test_compiled_programs.py:\d+ reads a tensor's value"):
        Compiled(with_gradients(with_hook), [])(torch.ones(2))


def times(factor):
    return Compiled(lambda x: x * factor, [])(torch.ones(1)).item()


def test_the_cache_serves_an_equal_function_and_no_other(cache, monkeypatch):
    assert times(2) == 2
    (library,) = cache.iterdir()
    assert cache.stat().st_mode & 0o077 == 0
    with monkeypatch.context() as without_compiler:
        without_compiler.setenv("PATH", "")
        assert times(2) == 2
        with pytest.raises(Unrepeatable, match="needs a C\\+\\+ compiler"):
            times(2.000001)

        cache.chmod(0o777)
        with pytest.raises(Unrepeatable):
            times(2)
        cache.chmod(0o700)
        without_compiler.setattr(os, "geteuid", lambda: cache.stat().st_uid + 1)
        with pytest.raises(Unrepeatable):
            times(2)

    whole = library.read_bytes()
    library.unlink()
    library.write_bytes(whole[:5000])
    assert times(2) == 2 and library.stat().st_size == len(whole)

    assert times(3) == 3
    (other,) = set(cache.iterdir()) - {library}
    library.replace(other)
    times(3)
    assert other.read_bytes() != whole


def test_a_cache_that_cannot_store_a_library_does_not_stop_it(cache, monkeypatch):
    def on_a_full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", on_a_full_disk)
    assert times(5) == 5
    assert not list(cache.iterdir())
