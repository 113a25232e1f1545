"""`train` and `named_modules` of an optimized model do what PyTorch's do."""

import copy
import pickle

import peft
import pytest
import torch
from tiny import build
from torch import nn

import megawatt
from megawatt.patch.integrations.transformers import walks


class Logged(nn.Sequential):
    def __init__(self, log):
        vars(self)["log"] = log
        super().__init__(nn.Dropout())


class OwnTrain(Logged):
    def train(self, mode=True):
        self.log.append(("train", mode))
        return super().train(False)


class OwnChildren(Logged):
    def named_children(self):
        return iter(())


class OwnWalk(Logged):
    def named_modules(self, memo, prefix, remove_duplicate):
        self.log.append(("named_modules", len(memo), prefix, remove_duplicate))
        yield f"{prefix}!", self


class Forwarding(Logged):
    def __getattribute__(self, name):
        return (
            getattr(self._modules["0"], name) if name in ("train", "named_modules") else super().__getattribute__(name)
        )


class Watcher:
    def __setattr__(self, name, value):
        self.log.append((name, value))
        super().__setattr__(name, value)


class WatchedFromBehind(Logged, Watcher):
    """nn.Module.__setattr__ comes first, and passes a plain value on."""


class OwnFlag(Logged):
    training = property(lambda self: True, lambda self, mode: self.log.append(("flag", mode)))


def unusual_model(prepare, log):
    """Returns a model whose layers got adapters, and every kind of module that a walk must call, after `prepare`."""
    base = prepare(build())
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["v_proj"], use_dora=True))
    first, second = base.model.layers
    kinds = (OwnTrain, OwnChildren, OwnWalk, Forwarding, WatchedFromBehind, OwnFlag)
    first.extras = nn.Sequential(*(kind(log) for kind in kinds), *(Logged(log) for _ in range(3)))
    first.extras[-3].train = lambda mode: log.append(("instance", mode))
    first.extras[-2].children = lambda: ()
    first.extras[-1].named_modules = lambda *_: [("renamed", second)]
    first.extras.add_module("again", first.extras[0])
    second.shared, second.outer = first.extras, base.lm_head
    second.register_module("absent", None)
    log.clear()
    return model


def modules_of(root):
    """Returns every module, whatever any of them overrides."""
    return [root, *(each for child in root._modules.values() if child is not None for each in modules_of(child))]


def described(pairs):
    return [(name, type(module)) for name, module in pairs]


def set_modes(model):
    for mode in (False, True, False):
        assert model.train(mode) is model
        yield [module.training for module in modules_of(model)]
    with pytest.raises(ValueError, match="boolean"):
        model.get_decoder().layers.train(1)


def walk_with_each_argument(model):
    layers = model.get_decoder().layers
    for root in (model, layers):
        for skipped in (set(), {layers}, {layers[0].mlp}):
            for prefix, remove_duplicate in (("", True), ("top", False)):
                memo = set(skipped)
                yield described(root.named_modules(memo, prefix, remove_duplicate)), len(memo)
        yield described(root.named_parameters()), described(root.named_modules(prefix="top"))


def edit_while_walking(model):
    for name, module in model.named_modules():
        if name.endswith("act_fn"):
            module.added = nn.Identity()
        elif name.endswith("gate_proj"):
            model.set_submodule(name.replace("gate_proj", "down_proj"), nn.Tanh())
        yield name, type(module)
    walk, layers = model.named_modules(), model.get_decoder().layers
    next(module for _, module in walk if module is layers[0])
    layers.append(nn.Identity())
    with pytest.raises(RuntimeError, match="changed size"):
        list(walk)


def rebind_methods(model):
    for owner in (nn.Linear, nn.Module):
        calls = []
        with pytest.MonkeyPatch.context() as patch:
            for name in ("train", "named_modules"):
                stock = getattr(owner, name)
                patch.setattr(owner, name, lambda *a, stock=stock, calls=calls, **k: calls.append(0) or stock(*a, **k))
            list(model.eval().modules())
        yield len(calls)


@pytest.mark.parametrize("use", [set_modes, walk_with_each_argument, edit_while_walking, rebind_methods])
def test_results_and_calls_are_those_of_pytorch(use):
    results = []
    for prepare in (megawatt.optimize, lambda model: model):
        model = unusual_model(prepare, log := [])
        results.append((list(use(model)), log))
    assert results[0] == results[1]


@pytest.fixture
def walked(monkeypatch):
    """Lists the names of our walks as they begin."""
    names = []
    for name in ("_train", "_named_modules"):
        walk = getattr(walks, name)
        monkeypatch.setattr(walks, name, lambda *given, name=name, walk=walk: names.append(name) or walk(*given))
    return names


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_walks_its_own_modules_until_it_is_restored(clone, walked):
    model = megawatt.optimize(megawatt.optimize(build()))
    other = clone(model)
    walked.clear()
    assert list(other.eval().modules()) == modules_of(other)
    assert set(walked) == {"_train", "_named_modules"}
    assert all(module.training for module in modules_of(model))
    assert not any(module.training for module in modules_of(other))
    assert vars(megawatt.restore(other).model.layers).keys() == vars(build().model.layers).keys()


def test_a_shallow_copy_of_the_layers_is_walked_as_itself():
    layers = megawatt.optimize(build()).model.layers
    other = copy.copy(layers)
    assert other.eval() is other is next(other.modules())
    assert (layers.training, other.training) == (True, False)


def test_a_wrapper_of_train_outlives_restore(walked):
    model = megawatt.optimize(build())
    layers, inner = model.model.layers, model.model.layers.train
    layers.train = wrapper = lambda mode: inner(mode)
    megawatt.restore(model)
    walked.clear()
    assert (model.eval().model.layers[0].training, layers.train, walked) == (False, wrapper, [])


def test_torch_compile_traces_a_walk_without_a_graph_break():
    model = megawatt.optimize(build(num_hidden_layers=1))

    def total(x):
        return x + sum(parameter.sum() for parameter in model.parameters())

    torch.compiler.reset()
    x = torch.ones(1, device=model.device)
    assert torch.equal(torch.compile(total, backend="eager", fullgraph=True)(x), total(x))
