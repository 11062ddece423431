"""DistributedOptimizer under torch.compile and CUDA graph capture."""

import pytest
import torch
from training import (
    assert_identical,
    assert_matches_single_process,
    copy_weights,
    make_batch,
    make_sgd,
    make_wrapped_model,
    run_basic_loop,
)

import halfwire
from harness import parametrize_worlds


@parametrize_worlds("gloo:2", "nccl:2")
def test_compiled_model_matches_single_process(pool):
    def run_loop(model, context):
        # Inductor is slow, and changes nothing that the wrapper can observe.
        compiled = (
            model
            if context.is_reference
            else torch.compile(model, backend="aot_eager", fullgraph=True)
        )
        context.options["compression"] = halfwire.Policy("fp16", {"first.bias": "none"})
        run_basic_loop(compiled, context)

    assert_matches_single_process(pool, run_loop)


@parametrize_worlds("gloo:2")
def test_compiled_training_step_matches_single_process(pool):
    def run_loop(model, context):
        optimizer = context.wrap(make_sgd(model.parameters()), model)

        def step(x, y):
            optimizer.zero_grad()
            with optimizer.no_sync():
                (model(-x) - y).square().mean().backward()
            (model(x) - y).square().mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=False)
            optimizer.step()

        train = step if context.is_reference else torch.compile(step, backend="aot_eager")
        for step_index in range(3):
            rows = (make_batch(rank, step_index, "cpu") for rank in context.ranks)
            train(*map(torch.cat, zip(*rows, strict=True)))

    assert_matches_single_process(pool, run_loop)


@parametrize_worlds("gloo:2")
def test_compiled_autograd_raises_outside_no_sync(pool):
    def run_rank(rank):
        from torch._dynamo.config import patch

        model, optimizer, context = make_wrapped_model(rank)
        with patch(compiled_autograd=True):
            backward = torch.compile(lambda loss: loss.backward(), backend="eager")
            with pytest.raises(halfwire.HalfwireError, match="compiled autograd"):
                backward(context.compute_loss(model, 0))
            with optimizer.no_sync():
                backward(context.compute_loss(model, 0))
        optimizer.step()
        return copy_weights(model)

    assert_identical(pool.run(run_rank))


@parametrize_worlds("nccl:2")
def test_cuda_graph_captured_under_no_sync_matches_single_process(pool):
    def run_loop(model, context):
        if context.is_reference:
            return run_basic_loop(model, context)
        optimizer = context.wrap(make_sgd(model.parameters()), model)
        x, y = make_batch(0, 0, "cuda")
        stream = torch.cuda.Stream()
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with optimizer.no_sync():
            with torch.cuda.stream(stream):
                (model(x) - y).square().mean().backward()
            optimizer.zero_grad()
            with torch.cuda.graph(graph, stream=stream):
                (model(x) - y).square().mean().backward()
        for step in range(3):
            torch._foreach_copy_([x, y], make_batch(context.ranks[0], step, "cuda"))
            graph.replay()
            optimizer.step()

    assert_matches_single_process(pool, run_loop)


@parametrize_worlds("nccl:2")
def test_step_raises_during_cuda_graph_capture(pool):
    def run_rank(rank):
        model, optimizer, _ = make_wrapped_model(rank)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            model.head.bias.detach().add(1)
            with pytest.raises(halfwire.HalfwireError, match="CUDA graph"):
                optimizer.step()

    pool.run(run_rank)
