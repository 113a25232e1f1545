"""The loop with drafts, on an engine whose logits are a table: its text, its distribution, its cache and its cost."""

import itertools

import pytest
import torch
import transformers
from support import DEVICE, has_megakernel

from megawatt.engines.decode.cache import DecodeCache
from megawatt.engines.decode.drafts import MAX_POSITIONS, Assistant, DraftLoop, PromptLookup
from megawatt.engines.decode.loop import DecodeLoop, LoopOptions
from megawatt.engines.decode.megakernel.sampler import CudaSampler
from megawatt.engines.decode.sampling import SamplingOptions, TokenSampler

VOCAB = 12
PROMPT = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5]


def table_of(seed=0, vocab=VOCAB, scale=2.0):
    return scale * torch.randn((vocab,) * 3, generator=torch.Generator().manual_seed(seed))


class TableEngine:
    """Its logits follow from the last two tokens in its cache, which has a recurrent state's limit on rollbacks."""

    is_healthy, position_cost = True, 0.01

    def __init__(self, table, prompt=PROMPT):
        self.table, self.tokens, self.widths = table.to(DEVICE), list(prompt), []
        self.cache = DecodeCache(1, self.table.device, history=MAX_POSITIONS)
        self.cache.allocate_state(0, (1,))
        self.cache.begin({0: len(prompt)}, 1)
        self.logits = self.table[prompt[-2], prompt[-1]][None]

    def step(self, tokens, rows, running):
        assert self.cache.has_room(rows)
        self.tokens[self.cache.lengths[0] :] = tokens.tolist()
        self.widths.append(len(rows))
        return torch.stack([self.table[pair] for pair in itertools.pairwise(self.tokens[-len(rows) - 1 :])])

    def check(self):
        pass

    @property
    def held(self):
        return self.tokens[: self.cache.lengths[0]]


def sampler_of(engine, options):
    kind = CudaSampler if has_megakernel() else TokenSampler
    return kind(options, torch.tensor([engine.tokens], device=DEVICE), len(engine.table))


def assistant_of(table, prompt=PROMPT, max_length=10_000):
    return Assistant(TableEngine(table, prompt), len(table), max_length, 0.1)


DRAFTERS = {
    "lookup": lambda _, prompt=PROMPT: PromptLookup(prompt, 10),
    "assistant": lambda table, prompt=PROMPT: assistant_of(table + table_of(1, len(table), 0.3), prompt),
    "wider assistant": lambda table: assistant_of(torch.nn.functional.pad(table, (0, 3) * 3, value=9.0)),
    "narrower assistant": lambda table: assistant_of(table[:-2, :-2, :-2]),
}


def plain_text(table, options, seed=0):
    torch.manual_seed(seed)
    engine = TableEngine(table)
    return [token for _, (token,) in DecodeLoop(engine, sampler_of(engine, options), engine.logits, LoopOptions())]


def drafted(table, options, drafter, seed=0, choose=None, prompt=PROMPT):
    torch.manual_seed(seed)
    engine = TableEngine(table, prompt)
    loop = DraftLoop(engine, sampler_of(engine, options), engine.logits, drafter, choose)
    steps = list(loop)
    text = [token for _, (token,) in steps]
    assert torch.cat([on_device for on_device, _ in steps]).tolist() == text
    assert engine.held == prompt + text[:-1]
    return text, engine, loop


PADDED = ["wider assistant", "narrower assistant"]
OPTIONS = {
    "greedy": SamplingOptions(70),
    "penalised": SamplingOptions(70, repetition_penalty=3.0),
    "ending": SamplingOptions(200, 37, (7, 8), -1, do_sample=True, temperature=0.3),
    "sampled": SamplingOptions(1100, 0, (), 0, 1.3, True, 0.5, 6, 0.9, 0.05),  # past one draw of uniforms
}


@pytest.mark.parametrize(
    ("name", "drafter"), [*itertools.product(OPTIONS, ["lookup", "assistant"]), *(("ending", x) for x in PADDED)]
)
def test_the_text_is_the_plain_loop_s_from_the_same_seed(name, drafter):
    table, options = table_of(), OPTIONS[name]
    text, engine, loop = drafted(table, options, DRAFTERS[drafter](table))
    assert text == plain_text(table, options)
    assert loop.has_ended == (name == "ending")
    assert 1 < max(engine.widths) <= MAX_POSITIONS


@pytest.mark.parametrize("drafter", ["lookup", "assistant"])
@pytest.mark.slow
def test_it_may_end_at_any_token(drafter):
    table = table_of()
    expected = plain_text(table, SamplingOptions(40))
    for count in range(1, 41):
        assert drafted(table, SamplingOptions(count), DRAFTERS[drafter](table))[0] == expected[:count]
        engine = TableEngine(table)
        steps = iter(DraftLoop(engine, sampler_of(engine, OPTIONS["greedy"]), engine.logits, DRAFTERS[drafter](table)))
        assert len(list(itertools.islice(steps, count))) == count
        steps.close()
        assert engine.held == PROMPT + expected[: count - 1]


