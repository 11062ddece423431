"""Runs test code on real ranks: in pools that tests share, or in a dedicated job."""

from .jobs import REPOSITORY, Job, run_job
from .pool import parametrize_worlds

__all__ = ["REPOSITORY", "Job", "parametrize_worlds", "run_job"]
