"""The head of the user's model: any cross entropy of its logits is fused, and any other use gets stock's values."""

import collections

import pytest
import torch
import torch.nn.functional as F
from own_models import TOLERANCE, VOCAB, WIDTH, assert_same_step, ids, ops_of, with_stock
from support import DEVICE, randn
from tiny import assert_near
from torch import nn

import megawatt
from megawatt.patch.logit_formula import Formula

pytestmark = pytest.mark.usefixtures("reference_ops")


class Tiny(nn.Module):
    def __init__(self, then=lambda logits, _: logits):
        super().__init__()
        self.embeddings, self.head, self.then = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB), then
        self.mixer = nn.Linear(WIDTH, WIDTH)

    def forward(self, tokens, targets=None):
        return self.then(self.head(self.mixer(self.embeddings(tokens)).tanh()), targets)


class Untraceable(Tiny):
    calls = 0

    def forward(self, tokens, targets=None):
        self.calls += 1
        return super().forward(tokens, targets)


class Tied(Tiny):
    def forward(self, tokens, targets=None):
        return self.then(self.mixer(self.embeddings(tokens)) @ self.embeddings.weight.T, targets)


def flat(logits, targets, **options):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), targets.flatten(), **options)


FUSED = {
    "flat": flat,
    "shifted": lambda z, y: flat(z[..., :-1, :].contiguous().float(), y[:, 1:]),
    "the last token": lambda z, y: F.cross_entropy(z[:, -1], y[:, -1]),
    "classes second": lambda z, y: F.cross_entropy(z.permute(0, 2, 1), y, reduction="none").square().mean(),
    "sequence first": lambda z, y: flat(z.transpose(0, 1), y.T, reduction="sum"),
    "capped": lambda z, y: flat(2 * torch.tanh(z.to(torch.float32) / 2), y),
    "scaled after a view": lambda z, y: flat(z[1:] * 0.5, y[1:], label_smoothing=0.1, ignore_index=3),
    "a padded vocabulary": lambda z, y: flat(z[..., :70], y % 70),
}
PLAIN = {
    "weighted": lambda z, y: flat(z, y, weight=torch.linspace(1, 2, VOCAB, device=y.device)),
    "soft targets": lambda z, y: F.cross_entropy(z[0], z[1].softmax(-1)),
    "over the tokens": lambda z, y: F.cross_entropy(z, y[:, :1].expand(-1, VOCAB) % 12),
    "rows that mix classes": lambda z, y: F.cross_entropy(z.view(-1, VOCAB // 2), y.repeat(1, 2).flatten() // 2),
    "shifted values": lambda z, y: flat(z + z.mean(), y),
    "half detached": lambda z, y: flat(z.detach(), y) + z.mean(),
}


@pytest.fixture
def built(monkeypatch):
    """Lists each time that logits are computed."""
    seen, build = [], Formula.__call__
    monkeypatch.setattr(Formula, "__call__", lambda *given: seen.append(1) or build(*given))
    return seen


@pytest.mark.parametrize("where", ["inside", "outside"])
@pytest.mark.parametrize("name", [*FUSED, *PLAIN])
def test_a_loss_has_stocks_value_and_gradients(name, where, built):
    loss = (FUSED | PLAIN)[name]
    ours, stock = with_stock(lambda: Tiny(loss) if where == "inside" else Tiny())
    assert_same_step(ours, stock, lambda m: m(ids(), ids()) if where == "inside" else loss(m(ids()), ids()))
    assert not built or name in PLAIN
    assert "linear_cross_entropy" in ops_of(ours) or name in PLAIN


@pytest.mark.parametrize("kind", [Untraceable, Tied])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
def test_a_head_is_found_in_untraceable_code_and_as_a_product_with_the_embeddings(kind, dtype, built):
    def call(model):
        with torch.autocast(DEVICE, dtype, enabled=dtype is not None):
            logits = model(ids())
        return flat(logits, ids())

    ours, stock = with_stock(kind)
    assert_same_step(ours, stock, call, 5e-2 if dtype else TOLERANCE)
    assert not built


def written_through_a_view(z, y):
    z[:, :, 5:9].mul_(-2)
    return flat(z, y)


def written_after_a_view(z, y):
    view = z.view(-1, VOCAB)
    z[0] /= 3
    return F.cross_entropy(view, y.flatten())


def with_a_hook(z, y):
    z.register_hook(lambda grad: grad * 2)
    return flat(z[:, 1:], y[:, 1:])


def with_a_hook_on_a_view(z, y):
    (view := z.transpose(1, 2)).register_hook(lambda grad: grad.flip(1))
    return F.cross_entropy(view, y)


def with_two_losses(z, y):
    return flat(z[:, :4], y[:, :4]) + 3 * flat(z[:, 2:], y[:, 2:]) + z.logsumexp(-1).square().mean()


def with_its_gradient(z, y):
    return (loss := flat(z[:, 1:], y[:, 1:])), torch.autograd.grad(loss, z, retain_graph=True)[0]


@pytest.mark.parametrize(
    "use",
    [
        written_through_a_view,
        written_after_a_view,
        with_a_hook,
        with_a_hook_on_a_view,
        with_two_losses,
        with_its_gradient,
    ],
)
def test_views_of_the_logits_alias_them_and_take_part_in_autograd(use):
    assert_same_step(*with_stock(Tiny), lambda model: use(model(ids()), ids()))


def test_logits_and_a_late_loss_are_those_of_the_forward_after_a_step():
    (tokens, targets), results = (ids(), ids()), []
    for model in with_stock(Tiny):
        logits = model(tokens)
        flat(logits, targets).backward()
        torch.optim.SGD(model.parameters(), 5.0).step()
        results.append((flat(logits, targets).detach(), logits[:, 1:].argmax(-1).float(), logits.detach()))
    for pair in zip(*results, strict=True):
        assert_near(*pair, TOLERANCE)


def test_inference_and_other_outputs_are_plain_tensors():
    model = with_stock(Tiny)[0]
    with torch.no_grad():
        assert type(model(ids())) is torch.Tensor
    assert type(model.eval()(ids())) is torch.Tensor
    model.head = nn.Linear(WIDTH, 2 * VOCAB, device=DEVICE)
    assert type(model.train()(ids())) is torch.Tensor


@pytest.mark.parametrize("targets", [lambda: ids(2, 11), lambda: randn(2, 12), lambda: ids().int()])
def test_bad_targets_raise_stocks_error(targets):
    errors = []
    for model in with_stock(Tiny):
        with pytest.raises((RuntimeError, ValueError)) as raised:
            flat(model(ids()), targets())
        errors.append(str(raised.value))
    assert errors[0] == errors[1]


def test_a_function_of_the_users_gets_the_values():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * 2)
        backward = staticmethod(lambda _, grad: grad * 2)

    assert_same_step(*with_stock(Tiny), lambda model: flat(Doubled.apply(model(ids())), ids()))


# A function to compile, and its use.
COMPILED = {
    "whole": (flat, lambda f, z, y: f(z, y)),
    "a scaled view": (flat, lambda f, z, y: f((z * 2)[:, 1:], y[:, 1:])),
    "a view once read": (flat, lambda f, z, y: z.mean() + f(z[:, 1:], y[:, 1:])),
    "written in place": (lambda z, y: flat(z.div_(3), y), lambda f, z, y: f(z[1:], y[1:]) + z.square().mean()),
    "passed twice": (lambda d, y: flat(d["a"] * d["b"], y), lambda f, z, y: f({"a": z, "b": z}, y)),
    "returned": (lambda z: (z, z * 2), lambda f, z, y: flat(sum(f(z)), y)),
    "without a gradient": (flat, lambda f, z, y: torch.no_grad()(f)(z, y) * flat(z, y)),
}


@pytest.mark.smoke
@pytest.mark.parametrize("name", COMPILED)
def test_a_function_compiled_as_one_graph_takes_the_logits(name):
    torch.compiler.reset()
    (function, use), (ours, stock) = COMPILED[name], with_stock(Tiny)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    assert type(ours(ids())) is not torch.Tensor
    for length, stance in ((12, "default"), (10, "default"), (9, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            assert_same_step(ours, stock, lambda model, n=length: use(compiled, model(ids(2, n)), ids(2, n)))


class TakesABatch(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = Tiny()

    def forward(self, batch):
        return flat(self.model(batch["tokens"]), batch["targets"])


@pytest.mark.parametrize("kind", [dict, collections.UserDict])
def test_a_model_may_be_given_its_batch_in_a_container(kind, built):
    ours, stock = with_stock(TakesABatch)
    assert_same_step(ours, stock, lambda model: model(kind(tokens=ids(), targets=ids())))
    assert ("linear_cross_entropy" in ops_of(ours), built) == (True, [])


def test_the_kernel_takes_a_padded_vocabulary_and_shifted_rows(built):
    with megawatt.use_backend("triton"):
        assert_same_step(*with_stock(Tiny), lambda model: flat(model(ids())[:, 1:, :70], ids(2, 11) % 70))
    assert not built
