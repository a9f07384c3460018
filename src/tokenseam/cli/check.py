"""`tokenseam check`: the token faults of a model, of its conversion and of its server."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from tokenseam.cli.options import Base, ChatTemplateFile, EosToken, Json, Model, Revision, Tokenizer
from tokenseam.cli.terminal import write, write_coloured
from tokenseam.errors import TokenseamError


def check(
    model: Model,
    against: Annotated[
        str | None, Option(metavar="MODEL", help="Compare with this model, the source of a fine-tune or conversion.")
    ] = None,
    server: Annotated[str | None, Option(metavar="URL", help="Probe this running server of the model.")] = None,
    server_model: Annotated[
        str | None, Option(metavar="NAME", help="Which of the server's models to probe, if it has several.")
    ] = None,
    dataset: Annotated[Path | None, Option(metavar="FILE", help="Check this data set for training the model.")] = None,
    max_length: Annotated[
        int | None, Option(metavar="N", min=1, help="The length in tokens at which the trainer cuts a row.")
    ] = None,
    fix: Annotated[
        Path | None, Option(metavar="DIR", help="Write mended configs, or a GGUF file's Modelfile, to this new folder.")
    ] = None,
    strict: Annotated[bool, Option("--strict", help="Exit with 1 on a warning or a skipped comparison too.")] = False,
    skip: Annotated[list[str] | None, Option(metavar="CODE", help="Leave out this code's probes. Repeatable.")] = None,
    revision: Revision = None,
    base: Base = None,
    tokenizer: Tokenizer = None,
    chat_template: ChatTemplateFile = None,
    eos_token: EosToken = None,
    as_json: Json = False,
) -> None:
    """Find token faults in a model's folder, a GGUF file, a running server or a data set. Needs no weights."""
    if max_length is not None and dataset is None:
        raise TokenseamError("--max-length is the length of a data set's rows: add --dataset FILE")
    if server_model is not None and server is None:
        raise TokenseamError("--server-model names one of a server's models: add --server URL")

    from tokenseam.audit.checked_model import open_checked_model
    from tokenseam.audit.fixing import check_destination, write_fixed
    from tokenseam.audit.report import CheckReport, all_codes, run_probes
    from tokenseam.cli.findings import report_lines

    skipped = set(skip or ())
    if skipped and (unknown := skipped.difference(all_codes())):
        raise TokenseamError(f"there is no code {min(unknown)!r} to skip: choose from {', '.join(all_codes())}")
    checked, report = open_checked_model(model, revision, tokenizer, chat_template, eos_token, base), CheckReport()
    if fix is not None:
        check_destination(checked, fix := fix.expanduser())
    # What can be refused comes first.
    if against is not None:
        source = open_checked_model(against)
        run_probes(report, "against", checked.as_compared_with(source), source, skip=skipped)
    if server is not None:
        from tokenseam.audit.server.client import open_server

        with open_server(server, checked, server_model) as opened:
            run_probes(report, "server", opened, skip=skipped)
    if dataset is not None:
        from tokenseam.audit.dataset.scan import DatasetScan

        run_probes(report, "dataset", DatasetScan(checked, dataset.expanduser(), max_length), skip=skipped)
    run_probes(report, "model", checked, skip=skipped)
    fixed = None if fix is None else write_fixed(checked, report, fix, eos_token, skipped)

    if as_json:
        write(json.dumps(report.as_json() | ({"fixed": asdict(fixed)} if fixed else {})) + "\n")
    else:
        write_coloured((f"{line}\n", colour) for line, colour in report_lines(report, fixed, not checked.is_gguf))
    if report.fails(strict):
        raise Exit(1)
