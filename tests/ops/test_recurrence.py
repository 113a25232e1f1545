"""The gated delta rule and SSD at their extremes, split, packed, and on every tile configuration."""

import dataclasses

import pytest
import torch
from support import DEVICE, SPECS, randn

import megawatt
from megawatt import ops
from megawatt.harness.check import ReferenceResults, check_inputs, outputs_of, run_forward_backward
from megawatt.ops.recurrence import configs, launchers, reference
from megawatt.ops.recurrence.options import Recurrence
from megawatt.ops.recurrence.spec import delta_case, ssd_case
from megawatt.ops.spec import fixed
from megawatt.runtime.offline import dry_running_on
from megawatt.runtime.targets import TARGETS

pytestmark = pytest.mark.usefixtures("poisoned")
BF16 = torch.bfloat16
CASES = {"gated_delta_rule": delta_case, "ssd": ssd_case}
both_ops = pytest.mark.parametrize("name", CASES)


def inputs_of(name, batch, length, dtype=BF16, **options):
    return CASES[name]("", (batch, length, 2, 4), 16, 24, **options).inputs(dtype, DEVICE)


def assert_accurate(name, inputs):
    """Compares with the recurrence token by token, at any length.

    The gates' gradients are fp32 sums of products in the working dtype, and are judged in that dtype: among so few
    values the baseline may be exact by luck.
    """
    found = run_forward_backward(SPECS[name].op, inputs)
    standard = ReferenceResults(dataclasses.replace(SPECS[name], chunked_reference=None), inputs)
    for results in (found, standard.baseline):
        results |= {key: results[key].to(found["output 0"].dtype) for key in ("dg", "da") if key in results}
    for results in (found, standard.baseline, standard.exact):  # a GPU flushes subnormal numbers to zero
        results |= {key: x.masked_fill(x.abs() < torch.finfo(torch.float32).tiny, 0) for key, x in results.items()}
    assert [error for error in standard.check_accuracy(found) if not error.ok] == []


def tokens_of(inputs, begin, end):
    length = next(iter(inputs.values())).shape[1]
    is_by_token = {name for name, x in inputs.items() if torch.is_tensor(x) and x.shape[1:2] == (length,)}
    return inputs | {name: inputs[name][:, begin:end] for name in is_by_token}


@both_ops
def test_the_chunked_reference_is_the_recurrence(name):
    inputs = inputs_of(name, 1, 150, torch.float64, lengths=(70, 0, 77), states=True, starts=0.02)
    inputs = {
        key: x.detach().double().requires_grad_() if getattr(x, "requires_grad", 0) else x for key, x in inputs.items()
    }
    by_token, by_chunk = (
        run_forward_backward(SPECS[name].reference, inputs | {"scan": scan})
        for scan in (reference.by_token, reference.by_chunk)
    )
    torch.testing.assert_close(by_chunk, by_token, atol=1e-11, rtol=1e-11)


@pytest.mark.usefixtures("triton_forced")
def test_a_repeated_key_is_overwritten_by_the_delta_rule_and_summed_by_ssd():
    key = torch.eye(16, device=DEVICE)[0].expand(1, 70, 1, 16)
    values, ones = torch.arange(70.0, device=DEVICE)[None, :, None, None].expand(1, 70, 1, 24), key[..., 0]
    torch.testing.assert_close(ops.gated_delta_rule(key, key, values, 0 * ones, ones, scale=1.0), values)
    torch.testing.assert_close(ops.ssd(values, ones, 0 * ones[0, 0], key, key), values.cumsum(1))


@both_ops
@pytest.mark.parametrize("length", [1, 63, 64, 65])
@pytest.mark.usefixtures("backend")
def test_lengths_around_a_chunk(name, length):
    assert_accurate(name, inputs_of(name, 1, length, states=True))


@both_ops
@pytest.mark.parametrize("lengths", [(), (1, 0, 2)], ids=["a batch", "packed"])
def test_a_few_tokens_between_two_states_give_the_gates_an_accurate_gradient(name, lengths, backend):
    tokens = (1, sum(lengths)) if lengths else (2, 1)
    inputs = CASES[name]("", (*tokens, 1, 16), lengths=lengths, states=True).inputs(torch.float16, DEVICE)
    assert [error for error in check_inputs(SPECS[name], inputs, backend) if not error.ok] == []


