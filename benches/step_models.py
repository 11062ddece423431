"""The models that step.py trains, each with a function that computes its loss on one batch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

LossFunction = Callable[[nn.Module], Tensor]


def build_resnet50(batch_size: int | None) -> tuple[nn.Module, LossFunction]:
    import torchvision

    model = torchvision.models.resnet50().to(memory_format=torch.channels_last)
    images = torch.randn(batch_size or 64, 3, 224, 224).contiguous(
        memory_format=torch.channels_last
    )
    labels = torch.randint(1000, images.shape[:1])
    return model, lambda wrapped_model: nn.functional.cross_entropy(wrapped_model(images), labels)


def build_gpt2(batch_size: int | None) -> tuple[nn.Module, LossFunction]:
    from transformers import GPT2Config, GPT2LMHeadModel

    tokens = torch.randint(50257, (batch_size or 8, 512))
    return GPT2LMHeadModel(
        GPT2Config(use_cache=False)
    ), lambda wrapped_model: wrapped_model(tokens, labels=tokens).loss


def build_mlp(
    batch_size: int | None, width: int = 1024, depth: int = 12
) -> tuple[nn.Module, LossFunction]:
    """By default, 48 MiB of gradients and little compute, so a slow link dominates the step."""
    layers = [
        layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.LayerNorm(width))
    ]
    inputs, targets = torch.randn(2, batch_size or 16, width)
    return nn.Sequential(*layers), lambda wrapped_model: nn.functional.mse_loss(
        wrapped_model(inputs).float(), targets
    )


MODELS = {
    "resnet50": build_resnet50,
    "gpt2": build_gpt2,
    "mlp": build_mlp,
    "small-mlp": partial(build_mlp, width=256),
    # 160 tiny tensors, so host overhead dominates the step.
    "deep-mlp": partial(build_mlp, width=32, depth=40),
}
