"""Times halfwire's GPU work against baselines, with no transfer: gpu_passes.py [PART...].

The parts are kernels, passes, profile, models, backward, torchft and start; all by default.
Allreduces run through the real communicator as one of 8 ranks, over nccl_stub.cu, which this
script builds with nvcc.
Times are medians of wall-clock time, host included, over inputs that do not fit in the cache.
"""

import ctypes
import functools
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

import halfwire
from halfwire import _core

RANK_COUNT = 8
MIB = 1 << 20
# The maximum relative L2 error of one rounding, by format.
ERROR_BOUNDS = {"none": 1e-7, "fp16": 4e-4, "bf16": 3e-3, "int8": 1e-2, "fp8": 4e-2, "int4": 0.2}

Tensors = list[torch.Tensor]


def time_microseconds(
    call: Callable[[Tensors], object], inputs: list[Tensors], call_count: int = 32
) -> float:
    """Returns the median time of one call, cycling through `inputs`, after two warm-up samples."""
    call_count = max(len(inputs), call_count)
    samples = []
    for _ in range(9):
        torch.cuda.synchronize()
        start_time = time.perf_counter()
        for index in range(call_count):
            call(inputs[index % len(inputs)])
        torch.cuda.synchronize()
        samples.append((time.perf_counter() - start_time) / call_count * 1e6)
    return statistics.median(samples[2:])


def make_gradient_sets(lengths: list[int]) -> list[Tensors]:
    """Returns enough lists of tensors with `lengths` to exceed the GPU's cache."""
    set_count = max(1, 400 * MIB // (4 * sum(lengths)))
    return [
        [1e-3 * torch.randn(length, device="cuda") for length in lengths] for _ in range(set_count)
    ]


def check_rounding_error(
    format: str, inputs: Tensors, outputs: Tensors, checked_fraction: float = 1.0
) -> None:
    """Asserts that the last `checked_fraction` of `outputs` is `inputs` rounded to `format`."""
    expected = torch.cat(inputs)
    actual = torch.cat(outputs)
    offset = int(len(expected) * (1 - checked_fraction))
    error = float((actual[offset:] - expected[offset:]).norm() / expected[offset:].norm())
    is_rounded = error > 0 or format == "none"
    assert error <= ERROR_BOUNDS[format] and is_rounded, f"{format}: error {error}"


def make_hook_baseline(dtype: torch.dtype) -> Callable[[Tensors], object]:
    """Returns the passes that PyTorch's compression hooks make over one bucket."""
    return lambda tensors: tensors[0].copy_(tensors[0].to(dtype).div_(RANK_COUNT))


def build_model(name: str) -> torch.nn.Module:
    import torchvision
    import transformers

    with torch.device("cuda"):
        if name == "GPT-2":
            return transformers.GPT2LMHeadModel(transformers.GPT2Config())
        if name == "BERT-large":
            config = transformers.BertConfig(
                hidden_size=1024,
                num_hidden_layers=24,
                num_attention_heads=16,
                intermediate_size=4096,
            )
            return transformers.BertModel(config)
        return torchvision.models.get_model(name.lower().replace("-50", "50").replace("-", "_"))


def measure_raised_scale_fraction() -> float:
    """Returns the fraction of a rank's fp16 scales below the maximum over all ranks, for GPT-2."""
    model = build_model("GPT-2")
    scales_by_rank = []
    for _ in range(RANK_COUNT):
        model.zero_grad()
        tokens = torch.randint(50257, (2, 256), device="cuda")
        model(tokens, labels=tokens).loss.backward()
        blocks = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).view(
            -1, 256
        )
        scales_by_rank.append(blocks.abs().amax(1).view(torch.int32) >> 26)
    scales = torch.stack(scales_by_rank)
    return float((scales != scales.amax(0)).float().mean())


