"""Compile each kernel once, and run its chunks in parallel on PyTorch's threads.

Numba takes seconds to compile a function with `parallel=True`, so only `_run_parallel` uses that
option. Every kernel is a serial function of `(chunk, *arguments)`, which `_run_parallel` calls
through a function pointer.
"""

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.ccallback import CFunc
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from khop.kernels.cpu.compiler.caching import compile_cached

# Kernels allocate no memory, so reference counting (`_nrt`) is disabled. `fastmath` is not set,
# because it would remove NaN checks.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
inline_function = numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)
subroutine = numba.njit(no_cpython_wrapper=True, **_OPTIONS)

_I64 = ir.IntType(64)
_WORKER_TYPE = ir.FunctionType(ir.VoidType(), [_I64])
_RUN_PARALLEL_TYPE = ir.FunctionType(ir.VoidType(), [_I64] * 3)
# The minimum cost of a chunk, in operations of a few CPU cycles each. Below this cost, the overhead
# of waking a thread exceeds the time saved.
_MIN_CHUNK_COST = 10_000


@intrinsic
def _call_worker(_: Any, worker: Any, job: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.call(builder.inttoptr(values[0], _WORKER_TYPE.as_pointer()), [values[1]])

    return types.void(types.int64, types.int64), codegen


@intrinsic
def _get_num_threads(_: Any) -> Any:
    """Call `numba.get_num_threads` by symbol name, so that the calling function can be cached."""

    def codegen(context: Any, builder: Any, *_: Any) -> Any:
        function_type = ir.FunctionType(_I64, [])
        return builder.call(
            cgutils.get_or_insert_function(builder.module, function_type, "get_num_threads"), []
        )

    return types.int64(), codegen


@intrinsic
def _set_num_threads(_: Any, num_threads: Any) -> Any:
    """Call `numba.set_num_threads` by symbol name, so that the calling function can be cached."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> None:
        function_type = ir.FunctionType(ir.VoidType(), [ir.IntType(32)])
        builder.call(
            cgutils.get_or_insert_function(builder.module, function_type, "set_num_threads"), values
        )

    return types.void(types.int32), codegen


def _run_parallel(worker: int, job: int, num_threads: int) -> None:
    # The thread count is restored afterwards, so that other Numba code is not affected.
    previous_num_threads = _get_num_threads()
    _set_num_threads(num_threads)
    for _ in numba.prange(num_threads):
        _call_worker(worker, job)
    _set_num_threads(previous_num_threads)


@intrinsic
def _run_chunks(
    typing_context: Any,
    body: Any,
    run_parallel: Any,
    num_threads: Any,
    num_chunks: Any,
    arguments: Any,
) -> Any:
    """Run `body` on every chunk, with dynamic scheduling. Return True if any chunk raised."""
    argument_types = (types.int64, *arguments)
    body.get_call_type(typing_context, argument_types, {})
    compiled = body.dispatcher.overloads[argument_types]

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _, run_parallel, num_threads, num_chunks, argument_tuple = values
        context.add_linking_libs([compiled.library])
        job = cgutils.make_anonymous_struct(
            builder, [_I64(0), cgutils.false_byte, num_chunks, argument_tuple]
        )
        worker = ir.Function(builder.module, _WORKER_TYPE, f"{builder.function.name}.worker")
        worker.linkage = "internal"

        inner_builder = ir.IRBuilder(worker.append_basic_block())
        job_pointer = inner_builder.inttoptr(worker.args[0], job.type.as_pointer())
        counter, failed, count_pointer, arguments_pointer = (
            cgutils.gep(inner_builder, job_pointer, 0, i) for i in range(4)
        )
        loop = worker.append_basic_block()
        inner_builder.branch(loop)
        inner_builder.position_at_end(loop)
        chunk = inner_builder.atomic_rmw("add", counter, _I64(1), "monotonic")
        with inner_builder.if_then(
            inner_builder.icmp_signed("<", chunk, inner_builder.load(count_pointer))
        ):
            operands = [
                chunk,
                *cgutils.unpack_tuple(
                    inner_builder, inner_builder.load(arguments_pointer), len(arguments)
                ),
            ]
            status, _ = context.call_internal_no_propagate(
                inner_builder, compiled.fndesc, compiled.signature, operands
            )
            with inner_builder.if_then(status.is_error):
                inner_builder.store(cgutils.true_byte, failed)
            inner_builder.branch(loop)
        inner_builder.ret_void()

        job_slot = cgutils.alloca_once_value(builder, job)
        address = builder.ptrtoint(job_slot, _I64)
        with builder.if_else(builder.icmp_signed(">", num_threads, _I64(1))) as (parallel, serial):
            with parallel:
                operands = [builder.ptrtoint(worker, _I64), address, num_threads]
                builder.call(
                    builder.inttoptr(run_parallel, _RUN_PARALLEL_TYPE.as_pointer()), operands
                )
            with serial:
                builder.call(worker, [address])
        return cgutils.is_not_null(builder, builder.load(cgutils.gep(builder, job_slot, 0, 1)))

    return types.boolean(body, types.int64, types.int64, types.int64, arguments), codegen


def _run_kernel(run_parallel: int, num_threads: int, num_chunks: int, *arguments: Any) -> bool:
    return _run_chunks(_body, run_parallel, num_threads, num_chunks, arguments)  # type: ignore[name-defined]  # noqa: F821


class _NumbaThreadPool:
    """Numba's thread pool. While one caller holds `lock`, other callers run kernels serially."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.run_parallel: Any = None
        self.thread_state = threading.local()

    def get_address(self) -> int:
        """Return the address of `_run_parallel`, which is compiled on first use."""
        if self.run_parallel is None:
            with global_compiler_lock:  # The fork handler also acquires this lock.
                _start_numba_threads()
                signature = ((types.int64,) * 3, types.void)
                run_parallel = compile_cached(
                    lambda f: CFunc(f, signature, {}, {"parallel": True}),
                    _run_parallel,
                    "run_parallel",
                )
                run_parallel.compile()
                self.run_parallel = run_parallel
        return int(self.run_parallel.address)

    def reset_after_fork(self) -> None:
        """Release the compiler lock and disable multithreading in a forked child process.

        OpenMP's threads do not exist in the child, so PyTorch would deadlock waiting for them.
        """
        global_compiler_lock.release()
        self.lock.acquire(blocking=False)
        if self.run_parallel is not None:
            torch.set_num_threads(1)


def _start_numba_threads() -> None:
    """Start Numba's threads, preserving PyTorch's thread count and the process start method."""
    if sys.platform == "linux" and "NUMBA_THREADING_LAYER_PRIORITY" not in os.environ:
        # Prefer OpenMP, so that Numba and PyTorch share one thread pool.
        numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
    num_threads = torch.get_num_threads()
    start_method = multiprocessing.get_start_method(allow_none=True)
    numba.get_num_threads()
    torch.set_num_threads(num_threads)
    multiprocessing.set_start_method(start_method, force=True)


_pool = _NumbaThreadPool()
# Without these handlers, a child forked during a compilation would inherit a locked compiler lock.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=_pool.reset_after_fork,
    )