EXTREMES = {
    "no decay": lambda x: {"g": 0 * x["g"]},
    "g of -100": lambda x: {"g": 0 * x["g"] - 100},
    "small gates after large ones": lambda x: {"g": torch.where(x["beta"] > 0.8, -100, x["g"])},
    "g of -inf": lambda x: {"g": torch.where(x["beta"] > 0.8, -torch.inf, x["g"])},
    "one key throughout": lambda x: {"k": x["k"][:, :1].expand_as(x["k"]), "g": 0 * x["g"]},
    "beta of 0 and up to 2": lambda x: {"beta": 2 * x["beta"] * (x["beta"] > 0.4)},
    "keys of zeros": lambda x: {"k": x["k"] * (x["beta"][:, :, :2, None] > 0.3)},
}


@pytest.mark.parametrize("extreme", EXTREMES)
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_extreme_gates_and_keys(extreme, dtype, backend):
    if backend == "sm90" and dtype == torch.float32:
        pytest.skip("Hopper's scan takes 16 bits")
    inputs = inputs_of("gated_delta_rule", 1, 140, dtype, states=True)
    changed = {name: x.detach().requires_grad_() for name, x in EXTREMES[extreme](inputs).items()}
    assert_accurate("gated_delta_rule", inputs | changed)


@both_ops
@pytest.mark.parametrize("at", [1, 64, 77])
@pytest.mark.usefixtures("triton_forced")
def test_passing_the_state_on_equals_the_whole(name, at):
    def in_two(**inputs):
        first, state = SPECS[name].op(**tokens_of(inputs, 0, at))
        second, state = SPECS[name].op(**tokens_of(inputs, at, None) | {"initial_state": state})
        return torch.cat((first, second), 1), state

    inputs = inputs_of(name, 1, 100, torch.float32, states=True)
    found, expected = (run_forward_backward(function, inputs) for function in (in_two, SPECS[name].op))
    for key, x in expected.items():
        assert (found[key] - x).norm() <= 2e-6 * x.norm(), key


@both_ops
@pytest.mark.parametrize("options", [{"states": True}, {"lengths": (3, 250), "starts": 0.01}], ids=["states", "packed"])
@pytest.mark.usefixtures("backend")
def test_a_sequence_in_pieces_keeps_all_of_its_state(name, options, monkeypatch):
    monkeypatch.setattr(launchers, "splits_for", lambda _: 3)
    assert_accurate(name, inputs_of(name, 1, 260, **options))


@pytest.mark.parametrize(("shape", "splits"), [((1, 32768, 4, 8), 8), ((4, 8192, 16, 32), 1), ((1, 1000, 1, 1), 1)])
def test_only_few_long_sequences_are_split(shape, splits):
    tensors = list(delta_case("", shape).inputs(BF16, "meta").values())[:5]
    with dry_running_on(TARGETS["sm_90"]):
        assert configs.splits_for(Recurrence(*tensors, None, None, None, None)) == splits


@both_ops
@pytest.mark.usefixtures("backend")
def test_a_packed_sequence_is_its_lone_run_whatever_lies_around_it(name):
    inputs = inputs_of(name, 1, 160)
    alone = tokens_of(inputs, 30, 100)
    alone = {key: x.detach().clone().requires_grad_() if torch.is_tensor(x) else x for key, x in alone.items()}
    with torch.no_grad():
        for x in (x for x in inputs.values() if torch.is_tensor(x) and x.ndim > 2):
            x[:, :30] = x[:, 100:] = torch.nan
    packed = SPECS[name].op(**inputs, cu_seqlens=torch.tensor([5, 30, 100, 150], device=DEVICE))
    keys = [key for key, x in inputs.items() if torch.is_tensor(x) and x.ndim > 2]
    found = packed, *torch.autograd.grad(packed, [inputs[key] for key in keys], packed.detach())
    out = SPECS[name].op(**alone)
    for ours, lone in zip(
        found, (out, *torch.autograd.grad(out, [alone[key] for key in keys], out.detach())), strict=True
    ):
        assert torch.equal(ours[:, 30:100], lone)
        assert not ours[:, :5].any()
        assert not ours[:, 150:].any()


@both_ops
@pytest.mark.usefixtures("backend")
def test_a_marked_document_does_not_depend_on_the_one_before(name):
    starts = (torch.arange(140, device=DEVICE) == 70)[None]
    first, other = (CASES[name]("", (1, 140, 2, 4), 16, 24).inputs(BF16, DEVICE, seed) for seed in (0, 1))
    mixed = {
        key: torch.cat((other[key][:, :70], x[:, 70:]), 1) if torch.is_tensor(x) and x.ndim > 2 else x
        for key, x in first.items()
    }
    ours, changed = (SPECS[name].op(**inputs, starts=starts) for inputs in (first, mixed))
    assert torch.equal(ours[:, 70:], changed[:, 70:])
    assert not torch.equal(ours[:, :70], changed[:, :70])


