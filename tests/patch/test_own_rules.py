"""The spellings of the user's code that the rules take, and the near misses that they must leave."""

import inspect
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from own_models import HEADS, WIDTH, NanoGpt, assert_same_step, ids, ops_of, results_of, with_stock
from support import DEVICE, randn
from tiny import assert_near, node_names
from torch import nn

import megawatt
from megawatt.graph.rules import weight_casts
from megawatt.ops.matmul import casts
from megawatt.ops.matmul.kernel import casts as cast_kernel

LENGTH, SIZE, INF = 6, WIDTH // HEADS, math.inf


class Layer(nn.Module):
    """Runs a function of itself and the arguments."""

    def __init__(self, function):
        super().__init__()
        self.function, self.qkv, self.out = function, nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Parameter(torch.randn(WIDTH, 64) / 4), nn.Parameter(torch.randn(WIDTH, 64) / 4)
        self.bias, self.shift = nn.Parameter(torch.randn(HEADS, LENGTH, LENGTH)), nn.Parameter(torch.randn(64))

    def heads(self, x):
        return self.qkv(x).view(len(x), LENGTH, 3, HEADS, SIZE).permute(2, 0, 3, 1, 4)

    def forward(self, x, mask):
        return self.function(self, x, mask)


def attention(function):
    return lambda m, x, mask: m.out(function(m, *m.heads(x), mask).transpose(1, 2).flatten(2))


def padding():
    """Returns a mask of keys by which one sample sees none."""
    return (torch.arange(LENGTH, device=DEVICE) < torch.tensor([[4], [0], [6]], device=DEVICE))[:, None, None]


def checked(function, mask=None):
    """Returns the model, after its results and gradients have been compared with stock's."""
    ours, stock = with_stock(lambda: Layer(function))
    assert_same_step(ours, stock, lambda model: model(randn(3, LENGTH, WIDTH), padding() if mask is None else mask))
    assert all("nothing that a rule knows" in reason for reason in megawatt.explain(ours).skipped.values())
    return ours


def nodes_of(model):
    (entries,) = model.forward.traces.entries.values()
    return entries[0].result.trace.program.nodes


def future(q):
    return torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=q.device).triu(1)


def filled_in_place(m, q, k, v, mask):
    scores = q @ k.mT
    scores /= torch.tensor(4.0, device=q.device).sqrt()
    scores += m.bias
    return scores.masked_fill_(future(q), -INF).softmax(3) @ v


def as_batches(m, q, k, v, mask):
    weights = torch.softmax(torch.bmm(q.flatten(0, 1), k.flatten(0, 1).transpose(1, 2) * 0.3), -1)
    return torch.bmm(weights, v.flatten(0, 1)).unflatten(0, q.shape[:2])


def by_einsum(m, q, k, v, mask):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    weights = (torch.einsum("b i h d, b j h d -> b h i j", q, k) * 0.2).softmax(-1)
    return torch.einsum("bhij,bjhd->bihd", [weights, v]).transpose(1, 2)