def kernel(body: Callable[..., None]) -> Callable[..., None]:
    """Wrap `body(chunk, *arguments)` as `launch(num_chunks, *arguments)`, which runs all chunks."""

    @cache
    def get_dispatcher() -> Any:
        if numba.config.DISABLE_JIT:
            raise RuntimeError("khop's kernels run only when compiled: unset NUMBA_DISABLE_JIT.")
        # `_body` is a global variable, because Numba's cache never matches a closure over a
        # function.
        function = FunctionType(_run_kernel.__code__, {**globals(), "_body": subroutine(body)})
        name = f"{body.__module__.rpartition('.')[2]}_{body.__name__}"
        return compile_cached(numba.njit(nogil=True, no_cfunc_wrapper=True), function, name)

    def launch(num_chunks: int, *arguments: Any) -> None:
        num_threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
        # A launch with one chunk bypasses the thread pool, unless `_run_parallel` is not compiled
        # yet. Compiling it on the first launch avoids a compilation during a later one.
        is_parallel = num_chunks > 1 and not hasattr(_pool.thread_state, "is_serial")
        if (is_parallel or _pool.run_parallel is None) and _pool.lock.acquire(blocking=False):
            try:
                failed = get_dispatcher()(
                    _pool.get_address(),
                    num_threads if num_chunks > 1 else 1,
                    num_chunks,
                    *arguments,
                )
            finally:
                _pool.lock.release()
        else:
            failed = get_dispatcher()(0, 1, num_chunks, *arguments)
        if failed:
            raise IndexError(f"Index out of bounds in the kernel {body.__name__}.")

    return launch


def disable_kernel_parallelism() -> None:
    """Run all later kernels of the calling thread serially. Thread pool workers call this."""
    _pool.thread_state.is_serial = True


def count_chunks(cost: int, chunks_per_thread: int = 8) -> int:
    """Return the number of chunks for a workload of `cost` operations.

    Each thread gets up to `chunks_per_thread` chunks, for load balancing.
    """
    num_threads = torch.get_num_threads()
    num_chunks = min(cost // _MIN_CHUNK_COST, num_threads * chunks_per_thread)
    return max(1, num_chunks - num_chunks % num_threads if num_chunks > num_threads else num_chunks)


@inline_function
def get_chunk_range(chunk: int, num_chunks: int, size: int) -> tuple[int, int]:
    """Return the start and stop of `chunk` when `range(size)` is split into equal chunks."""
    return size * chunk // num_chunks, size * (chunk + 1) // num_chunks
