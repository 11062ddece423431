"""Checks that halfwire imports without its extras, and that errors name the missing extra."""

import importlib
import subprocess
import sys
from collections.abc import Callable

import halfwire


def get_error_message(action: Callable[[], object]) -> str:
    try:
        action()
    except (halfwire.HalfwireError, ImportError) as error:
        return str(error)
    return "no error"


assert halfwire.init().size == 1
assert "halfwire[mpi]" in get_error_message(lambda: halfwire.init("mpi"))
assert "halfwire[torch]" in get_error_message(lambda: halfwire.init("torch"))
assert "halfwire[torch]" in get_error_message(lambda: importlib.import_module("halfwire.torch"))
bench = subprocess.run([sys.executable, "-m", "halfwire", "bench"], capture_output=True, text=True)
assert bench.returncode != 0 and "halfwire[bench]" in bench.stderr, bench.stderr
