"""When DistributedOptimizer sends its buckets, relative to backward and to other collectives."""

from functools import partial

import torch
from torch import nn
from training import (
    WORLDS,
    assert_matches_single_process,
    build_wide_model,
    make_sgd,
    make_wrapped_model,
)

from harness import parametrize_worlds


@parametrize_worlds(*WORLDS)
def test_buckets_are_sent_during_backward(pool):
    def run_rank(rank):
        def build():
            # If the reduction waited for the unused layer, it would send nothing until the end.
            return nn.ModuleList([build_wide_model(), nn.Linear(64, 64)])

        model, optimizer, context = make_wrapped_model(rank, build)
        context.backward(model[0], 0)
        optimizer.step()
        optimizer.zero_grad()
        bytes_at_hook = []

        def record_bytes(_):
            rank.comm.wait()
            bytes_at_hook.append(rank.comm.stats().raw_bytes)

        def forward(x):
            hidden = model[0][:2](x)
            hidden.register_hook(record_bytes)
            return model[0][2:](hidden)

        before = rank.comm.stats().raw_bytes
        context.backward(forward, 1)
        assert bytes_at_hook[0] - before > 0.9 * (rank.comm.stats().raw_bytes - before)

    pool.run(run_rank)


@parametrize_worlds("gloo:2")
def test_partially_used_layer_preserves_order_with_torch_collectives(pool):
    def run_rank(rank):
        model, optimizer, _ = make_wrapped_model(rank)
        sent_bytes = []

        def run_collective(_):
            rank.comm.wait()
            sent_bytes.append(rank.comm.stats().raw_bytes - before)
            torch.distributed.all_reduce(torch.zeros(1))

        for _ in range(2):  # The first reduction is measured, so it does not overlap.
            optimizer.zero_grad()
            hidden = model.first(torch.ones(2, 8))
            hidden = model.extra(hidden) if rank.rank == 0 else hidden
            hidden.register_hook(run_collective)
            before = rank.comm.stats().raw_bytes
            model.head(hidden).sum().backward()
            optimizer.step()
        return sent_bytes[-1]

    first, second = pool.run(run_rank)
    assert first == second


@parametrize_worlds("gloo:2")
def test_no_sync_avoids_deadlock_with_blocking_torch_collective(pool):
    def run_loop(model, context):
        def forward(rank, x):
            hidden = model.first(x)
            if not context.is_reference:
                hidden.register_hook(lambda _: torch.distributed.barrier())
            return model.head(hidden) if rank == 0 else hidden[:, :4]

        optimizer = context.wrap(make_sgd(model.parameters()), model)
        for step in range(2):
            optimizer.zero_grad()
            with optimizer.no_sync():
                context.backward([partial(forward, rank) for rank in range(context.size)], step)
            optimizer.step()

    assert_matches_single_process(pool, run_loop)


@parametrize_worlds(*WORLDS)
def test_gradient_order_may_differ_between_ranks(pool):
    def run_loop(model, context):
        def forward(rank, x):
            layers = [model.middle, model.extra][:: 1 if rank % 2 else -1]
            return model.head(layers[0](layers[1](model.first(x)).tanh()))

        optimizer = context.wrap(make_sgd(model.parameters()), model)
        for step in range(3):
            optimizer.zero_grad()
            context.backward([partial(forward, rank) for rank in range(context.size)], step)
            optimizer.step()

    assert_matches_single_process(pool, run_loop)


@parametrize_worlds("gloo:2")
def test_user_hooks_run_before_the_gradient_is_sent(pool):
    def run_rank(rank):
        model, optimizer, context = make_wrapped_model(rank, compression="none")

        def overwrite_gradient(parameter):
            rank.comm.wait()  # for the buckets that have been sent so far
            parameter.grad.fill_(rank.rank)

        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(overwrite_gradient)
        for step in range(3):
            optimizer.zero_grad()
            context.backward(model, step)
            assert all((parameter.grad == 0.5).all() for parameter in model.parameters())
            optimizer.step()

    pool.run(run_rank)
