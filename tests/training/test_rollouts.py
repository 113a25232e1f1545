"""A model that a trainer has hooked or wrapped generates on our loop, and keeps its analysis from step to step."""

import gc
import importlib
import weakref

import accelerate
import pytest
import torch
from decoding import exactly, left_padded, model_of
from support import DEVICE
from tiny import assert_near, tokenizer, tokens, with_adapters
from training.test_trainers import STEPS, assert_same_outcome, flattened, logged, settings, text
from training.test_trl import lora, trainer_of

import megawatt
from megawatt.engines.decode.cache import DecodeCache
from megawatt.patch.integrations.transformers.decoding import analysis

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("reference_ops")]
GREEDY = {"do_sample": False, "min_new_tokens": 3}


@pytest.fixture
def analyses(monkeypatch):
    """Lists each analysis that is made."""
    made, init = [], analysis.ModelAnalysis.__init__
    monkeypatch.setattr(analysis.ModelAnalysis, "__init__", lambda self, *args: made.append(self) or init(self, *args))
    return made


def llama(**changes):
    return model_of("llama", num_hidden_layers=1, **changes)


def text_of(model):
    return model.generate(**left_padded(5), **exactly(6))


def assert_ours_generated(model):
    report = megawatt.explain(model)
    assert report.backends["decode"] == ["triton"]
    assert "stock loop" not in str(report)
    assert "layer by layer" not in str(report)


def checkpointed(model):
    model.gradient_checkpointing_enable()
    return model.train()


def with_fused_head(model):
    trl.trainer.utils.add_fused_lm_head(model)
    return model


def mixed(model):
    return accelerate.Accelerator(mixed_precision="bf16", cpu=DEVICE == "cpu").prepare(model)


def after_hidden_states(model):
    model(tokens(1, 3), output_hidden_states=True)
    return model


def unwrapped_again(model):
    return accelerate.utils.extract_model_from_parallel(mixed(with_fused_head(model)), keep_fp32_wrapper=False)


PREPARATIONS = [checkpointed, with_fused_head, after_hidden_states, unwrapped_again]


@pytest.mark.parametrize("prepare", PREPARATIONS)
def test_a_prepared_model_gives_the_text_of_the_plain_one(prepare, analyses):
    ours = prepare(megawatt.optimize(llama()))
    assert torch.equal(text_of(ours), text_of(llama()))
    assert_ours_generated(ours)
    assert not isinstance(analyses[-1].network, str)  # which the megakernel would run
    assert ours.is_gradient_checkpointing == (prepare is checkpointed)


@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize("order", ["optimize first", "optimize last", "Decoder alone"])
def test_the_autocast_of_a_wrapper_is_kept(order, backend):
    stock, prompt = llama(), tokens(2, 4)
    ours = checkpointed(mixed(with_fused_head(megawatt.optimize(llama()) if order == "optimize first" else llama())))
    decoder = megawatt.Decoder(megawatt.optimize(ours) if order == "optimize last" else ours)
    with megawatt.use_backend(backend, ops={"decode"}), torch.no_grad():
        found = torch.stack((decoder.prefill(prompt[:, :3]), decoder.step(prompt[:, 3])), 1)
        assert_near(found, stock(prompt).logits[:, 2:], 5e-2)
    engine = decoder._step_state.session.engine
    assert (engine.plan.why_not_fused is None) == (backend == "triton")
    assert engine.cache.pages[0][0].dtype == torch.bfloat16
    assert torch.equal(found, found.bfloat16().float())


@pytest.mark.parametrize("kind", ["hook", "inner wrapper", "outer wrapper"])
def test_the_user_s_code_beside_a_trainer_s_runs_for_every_token(kind):
    model, calls = checkpointed(megawatt.optimize(llama())).eval(), []
    text_of(model)
    if kind == "hook":
        model.get_input_embeddings().register_forward_hook(lambda *_: calls.append(1))
    else:
        inner = (with_fused_head(model) if kind == "outer wrapper" else model).forward
        model.forward = lambda *args, attention_mask, **kwargs: (
            calls.append(1) or inner(*args, attention_mask=attention_mask, **kwargs)
        )
        with_fused_head(model) if kind == "inner wrapper" else None
    text_of(model)
    assert len(calls) == 6


def test_each_state_that_a_trainer_switches_between_is_analysed_once(analyses):
    stock, ours = (with_adapters(each, task_type="CAUSAL_LM") for each in (llama(), megawatt.optimize(llama())))
    texts = []
    for _ in range(3):
        checkpointed(ours).gradient_checkpointing_disable()
        texts.append(text_of(ours))
        assert torch.equal(texts[-1], text_of(stock))
        assert torch.equal(text_of(checkpointed(ours).eval()), texts[-1])
        with ours.disable_adapter():
            assert torch.equal(text_of(ours), text_of(llama()))
        for weight in (x for model in (stock, ours) for x in model.parameters() if x.requires_grad):
            weight.data *= 1.5
    assert not torch.equal(texts[0], texts[-1])
    assert len(analyses) == 3
    assert_ours_generated(ours)