ATTENTIONS = {
    "plain": lambda m, q, k, v, mask: (q @ k.transpose(-1, -2)).softmax(-1) @ v,
    "a finite fill": lambda m, q, k, v, mask: F.softmax((q @ k.mT / 3).masked_fill(mask == 0, -1e9), -1) @ v,
    "a finite fill and a bias": lambda m, q, k, v, mask: (q @ k.mT + m.bias).masked_fill(~mask, -1e4).softmax(-1) @ v,
    "two masks": lambda m, q, k, v, mask: (
        torch.where(mask, q @ k.mT, -1e30).masked_fill(future(q), -1e30).softmax(-1).matmul(v)
    ),
    "a scaled bias": lambda m, q, k, v, mask: ((m.bias + q @ k.permute(0, 1, 3, 2)) * 0.25).softmax(-1) @ v,
    "in place": filled_in_place,
    "batches": as_batches,
    "einsum": by_einsum,
}
NEAR_MISSES = {
    "a detach": lambda m, q, k, v, mask: (q @ k.mT).softmax(-1).detach() @ v,
    "the other axis": lambda m, q, k, v, mask: (q @ k.mT).softmax(-2) @ v,
    "a mild fill": lambda m, q, k, v, mask: (q @ k.mT).masked_fill(~mask, -3.0).softmax(-1) @ v,
    "a negative scale": lambda m, q, k, v, mask: ((q @ k.mT).masked_fill(~mask, -1e9) * -1).softmax(-1) @ v,
    "a learned scale": lambda m, q, k, v, mask: (q @ k.mT * m.bias).softmax(-1) @ v,
    "rounded weights": lambda m, q, k, v, mask: (q @ k.mT).softmax(-1).bfloat16().float() @ v,
    "weights used twice": lambda m, q, k, v, mask: (p := (q @ k.mT).softmax(-1)) @ v + p.square().sum(-1, True),
    "transposed weights": lambda m, q, k, v, mask: torch.einsum("bhji,bhjd->bhid", (q @ k.mT).softmax(-1), v),
}
pytestmark = pytest.mark.usefixtures("reference_ops")


@pytest.mark.parametrize("name", [*ATTENTIONS, *NEAR_MISSES])
def test_attention_that_is_written_out(name):
    assert ("attention" in ops_of(checked(attention((ATTENTIONS | NEAR_MISSES)[name])))) == (name in ATTENTIONS)


@pytest.mark.parametrize("diagonal", [1, 2])
@pytest.mark.parametrize("is_written_out", [False, True])
def test_only_a_constant_mask_that_is_causal_becomes_is_causal(diagonal, is_written_out):
    def attend(m, q, k, v, _):
        bias = torch.full((LENGTH, LENGTH), -INF, device=q.device).triu(diagonal)
        return (q @ k.mT + bias).softmax(-1) @ v if is_written_out else F.scaled_dot_product_attention(q, k, v, bias)

    (sdpa,) = (node for node in nodes_of(checked(attention(attend))) if node.kind == "sdpa")
    assert bool(sdpa.kwargs.get("is_causal")) == (diagonal == 1)


def test_dropout_of_the_weights_keeps_their_mean():
    def attend(m, x, mask):
        q, k, v = m.heads(x)
        return F.dropout((q @ k.mT).softmax(-1), 0.25) @ torch.ones_like(v)

    model = with_stock(lambda: Layer(attend))[0]
    sums = model(randn(200, LENGTH, WIDTH) / 9, None).detach()
    assert "attention" in ops_of(model)
    assert abs(sums.mean() - 1) < 0.03 < sums.std()


@pytest.mark.parametrize("as_bias", [False, True])
def test_a_query_whose_keys_are_all_minus_infinity_is_nan_as_in_stock(as_bias):
    def attend(m, q, k, v, mask):
        return (q @ k.mT + mask if as_bias else (q @ k.mT).masked_fill(~mask, -INF)).softmax(-1) @ v

    x, mask = randn(3, LENGTH, WIDTH), padding().float().log() if as_bias else padding()
    ours, stock = with_stock(lambda: Layer(attention(attend)))
    with megawatt.use_backend("triton", ops="attention"):
        found, expected = ours(x, mask), stock(x, mask)
    assert expected.isnan().flatten(1).all(1).tolist() == [False, True, False]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    assert "attention" in ops_of(ours)


def test_the_lowest_number_as_a_bias_leaves_a_blind_query_all_keys_under_autocast():
    def attend(m, q, k, v, bias):
        return (q @ k.mT + bias).softmax(-1) @ v

    (ours, stock), bias = with_stock(lambda: Layer(attention(attend))), ~padding() * torch.finfo(torch.float32).min
    with torch.autocast(DEVICE, torch.bfloat16), megawatt.use_backend("triton", ops="attention"):
        assert_same_step(ours, stock, lambda model: model(randn(3, LENGTH, WIDTH), bias), 5e-2)
    assert "attention" in ops_of(ours)


