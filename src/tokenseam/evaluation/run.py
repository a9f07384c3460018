"""One evaluation: loads the tasks, then the model, and lets lm-eval build the requests and compute the metrics."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version
from numbers import Integral
from pathlib import Path
from typing import Any
from unittest.mock import patch

from lm_eval.evaluator import evaluate
from tqdm import tqdm

from tokenseam.evaluation.adapter import Adapter
from tokenseam.evaluation.tasks import load_tasks
from tokenseam.llm import LLM
from tokenseam.params import check_number

FORMAT_VERSION = 1


def run_tasks(
    model: str,
    load_model: Callable[[], LLM],
    names: Sequence[str],
    *,
    num_fewshot: int | None = None,
    limit: int | None = None,
    data: Path | None = None,
) -> dict[str, Any]:
    """lm-eval's results, with the run's settings under "config" and each task's request counts under "requests"."""
    if limit is not None:
        check_number("limit", limit, Integral, 1)
    tasks = load_tasks(names, num_fewshot, data)
    llm = load_model()
    adapter = Adapter(llm)
    # `simple_evaluate` would import torch where it is installed. The patch clears each task's own bar when it ends.
    with patch("lm_eval.api.task.tqdm", partial(tqdm, desc="Building requests", leave=False, disable=None)):
        results: dict[str, Any] = evaluate(lm=adapter, task_dict=tasks, limit=limit, log_samples=False)
    results["config"] = {
        "model": model,
        "backend": llm.backend,
        "dtype": llm.dtype,
        "max_model_len": llm.max_model_len,
        "limit": limit,
    }
    results["requests"] = {
        name: {"total": total, "cut": adapter.cut_requests[name]} for name, total in adapter.requests.items()
    }
    versions = {"lm_eval_version": version("lm_eval"), "tokenseam_version": version("tokenseam")}
    return {"format_version": FORMAT_VERSION} | results | versions