@pytest.mark.parametrize("in_training_mode", [True, False])
def test_the_cache_is_freed_before_the_training_pass(in_training_mode, monkeypatch):
    pages, allocate = [], DecodeCache.allocate_pages

    def noted(self, *args):
        pages.extend(map(weakref.ref, pair := allocate(self, *args)))
        return pair

    monkeypatch.setattr(DecodeCache, "allocate_pages", noted)
    model = megawatt.optimize(llama()).train(in_training_mode)
    text_of(model)
    gc.disable()
    try:
        text_of(model)
        assert (pages[-1]() is None) == in_training_mode
        model.train()(tokens(1, 3))
        assert pages[-1]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("given", ["a cache", "embeddings"])
def test_a_prepared_model_continues_a_cache_and_takes_embeddings(given):
    def run(model):
        first = model.generate(tokens(1, 4), **exactly(3), return_dict_in_generate=True)
        prompt, name = torch.cat((first.sequences, tokens(1, 2)), 1), list(first)[-1]
        if given == "a cache":
            return model.generate(prompt, **exactly(4), **{name: first[name]})
        return model.generate(inputs_embeds=model.get_input_embeddings()(prompt).detach(), **exactly(4))

    ours = checkpointed(with_fused_head(megawatt.optimize(llama())))
    assert torch.equal(run(ours), run(llama()))
    assert_ours_generated(ours)


def test_an_analysis_neither_outlives_its_model_nor_keeps_replaced_weights():
    model = megawatt.optimize(llama())
    text_of(model)
    head = weakref.ref(model.lm_head.weight)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    text_of(model)
    assert head() is None
    head, model = weakref.ref(model.lm_head.weight), None
    gc.collect()
    assert head() is None


def policy_trainer(name, model, folder, adapters, **options):
    class Greedy(getattr(trl, f"{name}Trainer")):
        """Sampling keeps stock's distribution and not its stream, so a group's rows differ in their prompts instead."""

        def _generate_and_score_completions(self, inputs):
            return super()._generate_and_score_completions([{"prompt": text(at, 2 + at)} for at in range(len(inputs))])

    config = settings(folder, num_generations=2, max_completion_length=3, generation_kwargs=GREEDY, **options)
    arguments = {"reward_funcs": lambda completions, **_: [0.0, 1.0], "peft_config": adapters}
    return trainer_of(name, model, [{"prompt": "w3"}] * STEPS, config, Greedy, **arguments)


def gkd_trainer(_, model, folder, adapters):
    gkd, words = importlib.import_module("trl.experimental.gkd"), tokenizer()
    words.chat_template = "{% for turn in messages %}{{ turn.content }} {% endfor %}"
    turns = (
        [{"role": "user", "content": text(at, 2 + at % 2)}, {"role": "assistant", "content": "w3"}] for at in range(10)
    )
    trainer = gkd.GKDTrainer(
        model,
        teacher_model=llama(initializer_range=0.3),
        args=gkd.GKDConfig(**settings(folder, lmbda=1.0, max_new_tokens=3)),
        train_dataset=datasets.Dataset.from_list([{"messages": each} for each in turns]),
        processing_class=words,
        peft_config=adapters,
    )
    trainer.generation_config.update(**GREEDY, temperature=1.0, top_k=None)
    return trainer


@pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
@pytest.mark.parametrize(
    ("name", "has_adapters", "optimizes_first", "options"),
    [
        ("GRPO", True, False, {"beta": 0.1}),
        ("GRPO", False, True, {"cast_lm_head_to_fp32": True}),
        ("RLOO", True, True, {}),
        ("GKD", True, True, {}),
        ("GKD", False, False, {}),
    ],
    ids=str,
)
def test_a_trainer_s_rollouts_are_ours_and_give_the_stock_losses(
    name, has_adapters, optimizes_first, options, tmp_path, analyses
):
    outcomes, make = [], gkd_trainer if name == "GKD" else policy_trainer
    for is_ours in (False, True):
        model = llama(tie_word_embeddings=True).train()
        model = megawatt.optimize(model) if is_ours and optimizes_first else model
        trainer = make(name, model, tmp_path, lora() if has_adapters else None, **options)
        if is_ours and not optimizes_first:
            megawatt.optimize(trainer.model)
        start = flattened(trainer.model)
        trainer.train()
        outcomes.append((logged(trainer), flattened(trainer.model) - start))
    assert_same_outcome(*reversed(outcomes), 1e-4)
    assert_ours_generated(trainer.model)
    assert len(analyses) == 1
