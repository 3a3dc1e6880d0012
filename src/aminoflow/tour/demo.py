"""The main job on bundled proteins, as a pipeline: prepare, pretrain, fine-tune, serve and ask."""

import http.client
import json
import logging
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from aminoflow.arguments import public
from aminoflow.choices import Device, Precision, require_choice
from aminoflow.errors import InputError, Stopped, WorkError
from aminoflow.models.folder import ModelFolder
from aminoflow.runs.run import run
from aminoflow.sequences.options import PathArgument
from aminoflow.sequences.reader import open_source
from aminoflow.store.store import Store
from aminoflow.tour.files import true_class, write_files

log = logging.getLogger(__name__)

DEFAULT_MODEL, OFFLINE_MODEL = "esm2-8m", "tiny"


@public
def demo(
    output: PathArgument = "aminoflow-demo",
    *,
    model: PathArgument | None = None,
    device: Device = "auto",
    precision: Precision = "auto",
    observer: Callable[[dict[str, Any]], None] | None = None,
) -> dict[str, Any]:
    """Return a held-out protein's id and true class, and the server's prediction for it.

    The model is esm2-8m, or an untrained `tiny` if that cannot be downloaded. `output` gets the
    pipeline, its sources and its store. `observer` is as for `run`.
    """
    require_choice("device", device, Device)
    require_choice("precision", precision, Precision)
    if precision == "fp8":
        raise InputError("--precision fp8 is for larger models", fix="Leave out --precision.")
    folder = Path(output)
    pipeline = write_files(folder, str(model or _available_model()), device, precision)
    store = folder / ".aminoflow"
    with open_source(folder / "held_out.fasta") as source:
        protein = next(iter(source))
    answers: list[Future[dict[str, Any]]] = []

    def ask_and_stop(address: str, run_id: str) -> dict[str, Any]:
        log.info("POST %s/predict with %s", address, protein.id)
        try:
            return _predict(address, protein.sequence)
        finally:
            Store(store, writable=False).runs.ask(run_id, "cancel")

    def watch(record: dict[str, Any]) -> None:
        if record["state"] != "serving":
            if observer:
                observer(record)
        elif not answers:
            address = next(step["address"] for step in record["steps"] if step["address"])
            answers.append(client.submit(ask_and_stop, address, record["id"]))

    with ThreadPoolExecutor(1) as client:
        record = run(pipeline, store=store, observer=watch)
    if not answers:
        # Another run of this pipeline may be the one that serves.
        addresses = [step["address"] for step in record["steps"] if step["state"] == "serving"]
        if not addresses:
            raise Stopped("no service came up to be asked", fix="Run the demo again.")
    answer = answers[0].result() if answers else _predict(addresses[0], protein.sequence)
    log.info("To keep it serving: cd %s && aminoflow run pipeline.yaml", folder)
    return {
        "id": protein.id,
        "class": true_class(protein.header),
        **{field: value for field, value in answer.items() if field != "embeddings"},
    }


def _available_model() -> str:
    try:
        ModelFolder(DEFAULT_MODEL)
    except (InputError, WorkError) as error:
        log.warning("%s %s", DEFAULT_MODEL, error.problem)
        log.warning("using the untrained %s model, so predictions will be poor", OFFLINE_MODEL)
        return OFFLINE_MODEL
    return DEFAULT_MODEL


def _predict(address: str, sequence: str) -> dict[str, Any]:
    headers = {"Content-Type": "application/json"}
    if token := os.environ.get("AMINOFLOW_TOKEN"):
        headers["Authorization"] = f"Bearer {token}"
    try:
        with closing(http.client.HTTPConnection(urlsplit(address).netloc, timeout=60)) as server:
            server.request("POST", "/predict", json.dumps({"sequence": sequence}), headers)
            response = server.getresponse()
            text = response.read().decode()
    except (OSError, http.client.HTTPException) as error:
        raise WorkError(f"the server did not answer: {error}") from error
    if response.status != 200:
        raise WorkError(f"the server answered with {response.status}: {text}")
    answer: dict[str, Any] = json.loads(text)
    return answer
