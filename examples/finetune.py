"""Fine-tunes a language model on N ranks with compressed gradients.

    torchrun --nproc-per-node 2 examples/finetune.py
    mpirun -n 2 python examples/finetune.py --compression int8 --text my_corpus.txt

It needs `transformers`, and uses a GPU if there is one.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

import halfwire
from halfwire.torch import DistributedOptimizer, check_in_sync


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fine-tunes a language model on N ranks.")
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a hub name or a directory"
    )
    parser.add_argument(
        "--layers",
        type=int,
        help="use a randomly initialized byte-level GPT-2 of this depth instead of --model",
    )
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--compression", default="fp16", choices=halfwire.FORMATS)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=2, help="sequences per rank")
    parser.add_argument("--length", type=int, default=64, help="tokens per sequence")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--cpu", action="store_true", help="do not use a GPU")
    return parser.parse_args(argv)


def load_model_and_tokens(
    args: argparse.Namespace, local_rank: int
) -> tuple[torch.nn.Module, torch.Tensor]:
    """Returns the model and the tokens of the whole text, on this rank's device."""
    text = args.text.read_text("utf-8") if args.text else "\n".join(topics.values())
    torch.manual_seed(0)
    if args.layers:
        config = GPT2Config(vocab_size=256, n_layer=args.layers, bos_token_id=0, eos_token_id=0)
        model = GPT2LMHeadModel(config)
        tokens = list(text.encode())
    else:
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        tokens = AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids
    device = torch.device("cpu")
    if torch.cuda.is_available() and not args.cpu:
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    return model.to(device).train(), torch.tensor(tokens, device=device)


def sample_batches(
    tokens: torch.Tensor, args: argparse.Namespace, rank: int, size: int
) -> Iterator[torch.Tensor]:
    """Yields batches of random passages from this rank's shard of `tokens`."""
    local_tokens = tokens.tensor_split(size)[rank]
    if len(local_tokens) < args.length:
        raise SystemExit(f"the text is too short: each rank needs {args.length} tokens or more")
    passages = local_tokens.unfold(0, args.length, 1)
    generator = torch.Generator().manual_seed(rank)
    for _ in range(args.steps):
        yield passages[torch.randint(len(passages), (args.batch,), generator=generator)]


def train_model(args: argparse.Namespace, comm: halfwire.Communicator) -> list[float]:
    """Returns each step's loss, averaged over the ranks."""
    model, tokens = load_model_and_tokens(args, comm.local_rank)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, fused=True)
    optimizer = DistributedOptimizer(optimizer, model, compression=args.compression, comm=comm)
    torch.manual_seed(comm.rank)  # Gives each rank different dropout masks.

    initial_stats = comm.stats()
    losses = []
    for step, batch in enumerate(sample_batches(tokens, args, comm.rank, comm.size)):
        optimizer.zero_grad()
        loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

        mean_loss = loss.detach().cpu()
        comm.all_reduce(mean_loss, compression="none")
        losses.append(mean_loss.item())
        if comm.rank == 0:
            print(f"step {step:4}  loss {losses[-1]:.4f}", flush=True)

    final_stats = comm.stats()
    check_in_sync(model, comm)
    if comm.rank == 0:
        wire_bytes = final_stats.wire_bytes - initial_stats.wire_bytes
        raw_bytes = final_stats.raw_bytes - initial_stats.raw_bytes
        print(f"rank 0 sent {wire_bytes / 2**20:.0f} MiB instead of {raw_bytes / 2**20:.0f} MiB")
        print(f"the weights are bit-identical on all {comm.size} ranks")
    return losses


if __name__ == "__main__":
    train_model(parse_arguments(), halfwire.init())
