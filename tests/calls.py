"""A Hypothesis strategy of calls for each op: sizes around the edges of tiles, and every option."""

import itertools

import torch
from hypothesis import strategies as st
from support import DEVICE

from megawatt.ops.moe.spec import choices
from megawatt.ops.recurrence.spec import delta_case, ssd_case
from megawatt.ops.spec import Case, fixed, normal, uniform

ACTIVATIONS = ["relu", "relu2", "gelu", "gelu_tanh", "silu", "mish"]
EDGES = [2, 3, 8, 15, 16, 17, 31, 40, 64, 65, *([127, 128, 200, 257, 520, 1031] * (DEVICE == "cuda"))]
size, few, flag = st.sampled_from(EDGES), st.integers(1, 3), st.booleans()


class Picker:
    def __init__(self, draw):
        self.draw = draw

    def __call__(self, *choices):
        return self.draw(st.sampled_from(choices))

    def size(self):
        return self.draw(size)

    def rows(self):
        return (*self.draw(st.lists(few, max_size=1)), self(1, self.size()))

    def tensor(self, *shape, **options):
        return normal(*shape, learned=self(True, True, False), **options)

    def maybe(self, *shape, **options):
        return self(None, self.tensor(*shape, **options))

    def weight(self, *shape):
        return self.tensor(*shape, std=torch.Size(shape[1:]).numel() ** -0.5)

    def labels(self, rows, classes):
        return uniform(*rows).then(lambda x: torch.where((x < 0.2) & (x < x.max()), -100, (x * classes).long()))


def norm(pick, name):
    shape = (*pick.rows(), pick(pick.size(), 307) + 4)
    arguments = {"x": pick.tensor(*shape, mean=pick(0.0, 3.0)), "weight": pick.maybe(shape[-1], mean=1, std=0.1)}
    arguments |= {"residual": pick.tensor(*shape)} if name.startswith("add") else {}
    if "layer" in name:
        return arguments | {"bias": pick.maybe(shape[-1], std=0.1), "invertible": pick(False, True)}
    return arguments | {"offset": pick(0.0, 1.0), "eps": pick(1e-6, 0.1)}


def gate(pick, name):
    shape = (*pick.rows(), pick.size())
    options = {"approximate": pick("tanh", "none")} if name == "geglu" else {}
    return {"gate": pick.tensor(*shape, std=3), "up": pick.tensor(*shape)} | options


def softmax(pick, _):
    return {"x": pick.tensor(*pick.rows(), pick.size(), std=3), "dim": pick(-1, 0, 1)}


def rope(pick, _):
    batch, heads, length, rotary_dim = pick(1, 2), pick(1, 2), pick.size(), 2 * pick(1, 4, 10, 32)
    head_dim, table = rotary_dim + pick(0, 6), normal(pick(1, batch), length, rotary_dim, learned=False)
    q, k = (pick.tensor(batch, count, length, head_dim) for count in (heads * pick(1, 3), heads))
    return {"q": q, "k": k, "cos": table, "sin": table, "interleaved": pick(False, True)}


def loss(pick, name):
    rows, classes, width = pick.rows(), pick.size(), pick.size()
    options = {"reduction": pick("mean", "sum", "none"), "label_smoothing": pick(0.0, 0.1), "z_loss": pick(0.0, 0.01)}
    options |= {"softcap": pick(None, 5.0), "target": pick.labels(rows, classes)}
    if name == "cross_entropy":
        return options | {"logits": pick.tensor(*rows, classes, std=3)}
    head = {"weight": pick.weight(classes, width), "bias": pick.maybe(classes), "logit_scale": pick(1.0, 0.5)}
    return options | head | {"x": pick.tensor(*rows, width)}


def logprobs(pick, _):
    rows, classes, width = pick.rows(), pick.size(), pick.size()
    options = {"temperature": pick(1.0, 0.7), "logit_scale": pick(1.0, 0.5), "softcap": pick(None, 5.0)}
    tensors = {"x": pick.tensor(*rows, width), "weight": pick.weight(classes, width), "bias": pick.maybe(classes)}
    return options | tensors | {"target": pick.labels(rows, classes), "return_entropy": pick(False, True)}


def matmul(pick, _):
    k, batch = pick.size(), pick((), (2,))
    return {"a": pick.tensor(*batch, pick.size(), k), "b": pick.tensor(*pick((), batch), k, pick.size())}


