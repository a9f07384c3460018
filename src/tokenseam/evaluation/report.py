"""An evaluation's results as a table or as JSON."""

import json
from collections.abc import Mapping
from typing import Any

from lm_eval.utils import handle_non_serializable, make_table


def as_table(results: Mapping[str, Any]) -> str:
    config, requests = results["config"], results["requests"]
    limit = f", limited to {config['limit']} of each task's documents" if config["limit"] else ""
    cut = {name: counts["cut"] for name, counts in requests.items() if counts["cut"]}
    where = f" ({', '.join(f'{name} {count}' for name, count in cut.items())})" if cut else ""
    total = sum(counts["total"] for counts in requests.values())
    return (
        f"{config['model']} ({config['backend']}, {config['dtype']}){limit}\n\n{make_table(results)}\n"
        f"{sum(cut.values())} of {total} requests were cut to fit the window of {config['max_model_len']} tokens"
        f"{where}.\n"
    )


def as_json_text(results: Mapping[str, Any]) -> str:
    return json.dumps(results, indent=2, ensure_ascii=False, default=handle_non_serializable) + "\n"
