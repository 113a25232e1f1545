import dataclasses
import functools
import json
from pathlib import Path

import pytest
import torch
from support import DEVICE, SPECS
from torch._dynamo.testing import CompileCounterWithBackend

from megawatt import use_backend
from megawatt.cli import main
from megawatt.harness.bench import bench_case
from megawatt.harness.check import run_forward_backward
from megawatt.harness.results import Results, Row, Table
from megawatt.harness.workloads import WORKLOADS
from megawatt.measure.roofline import published
from megawatt.ops.attention import spec as attention_spec
from megawatt.ops.moe.spec import GPT_OSS, moe_case
from megawatt.ops.spec import Peer


def test_the_ratio_is_to_the_fastest_peer():
    ours = Row("megawatt", "ours", 2.0)
    table = Table("op", "", "", [ours, Row("a", "peer", 3.0), Row("b", "peer"), Row("copy", "yardstick", 1.0)])
    assert table.ratio(ours) == 1.5


def test_results_round_trip_and_an_unknown_version_is_refused(tmp_path):
    results, path = (
        Results("a GPU", 1.0, 2.0, {}, [Table("op", "shape", "mode", [Row("a", "peer", 3.0)])]),
        tmp_path / "r",
    )
    path.write_text(results.to_json())
    assert Results.load(path) == results
    path.write_text(json.dumps({"version": 99}))
    with pytest.raises(ValueError, match="format version 99"):
        Results.load(path)


def test_results_of_the_first_release_open_whole():
    path = Path(__file__).with_name("bench-v1.json")  # two tables that release a72ce50 wrote; never regenerated
    assert json.loads(Results.load(path).to_json()) == json.loads(path.read_bytes())


@pytest.mark.gpu
def test_a_wrong_result_is_not_timed_and_a_missing_peer_is_named():
    right = SPECS["softmax"]

    def softmax(x):
        return right.op(x) * 1.1

    spec = dataclasses.replace(right, op=softmax, peers=[Peer("absent", lambda _: right.op, "no_such_package")])
    ours, absent, _ = next(bench_case(spec, spec.samples[0], published())).rows
    assert ours.wrong
    assert ours.ms is None
    assert absent.note == "not installed: pip install no-such-package"


@pytest.mark.gpu
def test_each_direction_notes_its_own_default():
    right = SPECS["linear"]

    def linear(**inputs):
        with use_backend("triton" if inputs["x"].requires_grad else "vendor"):
            return right.op(**inputs)

    tables = bench_case(dataclasses.replace(right, op=linear, peers=[]), right.samples[0], published())
    defaults = {table.mode: [row.contender for row in table.rows if "default" in row.note] for table in tables}
    assert defaults == {"forward": ["megawatt, vendor"], "forward + backward": ["megawatt, triton"]}


@pytest.mark.parametrize("options", [{}, {"biased": True, "transposed": True, **GPT_OSS}])
def test_the_compiled_peer_of_the_experts_is_one_graph_and_computes_them(options, monkeypatch):
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counter, fullgraph=True))
    spec, case = SPECS["moe"], moe_case("", (32,), 16, 24, 2, 4, **options)
    peer, inputs = next(peer for peer in spec.peers if peer.name == "torch.compile"), case.inputs(case.timed_in, DEVICE)
    call = peer.build(inputs)
    call(**case.inputs(case.timed_in, DEVICE, seed=1))
    found = run_forward_backward(call, inputs)
    assert counter.frame_count == 1
    for name, expected in run_forward_backward(spec.reference, case.inputs(case.timed_in, DEVICE)).items():
        assert (found[name] - expected).norm() <= 0.05 * expected.norm(), name


def test_a_job_that_does_not_fit_is_named_and_the_run_goes_on(monkeypatch, capsys):
    def too_large(*_):
        raise torch.OutOfMemoryError

    fits = Table("small", "", "", [Row("megawatt", "ours", 1.0)])
    monkeypatch.setitem(WORKLOADS, "train", too_large)
    monkeypatch.setitem(WORKLOADS, "small", lambda *_: fits)
    monkeypatch.setattr("megawatt.measure.roofline.measured", lambda _: published())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    assert main(["bench", "train", "small", "--json"]) == 0
    printed = capsys.readouterr()
    assert "train: left out" in printed.err
    assert [table["name"] for table in json.loads(printed.out)["tables"]] == ["small"]


@pytest.mark.parametrize(
    "options", [{"causal": True}, {"mask": attention_spec._key_padding(2, 24, 3, 9)}], ids=["causal", "mask"]
)
def test_the_reference_by_heads_is_the_reference(options, monkeypatch):
    monkeypatch.setattr(attention_spec, "_MAX_SCORES", 0)
    spec, case = SPECS["attention"], attention_spec._case("", 2, 4, 2, 24, 16, **options)
    found, expected = (
        run_forward_backward(function, case.inputs(torch.float64, DEVICE))
        for function in (spec.chunked_reference, spec.reference)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    "arguments",
    [["bench", "nope"], ["check", "nope"], ["bench", "--json", "rope"], ["bench", "--contenders", "stock", "nope"]],
)
def test_a_bad_argument_is_named(arguments, capsys):
    assert main(arguments) == 2
    assert repr(arguments[-1]) in capsys.readouterr().err