@both_ops
@pytest.mark.usefixtures("backend")
def test_padding_leaves_the_state_untouched(name):
    inputs = inputs_of(name, 1, 70, states=True)
    inputs |= {key: 0 * inputs[key] for key in ("g", "beta", "dt") if key in inputs}
    assert torch.equal(SPECS[name].op(**inputs)[1], inputs["initial_state"])


@both_ops
@pytest.mark.usefixtures("triton_forced")
def test_no_tokens_pass_the_state_on(name):
    inputs = inputs_of(name, 2, 0, states=True)
    found, expected = (run_forward_backward(function, inputs) for function in (SPECS[name].op, SPECS[name].reference))
    torch.testing.assert_close(found, expected)


@pytest.mark.usefixtures("triton_forced")
def test_keys_wider_than_one_block():
    assert_accurate("gated_delta_rule", delta_case("", (1, 70, 1, 1), 200, 72).inputs(BF16, DEVICE))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("gated_delta_rule", delta_case("", (1, 200, 1, 2), 64, 64)),
        ("gated_delta_rule", delta_case("", (1, 200, 1, 1), 96, 192, states=True, normalize_qk=False)),
        ("gated_delta_rule", delta_case("", (1, 200, 1, 2), 128, 128, lengths=(130, 70))),
        ("ssd", ssd_case("", (1, 200, 1, 6), 128, 80, skip=True)),
        ("ssd", ssd_case("", (1, 200, 1, 2), 64, 64)),
    ],
    ids=lambda x: getattr(x, "name", x),
)
@pytest.mark.slow
def test_every_gradient_of_every_tile_configuration(name, case, backend, monkeypatch):
    """Triton 3.6 is known to miscompile kernels of this kind for some tile sizes. The specs' samples run the others."""
    if backend == "sm90":
        monkeypatch.setattr("megawatt.ops.recurrence.sm90.scan.warpgroups_for", lambda _, can_share, __: 1 + can_share)
    else:
        monkeypatch.setattr(configs, "_TILES", configs._SMALL_TILES)
    assert_accurate(name, case.inputs(BF16, DEVICE))


@pytest.mark.whole_gpu
@pytest.mark.gpu
@pytest.mark.usefixtures("backend")
def test_offsets_past_two_to_the_31_equal_their_lone_run():
    inputs = delta_case("", (4100, 128, 16, 32)).inputs(BF16, DEVICE)
    last = {key: x[-1:].detach().requires_grad_() if torch.is_tensor(x) else x for key, x in inputs.items()}
    results = []
    for given in (inputs, last):
        (out,) = outputs_of(ops.gated_delta_rule(**given))
        grads = torch.autograd.grad(out, [x for x in given.values() if torch.is_tensor(x)], out.detach())
        results.append([x[-1].clone() for x in (out.detach(), *grads)])
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"v": x["v"][:, :, :3], "g": x["g"][..., :3]}, "2 heads of k must divide the 3 heads of v"),
        (lambda x: {"q": x["q"][..., :0]}, "q must have shape .* above 0"),
        (lambda x: {"initial_state": randn(2, 4, 24, 16)}, r"initial_state must have shape \[2, 4, 16, 24\]"),
        (
            lambda x: {"cu_seqlens": torch.tensor([0, 9], device=DEVICE)},
            r"v must have shape \[1, T, ...\] with cu_seqlens",
        ),
        (lambda x: {"scale": float("nan")}, "scale must be a finite number"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    inputs = inputs_of("gated_delta_rule", 2, 9)
    with pytest.raises(ValueError, match=message):
        ops.gated_delta_rule(**inputs | change(inputs))


@pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU it is a device assertion, which test_on_gpu.py trips")
@pytest.mark.parametrize("offsets", [[0, 5, 4], [-1, 4], [0, 10]], ids=str)
def test_bad_offsets_are_an_error(offsets):
    case = ssd_case("", (1, 9, 1, 1), 16, 16)
    case.arguments["cu_seqlens"] = fixed(offsets)
    with megawatt.use_backend("triton"), pytest.raises(ValueError, match="cu_seqlens must be non-decreasing"):
        ops.ssd(**case.inputs(BF16, DEVICE))
