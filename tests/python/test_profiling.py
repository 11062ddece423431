"""The NVTX ranges of a call, recorded by a stub library that is injected as Nsight's is."""

import subprocess

import pytest

import halfwire
from harness import run_job

# NVTX's first export table gives the slots of its core functions. Slot 9 is nvtxRangePushA.
NVTX_STUB_SOURCE = """
#include <stdio.h>
struct callbacks { size_t size; int (*get_slots)(int module, void ****slots, unsigned *count); };
static int push(const char *name) { return printf("range <%s>\\n", name), fflush(stdout); }
int InitializeInjectionNvtx2(struct callbacks *(*table)(int)) {
    void ***slots;
    unsigned count;
    table(1)->get_slots(1, &slots, &count);
    *slots[9] = push;
    return 1;
}
"""


@pytest.mark.gpu
def test_nvtx_ranges_cover_the_call_and_its_stages(tmp_path):
    def run_rank():
        import torch

        with halfwire.init() as comm:
            comm.all_reduce(torch.ones(1 << 20, device="cuda"), "int8")

    library = tmp_path / "profiler.so"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=NVTX_STUB_SOURCE, text=True, check=True)
    output = run_job(run_rank, "subprocess", env={"NVTX_INJECTION64_PATH": str(library)}).output
    for name in ("all_reduce", "encode", "sum", "decode"):
        assert f"range <halfwire {name}>" in output