def layers(pick, name):
    rows, d_model, d_ff = pick.rows(), pick.size(), pick.size()
    up, down, activation = pick.weight(d_ff, d_model), pick.weight(d_model, d_ff), pick(*ACTIVATIONS)
    return {"x": pick.tensor(*rows, d_model)} | {
        "linear": {
            "weight": up,
            "bias": pick.maybe(d_ff),
            "activation": pick(None, activation),
            "residual": pick.maybe(*rows, d_ff),
        },
        "qkv": {
            "wq": pick.weight(2 * d_ff, d_model),
            "wk": up,
            "wv": up,
            "bq": pick.maybe(2 * d_ff),
            "bv": pick.maybe(d_ff),
        },
        "mlp": {"w1": up, "b1": pick.maybe(d_ff), "w2": down, "b2": pick.maybe(d_model), "activation": activation},
        "gated_mlp": {"w_gate": up, "w_up": pick.weight(d_ff, d_model), "w_down": down, "activation": activation},
    }[name]


def attention(pick, name):
    kv_heads, group_size, head_dim, queries = pick(1, 2), pick(1, 3), pick(8, 31, 40, 64, 80, 128), pick(1, pick.size())
    batch, heads, keys = pick(1, 2), kv_heads * group_size, pick(queries, pick.size())
    options = {"causal": pick(False, True), "window": pick(None, 5, (3, 20)), "softcap": pick(None, 4.0)}
    options |= {"scale": pick(None, 0.1), "sinks": pick.maybe(heads)}
    if name == "attention":
        mask = pick(None, uniform(batch, 1, queries, keys).then(lambda x: x > 0.3))
        k, v = (pick.tensor(batch, kv_heads, keys, head_dim) for _ in range(2))
        tensors = {"q": pick.tensor(batch, heads, queries, head_dim), "k": k, "v": v}
        return options | tensors | {"mask": mask, "bias": pick.maybe(1, pick(1, heads), queries, keys)}
    ends = list(
        itertools.accumulate([0, queries, *pick.draw(st.lists(st.sampled_from([0, 1, *EDGES[:7]]), max_size=3))])
    )
    k, v = (pick.tensor(ends[-1], kv_heads, head_dim) for _ in range(2))
    return options | {"q": pick.tensor(ends[-1], heads, head_dim), "k": k, "v": v, "cu_seqlens_q": fixed(ends)}


def group_norm(pick, name):
    samples, groups, spatial = pick(1, 2, 3), pick(1, 2, 4), pick((pick.size() + 6,), (5, pick.size() + 1), (3, 4, 5))
    channels = groups * pick(1, 3, 8, 10)
    options = {"groups": groups, "weight": pick.maybe(channels, mean=1, std=0.1), "bias": pick.maybe(channels)}
    options |= {"activation": pick(None, "silu", "mish")}
    if name == "group_norm":
        vectors = {"scale": pick.maybe(samples, channels), "shift": pick.maybe(samples, channels)}
        return options | vectors | {"x": pick.tensor(samples, channels, *spatial, mean=pick(0.0, 5.0))}
    inputs, kernel_size = pick(1, 4, 7), pick(1, 3)
    convolution = {
        "conv_weight": pick.weight(channels, inputs, *[kernel_size] * len(spatial)),
        "conv_bias": pick.maybe(channels),
    }
    return (
        options
        | convolution
        | {"x": pick.tensor(samples, inputs, *spatial), "stride": pick(1, 2), "padding": pick(0, 1)}
    )


def grouped_matmul(pick, _):
    sizes, k = [pick(0, 1, pick.size()) for _ in range(pick(1, 2, 5))], pick(pick.size(), 72)
    a, b = pick.tensor(sum(sizes) + pick(0, 0, 3), k), pick.tensor(len(sizes), k, pick(pick.size(), 136), std=k**-0.5)
    return {"a": a, "b": b, "offsets": fixed(list(itertools.accumulate(sizes)), pick(torch.int32, torch.int64))}


