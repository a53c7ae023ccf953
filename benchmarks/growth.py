"""How time and memory grow: ten times the parameters, ten times the leaves, more devices, conversion."""

import resource
import sys

import jax
import jax.numpy as jnp
import optax

import adam_optax
from benchmarks.harness import (
    MODES,
    count_parameters,
    format_milliseconds,
    format_table,
    make_arrays,
    make_jit_case,
    time_call,
    time_interleaved,
)

SIZES = {"Base": [(1024, 256)] * 20, "10× parameters": [(10240, 256)] * 20, "10× leaves": [(1024, 256)] * 200}


def get_peak_rss_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def report_conversion(shape=(4096, 2048)):
    """Needs a process of its own, whose peak memory is this measurement's."""
    params = [jax.ShapeDtypeStruct(shape, jnp.float32)] * 24
    old, new = optax.adam(1e-3), adam_optax.adam(1e-3, storage="packed")
    adam_optax.convert_state(old.init(params[:1]), jax.eval_shape(new.init, params[:1]))  # compiles
    source, like = jax.block_until_ready(old.init(params)), jax.eval_shape(new.init, params)
    before = get_peak_rss_bytes()
    time, target = time_call(lambda: jax.block_until_ready(adam_optax.convert_state(source, like)))
    growth = get_peak_rss_bytes() - before
    source_mb, target_mb = (sum(x.nbytes for x in jax.tree.leaves(tree)) / 1e6 for tree in (source, target))
    return (
        f"`convert_state` turns {source_mb:,.0f} MB of float32 moments into {target_mb:,.0f} MB of packed "
        f"ones in {time:.1f} s. The process's peak memory grows by {growth / 1e6:,.0f} MB."
    )


def report_scaling(
    sizes=SIZES, modes=("optax float32", "float32", "bfloat16", "packed", "compensated", "clip-skip")
):
    """Each cell is the step's time and its temporaries."""
    rows = []
    for name in modes:
        tx, dtype, _ = MODES[name]
        benchmark_cases = {label: make_jit_case(tx, dtype, shapes) for label, shapes in sizes.items()}
        rows.append({"Mode": name})
        for label, time in time_interleaved(benchmark_cases).items():
            temporary_kb = benchmark_cases[label].memory.temp_size_in_bytes / 1e3
            rows[-1][label] = f"{format_milliseconds(time)} ms, {temporary_kb:.0f} kB"
    return format_table(rows)


def report_per_device():
    mesh, shapes, rows = jax.make_mesh((8,), ("data",)), [(1024, 256), (256,)], []
    for name in ("float32", "bfloat16", "compensated", "packed"):
        tx, dtype, _ = MODES[name]
        state = adam_optax.shard_state(tx, mesh, "data").init(make_arrays(shapes, dtype, 1))
        bytes_per_parameter = sum(
            x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(state)
        ) / count_parameters(shapes)
        budgets = {f"{n}B, GB (computed)": f"{bytes_per_parameter * n:.1f}" for n in (8, 70)}
        rows.append(
            {"Mode": name, "State B/parameter on each of 8 devices": f"{bytes_per_parameter:.3f}"} | budgets
        )
    return format_table(rows)
