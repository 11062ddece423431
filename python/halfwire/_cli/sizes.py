"""Parses and formats byte counts."""

import argparse
import re
from fractions import Fraction


def format_size(byte_count: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if byte_count >= 1 << shift:
            return f"{byte_count / (1 << shift):.4g} {unit}"
    return f"{byte_count} B"


def parse_size(text: str) -> int:
    """Parses a byte count such as 4096, 4096B, 4K, 1.5M, 25MiB or 1e6. Units are powers of 1024."""
    pattern = r"((?:\d+\.?\d*|\.\d+)(?:E\d\d?)?)\s*(?:([KMG])I?)?B?"
    match = re.fullmatch(pattern, text.strip().upper())
    size = int(Fraction(match[1]) * 1024 ** " KMG".index(match[2] or " ")) if match else 0
    if size < 4:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a size of at least 4 bytes, such as 4096B, 4K, 1.5M or 1G"
        )
    # Round down to a whole number of f32 values.
    return size - size % 4