@functools.cache
def connect_stub_ranks() -> list[halfwire.Communicator]:
    """Only rank 0 is timed. The others take part in the set-up, and the cache keeps them open."""
    library = Path(tempfile.mkdtemp()) / "libnccl_stub.so"
    source = Path(__file__).with_name("nccl_stub.cu")
    flags = ["-shared", "-Xcompiler=-fPIC", "-arch=native"]
    subprocess.run(["nvcc", *flags, source, "-o", library], check=True)
    os.environ["HALFWIRE_NCCL_LIB"] = str(library)
    raised_fraction = measure_raised_scale_fraction()
    print(f"other ranks raise {raised_fraction:.1%} of the fp16 scales")
    ctypes.CDLL(str(library)).set_raised_scale_fraction(ctypes.c_double(raised_fraction))
    comms = _core.connect_threads(
        RANK_COUNT, _core.Settings(gpu_operations="nccl"), separate_hosts=True
    )
    with ThreadPoolExecutor(RANK_COUNT) as executor:
        list(executor.map(lambda comm: comm.connect_gpu(0), comms))
    return comms


def make_validated_all_reduce(
    format: str, accumulate: str, lengths: list[int]
) -> Callable[[Tensors], None]:
    comm = connect_stub_ranks()[0]
    call = functools.partial(
        comm.all_reduce, compression=format, accumulate=accumulate, scale=RANK_COUNT
    )
    # The stub receives nothing, so the result is this rank's rounded input. With f32 accumulation
    # that excludes the shard that this rank reduces, which is the first in a single-chunk call.
    sample_lengths = [min(length, 8192) for length in lengths] if len(lengths) > 1 else [MIB]
    sample = make_gradient_sets(sample_lengths)[0]
    inputs = [tensor.clone() for tensor in sample]
    call(sample)
    check_rounding_error(format, inputs, sample, 0.85 if accumulate == "f32" else 1.0)
    return call


def time_all_reduce(format: str, accumulate: str, lengths: list[int]) -> float:
    call = make_validated_all_reduce(format, accumulate, lengths)
    elapsed_us = time_microseconds(call, make_gradient_sets(lengths))
    connect_stub_ranks()[0].wait()
    return elapsed_us


def compress_and_decompress(format: str, tensors: Tensors) -> None:
    halfwire.decompress(halfwire.compress(tensors, format), tensors)


def format_comparison(halfwire_us: float, baseline_name: str, baseline_us: float) -> str:
    speedup = baseline_us / halfwire_us
    return f"{halfwire_us:7.1f} us  {baseline_name} {baseline_us:7.1f} us  {speedup:.2f}x"


