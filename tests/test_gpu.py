"""The CUDA paths. They skip without a GPU, in CI too, which has none."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import aminoflow
from aminoflow.models.architecture import PRESETS
from aminoflow.models.esm import Esm, random_weights
from aminoflow.models.folder import ModelFolder
from aminoflow.models.kernels import operations, replay_training
from aminoflow.models.kernels.replay import Replayed
from aminoflow.models.packing import Query, pack
from aminoflow.protein.queries import protein_query
from aminoflow.protein.runner import Runner, read_each
from aminoflow.training.devices import place
from aminoflow.training.history import read_history

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
CUDA = torch.device("cuda")
ON_HOPPER = torch.cuda.is_available() and operations.has_fused(CUDA, 16)
needs_hopper = pytest.mark.skipif(not ON_HOPPER, reason="needs an H100 or H200")


def cosines(a, b):
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def embedded(source, model, folder, **options):
    aminoflow.embed(source, folder / "out.npz", model=model, **options)
    return np.load(folder / "out.npz")["embeddings"]


@pytest.fixture
def memory_limit():
    def limit(megabytes):
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(megabytes * 2**20 / total)

    yield limit
    torch.cuda.set_per_process_memory_fraction(1.0)


def test_bf16_embeddings_keep_their_direction(data, esm2_8m, tmp_path, monkeypatch, full_size):
    fasta = data / "fasta" / ("DB.fasta.gz" if full_size else "uniref90__subsampled_1000.fasta.gz")
    exact = embedded(fasta, esm2_8m, tmp_path, precision="fp32")
    for compiled in "01":
        monkeypatch.setenv("AMINOFLOW_COMPILE", compiled)
        worst = cosines(embedded(fasta, esm2_8m, tmp_path, precision="bf16"), exact).min()
        sys.stderr.write(f"compiled={compiled}: the worst of {len(exact)} cosines is {worst:.6f}\n")
        assert worst >= 0.999


def test_fp32_equals_the_cpu(data, esm2_8m, tmp_path):
    fasta = data / "fasta" / "some_proteins.fasta"
    on = [embedded(fasta, esm2_8m, tmp_path, precision="fp32", device=d) for d in ("cuda", "cpu")]
    np.testing.assert_allclose(*on, atol=1e-3)


@pytest.mark.parametrize("own_kernels", [True, False])
def test_the_compiled_paths_have_the_portable_gradients_and_compile_once(
    own_kernels, esm2_8m, monkeypatch
):
    if not own_kernels:
        monkeypatch.setattr(operations, "has_fused", lambda *_: False)
    torch._dynamo.reset()
    exact, fast = (ModelFolder(esm2_8m).load(CUDA).train() for _ in range(2))
    fast.compute_in(torch.bfloat16, CUDA, tokens_ahead=1e12)
    import triton

    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **_: compiled.append(index)
    )
    random = np.random.default_rng(0)
    shapes = [[1024, 300, 17, 129] * 8, [3], [320], [100, 60], [1024] * 40, [5] * 2000]
    for index, lengths in enumerate(shapes):
        rows = [random.integers(4, 24, length).astype(np.uint8) for length in lengths]
        batch = pack([Query(row, 0, len(row)) for row in rows], exact.architecture, CUDA)
        gradients = []
        for esm in (exact, fast):
            esm.zero_grad()
            with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
                logits = esm(batch)
            torch.nn.functional.cross_entropy(logits, batch.tokens.long().roll(1)).backward()
            gradients.append(torch.cat([weight.grad.flatten() for weight in esm.parameters()]))
        assert torch.cosine_similarity(*gradients, dim=0) > 0.99, lengths[:4]
    assert not any(compiled)


@needs_hopper
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
@pytest.mark.parametrize("hasten", [Runner.hasten_small_batches, Runner.hasten_full_batches])
def test_replayed_batches_equal_launched_ones(hasten, precision, esm2_8m):
    launched, replayed = (Runner(ModelFolder(esm2_8m), place("cuda", precision)) for _ in range(2))
    for runner in (launched, replayed):
        runner.expect(float("inf"))
    hasten(replayed)
    assert isinstance(replayed._hidden, Replayed)
    random = np.random.default_rng(0)
    shapes = [[1022], [1], [254], [255], [40] * 6, [3] * 900, [3000, 20], [500] * 30, [7]]
    batches = [
        [
            protein_query("".join(random.choice([*"ACDEKLMW"], n)), launched.architecture)
            for n in shape
        ]
        for shape in shapes
    ]
    for pair in zip(*(r.stream(batches, read_each) for r in (launched, replayed)), strict=True):
        assert cosines(*pair).min() > 0.999


def random_batch(lengths, architecture, random, share):
    """A batch that asks about a share of its tokens."""
    rows = [random.integers(4, 24, length).astype(np.uint8) for length in lengths]
    batch = pack([Query(row, 0, len(row)) for row in rows], architecture, CUDA)
    return replace(batch, rows=batch.rows[:: round(1 / share)].long())


@needs_hopper
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("share", [0.15, 1])
def test_replayed_training_has_the_launched_gradients(share, fp8, esm2_8m):
    exact, launched, replayed = (ModelFolder(esm2_8m).load(CUDA).train() for _ in range(3))
    for esm in (launched, replayed):
        esm.compute_in(torch.bfloat16, CUDA, 1e12, fp8)
    random = np.random.default_rng(0)
    # Each is a step's micro-batches. They repeat a size, shrink, grow, and fill a size exactly.
    steps = [[[700, 300]], [[701, 290], [1000], [30]], [[1024] * 3], [[40], [1024] * 9, [5] * 400]]
    with replayed.replaying_training():
        for step in steps:
            if fp8:
                # Padding would move the scales, and a new draw of FP8's rounding can change one
                # weight's error severalfold. `test_fp8_training_follows_bf16` has padding.
                step = [[*part, 256 - sum(part) % 256] for part in step]
            batches = [random_batch(part, launched.architecture, random, share) for part in step]
            found = []
            for esm in (exact, launched, replayed):
                esm.zero_grad()
                for batch in batches:
                    targets = batch.tokens[batch.rows].long().roll(1)
                    torch.nn.functional.cross_entropy(esm(batch), targets).backward()
                found.append([weight.grad for weight in esm.parameters()])
            for (name, _), truth, *both in zip(exact.named_parameters(), *found, strict=True):
                errors = [(each - truth).norm() / truth.norm() for each in both]
                assert errors[1] < 2 * errors[0] + 0.01, (step, name)
            whole = [torch.cat([each.flatten() for each in some]) for some in found[1:]]
            assert torch.cosine_similarity(*whole, dim=0) > (0.97 if fp8 else 0.999), step
            assert whole[1].norm().item() == pytest.approx(whole[0].norm().item(), rel=0.05)
        assert len(replayed._replayed._passes) == 2


@needs_hopper
def test_replayed_dropout_follows_the_seed():
    esm = Esm(replace(PRESETS["tiny"].architecture, dropout=0.5))
    esm.load_state_dict(dict(random_weights(esm.architecture, 0)))
    esm.to(CUDA).compute_in(torch.bfloat16, CUDA, 1e12)
    batch = random_batch([200], esm.architecture, np.random.default_rng(0), 1)
    esm(batch).sum().backward()
    found = []
    with esm.replaying_training():
        for seed in (1, 2, 1):
            torch.cuda.manual_seed(seed)
            found.append(esm(batch))
            found[-1].sum().backward()
    assert torch.equal(found[0], found[2]) and not torch.equal(found[0], found[1])


@needs_hopper
@pytest.mark.parametrize("short_of", ["spare memory", "memory to capture"])
def test_training_goes_on_without_graphs_when_short_of(
    short_of, prepared, tmp_path, monkeypatch, caplog
):
    caplog.set_level("INFO")
    monkeypatch.setenv("AMINOFLOW_COMPILE", "1")
    recipe = {"model": "tiny", "steps": 6, "micro_batch_tokens": 2048}
    aminoflow.pretrain(prepared, tmp_path / "roomy", **recipe)
    assert "without CUDA graphs" not in caplog.text
    if short_of == "spare memory":
        monkeypatch.setattr(replay_training, "SPARE_MEMORY_SHARE", 1.0)
    else:
        monkeypatch.setattr(torch.autograd, "grad", lambda *_: torch.empty(2**40, device=CUDA))
    aminoflow.pretrain(prepared, tmp_path / "tight", **recipe)
    assert "without CUDA graphs" in caplog.text
    losses = [[r["loss"] for r in read_history(tmp_path / name)] for name in ("roomy", "tight")]
    assert losses[1] == pytest.approx(losses[0], abs=2e-3)


@needs_hopper
def test_fp8_embeddings_keep_their_direction_in_any_batch(data, esm2_8m, tmp_path):
    fasta = data / "fasta" / "uniref90__subsampled_1000.fasta.gz"
    exact = embedded(fasta, esm2_8m, tmp_path, precision="fp32")
    rounded = embedded(fasta, esm2_8m, tmp_path, precision="fp8")
    found = cosines(rounded, exact)
    assert 0.998 < found.mean() < 0.9999 and (found < 0.995).mean() < 0.02 and found.min() > 0.98
    again = embedded(fasta, esm2_8m, tmp_path, precision="fp8", batch_tokens=3000)
    assert cosines(rounded, again).min() > 0.9999


@needs_hopper
def test_fp8_training_follows_bf16(prepared, esm2_8m, tmp_path):
    recipe = {"model": esm2_8m, "warm_start": True, "steps": 20, "batch_tokens": 8192}
    for precision in ("bf16", "fp8"):
        aminoflow.pretrain(prepared, tmp_path / precision, precision=precision, **recipe)
    losses = [[r["loss"] for r in read_history(tmp_path / name)] for name in ("bf16", "fp8")]
    assert losses[1] == pytest.approx(losses[0], rel=0.01) and losses[1] != losses[0]


def test_really_running_out_of_memory(proteins, prepared, esm2_8m, tmp_path, memory_limit, caplog):
    recipe = {"model": esm2_8m, "warm_start": True, "steps": 3, "batch_tokens": 32768}
    roomy = embedded(proteins, esm2_8m, tmp_path)
    aminoflow.pretrain(prepared, tmp_path / "roomy", **recipe)
    memory_limit(300)
    assert cosines(embedded(proteins, esm2_8m, tmp_path), roomy).min() > 0.9999
    assert "carrying on with batches" in caplog.text
    memory_limit(1200)
    aminoflow.pretrain(prepared, tmp_path / "tight", **recipe)
    assert "carrying on with micro-batches" in caplog.text
    losses = [[r["loss"] for r in read_history(tmp_path / name)] for name in ("roomy", "tight")]
    assert losses[1] == pytest.approx(losses[0], abs=2e-3)


@pytest.mark.parametrize(
    ("parallel", "compiled", "flags"),
    [
        ("ddp", "1", []),
        ("fsdp", "1", []),
        ("fsdp", "0", ["--activation-checkpointing"]),
        pytest.param(
            "ddp", "1", ["--precision=fp8", "--micro-batch-tokens=3000"], marks=needs_hopper
        ),
        pytest.param(
            "fsdp", "1", ["--precision=fp8", "--activation-checkpointing"], marks=needs_hopper
        ),
    ],
)
def test_esm1nv_over_nccl(parallel, compiled, flags, prepared, tmp_path, monkeypatch):
    recipe = {"model": "esm1nv", "steps": 10, "batch_tokens": 8192, "dropout": 0}
    aminoflow.pretrain(prepared, tmp_path / "plain", **recipe)
    monkeypatch.setenv("AMINOFLOW_COMPILE", compiled)
    ranks = min(2, torch.cuda.device_count())
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, *torchrun, f"--nproc-per-node={ranks}", "-m", "aminoflow"]
    command += ["pretrain", prepared, "-o", tmp_path / "ranks", f"--parallel={parallel}", *flags]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in recipe.items()]
    subprocess.run(command, check=True, timeout=600)
    losses = [[r["loss"] for r in read_history(tmp_path / name)] for name in ("plain", "ranks")]
    tolerance = {"rel": 0.01} if "--precision=fp8" in flags else {"abs": 0.02}
    assert losses[1] == pytest.approx(losses[0], **tolerance)
    monkeypatch.setenv("AMINOFLOW_COMPILE", "0")
    assert aminoflow.pretrain(prepared, tmp_path / "ranks", **recipe | {"steps": 12})["steps"] == 12


@pytest.mark.parametrize(
    ("method", "compiled", "precision"),
    [
        ("lora", "1", "auto"),
        ("full", "0", "auto"),
        ("frozen", "0", "auto"),
        pytest.param("full", "1", "fp8", marks=needs_hopper),
    ],
)
def test_finetuning(method, compiled, precision, proteins, esm2_8m, tmp_path, monkeypatch):
    monkeypatch.setenv("AMINOFLOW_COMPILE", compiled)
    options = {"labels": aminoflow.LabelOptions(label_pattern="class=(.+)")}
    held_out = proteins.with_name("held_out.fasta")
    settings = {"model": esm2_8m, "method": method, "precision": precision}
    aminoflow.finetune(proteins, tmp_path, test=held_out, **settings, **options)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["test"]["accuracy"] > metrics["baseline"]["accuracy"] + 0.1
    for other in {"fp32", precision} - {"auto"}:
        again = aminoflow.evaluate(held_out, model=tmp_path, precision=other, **options)
        assert again["accuracy"] == pytest.approx(metrics["test"]["accuracy"], abs=0.03)


def test_a_failure_under_nccl_ends_the_process_cleanly(prepared, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, *torchrun, "-m", "aminoflow", "pretrain", prepared, "-o", tmp_path]
    command += ["--model=tiny", "--learning-rate=1e12"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert "A lower --learning-rate" in ended.stderr and re.search(
        r"exitcode\s*: 1\b", ended.stderr
    )
    assert "atexit" not in ended.stderr
