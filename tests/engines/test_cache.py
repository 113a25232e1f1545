"""The decode cache: its pages, its windows, rollback, and the kernel that writes into it."""

import pytest
import torch
from support import DEVICE, randn
from tiny import assert_near

import megawatt
from megawatt.engines.decode import cache as cache_module
from megawatt.engines.decode.append import append_reference
from megawatt.engines.decode.append_inputs import NewRope, PageSlots
from megawatt.engines.decode.append_kernel import append_to_pages
from megawatt.engines.decode.cache import PAGE_TOKENS, DecodeCache
from megawatt.ops.rope.options import RopeOptions
from megawatt.runtime.offline import compiling_for
from megawatt.runtime.targets import TARGETS

WINDOW = 70
ROPES = {
    "no rope": None,
    "halves": RopeOptions(False, False),
    "normed, in part": RopeOptions(False, False, eps=1e-6, offset=1.0),
    "interleaved": RopeOptions(True, True, tables="pairs"),
}


def grow(cache, rows, count):
    """Adds tokens to some rows. Each one's key is 1000 times its row, plus its position."""
    cache.reserve(rows, count)
    starts = torch.tensor([cache.lengths[row] for row in rows], device=DEVICE)
    positions, index = starts[:, None] + torch.arange(count, device=DEVICE), torch.tensor(rows, device=DEVICE)
    keys = (positions + 1000.0 * index[:, None])[:, None, :, None]
    for layer in (0, 1):
        append_reference(
            PageSlots(*cache.allocate_pages(layer, keys, keys), positions, cache.page_table(layer)[index]), keys, keys
        )
    for _ in range(count):
        cache.advance(rows)


def keys_of(cache, layer, row, count):
    positions = torch.arange(cache.lengths[row] - count, cache.lengths[row], device=DEVICE)
    return (
        cache.pages[layer][0][cache.page_index(layer, positions.expand(len(cache.lengths), -1))][row].flatten().tolist()
    )


def two_layers(rows=2, **options):
    return DecodeCache(rows, torch.device(DEVICE), {1: WINDOW}, **options)


def test_rows_grow_apart_and_a_window_reuses_its_pages():
    cache = two_layers()
    grow(cache, [0, 1], 3)
    for _ in range(20):
        grow(cache, [1], 45)
    assert cache.lengths == [3, 903]
    assert keys_of(cache, 0, 0, 3) == keys_of(cache, 1, 0, 3) == [0, 1, 2]
    assert keys_of(cache, 0, 1, 903) == list(range(1000, 1903))
    assert keys_of(cache, 1, 1, WINDOW) == list(range(1903 - WINDOW, 1903))
    assert len(cache.pages[0][0]) <= 1.5 * (2 + 903 // PAGE_TOKENS + 1)
    assert len(cache.pages[1][0]) <= 7


def test_the_version_changes_with_an_address_and_a_new_batch_reuses_the_pages():
    cache = two_layers()
    grow(cache, [0, 1], 3)
    version = cache.version
    grow(cache, [0, 1], 100)
    assert cache.version != version
    version, nbytes = cache.version, cache.nbytes
    cache.begin({0: 0, 1: 0}, 0)
    grow(cache, [0, 1], 103)
    assert (cache.version, cache.nbytes) == (version, nbytes)


def test_each_row_rolls_back_by_its_own_count():
    cache = two_layers()
    grow(cache, [0, 1], 66)
    cache.rollback([65, 3])
    grow(cache, [0, 1], 2)
    assert [keys_of(cache, 0, row, 3) for row in (0, 1)] == [[0, 1, 2], [1062, 1063, 1064]]


def test_rollback_stops_at_what_is_kept_and_then_changes_nothing():
    cache = two_layers(history=3)
    for count in (250, 10):
        grow(cache, [0, 1], count)
    with pytest.raises(ValueError, match=r"row 1 .* 0 to 63 tokens.*left the window of 70; got 64"):
        cache.rollback([1, 64])
    with pytest.raises(ValueError, match="2 entries"):
        cache.rollback([1])
    cache.allocate_state(2, (1,))
    cache.rollback([2, 1])
    with pytest.raises(ValueError, match=r"row 0 .* 0 to 0 tokens, since no older recurrent state"):
        cache.rollback([1, 1])
    assert cache.lengths == [258, 259]


def test_rows_change_places_with_all_their_state():
    cache = two_layers(3)
    grow(cache, [0, 1, 2], 2)
    grow(cache, [2], 70)
    cache.allocate_state(2, (1,))[0, :, 0] = torch.arange(3)
    version = cache.version
    cache.reorder([2, 0, 1])
    assert (cache.lengths, cache.version) == ([72, 2, 2], version)
    assert [keys_of(cache, 1, row, 1) for row in range(3)] == [[2071], [1], [1001]]
    assert cache.states[2].flatten().tolist() == [2, 0, 1]


def test_growth_that_runs_out_of_memory_can_be_tried_again(monkeypatch):
    cache, extended, calls = two_layers(), cache_module._extended, []
    grow(cache, [0, 1], 3)

    def failing(*args):
        calls.append(args)
        if len(calls) == 2:
            raise torch.OutOfMemoryError
        return extended(*args)

    monkeypatch.setattr(cache_module, "_extended", failing)
    with pytest.raises(torch.OutOfMemoryError):
        cache.reserve([0, 1], 200)
    grow(cache, [0, 1], 200)
    assert keys_of(cache, 0, 1, 203) == list(range(1000, 1203))


def append_arguments(options, length, make=randn):
    """Returns two rows of three KV heads, whose keys are wider than their values."""
    k, v, q = (make(2, length, heads, width).transpose(1, 2) for heads, width in ((3, 24), (3, 10), (6, 24)))
    positions = torch.arange(length, device=k.device) + torch.tensor([[62], [-2]], device=k.device)
    table = torch.tensor([[3, 1], [2, 0]], dtype=torch.int32, device=k.device)
    slots = PageSlots(make(4, 3, PAGE_TOKENS, 24), make(4, 3, PAGE_TOKENS, 10), positions, table)
    if options is None:
        return slots, k, v, None
    width, weights = 12 if options.eps or options.interleaved else 24, [make(24) if options.eps else None for _ in "qk"]
    return slots, k, v, NewRope(q, make(2, length, width), make(2, length, width), *weights, options)


@pytest.mark.parametrize("length", [1, 5])
@pytest.mark.parametrize("rope", ROPES)
def test_the_append_kernel_writes_what_its_reference_does(rope, length):
    slots, *arguments = append_arguments(ROPES[rope], length)
    expected = slots._replace(keys=slots.keys.clone(), values=slots.values.clone())
    with megawatt.use_backend("reference"):
        queries = append_reference(expected, *arguments)
    found = append_to_pages(slots, *arguments)
    for ours, theirs in zip(slots[:2], expected[:2], strict=True):
        assert_near(ours[1:], theirs[1:])  # the reference puts padding into page 0
    if ROPES[rope] is not None:
        assert_near(found, queries)


@pytest.mark.compile
@pytest.mark.parametrize("target", TARGETS)
def test_the_append_kernel_builds(target):
    def make(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, device="meta")

    with compiling_for(target) as builds:
        for rope, length in (("no rope", 32), ("normed, in part", 1)):
            append_to_pages(*append_arguments(ROPES[rope], length, make))
    assert len(builds) == 2
