"""Runs the Lightning, Accelerate and Hugging Face Trainer recipes from docs/pytorch.md."""

import os
import re

import pytest
import torch
from torch.utils.data import DataLoader
from training import build_model, build_wide_model, make_batch, make_sgd

from halfwire.torch import check_in_sync
from harness import REPOSITORY, run_job

STEP_COUNT = 4


def _run_recipe(title, **namespace):
    page = (REPOSITORY / "docs" / "pytorch.md").read_text()
    exec(re.search(f"### {title}\n.*?```python\n(.*?)```", page, re.DOTALL)[1], namespace)
    return namespace


def _make_rows():
    return [
        {"x": x, "labels": y}
        for step in range(STEP_COUNT)
        for x, y in zip(*make_batch(0, step, "cpu"), strict=True)
    ]


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = build_model(build_wide_model, "cpu")

    def forward(self, x, labels):
        return {"loss": (self.layers(x) - labels).square().mean()}


def _train_with_lightning(output_directory, device):
    import lightning

    class Module(Regression, lightning.LightningModule):
        def training_step(self, rows):
            return self(**rows)

        def configure_optimizers(self):
            return make_sgd(self.parameters(), lr=0.01)

    model = Module()
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    options = dict(accelerator=device, devices=devices, num_nodes=2 // devices, max_epochs=1)
    options |= dict(default_root_dir=output_directory, logger=False)
    namespace = _run_recipe(
        "Lightning", model=model, loader=DataLoader(_make_rows(), 3), options=options
    )
    return model, namespace["compress"].hook


def _train_with_accelerate(output_directory, device):
    from accelerate import Accelerator

    model = Regression()
    accelerator = Accelerator(cpu=device == "cpu")
    optimizer = make_sgd(model.parameters(), lr=0.01)
    loader = DataLoader(_make_rows(), 3)
    namespace = _run_recipe(
        "Accelerate", accelerator=accelerator, model=model, optimizer=optimizer, loader=loader
    )
    for rows in namespace["loader"]:
        namespace["optimizer"].zero_grad()
        accelerator.backward(namespace["model"](**rows)["loss"])
        namespace["optimizer"].step()
    return model, namespace["hook"]


def _train_with_transformers(output_directory, device):
    from transformers import Trainer, TrainingArguments

    model = Regression()
    options = dict(per_device_train_batch_size=3, max_steps=STEP_COUNT, save_strategy="no")
    args = TrainingArguments(output_directory, use_cpu=device == "cpu", **options)
    namespace = _run_recipe(
        "Hugging Face Trainer", trainer=Trainer(model, args, train_dataset=_make_rows())
    )
    first_comm = namespace["compress"].hook.comm
    namespace["trainer"].train()  # The callback calls compress_ddp again.
    assert namespace["compress"].hook.comm is first_comm
    return model, namespace["compress"].hook


def _check_training_is_compressed(train, output_directory, device="cpu"):
    model, hook = train(output_directory, device)
    hook.comm.wait()
    assert device == "cpu" or hook.comm.gpu_routes()["all_reduce"][0] == "nccl"
    stats = hook.comm.stats()
    assert stats.raw_bytes >= STEP_COUNT * sum(p.nbytes for p in model.parameters())
    assert stats.wire_bytes < 0.52 * stats.raw_bytes
    check_in_sync(model, hook.comm)
    assert not torch.equal(model.layers[2].weight.cpu(), Regression().layers[2].weight)


@pytest.mark.parametrize(
    "train", [_train_with_lightning, _train_with_accelerate, _train_with_transformers]
)
def test_recipe_compresses_gradients(train, tmp_path):
    pytest.importorskip(train.__name__.removeprefix("_train_with_"))
    run_job(lambda: _check_training_is_compressed(train, str(tmp_path)), "torchrun", 2)


@pytest.mark.gpu
def test_recipes_compress_gradients_on_nccl(tmp_path):
    for module in ("lightning", "accelerate", "transformers"):
        pytest.importorskip(module)

    def run_rank():
        # To the frameworks, ranks that share the GPU are two hosts with one each.
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", NODE_RANK=os.environ["RANK"])
        for train in (_train_with_lightning, _train_with_accelerate, _train_with_transformers):
            _check_training_is_compressed(train, str(tmp_path), "cuda")

    run_job(run_rank, "subprocess")
