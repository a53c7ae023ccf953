"""Compiles each mode for an H100, with no GPU present, and counts its instructions, kernels and memory.

pip install ".[kernels]" && JAX_PLATFORMS=cpu python -m benchmarks.kernels
"""

import argparse
import collections
import functools
import importlib.resources
import importlib.util
import re
import subprocess
import tempfile
from pathlib import Path

import jax
import numpy as np
from jax.experimental import topologies

import adam_optax
from benchmarks import harness, llama, memory
from benchmarks.harness import (
    BF16,
    count_parameters,
    format_table,
    get_peak_bytes,
    jit_with_donation,
    make_step_function,
)

SHAPES = [(6144, 2048), (2048, 5632), (4096, 4096)]
# For memory, many leaves: a temporary is usually reused from one leaf to the next.
MODEL = SHAPES * 8

MODES = harness.MODES | {
    # A call that applies the update also reads and writes the accumulator.
    "accumulating": (adam_optax.adamw(1e-3, accumulate=8), BF16, 18),
}

H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "memory_bandwidth": 3_352_320_000_000,
    "device_memory_size": 84_942_979_072,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    **{f"thread_dim_limit_{axis}": limit for axis, limit in zip("xyz", (1024, 1024, 64))},
    **{f"block_dim_limit_{axis}": limit for axis, limit in zip("xyz", (2**31 - 1, 65535, 65535))},
}
DEVICE = " ".join(f"{name}: {value}" for name, value in H100.items())
TARGET = f"""
    platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
    runtime_version {{ major: 13 }} dnn_version_info {{ major: 9 minor: 10 }}
    gpu_device_info {{ cuda_compute_capability {{ major: 9 }} {DEVICE} }}
"""


# 132 cores × 128 lanes × 1.98 GHz, over 90% of 3.35 TB/s: what an H100 issues while it moves a byte.
INSTRUCTIONS_PER_BYTE = 11

LAUNCH = re.compile(r"kernel=(\w+),.*blocks: \{(\d+), (\d+), (\d+)\}, threads/block: \{(\d+), (\d+), (\d+)\}")
OPCODE = re.compile(r"^\s+/\*[0-9a-f]+\*/\s+(?:@!?\w+ )?(MUFU\.\w+|\w+)", re.M)
BACKWARD_BRANCH = re.compile(r"^(\.L_x_\d+):.*BRA[^\n]*\(\1\)", re.M | re.S)


def describe_arguments(tx, params):
    """`params` and `tx`'s state as abstract arrays on an H100."""
    devices = topologies.get_topology_desc(platform="cuda", target_config=TARGET, topology="1x1x1").devices
    device = jax.NamedSharding(jax.sharding.Mesh(np.array(devices[0]), ()), jax.P())
    return jax.tree.map(lambda x: x.update(sharding=device), (params, jax.eval_shape(tx.init, params)))


def lower_step(tx, dtype, shapes):
    params, state = describe_arguments(tx, [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes])
    return jit_with_donation(make_step_function(tx)).lower(params, state, params)


def disassemble(ptx):
    """The machine code of a kernel, without the padding after its last exit."""
    tools, cubin = importlib.resources.files("nvidia") / "cu13" / "bin", ptx.with_suffix(".cubin")
    subprocess.run([tools / "ptxas", "-arch=sm_90a", ptx, "-o", cubin], check=True)
    code = subprocess.check_output([tools / "nvdisasm", "-c", cubin], text=True)
    return code[: code.index("\n", code.rindex("EXIT"))]


def count_opcodes_per_element(dump):
    """Each kernel's code, counted once for each of its threads, and whether a loop makes that too few."""
    files = {
        name: ptx for ptx in dump.glob("*.ptx") for name in re.findall(r"\.entry (\w+)", ptx.read_text())
    }
    (sequence,) = dump.glob("*.thunk_sequence.txt")
    counts, loops = collections.Counter(), False
    for kernel, *dimensions in LAUNCH.findall(sequence.read_text()):
        share = np.prod(np.array(dimensions, float)) / count_parameters(SHAPES)
        if share > 1e-4:  # leaves out the kernels for scalars
            code = disassemble(files[kernel])
            loops |= bool(BACKWARD_BRANCH.search(code))
            for opcode in OPCODE.findall(code):
                counts[opcode] += share
    if not counts:
        raise ValueError(f"LAUNCH matches no large kernel in {sequence.name}. XLA's format may have changed.")
    return counts, loops


