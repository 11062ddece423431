"""Sets of worlds for `parametrize_worlds`. A world is written "transport:rank count"."""

WORLDS = (
    *(f"threads:{size}" for size in (2, 3, 4, 7)),
    *("gloo:2", "gloo:3", "mpich:2", "mpich:3", "openmpi:2"),
    *("nccl:2", "nccl:3", "nccl:4", "staged_mpi:2"),
)

# For behaviour that does not depend on the rank count.
ONE_WORLD_PER_TRANSPORT = ("threads:3", "gloo:3", "mpich:3", "openmpi:2", "nccl:2", "staged_mpi:2")
