"""Trains two small models with every format, f32 and PyTorch's bf16 hook, and compares the losses.

    torchrun --nproc-per-node 4 benches/convergence.py train runs.jsonl
    python benches/convergence.py show runs.jsonl --plot docs/convergence.png

A seed fixes the initial weights and each rank's batches, so runs differ only in compression.
`train` adds a line per run, and skips the runs that the file already has.
"""

import argparse
import itertools
import json
import statistics
from collections import defaultdict
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import halfwire
from halfwire.torch import DistributedOptimizer, check_in_sync

F32_SCHEME = "f32"
HOOK_SCHEME = "PyTorch's bf16 hook"
SCHEMES = [F32_SCHEME, HOOK_SCHEME, *(name for name in halfwire.FORMATS if name != "none")]
EVALUATION_COUNT = 10


class Transformer(nn.Module):
    def __init__(self, length: int, width: int = 64) -> None:
        super().__init__()
        self.embed = nn.Embedding(128, width)
        self.position = nn.Parameter(torch.zeros(length, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 128))
        self.mask = nn.Transformer.generate_square_subsequent_mask(length)
        nn.init.normal_(self.embed.weight, std=0.1)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens) + self.position
        for layer in self.layers:
            x = layer(x, self.mask, is_causal=True)
        return self.head(x).transpose(1, 2)


class LanguageTask:
    """Next-character prediction on Python's language reference, with AdamW."""

    title = "Transformer on text, AdamW"
    batch_size = 8
    length = 32

    def __init__(self) -> None:
        # Topics quote each other. Removing duplicate lines keeps held-out text out of training.
        lines = dict.fromkeys("\n".join(topics.values()).splitlines())
        text = torch.tensor(list("\n".join(lines).encode("ascii", "ignore")))
        passages = text.unfold(0, self.length + 1, self.length + 1)
        self.inputs = passages[:, :-1]
        self.targets = passages[:, 1:]

    def build_model(self) -> nn.Module:
        return Transformer(self.length)

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), lr=5e-3, fused=True)


class DigitsTask:
    """scikit-learn's 1,797 handwritten digits, with SGD."""

    title = "Convolutional network on digits, SGD"
    batch_size = 16

    def __init__(self) -> None:
        from sklearn.datasets import load_digits

        digits = load_digits()
        self.inputs = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 8 - 1
        self.targets = torch.tensor(digits.target)

    def build_model(self) -> nn.Module:
        features = nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()
        return nn.Sequential(*features, nn.Flatten(), nn.Linear(512, 10))

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


TASKS: dict[str, type[LanguageTask | DigitsTask]] = {"language": LanguageTask, "digits": DigitsTask}


