"""TRL's trainers, given an optimized model, give the stock losses, gradient norms and final weights."""

import copy

import peft
import pytest
import torch
import transformers
from support import DEVICE
from tiny import DELTA, SIZES, WORDS, build, tokenizer
from training.test_trainers import STEPS, assert_ran_on, assert_same_outcome, flattened, logged, settings, text

import megawatt
from megawatt.harness import models
from megawatt.patch.flat.batch import FlatBatch
from megawatt.patch.integrations.transformers.recurrent.packing import documents_one_by_one
from megawatt.patch.optimize import suspended

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
SFT_METRICS = ("mean_token_accuracy", "entropy")
TEXTS = [{"text": text(at, 3 + at % 5)} for at in range(30)]
PAIRS = [
    {"prompt": text(at, 2 + at % 2), "chosen": f" {text(at + 50, 3)}", "rejected": f" {text(at + 99, 1)}"}
    for at in range(10)
]


def lora(**changes):
    """Returns adapters whose B does not start at zero, so that using or skipping them shows in the first step."""
    options = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    return peft.LoraConfig(**options | changes)


def trainer_of(name, model, rows, config, kind=None, **arguments):
    return (kind or getattr(trl, f"{name}Trainer"))(
        model,
        args=getattr(trl, f"{name}Config")(**config),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer(),
        **arguments,
    )


def assert_same_training(make_trainer, *metrics, family="llama", tolerance=1e-4, interpret=False):
    """Trains `make_trainer(model)` on an optimized model and on a stock one, and returns the former trainer.

    A run takes the interpreter about 20 s, so without a GPU the fused ops run their references unless `interpret`.
    """
    backend, trainers, outcomes = "triton" if interpret or DEVICE != "cpu" else "reference", [], []
    for prepare in (megawatt.optimize, lambda model: model):
        trainers.append(trainer := make_trainer(prepare(build(family, num_hidden_layers=1))))
        start = flattened(trainer.model)
        with megawatt.use_backend(backend):
            trainer.train()
        assert len(logged(trainer, *metrics)) == (2 + len(metrics)) * STEPS
        outcomes.append((logged(trainer, *metrics), flattened(trainer.model) - start))
    assert_same_outcome(*outcomes, tolerance)
    assert_ran_on(backend, trainers[0].model, ("attention", "rms_norm", "token_logprobs"))
    return trainers[0]


def assert_adapters_are_fused(trainer):
    explanation = megawatt.explain(trainer.model)
    assert explanation.share == 1, explanation


@pytest.mark.parametrize(
    "options", [{}, {"packing": True}, {"packing": True, "gradient_checkpointing": False}], ids=str
)
def test_sft_of_all_weights(options, tmp_path):
    config = settings(tmp_path, max_length=16, **options)
    assert_same_training(lambda model: trainer_of("SFT", model, TEXTS, config), *SFT_METRICS, interpret=True)


def test_sft_of_experts_skips_the_padding_beside_its_auxiliary_loss(tmp_path, monkeypatch):
    def trainer_for(model):
        # TRL leaves the padding out of its head only where it uses Triton.
        monkeypatch.setattr("trl.trainer.utils._use_triton", lambda _: DEVICE != "cpu" or "_megawatt" in vars(model))
        return trainer_of("SFT", model, TEXTS, config)

    routers, run = [], FlatBatch.run
    monkeypatch.setattr(FlatBatch, "run", lambda self, *args: routers.append(args[1].routers) or run(self, *args))
    config = settings(tmp_path, router_aux_loss_coef=1.0, pad_to_multiple_of=16)
    ours = assert_same_training(trainer_for, "aux_loss", family="mixtral", interpret=True)
    assert not megawatt.explain(ours.model).fallbacks
    assert routers.count(1) == STEPS


