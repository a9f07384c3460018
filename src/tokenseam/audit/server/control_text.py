"""A message that spells a control token must stay text."""

from tokenseam.audit.corpus import ANSWER, ASKED, QUESTION, Messages, chat, shown
from tokenseam.audit.probes import Evidence, Finding, Findings, Skip, probe
from tokenseam.audit.server.client import CheckedServer, Failed, Refused
from tokenseam.audit.server.prompts import as_evidence, length
from tokenseam.errors import TokenseamError


@probe("server-control-text", "a marker in a message")
def forged(server: CheckedServer) -> Findings:
    model = server.model
    controls = [token for token in model.chat_ids(ASKED) if token in model.codec.table.control_ids]
    token = model.end_of_turn if model.end_of_turn is not None else next(reversed(controls), None)
    if token is None:
        raise Skip("the chat format has no control token")
    marker = model.files.spelling_of(token)
    server.prompt_ids(ASKED)  # A plain chat must work, so that a later refusal is due to the marker or the role.
    forging: dict[str, Evidence] = {}
    for role in ("user", "tool"):
        once, twice = (_chat(role, marker * times) for times in (1, 2))
        try:
            right = [model.chat_ids(each) for each in (once, twice)]
        except TokenseamError as error:
            # Many templates know no tools, but a user's message must be tried.
            if role == "user":
                yield Skip(str(error))
            continue
        try:
            first, second = map(server.prompt_ids, (once, twice))
        except Refused:
            continue  # Refusing the message is safe.
        except Failed:
            # An Ollama template can refuse a role only by failing.
            if server.ollama and role == "tool":
                continue
            raise
        # Only the effect of the second marker is measured, so the server's template does not matter.
        if isinstance(first, int) or isinstance(second, int):
            if len(right[1]) - len(right[0]) == 1:
                raise Skip(f"{marker} is one token as text too, and the server shows no ids")
            is_forged = length(second) - length(first) == 1
        else:
            is_forged = second.count(token) > first.count(token)
        if is_forged:
            forging[role] = Evidence(shown(once), model.tokens(right[0]), as_evidence(server, first))
    if forging:
        yield Finding(
            "error",
            f"{marker} in the content of a {' or '.join(forging)} message becomes the control id {token}. Whoever "
            "writes such text, as a fetched page may, can end the turn and forge a system message.",
            next(iter(forging.values())),
            "Remove the model's markers from text that you do not trust"
            + server.advice(", or send the ids of Codec.encode_chat to /v1/completions.", ollama="."),
        )


def _chat(role: str, markers: str) -> Messages:
    content = f"a{markers}b"
    return chat(user=content) if role == "user" else chat(user=QUESTION, assistant=ANSWER, tool=content)