def train_model(
    task: LanguageTask | DigitsTask,
    scheme: str,
    seed: int,
    step_count: int,
    comm: halfwire.Communicator,
) -> list[float]:
    """Returns the held-out loss after each tenth of the steps."""
    order = torch.randperm(len(task.inputs), generator=torch.Generator().manual_seed(0))
    held_out_indices = order[:400][comm.rank :: comm.size]
    training_indices = order[400:][comm.rank :: comm.size]
    torch.manual_seed(seed)
    model = task.build_model()
    wrapped_model = model
    optimizer = task.build_optimizer(model)
    if scheme == HOOK_SCHEME:
        wrapped_model = DistributedDataParallel(model)
        wrapped_model.register_comm_hook(None, bf16_compress_hook)
    else:
        compression = "none" if scheme == F32_SCHEME else scheme
        optimizer = DistributedOptimizer(optimizer, model, compression, comm)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, optimizer.defaults["lr"], step_count, pct_start=0.1, cycle_momentum=False
    )
    comm.rounding_counter = seed << 32
    torch.manual_seed(seed * comm.size + comm.rank)

    losses = []
    for step in range(1, step_count + 1):
        batch_indices = training_indices[torch.randint(len(training_indices), (task.batch_size,))]
        optimizer.zero_grad()
        logits = wrapped_model(task.inputs[batch_indices])
        cross_entropy(logits, task.targets[batch_indices]).backward()
        optimizer.step()
        schedule.step()
        if step % (step_count // EVALUATION_COUNT) == 0:
            with torch.no_grad():
                loss = cross_entropy(
                    model(task.inputs[held_out_indices]), task.targets[held_out_indices]
                )
            comm.all_reduce(loss, "none")
            losses.append(loss.item())
    check_in_sync(model, comm)
    return losses


def read_runs(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def run_training(args: argparse.Namespace) -> None:
    # The warm-up takes a tenth of the steps, and OneCycleLR needs two for it.
    if args.steps < 2 * EVALUATION_COUNT or args.steps % EVALUATION_COUNT:
        raise SystemExit(
            f"--steps must be a multiple of {EVALUATION_COUNT}, and at least twice that"
        )
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo")
    comm = halfwire.init()
    # A list of one element, which rank 0 broadcasts.
    completed_runs = [
        [{**run, "curve": None} for run in read_runs(args.runs)] if args.runs.exists() else []
    ]
    torch.distributed.broadcast_object_list(completed_runs)
    for name in args.tasks:
        task = TASKS[name]()
        for seed, scheme in itertools.product(args.seeds, SCHEMES):
            row = {"task": name, "scheme": scheme, "seed": seed, "steps": args.steps}
            row |= {"ranks": comm.size, "curve": None}
            if row in completed_runs[0]:
                continue
            losses = train_model(task, scheme, seed, args.steps, comm)
            row["curve"] = losses
            if comm.rank == 0:
                print(f"{name}, seed {seed}, {scheme}: {losses[-1]:.4f}", flush=True)
                with args.runs.open("a") as file:
                    print(json.dumps(row), file=file)
    comm.close()
    torch.distributed.destroy_process_group()


def print_summary(args: argparse.Namespace) -> None:
    runs = read_runs(args.runs)
    if len({(run["steps"], run["ranks"]) for run in runs}) != 1:
        raise SystemExit(f"{args.runs} must contain runs with equal step and rank counts")
    curves: dict[str, dict[str, dict[int, list[float]]]] = defaultdict(lambda: defaultdict(dict))
    for run in runs:
        curves[run["task"]][run["scheme"]][run["seed"]] = run["curve"]
    for name, schemes in curves.items():
        f32_losses = {seed: curve[-1] for seed, curve in schemes[F32_SCHEME].items()}
        spread = max(f32_losses.values()) - min(f32_losses.values())
        print(f"\n{TASKS[name].title}. f32's spread between seeds is {spread:.4f}.\n")
        print("| scheme | final loss | lowest to highest | mean gap to f32 | largest gap |")
        print("|---|---|---|---|---|")
        for scheme, seeds in schemes.items():
            final_losses = [curve[-1] for curve in seeds.values()]
            gaps = [curve[-1] - f32_losses[seed] for seed, curve in seeds.items()]
            print(
                f"| {scheme} | {statistics.mean(final_losses):.4f} | {min(final_losses):.4f} to "
                f"{max(final_losses):.4f} | {statistics.mean(gaps):+.4f} | "
                f"{max(gaps, key=abs):+.4f} |"
            )
    if args.plot:
        plot_curves(curves, runs[0]["steps"], args.plot)


def plot_curves(
    curves: dict[str, dict[str, dict[int, list[float]]]], step_count: int, path: Path
) -> None:
    """Plots the losses in the top row, and their differences from f32's in the bottom row."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 6.5), layout="constrained")
    axes = figure.subplots(2, len(curves), sharex=True, squeeze=False)
    steps = range(step_count // EVALUATION_COUNT, step_count + 1, step_count // EVALUATION_COUNT)
    for (loss_axes, difference_axes), (name, schemes) in zip(axes.T, curves.items(), strict=True):
        f32_curves = torch.tensor(list(schemes[F32_SCHEME].values()))
        low, high = (bound - f32_curves.mean(0) for bound in f32_curves.aminmax(dim=0))
        difference_axes.fill_between(steps, low, high, color="0.88", label="range of f32's seeds")
        for scheme, seeds in schemes.items():
            mean = torch.tensor(list(seeds.values())).mean(0)
            style = (
                {"color": "black", "linestyle": "--", "zorder": 3} if scheme == F32_SCHEME else {}
            )
            loss_axes.plot(steps, mean, label=scheme, **style)
            difference_axes.plot(steps, mean - f32_curves.mean(0), **style)
        loss_axes.set(title=TASKS[name].title, ylabel="held-out loss, mean of the seeds")
        difference_axes.set(xlabel="step", ylabel="difference from f32")
    axes[0, 0].legend()
    axes[1, 0].legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["train", "show"])
    parser.add_argument("runs", type=Path, help="a file with one line of JSON per run")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    if args.action == "train":
        run_training(args)
    else:
        print_summary(args)


if __name__ == "__main__":
    main()