@pytest.mark.parametrize("packing", [False, True])
def test_sft_of_a_recurrent_model_keeps_its_documents_apart(packing, tmp_path):
    def trainer_for(model):
        return trainer_of("SFT", model, TEXTS, settings(tmp_path, max_length=16, packing=packing), peft_config=lora())

    trainers = [trainer_for(prepare(build("qwen3_5_text", **DELTA))) for prepare in (megawatt.optimize,) * 2]
    with megawatt.use_backend("reference"):
        trainers[0].train()
    with suspended(trainers[1].model), documents_one_by_one(trainers[1].model):
        trainers[1].train()
    torch.testing.assert_close(*(logged(trainer) for trainer in trainers), rtol=1e-4, atol=0)
    report = megawatt.explain(trainers[0].model)
    assert report.share == 1
    assert not any("whole" in text or "leak" in text for text in report.fallbacks.values())


UNROUNDED = {"pad_to_multiple_of": None}
REENTRANT = {"gradient_checkpointing_kwargs": {"use_reentrant": True}}
# The model's family, the side of the padding, and what differs in the adapters and in the trainer's settings.
RECIPES = {
    "TRL's defaults": ("qwen3", None, {}, {}),
    "reentrant, left padding": ("llama", "left", {}, REENTRANT),
    "rsLoRA, no checkpointing, biases": ("qwen2", "right", {"use_rslora": True}, {"gradient_checkpointing": False}),
    "DoRA, left padding": ("llama", "left", {"use_dora": True}, {}),
    "offloaded activations": ("llama", "right", {}, {"activation_offloading": True}),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_sft_with_adapters_that_the_trainer_adds(recipe, tmp_path):
    family, side, adapters, options = RECIPES[recipe]
    if "activation_offloading" in options and DEVICE == "cpu":
        pytest.skip("TRL offloads from a GPU")

    def make_trainer(model):
        collator = side and transformers.DataCollatorForSeq2Seq(tokenizer())
        if collator:
            collator.tokenizer.padding_side = side
        config = settings(tmp_path, **options)
        return trainer_of("SFT", model, TEXTS, config, data_collator=collator, peft_config=lora(**adapters))

    ours = assert_same_training(make_trainer, *SFT_METRICS, family=family, interpret=recipe in list(RECIPES)[:2])
    masks = torch.cat([batch["attention_mask"][:, [0, -1]] for batch in ours.get_train_dataloader()])
    assert masks.all(0).tolist() == [side != "left", side == "left"]
    if "use_dora" not in adapters:
        assert_adapters_are_fused(ours)


def test_sft_with_adapters_under_autocast(tmp_path):
    config = settings(tmp_path, bf16=True, learning_rate=1e-3, adam_epsilon=0.1, **UNROUNDED)
    ours = assert_same_training(
        lambda model: trainer_of("SFT", model, TEXTS, config, peft_config=lora()), tolerance=2e-2
    )
    assert_adapters_are_fused(ours)


def test_sft_trains_a_head_that_was_resized_after_optimize(tmp_path):
    new_token = SIZES["vocab_size"] + 2
    rows = [{"input_ids": [3 + at, new_token, *range(4, 6 + at % 3)]} for at in range(10)]

    def make_trainer(model):
        torch.manual_seed(1)
        model.resize_token_embeddings(new_token + 1, mean_resizing=False)
        adapters = lora(modules_to_save=["embed_tokens", "lm_head"])
        return trainer_of("SFT", model, rows, settings(tmp_path, **UNROUNDED), peft_config=adapters)

    ours = assert_same_training(make_trainer)
    head = ours.model.get_output_embeddings()
    assert not torch.equal(head.weight[new_token], head.original_module.weight[new_token])


def test_dpo_of_all_weights_beside_a_copy(tmp_path):
    config = settings(tmp_path, per_device_train_batch_size=1)
    assert_same_training(
        lambda model: trainer_of("DPO", model, PAIRS, config, ref_model=copy.deepcopy(model)),
        "rewards/margins",
        interpret=True,
    )


@pytest.mark.parametrize("name", ["DPO", "KTO"])
def test_the_reference_pass_disables_the_adapters_between_two_enabled_passes(name, tmp_path):
    """The reference pass runs between the forward and its recomputation. A reward is the difference of the two."""
    unpaired = [
        {"prompt": pair["prompt"], "completion": pair["chosen" if at % 2 else "rejected"], "label": at % 2 == 1}
        for at, pair in enumerate(PAIRS)
    ]
    rows, batch_size = (PAIRS, 1) if name == "DPO" else (unpaired, 2)
    config = settings(tmp_path, per_device_train_batch_size=batch_size, train_sampling_strategy="sequential")
    ours = assert_same_training(
        lambda model: trainer_of(name, model, rows, config, peft_config=lora()),
        "rewards/chosen",
        "rewards/rejected",
        interpret=name == "DPO",
    )
    assert ours.ref_model is None
    assert abs(ours.state.log_history[0]["rewards/chosen"]) > 1e-2
    assert_adapters_are_fused(ours)


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_each_rollout_sees_the_adapters_of_the_step_before(name, tmp_path):
    class Greedy(getattr(trl, f"{name}Trainer")):
        """Sampling keeps stock's distribution and not its stream, so a group's rows differ in their prompts instead."""

        def _generate_and_score_completions(self, inputs):
            return super()._generate_and_score_completions([{"prompt": text(at, 2 + at)} for at in range(len(inputs))])

    rollouts = []

    def reward(completion_ids, **_):
        rollouts.append(completion_ids)
        return [0.0, 1.0]

    greedy = {"do_sample": False, "min_new_tokens": 2}
    config = settings(tmp_path, num_generations=2, max_completion_length=2, generation_kwargs=greedy, beta=0.1)
    rows = [{"prompt": WORDS[3]}] * STEPS
    ours = assert_same_training(
        lambda model: trainer_of(name, model, rows, config, Greedy, reward_funcs=reward, peft_config=lora()), "kl"
    )
    assert rollouts[:STEPS] == rollouts[STEPS:]
    assert rollouts[0] != rollouts[1] != rollouts[STEPS - 1]  # the prompts are the same, so the adapters differ
    assert_adapters_are_fused(ours)


def loss_curve(folder, optimized):
    """Returns 300 losses of SFTTrainer with its defaults and adapters, on rows of 40 to 500 bytes of Python."""
    lengths = torch.randint(40, 501, (300 * 8,), generator=torch.Generator().manual_seed(0)).tolist()
    source = models.byte_batches(300, 8, 500, "cpu").flatten(0, 1).tolist()
    rows = [{"input_ids": row[:length]} for row, length in zip(source, lengths, strict=True)]
    shape = models.QWEN3_06B.shape | {"num_hidden_layers": 2, "vocab_size": 256, "tie_word_embeddings": False}
    model = models.QWEN3_06B._replace(shape=shape).build(DEVICE)
    run = {"max_steps": 300, "per_device_train_batch_size": 8, "bf16": True}
    config = settings(folder, **run, learning_rate=2e-4, warmup_steps=30, adam_epsilon=1e-8)
    adapters = lora(r=16, lora_alpha=32, init_lora_weights=True)
    trainer = trainer_of("SFT", megawatt.optimize(model) if optimized else model, rows, config, peft_config=adapters)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    assert bool(megawatt.explain(trainer.model).backends) == optimized
    return torch.tensor(logged(trainer)[:300])


@pytest.mark.slow
@pytest.mark.gpu
def test_300_steps_of_sft_follow_the_stock_loss_curve(tmp_path):
    stock, ours = loss_curve(tmp_path, False), loss_curve(tmp_path, True)
    gaps = (ours - stock).abs()
    print(f"loss {stock[0]:.3f} to {stock[-20:].mean():.3f}; ours is {gaps.mean():.4f} off, at most {gaps.max():.4f}")
    assert stock[-20:].mean() < 0.6 * stock[0]
    assert gaps.mean() < 0.005 * stock.mean()
    assert (gaps < 0.02 * stock).all()
