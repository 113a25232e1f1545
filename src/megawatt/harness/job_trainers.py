"""The trainers of the benchmarks that compute the loss, or take the step, in a way of their own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megawatt.harness.training import Trainer


class EncoderTrainer(Trainer):
    """Runs forward and backward without an optimizer step."""

    def loss(self, batch: dict[str, Any]) -> Tensor:
        return F.mse_loss(self.model(batch["src"]).float(), batch["target"])

    def update(self) -> None:
        self.optimizer.zero_grad()


class GptTrainer(Trainer):
    def loss(self, batch: dict[str, Any]) -> Tensor:
        with torch.autocast(batch["labels"].device.type, torch.bfloat16):
            loss: Tensor = self.model(batch["input_ids"], batch["labels"])[1]
        return loss


class LogitsTrainer(Trainer):
    """Takes the loss in the training loop, from the logits of all tokens but the last."""

    def loss(self, batch: dict[str, Any]) -> Tensor:
        logits = self.model(batch["input_ids"])[:, :-1].float()
        return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), batch["labels"][:, 1:].flatten())


class ClassifierTrainer(EncoderTrainer):
    def loss(self, batch: dict[str, Any]) -> Tensor:
        with torch.autocast(batch["images"].device.type, torch.bfloat16):
            return F.cross_entropy(self.model(batch["images"]), batch["classes"])


class DenoisingTrainer(Trainer):
    def loss(self, batch: dict[str, Any]) -> Tensor:
        return F.mse_loss(self.model(**batch).sample.float(), batch["sample"].float())


class FlowMatchingTrainer(Trainer):
    """Takes a step as the LoRA scripts of diffusers do: under autocast, and with clipped gradients."""

    def loss(self, batch: dict[str, Any]) -> Tensor:
        inputs = dict(batch)
        target = inputs.pop("target")
        with torch.autocast(target.device.type, torch.bfloat16):
            (prediction,) = self.model(**inputs, return_dict=False)
        return F.mse_loss(prediction.float(), target.float())

    def update(self) -> None:
        nn.utils.clip_grad_norm_(self.optimizer.param_groups[0]["params"], 1.0)
        super().update()