@pytest.mark.parametrize("drafter", ["lookup", "assistant"])
@pytest.mark.parametrize("stop", [1, 30, 33])
def test_the_caller_chooses_from_the_generated_positions_alone(drafter, stop):
    table, given = table_of(), []

    def choose(logits):
        given.append(logits.clone())
        return logits.argmin(1) if len(given) % 11 == 0 else logits.argmax(1), len(given) == stop

    text, engine, loop = drafted(table, OPTIONS["greedy"], DRAFTERS[drafter](table), choose=choose)
    assert (len(text), loop.has_ended) == (stop, True)
    expected = [table[pair] for pair in itertools.pairwise(PROMPT[-2:] + text[:-1])]
    assert torch.equal(torch.cat(given).cpu(), torch.stack(expected))
    assert stop == 1 or max(engine.widths) > 1


def stock_probabilities(table, prompt, count, temperature):
    """Returns the probability of each text of `count` tokens, by the processors of transformers."""
    processors = transformers.LogitsProcessorList([
        transformers.RepetitionPenaltyLogitsProcessor(1.5),
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(3),
        transformers.TopPLogitsWarper(0.93),
        transformers.MinPLogitsWarper(0.15),
    ])  # fmt: skip
    texts, chances = torch.tensor([prompt]), torch.ones(1)
    for _ in range(count):
        chances = (chances[:, None] * processors(texts, table[texts[:, -2], texts[:, -1]]).softmax(1)).flatten()
        tokens = torch.arange(len(table)).repeat(len(texts))
        texts = torch.cat((texts.repeat_interleave(len(table), 0), tokens[:, None]), 1)
    return chances


@pytest.mark.parametrize("drafter", ["lookup", "assistant"])
@pytest.mark.slow
def test_sampling_keeps_the_model_s_distribution(drafter):
    table, prompt, count, runs = table_of(3, 4, 1.0), [0, 1, 0, 0, 1, 1, 0], 4, 1000
    options, counts, verified = (
        SamplingOptions(count, 0, (), 0, 1.5, True, 0.8, 3, 0.93, 0.15),
        torch.zeros(4**count),
        0,
    )
    for seed in range(runs):
        guesser = DRAFTERS[drafter](table, prompt)
        guesser.length = lambda limit, _: max(limit, 0)  # whether or not it pays
        text, engine, _ = drafted(table, options, guesser, seed, prompt=prompt)
        counts[int("".join(map(str, text)), 4)] += 1
        verified += max(engine.widths) > 1
    assert verified == runs

    def p_value(temperature):
        """Pearson's test, with all rare texts as one."""
        expected = runs * stock_probabilities(table, prompt, count, temperature)
        is_common = expected >= 5
        found, expected = (torch.cat((x[is_common], x[~is_common].sum()[None])) for x in (counts, expected))
        statistic = ((found - expected).square() / expected.clamp(min=1e-9)).sum()
        return torch.special.gammaincc(is_common.sum() / 2, statistic / 2)

    assert p_value(0.8) > 1e-3
    assert p_value(1.3) < 1e-6  # so the test can fail


@pytest.mark.parametrize("drafter", ["lookup", "assistant"])
def test_drafts_grow_where_they_are_right_and_pause_where_they_are_not(drafter):
    table = table_of()
    _, engine, _ = drafted(
        table, SamplingOptions(400), DRAFTERS[drafter](table) if drafter == "lookup" else assistant_of(table)
    )
    assert len(engine.widths) < 90
    guesser = PromptLookup(PROMPT, 10) if drafter == "lookup" else assistant_of(table)
    _, engine, _ = drafted(0 * table, SamplingOptions(400, do_sample=True), guesser)
    assert sum(width > 1 for width in engine.widths) < 30


def test_an_assistant_stays_within_its_length_and_a_lookup_within_its_count():
    table, assistant = table_of(), assistant_of(table_of(), max_length=30)
    assert drafted(table, OPTIONS["greedy"], assistant)[0] == plain_text(table, OPTIONS["greedy"])
    assert len(assistant._engine.tokens) == 30
    assert max(drafted(table, OPTIONS["greedy"], PromptLookup(PROMPT, 3))[1].widths) == 4


@pytest.mark.parametrize("max_ngram", [1, 2, 4])
def test_a_lookup_finds_the_first_match_of_the_longest_ngram(max_ngram):
    words = [1, 256, 257, 65536, 0]  # whose bytes also match between tokens
    for picks in torch.randint(5, (100, 14), generator=torch.Generator().manual_seed(0)).tolist():
        prompt = [words[at] for at in picks]
        ends = (end for n in range(max_ngram, 0, -1) for end in range(n, 14) if prompt[end - n : end] == prompt[-n:])
        lookup = PromptLookup(prompt, 7, max_ngram)
        if (end := next(ends, None)) is None:
            assert lookup.length(7, 0.0) == 0
        else:
            assert lookup.draft(torch.zeros(1), 3, 1 << 20, None).tolist() == [prompt[-1], *(3 * prompt[end:])[:3]]