def by_halves(x, cos, sin):
    a, b = x[..., : SIZE // 2], x[..., SIZE // 2 :]
    return torch.cat([a * cos + b * sin, a * (-sin) + b * cos], 3)


def by_indices(x, cos, sin):
    pairs = x.float().reshape(*x.shape[:-1], -1, 2)
    turned = [pairs[..., 0] * cos - pairs[..., 1] * sin, pairs[..., 1] * cos + pairs[..., 0] * sin]
    return torch.stack(turned, -1).flatten(3).type_as(x)


def as_a_reflection(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos + b * sin, a * sin - b * cos], 3)


@pytest.mark.parametrize(("turn", "is_rope"), [(by_halves, True), (by_indices, True), (as_a_reflection, False)])
def test_a_rope_that_is_written_out(turn, is_rope):
    def attend(m, q, k, v, angles):
        return F.scaled_dot_product_attention(*(turn(x, angles.cos(), angles.sin()) for x in (q, k)), v)

    assert ("rope" in ops_of(checked(attention(attend), randn(LENGTH, SIZE // 2)))) == is_rope


MLPS = {
    "square": (lambda m, x, _: F.relu(x @ m.up).square() @ m.down.T, "mlp"),
    "power": (lambda m, x, _: F.linear(torch.relu(x @ m.up + m.shift) ** 2, m.down), "mlp"),
    "gated": (lambda m, x, _: (F.gelu(x @ m.up) * (x @ m.down)) @ m.down.t(), "gated_mlp"),
    "cube": (lambda m, x, _: F.relu(x @ m.up).pow(3) @ m.down.T, None),
    "detached": (lambda m, x, _: (F.silu(x @ m.up) * (x @ m.down).detach()) @ m.down.T, None),
}


@pytest.mark.parametrize("name", MLPS)
def test_an_mlp_of_functions_and_matrices(name):
    function, op = MLPS[name]
    assert ops_of(checked(function)) & {"mlp", "gated_mlp"} == {op} - {None}


@pytest.mark.parametrize("is_by_head", [False, True])
def test_a_merged_layer_is_split_only_where_its_parts_are_ranges_of_columns(is_by_head):
    def attend(m, x, _):
        by_head = m.qkv(x).view(len(x), LENGTH, HEADS, 3 * SIZE).transpose(1, 2).chunk(3, -1)
        return F.scaled_dot_product_attention(*by_head if is_by_head else m.heads(x))

    assert ("qkv" in ops_of(checked(attend))) != is_by_head


def test_under_autocast_one_launch_casts_all_weights_and_a_few_cast_their_gradients(monkeypatch):
    monkeypatch.setattr(weight_casts, "_GROUP_ELEMENTS", 13 * WIDTH * WIDTH)
    ours, stock = with_stock(NanoGpt)
    call = torch.autocast(DEVICE, torch.bfloat16)(lambda model: model(ids(), ids()))
    with megawatt.use_backend("triton"), mock.patch.object(cast_kernel, "launch", wraps=cast_kernel.launch) as launch:
        call(ours)
        launch.reset_mock()
        loss = call(ours)[1]
    assert [len(each.args[3]) for each in launch.call_args_list] == [2 * 8 + 1]
    assert node_names(loss).count("_CastBackward") == 3
    assert all(x.dtype == torch.float32 for x in results_of(ours, call)[1])
    with torch.no_grad():
        for model in (ours, stock):
            model.body.h[1].mlp[2].weight.data.mul_(3)
    assert_same_step(ours, stock, call, 5e-2)


def test_under_autocast_a_matrix_that_is_multiplied_as_it_is_stored_joins_the_cast():
    ours, stock = with_stock(lambda: Layer(MLPS["square"][0]))
    call = torch.autocast(DEVICE, torch.bfloat16)(lambda model: model(randn(3, LENGTH, WIDTH), None))
    assert_same_step(ours, stock, call, 5e-2)
    assert [len(node.args[0]) for node in nodes_of(ours) if node.target is casts.cast_at_once] == [2]


def test_a_network_with_nothing_to_fuse_keeps_its_second_derivatives():
    ours, x = with_stock(lambda: Layer(lambda m, x, _: m.qkv(m.out(x).tanh())))[0], randn(2, WIDTH, grad=True)
    with megawatt.use_backend("triton"):
        torch.autograd.grad(ours(x, None).sum(), x, create_graph=True)[0].square().sum().backward()
    assert ours.out.weight.grad.any()


def test_the_cast_takes_any_sizes_layouts_and_number_of_weights(monkeypatch):
    monkeypatch.setattr(cast_kernel, "_MAX_WEIGHTS", 3)
    weights = [randn(1), randn(casts.BLOCK), randn(70, 130).T, randn(casts.BLOCK + 2)[1:], randn(3, 5)]
    with megawatt.use_backend("triton"):
        buffer = casts.cast_at_once(weights, torch.float16)
    found = casts.cast_from(buffer, casts.offsets_of([x.numel() for x in weights]), *weights)
    assert all(torch.equal(cast, weight.half()) for cast, weight in zip(found, weights, strict=True))


def test_under_autocast_the_weights_of_a_dropped_output_are_no_part_of_the_others_graph():
    ours = with_stock(lambda: Layer(lambda m, x, _: (m.qkv(x), m.out(x))))[0]
    with torch.autocast(DEVICE, torch.bfloat16):
        _, second = ours(randn(3, LENGTH, WIDTH), None)
    assert node_names(second).count("torch::autograd::AccumulateGrad") == 2


def reads_a_value(m, x, _):
    return m.out(x) / x.abs().max().item()  # here


def prints(m, x, _):
    y = m.out(x)
    print(end="")  # here
    return y


def keeps(m, x, _):
    m.kept.append(1)  # here
    return m.out(x)


def detaches(m, x, _):
    q, k, v = m.heads(x)
    weights = (q @ k.mT).softmax(-1)
    weights = weights.detach()  # here
    return weights @ v


def returns_its_weights(m, x, _):
    q, k, v = m.heads(x)
    weights = (q @ k.mT).softmax(-1)
    entropy = weights.log().mean()  # here
    return weights @ v, entropy


def clamps_the_logits(m, x, _):
    logits = m.qkv(x)
    logits = logits.clamp(-9, 9)  # here
    return F.cross_entropy(logits.flatten(0, 1), ids(3, LENGTH).flatten().clamp(max=0))


@pytest.mark.parametrize(
    ("function", "remedy"),
    [
        (reads_a_value, "Keep the value on the GPU"),
        (prints, "Move that statement"),
        (keeps, "Return the value instead of storing it"),
        (detaches, "Remove that detach"),
        (returns_its_weights, "only in the calls that need it"),
        (clamps_the_logits, "Remove that clamp"),
    ],
)
def test_profile_names_the_line_that_stopped_a_fusion(function, remedy):
    model, (lines, first) = with_stock(lambda: Layer(function))[0], inspect.getsourcelines(function)
    model.kept, where = [], f"test_own_rules.py:{first + next(at for at, x in enumerate(lines) if '# here' in x)}"
    report = megawatt.profile(model, randn(3, LENGTH, WIDTH), None)
    (finding,) = (each for each in report.findings if each.kind == "obstacle")
    assert (finding.where, remedy in finding.remedy) == (where, True)
    assert where in str(report)


def test_profile_blames_no_line_of_a_model_that_is_fused():
    report = megawatt.profile(with_stock(lambda: NanoGpt(flash=False))[0], ids(), ids())
    assert "obstacle" not in {finding.kind for finding in report.findings}


def test_an_attribute_that_getattr_names_is_followed_and_a_computed_name_is_not_traced():
    for function, is_traced in (
        (lambda m, x, _: m.out(x).relu() * getattr(m, "gain", 1.0), True),
        (lambda m, x, name: m.out(x) * getattr(m, "ga" + name, 1.0), False),
    ):
        ours, x = with_stock(lambda function=function: Layer(function))[0], randn(2, LENGTH, WIDTH)
        before, ours.gain = ours(x, "in"), 3.0
        assert_near(ours(x, "in"), 3 * before, 4e-3)
        assert ours.forward.has_run == is_traced
