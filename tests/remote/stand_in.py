"""A server that answers as vLLM does, with its limits and its habits, and with any fault that a test asks for."""

import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

# What a request gets for a field that it leaves out, as if from the server's generation_config.json.
OWN_DEFAULTS = {"temperature": 5, "top_k": 2, "top_p": 0.1, "min_p": 0.9, "repetition_penalty": 9, "max_tokens": 1}


class Refused(Exception):
    pass


class StandIn(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, codec, logits_of, window=128):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.codec, self.logits_of, self.window = codec, logits_of, window
        self.size = len(logits_of([0]))
        self.cards = [{"id": "served", "max_model_len": window}]
        self.key = None
        self.max_listed = 1024
        self.speculates = False
        self.bodies = []
        self.connections = 0
        self.is_down = False
        self.mishaps = []
        """One for each coming completion: a function that is given the handler and the events, and answers."""
        self.tamper_body = self.tamper_event = lambda value: None
        self.decode = lambda ids: codec.decode([token for token in ids if token < self.size])
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.is_down = True
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """Clients hang up at any moment."""

    def events(self, body):
        prompt, top, prompt_top = body["prompt"], body.get("logprobs"), body.get("prompt_logprobs")
        self._check(body)
        written, reason, first = [], None, {"prompt_token_ids": prompt}
        noise = np.random.default_rng(body["seed"] % 2**64)
        while not reason:
            ids, rows = [], []
            # A busy vLLM joins tokens into one event.
            while not reason and (not body["stream"] or len(ids) <= len(written) % 3):
                rows.append(self._logprobs(prompt + written + ids))
                ids.append(_sample(rows[-1], body, written + ids, noise))
                if ids[-1] in body["stop_token_ids"] or (not body.get("ignore_eos") and ids[-1] == self.size - 1):
                    reason = "stop"
                elif len(written + ids) == body["max_tokens"]:
                    reason = "length"
            written += ids
            choice = {"text": self.codec.decode(ids) + "\u2028\x85", "token_ids": ids, "finish_reason": reason} | first
            if top is not None:
                as_ids = body.get("return_tokens_as_token_ids")
                choice["logprobs"] = {
                    "token_logprobs": [row[token] for row, token in zip(rows, ids, strict=True)],
                    "top_logprobs": [
                        {f"token_id:{each}" if as_ids else self.codec.decode([each]): row[each] for each in best}
                        for row, best in ((row, _best(row, token, top)) for row, token in zip(rows, ids, strict=True))
                    ],
                }
            if prompt_top is not None:
                rows = [self._logprobs(prompt[:end]) for end in range(1, len(prompt))]
                choice["prompt_logprobs"] = [None] + [
                    {str(each): {"logprob": row[each]} for each in _best(row, token, prompt_top)}
                    for row, token in zip(rows, prompt[1:], strict=True)
                ]
            event = {"choices": [choice], "usage": {"prompt_tokens": len(prompt), "completion_tokens": len(written)}}
            self.tamper_event(event)
            yield event
            first = {}
        if body["stream"]:
            yield {"choices": [], "usage": event.get("usage")}

    def _check(self, body):
        listed = max(len(body.get(name) or ()) for name in ("logit_bias", "allowed_token_ids"))
        for is_wrong, reason in (
            (len(body["prompt"]) + body["max_tokens"] > self.window, "the prompt is too long"),
            (max(body["prompt"]) >= self.size, "an id is out of vocabulary"),
            (body["max_tokens"] < 1, "max_tokens is too low"),
            (listed > self.max_listed, "too many ids are listed"),
            (self.speculates and (body.get("logit_bias") or body["min_p"]), "no min_p or logit_bias while speculating"),
            (not -(2**63) <= body["seed"] < 2**63, "the seed is out of range"),
            (max(body.get("logprobs") or 0, body.get("prompt_logprobs") or 0) > 20, "at most 20 logprobs"),
            (body["stream"] and body.get("prompt_logprobs"), "prompt_logprobs do not stream"),
            (body.get("stream_options") and not body["stream"], "stream_options need a stream"),
        ):
            if is_wrong:
                raise Refused(reason)

    def _logprobs(self, ids):
        logits = self.logits_of(ids).astype(float)
        return logits - np.logaddexp.reduce(logits)


def _best(row, token, count):
    return [token, *np.argsort(-row, kind="stable")[:count].tolist()]


def _sample(row, body, written, noise):
    """A repetition penalty is left to the tests with a real server."""
    assert body["repetition_penalty"] == 1
    scores = row.copy()
    for token, bias in (body.get("logit_bias") or {}).items():
        scores[int(token)] += bias
    for token, count in Counter(written).items():
        scores[token] -= body["presence_penalty"] + count * body["frequency_penalty"]
    if allowed := body.get("allowed_token_ids"):
        scores[~np.isin(np.arange(len(row)), allowed)] = -np.inf
    if not body["temperature"]:
        return int(scores.argmax())
    order = np.argsort(-scores)[: body["top_k"] if body["top_k"] > 0 else None]
    weights = np.exp((scores[order] - scores.max()) / body["temperature"])
    weights *= (weights >= body["min_p"]) & (np.cumsum(weights) - weights < body["top_p"] * weights.sum())
    return int(noise.choice(order, p=weights / weights.sum()))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.server.connections += 1

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        if self._admits("/v1/models"):
            self.answer(200, {"data": self.server.cards})

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if not self._admits("/detokenize", "/v1/completions"):
            return
        assert body["model"] in [card["id"] for card in server.cards]
        if self.path == "/detokenize":
            self.answer(200, {"prompt": server.decode(body["tokens"])})
            return
        server.bodies.append(body)
        body = OWN_DEFAULTS | body
        server.tamper_body(body)
        try:
            if server.mishaps:
                server.mishaps.pop(0)(self, server.events(body))
                return
            events = server.events(body)
            first = next(events)
            if body["stream"]:
                self.stream([first], events)
            else:
                self.answer(200, first)
        except Refused as error:
            self.answer(400, {"error": {"message": str(error), "type": "BadRequestError", "code": 400}})

    def _admits(self, *paths):
        if self.server.is_down:
            self.close_connection = True
        elif self.path not in paths:
            self.answer(404, {"detail": "Not Found"})
        elif self.server.key and self.headers["authorization"] != f"Bearer {self.server.key}":
            self.answer(401, {"error": f"Unauthorized: {self.headers['authorization']}"})
        else:
            return True
        return False

    def answer(self, status, value, headers=()):
        data = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        for name, each in {"content-length": len(data), **dict(headers)}.items():
            self.send_header(name, each)
        self.end_headers()
        self.wfile.write(data)

    def stream(self, *parts, is_whole=True):
        self.send_response(200)
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for part in parts:
            for event in part:
                self._chunk(f": alive\r\n\r\ndata: {json.dumps(event, ensure_ascii=False)}\r\n\r\n".encode())
        if is_whole:
            self._chunk(b"data: [DONE]\n\n")
            self._chunk(b"")
        self.close_connection = not is_whole

    def _chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
