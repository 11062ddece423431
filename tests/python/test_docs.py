"""The Python code of the README and docs/ runs, page by page, on two ranks.

A block that cannot run here has the line `<!-- not run: reason -->` just before it.
"""

import re

import pytest

from harness import REPOSITORY, run_job

CODE_BLOCK_PATTERN = re.compile(
    r"^(<!-- not run: [^\n]+ -->\n+)?```python\n(.*?)^```", re.MULTILINE | re.DOTALL
)

# Defines the names that the code blocks use without defining them.
PRELUDE = """
from collections import OrderedDict
import numpy as np
import torch
import halfwire

torch.distributed.init_process_group("gloo")
layers = OrderedDict(embed=torch.nn.Linear(8, 8), head=torch.nn.Linear(8, 8))
model = torch.nn.Sequential(layers)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = [(torch.randn(4, 8), torch.randn(4, 8)) for _ in range(3)]
loss_fn = torch.nn.MSELoss()
"""


def extract_code_blocks(page):
    """Pads each block with newlines, so that tracebacks show the line numbers of `page`."""
    text = page.read_text()
    runnable = (match for match in CODE_BLOCK_PATTERN.finditer(text) if not match[1])
    return ["\n" * text.count("\n", 0, match.start(2)) + match[2] for match in runnable]


PAGES = [*REPOSITORY.glob("README.md"), *sorted(REPOSITORY.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", list(filter(extract_code_blocks, PAGES)), ids=lambda page: page.name
)
def test_code_blocks_run(page, tmp_path):
    sources = extract_code_blocks(page)

    def run_rank():
        namespace = {}
        exec(PRELUDE, namespace)
        for source in sources:
            exec(compile(source, str(page), "exec"), namespace)

    run_job(run_rank, "subprocess", cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_link_targets_exist(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)[^)]*\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
