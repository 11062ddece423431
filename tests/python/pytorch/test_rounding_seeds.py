"""The wrappers pass a seed with each call, so the user's calls get independent random numbers."""

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from training import make_sgd

from halfwire.torch import DistributedOptimizer, compress_ddp
from harness import parametrize_worlds


def _transfer_in_int4(rank):
    """Rank 0 sends fixed values. Returns them as rank 1 has received them."""
    values = torch.randn(4096, generator=torch.Generator().manual_seed(0)).to(rank.device)
    if rank.rank == 0:
        rank.comm.send(values, 1, "int4")
    else:
        rank.comm.recv(values, 0, "int4")
    return values.cpu()


@parametrize_worlds("gloo:2", "nccl:2")
@pytest.mark.parametrize("wrapper", ["ddp", "optimizer"])
def test_int4_sends_do_not_reuse_random_numbers_around_a_wrapper(pool, wrapper):
    def run_rank(rank):
        rank.comm.rounding_counter = 5
        model = nn.Linear(8, 4, device=rank.device)
        received = [_transfer_in_int4(rank)]
        if wrapper == "ddp":
            model = DistributedDataParallel(model)
            compress_ddp(model, "int4")
        optimizer = make_sgd(model.parameters())
        if wrapper == "optimizer":
            optimizer = DistributedOptimizer(optimizer, model, "int4")
        for _ in range(3):
            received.append(_transfer_in_int4(rank))
            optimizer.zero_grad()
            model(torch.ones(8, device=rank.device)).sum().backward()
            optimizer.step()
        return len(torch.stack(received).unique(dim=0))

    assert pool.run(run_rank)[1] == 4
