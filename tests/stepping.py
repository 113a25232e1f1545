"""Steps a `Decoder` through given tokens, and judges its logits against the stock model's."""

import copy

import tiny
import torch

import megawatt
from megawatt.engines.decode.columns import MAX_POSITIONS
from megawatt.engines.decode.loop import run_step
from megawatt.measure.accuracy import check_accuracy

VOCAB_SIZE = 1001


def sized(hidden, intermediate, heads, kv_heads, head_dim, **changes):
    names = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"
    sizes = dict(zip(names, (hidden, intermediate, heads, kv_heads, head_dim), strict=True))
    rest = {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 4096, "initializer_range": hidden**-0.5}
    return sizes | rest | changes


def build(family, dtype, sizes):
    model = tiny.build(family, dtype, **sizes).eval()
    for name, weight in model.named_parameters():
        if family == "gemma4_text" and "q_norm" in name:  # its scores have no scale but the one that this learns
            weight.data *= len(weight) ** -0.5
    if top_k := getattr(model.config, "num_experts_per_tok", None) or getattr(model.config, "top_k_experts", None):
        _route_by_token(model, top_k)
    return model


@torch.no_grad()
def _route_by_token(model, top_k):
    """Makes each router choose by the token alone, with a wide margin, so that no rounding changes its choice.

    The embedding's first elements hold the choice. No layer writes them, and each router reads a permutation of them.
    """
    hidden, parameters = model.config.hidden_size, dict(model.named_parameters())
    routers = [
        x for name, x in parameters.items() if name.endswith((".gate.weight", "router.weight", "router.proj.weight"))
    ]
    if not routers:
        return
    count, embedding = len(routers[0]), model.get_input_embeddings().weight
    noise = torch.rand(len(embedding), count, device=embedding.device)
    embedding[:, :count] = embedding.std() * (noise + 3 * (noise >= noise.topk(top_k).values[:, -1:]))
    for name, x in parameters.items():
        if "router.bias" in name:
            x *= 0.02
        elif x.shape == (hidden,):
            x[:count] = 0 if "bias" in name else x.mean()
        elif any(part in name for part in ("o_proj", "out_proj", "down_proj")):
            x.narrow(-1 if x.shape[-1] == hidden and "experts" in name else -2, 0, count).zero_()
    for router in routers:
        router.zero_()[:, :count] = 2 * torch.eye(count)[torch.randperm(count)]


def left_padded(batch, length, device):
    mask = torch.arange(length) >= 3 * (torch.arange(batch)[:, None] % 8)
    return torch.randint(3, VOCAB_SIZE, (batch, length)).to(device), mask.long().to(device)


def stock_logits(model, ids, mask):
    """Runs each row alone, so that no padding reaches a recurrent state."""
    rows = [
        model(row[is_token][None], use_cache=False).logits[0] for row, is_token in zip(ids, mask.bool(), strict=True)
    ]
    return torch.stack([torch.nn.functional.pad(row, (0, 0, ids.shape[1] - len(row), 0)) for row in rows])


def stepped_logits(decoder, ids, mask, prompt):
    decoder.prefill(ids[:, :prompt], mask[:, :prompt])
    return torch.stack([decoder.step(ids[:, at]) for at in range(prompt, ids.shape[1])], 1)


def prefilled(model, ids, mask=None, **options):
    """Returns an engine whose cache holds the prompts, and can be rolled back over a draft."""
    analysis = megawatt.Decoder(model, **options)._analyses.current()
    session = analysis.acquire(*ids.shape, MAX_POSITIONS)
    session.prefill(ids, [0] * len(ids) if mask is None else (1 - mask).sum(1).tolist(), 1, False)
    return session.engine


def drafted_logits(engine, ids, drafts):
    """Returns the logits of a row's last tokens. Each draft is its number of right tokens, and of wrong ones after."""
    logits, at = [], ids.shape[1] - sum(right for right, _ in drafts)
    for right, wrong in drafts:
        tokens = torch.cat((ids[0, at : at + right], ids[0, :wrong]))
        logits.append(run_step(engine, tokens, [0] * len(tokens))[:right].clone())
        engine.cache.rollback([wrong])
        at += right
    engine.check()
    return torch.cat(logits)[None]


def assert_accurate(found, stock, ids, mask):
    """Holds each of the last steps' logits to the accuracy rule. `stock` is a dense model in the dtype that ran."""
    steps, wide = found.shape[1], copy.deepcopy(stock).double()
    wide.config._experts_implementation_internal = "eager"  # the grouped GEMM takes no float64
    plain, exact = (stock_logits(each, ids, mask)[:, -steps:] for each in (stock, wide))
    found = found.to(plain.dtype)
    errors = [check_accuracy(f"step {at}", found[:, at], plain[:, at], exact[:, at], 2) for at in range(steps)]
    missed = [error for error in errors if not error.ok]
    assert not missed, f"{len(missed)} steps miss it: {missed[:3]}"
