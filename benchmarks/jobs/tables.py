"""The four tables of docs/performance.md."""

from . import attribution, laplacians, loops, private, sparse
from .job import Column, Table

_JAX = Column("JAX", ("jax",))

TABLES = (
    Table(
        "Private training",
        (Column("Opacus, ghost clipping", ("opacus",)), Column("Ordinary backward", ("batched",))),
        private.JOBS,
        shows_memory=True,
    ),
    Table(
        "Attribution and natural gradients",
        (Column("Stock", ("stock",)), Column("Stock, compiled", ("stock-compiled",)), _JAX),
        attribution.JOBS,
        shows_memory=True,
        note="Stock loops over the samples in attention, so those models are not compiled on it.",
    ),
    Table(
        "Filters and recurrent cells",
        (_JAX,),
        loops.JOBS,
        note="The Python loop is not compiled, since the compiler would unroll it.",
    ),
    Table(
        "Laplacians and sparse Jacobians",
        (Column("JAX alone", ("jax",)), Column("folx or asdex", ("folx", "sparse-folx", "asdex"))),
        laplacians.JOBS | sparse.JOBS,
    ),
)
JOBS = {name: job for table in TABLES for name, job in table.jobs.items()}