def benchmark_kernels() -> None:
    print("size      format  compress  decompress  of a copy's speed  hook's time / both")
    for size_mib in (256, 1024):
        inputs = make_gradient_sets([size_mib * MIB // 4 + 3])
        outputs = [torch.empty_like(inputs[0][0])]
        copy_us = time_microseconds(lambda tensors, out=outputs: out[0].copy_(tensors[0]), inputs)
        hook_us = time_microseconds(make_hook_baseline(torch.float16), [[inputs[0][0].clone()]])
        copy_tb_per_second = 2 * size_mib * MIB / copy_us / 1e6
        label = f"{size_mib:4} MiB"
        print(
            f"{label}  copy {copy_us:.0f} us, {copy_tb_per_second:.2f} TB/s; hook {hook_us:.0f} us"
        )
        for format in ERROR_BOUNDS:
            packed = halfwire.compress(inputs[0], format)
            compress = functools.partial(halfwire.compress, compression=format)
            encode_us = time_microseconds(compress, inputs)
            decode_us = time_microseconds(functools.partial(halfwire.decompress, packed), [outputs])
            check_rounding_error(format, inputs[0], outputs)
            round_trip = functools.partial(compress_and_decompress, format)
            round_trip_us = time_microseconds(round_trip, [outputs])
            # The time in which a copy would move the bytes of one pass.
            ideal_us = copy_us * (size_mib * MIB + packed.nbytes) / (2 * size_mib * MIB)
            print(
                f"{label}  {format:6} {encode_us:6.0f} us {decode_us:8.0f} us"
                f" {ideal_us / encode_us:10.0%} {ideal_us / decode_us:6.0%}"
                f" {hook_us / round_trip_us:14.2f}x"
            )
        # The memory pool releases a large buffer at a synchronization, so the next call allocates.
        compress = functools.partial(halfwire.compress, compression="none")
        first_us = time_microseconds(compress, inputs, call_count=1)
        repeated_us = time_microseconds(compress, inputs, call_count=256)
        print(f"{label}  none   {first_us:6.0f} us after synchronizing, {repeated_us:.0f} repeated")
        # A single rank does not split a call into chunks, so one reduce kernel scales all values.
        with halfwire.init() as comm:
            negate = functools.partial(comm.all_reduce, compression="fp16", scale=-1.0)
            original = outputs[0].clone()
            negate(outputs)
            assert torch.equal(outputs[0], -original)
            reduce_us = time_microseconds(negate, [outputs])
        print(f"{label}  sum    {reduce_us:6.0f} us {copy_us / reduce_us:22.0%}")


def benchmark_passes() -> None:
    schemes = [("fp16", "auto"), ("bf16", "wire")]
    schemes += [(format, "f32") for format in ERROR_BOUNDS if format != "none"]
    for size_mib in (1, 25, 100, 256, 1024):
        lengths = [size_mib * MIB // 4]
        hook_us_by_dtype = {
            dtype: time_microseconds(make_hook_baseline(dtype), make_gradient_sets(lengths))
            for dtype in (torch.half, torch.bfloat16)
        }
        for format, accumulate in schemes:
            hook_us = hook_us_by_dtype[torch.half if format == "fp16" else torch.bfloat16]
            halfwire_us = time_all_reduce(format, accumulate, lengths)
            comparison = format_comparison(halfwire_us, "hook", hook_us)
            print(f"{size_mib:4} MiB  {format} {accumulate:4}", comparison)


def profile_calls() -> None:
    """Prints a call's total and host time, and each kernel's time and launch count per call."""
    flat_lengths = [25 * MIB // 4]
    schemes = [("fp16", "auto"), ("bf16", "wire"), ("bf16", "f32"), ("int8", "f32")]
    cases = [("25 MiB", flat_lengths, *scheme) for scheme in schemes]
    cases.append(("ResNet-50", get_parameter_lengths(build_model("ResNet-50")), *schemes[0]))
    runs = []
    for title, lengths, format, accumulate in cases:
        call = make_validated_all_reduce(format, accumulate, lengths)
        inputs = make_gradient_sets(lengths)
        host_us = time_microseconds(call, [[tensor[:4096] for tensor in inputs[0]]])
        timings = f"call {time_microseconds(call, inputs):.1f} us, on tiny tensors {host_us:.1f}"
        runs.append((f"{title:>9}  {format} {accumulate:4}  {timings}", call, inputs))
    for heading, call, inputs in runs:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            for tensors in inputs:
                call(tensors)
            torch.cuda.synchronize()
        print(heading)
        for event in (event for event in profiler.key_averages() if event.device_time):
            kernel_us = event.device_time_total / len(inputs)
            launch_count = event.count / len(inputs)
            print(f"{event.key.partition('(')[0]:>30} {kernel_us:6.1f} us in {launch_count:.0f}")


def get_parameter_lengths(model: torch.nn.Module) -> list[int]:
    return [parameter.numel() for parameter in model.parameters()]


def benchmark_backward_overlap() -> None:
    """Times GPT-2's forward and backward pass, with and without a concurrent allreduce."""
    comm = connect_stub_ranks()[0]
    model = build_model("GPT-2")
    tokens = torch.randint(50257, (8, 512), device="cuda")
    lengths = get_parameter_lengths(model)
    [gradients] = make_gradient_sets(lengths)
    inputs = [tensor.clone() for tensor in gradients]

    def run_step(tensors: Tensors) -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        if tensors:
            comm.all_reduce(tensors, "fp16", scale=RANK_COUNT, async_op=True)
        loss.backward()

    compute_us = time_microseconds(run_step, [[]], call_count=4)
    overlapped_us = time_microseconds(run_step, [gradients], call_count=4)
    comm.wait()
    check_rounding_error("fp16", inputs, gradients)
    passes_us = time_all_reduce("fp16", "auto", lengths)
    print(
        f"compute {compute_us:.0f} us and passes {passes_us:.0f} us"
        f" take {overlapped_us:.0f} us together"
    )


def make_foreach_baseline(lengths: list[int]) -> Callable[[Tensors], object]:
    """Returns PyTorch's fastest equivalent of the hook's passes for a list of tensors."""
    buffer = torch.empty(sum(lengths), dtype=torch.half, device="cuda")
    views = buffer.split(lengths)

    def run_passes(tensors: Tensors) -> None:
        torch._foreach_copy_(views, tensors)
        buffer.div_(RANK_COUNT)
        torch._foreach_copy_(tensors, views)

    return run_passes


def cast_each_tensor(tensors: Tensors) -> None:
    for tensor in tensors:
        tensor.copy_(tensor.half())


def benchmark_models() -> None:
    for name in ("ResNet-50", "GPT-2", "BERT-large", "ConvNeXt-Tiny", "ViT-B-16"):
        lengths = get_parameter_lengths(build_model(name))
        foreach_us = time_microseconds(make_foreach_baseline(lengths), make_gradient_sets(lengths))
        cast_us = time_microseconds(cast_each_tensor, make_gradient_sets(lengths))
        halfwire_us = time_all_reduce("fp16", "auto", lengths)
        print(
            f"{name:13} {len(lengths)} tensors {halfwire_us:6.0f} us"
            f"  foreach {foreach_us:6.0f} us {foreach_us / halfwire_us:.2f}x"
            f"  per-tensor cast {cast_us:6.0f} us {cast_us / halfwire_us:.1f}x"
        )


def benchmark_torchft() -> None:
    # Only the module with the kernels is loaded, because the package has many more dependencies.
    package = importlib.util.find_spec("torchft")
    assert package and package.origin, "this part needs torchft"
    path = Path(package.origin).with_name("quantization.py")
    spec: Any = importlib.util.spec_from_file_location("torchft_quantization", path)
    quantization = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = quantization
    spec.loader.exec_module(quantization)

    def run_torchft_kernels(tensors: Tensors) -> None:
        rows = [tensors[0].view(-1, 4096)]
        codes = quantization.fused_quantize_into_fp8(rows, RANK_COUNT)
        quantization.fused_reduce_fp8(rows, codes, RANK_COUNT, 0, torch.distributed.ReduceOp.AVG)
        quantization.fused_dequantize_from_fp8(rows, codes, RANK_COUNT)

    for size_mib in (25, 1024):
        lengths = [size_mib * MIB // 4]
        torchft_us = time_microseconds(run_torchft_kernels, make_gradient_sets(lengths))
        for format in ("int8", "fp8"):
            halfwire_us = time_all_reduce(format, "f32", lengths)
            comparison = format_comparison(halfwire_us, "torchft", torchft_us)
            print(f"{size_mib:4} MiB  {format:4}", comparison)


def benchmark_first_call() -> None:
    script = """if True:
        import time, torch, halfwire
        x = torch.ones(1 << 20, device="cuda"); torch.cuda.synchronize()
        start = time.perf_counter()
        halfwire.init().all_reduce(x, "fp16", scale=2.0); assert x[-1] == 2
        print(f"{time.perf_counter() - start:.3f} s")"""
    with tempfile.TemporaryDirectory() as cache_directory:
        env = {**os.environ, "HALFWIRE_CACHE_DIR": cache_directory, "CUDA_CACHE_DISABLE": "1"}
        for cache_state in ("cold", "warm"):
            output = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
            print(f"first call with a {cache_state} kernel cache: {output.strip()}")


PARTS = {
    "kernels": benchmark_kernels,
    "passes": benchmark_passes,
    "models": benchmark_models,
    "backward": benchmark_backward_overlap,
    "torchft": benchmark_torchft,
    "start": benchmark_first_call,
    # The profiler runs last, because it slows down later kernel launches.
    "profile": profile_calls,
}


def main() -> None:
    torch.manual_seed(0)
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    for part in sys.argv[1:] or PARTS:
        print(f"\n{part}")
        PARTS[part]()


if __name__ == "__main__":
    main()