def analyze_mode(name):
    """The mode's row in the table of work and in that of memory, and its opcodes."""
    tx, dtype, bytes_moved = MODES[name]
    with tempfile.TemporaryDirectory() as dump:
        compiled = lower_step(tx, dtype, SHAPES).compile({"xla_dump_to": dump, "xla_dump_emitter_re": ".*"})
        opcodes, loops = count_opcodes_per_element(Path(dump))
    text = re.sub(r"/\*.*?\*/", "", compiled.as_text())
    sizes = "|".join(f"{rows},{columns}" for rows, columns in SHAPES)
    writers = re.findall(rf"= \(?[^=\n]*\[(?:{sizes})\].*? (?:fusion|copy)\(", text)
    work = {
        "Mode": name,
        "Instructions per element": "not counted: it loops" if loops else round(opcodes.total()),
        "Budget": bytes_moved * INSTRUCTIONS_PER_BYTE,
        "Kernels that write a leaf": f"{len(writers) / len(SHAPES):.1f}",
        "Branches": text.count(" conditional("),
    }
    analysis, n = lower_step(tx, dtype, MODEL).compile().memory_analysis(), count_parameters(MODEL)
    sizes = {
        "Arguments": analysis.argument_size_in_bytes,
        "Temporaries": analysis.temp_size_in_bytes,
        "Peak": get_peak_bytes(analysis),
    }
    return work, {"Mode": name} | {k: f"{count / n:.2f}" for k, count in sizes.items()}, opcodes


def report(modes=tuple(MODES), histogram=False):
    if not importlib.util.find_spec("jax_cuda13_plugin"):
        print("Skipped: compiling for an H100 needs the `kernels` extra.")
        return None
    work, memory, opcodes = zip(*map(analyze_mode, modes))
    parts = [format_table(work), "Memory, in bytes a parameter:", format_table(memory)]
    if histogram:
        rows = [
            {"Opcode": opcode} | {name: f"{counts[opcode]:.2f}" for name, counts in zip(modes, opcodes)}
            for opcode, _ in sum(opcodes, collections.Counter()).most_common()
        ]
        parts.append(format_table(rows))
    return "\n\n".join(parts)


def report_training_memory():
    """The memory of a whole training step, for the modes that keep their state on the device."""
    if not importlib.util.find_spec("jax_cuda13_plugin"):
        print("Skipped: compiling for an H100 needs the `kernels` extra.")
        return None
    # cuDNN's attention compiles only for a real GPU. XLA's stores the scores, so the sequences are shorter.
    config = memory.MODEL_17B._replace(batch_shape=(4, 1024))
    rows, count = [], config.count_parameters()
    for name, (tx, dtype, make_step) in memory.MODES.items():
        if "offloaded" in name:  # a device that exists only for compilation has no host memory
            continue
        params, state = describe_arguments(tx, llama.init_params.eval_shape(config, dtype))
        step = jit_with_donation(make_step(functools.partial(llama.compute_loss, config, "xla"), tx))
        compiled = step.lower(params, state, memory.sample_tokens(config)).compile(
            {"xla_gpu_autotune_level": 0}
        )
        peak_bytes = get_peak_bytes(compiled.memory_analysis())
        rows.append(
            {
                "Step": name,
                "Peak, GB": f"{peak_bytes / 1e9:.0f}",
                "Peak, B/parameter": f"{peak_bytes / count:.2f}",
            }
        )
    return format_table(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--opcodes", action="store_true", help="also count each opcode, per element")
    args = parser.parse_args()
    print(report(args.modes, args.opcodes) or "")
