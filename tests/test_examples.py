"""The examples and notebooks run unmodified."""

import importlib
import os
import re
import socket
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import nbclient
import nbformat
import numpy as np
import orbax.checkpoint as ocp
import pytest

from tests.helpers import ROOT


@pytest.fixture
def cpu_platform(monkeypatch):
    """For subprocesses that need several devices."""
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")


def build_command(example, *arguments):
    return [sys.executable, str(ROOT / "examples" / f"{example}.py"), *map(str, arguments)]


def run_example(*arguments):
    return subprocess.check_output(build_command(*arguments), text=True, timeout=300)


@pytest.mark.parametrize("example", ["flax_nnx", "equinox_mlp", "sharded"])
def test_example_learns(example, request):
    if example == "sharded":
        request.getfixturevalue("cpu_platform")
    start, end = map(float, re.findall(r"loss ([\d.]+) -> ([\d.]+)", run_example(example))[0])
    assert end < start / 20


def test_word_vectors_learn_from_row_gradients():
    before, after = map(float, re.findall(r"accuracy ([\d.]+) -> ([\d.]+)", run_example("embeddings"))[0])
    assert before < 0.52 and after > 0.62  # chance is a half


def test_resampled_units_take_ordinary_steps():
    by_hand, reset = map(float, re.findall(r"largest step ([\d.]+)", run_example("resample_dead_units")))
    assert by_hand > 4 and by_hand > 2 * reset


def test_spike_threshold_skips_exactly_the_corrupted_batches(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    spikes = importlib.import_module("spikes")
    # A unigram model of a small random text keeps the gradient's spikes, and compiles quickly.
    text = np.random.default_rng(0).integers(16, size=(200, 65), dtype=np.uint8)
    monkeypatch.setattr(spikes.language_model, "load_text", lambda: (text, text))
    monkeypatch.setattr(spikes.language_model, "init_model", lambda seed, dtype: jnp.zeros(256, dtype))
    monkeypatch.setattr(
        spikes.language_model, "loss", lambda logits, x: -jax.nn.log_softmax(logits)[x].mean()
    )
    spikes.main(["--steps", "200"])
    output = capsys.readouterr().out
    rows = re.findall(r"([\d.]+) +(\d+)$", output, re.M)
    corrupted_count = int(output.split()[0])
    assert corrupted_count > 0 and [int(count) for _, count in rows] == [0, 0, 0, corrupted_count]


def test_demo_takes_any_file(tmp_path):
    text = tmp_path / "a text.txt"
    text.write_text("Grüße aus Köln.\r\n" * 200, "utf-16")
    rows = re.findall(r"([\d.]+) +([\d,]+)$", run_example("language_model", text, "--steps", 20), re.M)
    losses, sizes = zip(*((float(loss), int(size.replace(",", ""))) for loss, size in rows))
    assert max(losses) < 5 and sizes[1] == sizes[2] < 0.51 * sizes[0]
    text.write_text("short")
    assert (
        "has 5 bytes"
        in subprocess.run(build_command("language_model", text), capture_output=True, text=True).stderr
    )


@pytest.mark.usefixtures("cpu_platform")
def test_a_killed_run_of_two_processes_resumes_on_other_devices(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = (tmp_path / "killed", "--steps", 1000, "--processes", 2, "--port", port, "--rank")
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    workers = [
        subprocess.Popen(
            build_command("multiprocess", *arguments, rank),
            stdout=subprocess.PIPE,
            text=True,
            env=environment,
        )
        for rank in (0, 1)
    ]
    try:
        assert any(line.startswith("saved step 50,") for line in workers[0].stdout)
    finally:
        for worker in workers:
            worker.kill()
        for worker in workers:
            worker.communicate()
    resumed = re.search(
        r"resumed at step (\d+) on 8 devices",
        run_example("multiprocess", tmp_path / "killed", "--devices", 8),
    )
    assert 50 <= int(resumed[1]) < 200
    run_example("multiprocess", tmp_path / "whole", "--devices", 8)
    results = (
        ocp.StandardCheckpointer().restore(tmp_path / run / "200" / "default") for run in ("killed", "whole")
    )
    # The gradients are summed over devices in another order.
    chex.assert_trees_all_close(*results, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path, monkeypatch):
    def count_images(notebook):
        return sum(
            "image/png" in out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", [])
        )

    pytest.importorskip("ipykernel")
    monkeypatch.delenv("MPLBACKEND")
    notebook = nbformat.read(path, as_version=4)
    stored = count_images(notebook)
    assert count_images(nbclient.execute(notebook, cwd=path.parent, timeout=300)) == stored > 0