def moe(pick, _):
    rows, experts, gate = pick.rows(), pick(1, 3, 8), pick("halves", "halves", "interleaved", None)
    width, hidden, out = pick((pick.size(), pick.size(), pick.size()), (pick(8, 72), pick(24, 136), pick(16, 264)))
    top_k, first = pick(1, min(2, experts), experts), hidden * (2 if gate else 1)
    return {
        "x": pick.tensor(*rows, width),
        "indices": choices(rows, top_k, experts, remote=pick(0, 2)),
        "weights": pick.tensor(*rows, top_k, dtype=pick(None, torch.float32)),
        "w_gate_up": pick.tensor(experts, first, width, std=width**-0.5),
        "w_down": pick.tensor(experts, out, hidden, std=hidden**-0.5),
        "b_gate_up": pick.maybe(experts, first),
        "b_down": pick.maybe(experts, out),
        "gate": gate,
    } | pick({}, {"activation": pick("gelu", "gelu_tanh", "relu2")}, {"alpha": 1.702, "up_offset": float(bool(gate))})


def causal_conv(pick, _):
    channels, taps, lengths = pick.size(), pick(2, 3, 4, 4, 8), [pick(0, 1, pick.size()) for _ in range(pick(1, 3))]
    offsets = list(itertools.accumulate([pick(0, 0, 2), *lengths]))
    cu_seqlens = pick(None, fixed(offsets, pick(torch.int32, torch.int64)))
    rows = (len(lengths), pick(1, pick.size())) if cu_seqlens is None else (1, offsets[-1] + pick(1, 3))
    return {
        "x": pick.tensor(*rows, channels),
        "weight": pick.weight(channels, taps),
        "bias": pick.maybe(channels),
        "activation": pick(None, "silu"),
        "initial_state": pick.maybe(len(lengths), channels, taps - pick(0, 1)),
        "cu_seqlens": cu_seqlens,
        "return_state": pick(False, True),
        "starts": pick(None, uniform(*rows).then(lambda x: x < 0.15)),
    }


def recurrence(pick, name):
    key_heads, lengths = pick(1, 2), [pick(0, 1, pick.size(), 130) for _ in range(pick(1, 3))]
    is_packed, widths = pick(False, True), pick((16, 8), (24, 72), (5, 17))
    tokens = (1, sum(lengths) + pick(1, 3)) if is_packed else (len(lengths), pick(1, pick.size()))
    options = {"lengths": lengths if is_packed else (), "states": pick(False, True), "starts": pick(0.0, 0.1)}
    if name != "ssd":
        shape = *tokens, key_heads, key_heads * pick(1, 3)
        return delta_case("", shape, *widths, **options, normalize_qk=pick(False, True)).arguments
    # The gradient of `a` has one number for each head, and a few numbers' errors cannot be judged by the baseline's.
    heads = pick(key_heads, 3 * key_heads, 24)
    options |= {"skip": pick(False, True), "learns_a": heads == 24}
    return ssd_case("", (*tokens, key_heads, heads), *widths, **options).arguments


def gated_norm(pick, _):
    width, groups = pick.size() + 4, pick(1, 1, 3)
    shape = (*pick.rows(), groups * width)
    tensors = {"x": pick.tensor(*shape), "gate": pick.tensor(*shape, std=2), "weight": pick.tensor(shape[-1], mean=1)}
    options = {"norm_before_gate": pick(False, True), "activation": pick("silu", "sigmoid")}
    return tensors | options | {"group_size": pick(None, width)}


BUILDERS = {
    **dict.fromkeys(("rms_norm", "add_rms_norm", "layer_norm", "add_layer_norm"), norm),
    **dict.fromkeys(("swiglu", "geglu"), gate),
    **dict.fromkeys(("cross_entropy", "linear_cross_entropy"), loss),
    **dict.fromkeys(("linear", "qkv", "mlp", "gated_mlp"), layers),
    **dict.fromkeys(("attention", "attention_varlen"), attention),
    **dict.fromkeys(("group_norm", "conv_group_norm"), group_norm),
    "softmax": softmax,
    "rope": rope,
    "matmul": matmul,
    "grouped_matmul": grouped_matmul,
    "moe": moe,
    **dict.fromkeys(("gated_delta_rule", "ssd"), recurrence),
    "causal_conv1d": causal_conv,
    "gated_rms_norm": gated_norm,
    "token_logprobs": logprobs,
}


@st.composite
def calls(draw, name):
    return Case(name, **BUILDERS[name](Picker(draw), name))
