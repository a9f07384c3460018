"""`tokenseam eval`: lm-eval's tasks on a model."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Option

from tokenseam.checkpoint.files import find_checkpoint
from tokenseam.cli.options import Json, ModelOptions, expand_groups
from tokenseam.cli.terminal import write
from tokenseam.errors import import_extra


@expand_groups
def evaluate(
    loading: ModelOptions,
    tasks: Annotated[
        list[str], Option(metavar="A,B", help="lm-eval's tasks, groups, tags or patterns, or task YAML files.")
    ],
    num_fewshot: Annotated[int | None, Option(help="Examples before each question.", show_default="the task's")] = None,
    limit: Annotated[int | None, Option(help="Only the first this many documents of each task.")] = None,
    data: Annotated[
        Path | None, Option(metavar="DIR", help="Read each data set from DIR/owner/name, with no network.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Score a model on lm-eval's tasks."""
    import_extra("lm_eval", "eval", "tokenseam eval")
    find_checkpoint(loading.model, loading.revision)  # The tasks load first, and a large group takes a minute.
    from tokenseam.evaluation.report import as_json_text, as_table
    from tokenseam.evaluation.run import run_tasks

    names = [name.strip() for name in ",".join(tasks).split(",") if name.strip()]
    with redirect_stdout(sys.stderr):  # lm-eval and its tasks print as they go.
        results = run_tasks(loading.model, loading.load, names, num_fewshot=num_fewshot, limit=limit, data=data)
    write(as_json_text(results) if as_json else as_table(results))
