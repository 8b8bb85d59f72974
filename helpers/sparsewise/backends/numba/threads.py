"""Runs a kernel on torch's own OpenMP threads.

numba's `parallel=True` would double the compile time, overwrite `torch.set_num_threads`, and may bring a
second pool of threads that competes with torch's.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sparsewise.backends import forked
from sparsewise.backends.numba.jit import cached, inner

_ELEMENTS_A_THREAD = 16_384  # less work than this does not pay for waking a thread
_PARTS_A_THREAD = 16  # a thread that is held up leaves its other parts to the rest
_APART = 32  # unused elements between scratch rows, so that threads share no cache line


def _openmp_entry() -> int:
    """The address of `GOMP_parallel` in the runtime that torch is linked to, or 0."""
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value or 0
    except (OSError, AttributeError):
        return 0


OPENMP = _openmp_entry()


def allowed() -> int:
    """The most threads that a kernel may use. OpenMP does not survive a fork."""
    return torch.get_num_threads() if OPENMP and not forked else 1


@inner
def split(rows: int, width: int, allowed: int) -> tuple[int, int]:
    """The threads to use for this much work, and the parts to cut it into."""
    most = rows * width // _ELEMENTS_A_THREAD
    threads = min(allowed, most, rows)
    if threads < 2:
        return 1, 1
    return threads, threads * min(_PARTS_A_THREAD, max(1, min(most // 4, rows) // threads))


@cached
def scratch_rows(count: int, width: int, dtype: Any) -> Any:
    return np.empty((count, width + _APART), dtype)


@intrinsic
def share(typing: Any, kernel: Any, openmp: Any, threads: Any, parts: Any, arguments: Any) -> Any:
    """Call `kernel(part, parts, *arguments)` once for each part, on `threads` threads."""
    arguments = types.BaseTuple.from_types(arguments.types)
    call = kernel.get_call_type(typing, (types.intp, types.intp, *arguments), {})

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _, openmp, threads, parts, packed = values
        job = cgutils.alloca_once_value(
            builder, cgutils.make_anonymous_struct(builder, [parts.type(0), parts, packed])
        )
        worker = _worker(context, builder.module, job.type, kernel.dispatcher.get_compile_result(call))
        with builder.if_else(builder.icmp_signed(">", threads, threads.type(1))) as (together, alone):
            with together:
                int32 = ir.IntType(32)
                kind = ir.FunctionType(ir.VoidType(), [worker.type, job.type, int32, int32])
                start = builder.inttoptr(openmp, kind.as_pointer())
                builder.call(start, [worker, job, builder.trunc(threads, int32), int32(0)])
            with alone:
                builder.call(worker, [job])
        return context.get_dummy_value()

    return types.none(kernel, types.intp, types.intp, types.intp, arguments), emit


def _worker(context: Any, module: Any, job_type: Any, kernel: Any) -> Any:
    """A C function that takes the job's next part until none is left. The job is (next, parts, arguments)."""
    worker = ir.Function(module, ir.FunctionType(ir.VoidType(), [job_type]), module.get_unique_name("worker"))
    worker.linkage = "internal"
    builder, (job,) = ir.IRBuilder(worker.append_basic_block()), worker.args
    counter, parts, packed = (cgutils.gep_inbounds(builder, job, 0, field) for field in range(3))
    parts, arguments = builder.load(parts), cgutils.unpack_tuple(builder, builder.load(packed))
    take, work, done = (worker.append_basic_block() for _ in range(3))
    builder.branch(take)
    builder.position_at_end(take)
    part = builder.atomic_rmw("add", counter, parts.type(1), "monotonic")
    builder.cbranch(builder.icmp_signed("<", part, parts), work, done)
    builder.position_at_end(work)
    context.add_linking_libs([kernel.library])
    context.call_internal_no_propagate(builder, kernel.fndesc, kernel.signature, [part, parts, *arguments])
    builder.branch(take)
    builder.position_at_end(done)
    builder.fence("seq_cst")  # streamed writes are not ordered by themselves
    builder.ret_void()
    return worker
