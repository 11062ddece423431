"""Creates communicators over MPI or gloo, and closes them when the process exits."""
