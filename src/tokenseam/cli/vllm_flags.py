"""The flags of `vllm serve` that `tokenseam serve` lacks.

One that only tunes vLLM's speed or memory, or asks for what tokenseam does anyway, is accepted with a notice. One that
would change the outputs, the API or who may call it is refused, with the way out.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

ON_VLLM = "run the model on vLLM and give its URL as --backend"
SHORT_FLAGS = {
    "-cc": "--compilation-config",
    "-dp": "--data-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-O": "--optimization-level",
    "-pp": "--pipeline-parallel-size",
    "-q": "--quantization",
    "-sc": "--speculative-config",
    "-tp": "--tensor-parallel-size",
}


@dataclass(frozen=True)
class VllmFlag:
    takes: Literal["one", "many"] | None
    reason: str
    """Why it is not needed."""
    way_out: str
    """What to do in its place. A flag with none is never refused."""
    values: Sequence[str]
    """The values with which it is accepted, where it has a way out."""

    def accepts(self, given: Sequence[str]) -> bool:
        return not self.way_out or (len(given) == 1 and given[0].lower() in self.values)


def _rows(flags: str, reason: str = "", way_out: str = "", values: str = "") -> dict[str, VllmFlag]:
    """In `flags`, a name that ends in = takes a value, and one that ends in + takes several."""
    takes: dict[str, Literal["one", "many"]] = {"=": "one", "+": "many"}
    return {
        f"--{flag.rstrip('=+')}": VllmFlag(takes.get(flag[-1]), reason, way_out, values.split())
        for flag in flags.split()
    }


_FROM_FILES = "the model's files say how it is read"
_DEFAULT = "that is the default"
_PROXY = "put a proxy in front of the server"

VLLM_FLAGS = {
    **_rows(
        "enable-auto-tool-choice tool-call-parser= enable-reasoning reasoning-parser= chat-template-content-format=",
        "the chat template shows how the model writes messages, tool calls and reasoning",
    ),
    **_rows(
        "enable-prefix-caching enable-chunked-prefill enable-prompt-tokens-details enable-request-id-headers "
        "enable-tokenizer-info-endpoint disable-fastapi-docs language-model-only no-trust-remote-code",
        _DEFAULT,
    ),
    **_rows(
        "enforce-eager no-enforce-eager async-scheduling no-async-scheduling no-enable-chunked-prefill block-size= "
        "max-num-batched-tokens= max-seq-len-to-capture= compilation-config= optimization-level= attention-backend= "
        "cudagraph-capture-sizes+ max-cudagraph-capture-size= disable-custom-all-reduce disable-cascade-attn "
        "distributed-executor-backend= enable-expert-parallel moe-backend= mamba-cache-mode= performance-mode= "
        "guided-decoding-backend= num-scheduler-steps= stream-interval= api-server-count= safetensors-load-strategy=",
        "tokenseam has its own kernels, scheduler and grammars",
    ),
    **_rows(
        "gpu-memory-utilization= kv-cache-memory-bytes= num-gpu-blocks-override= swap-space= cpu-offload-gb=",
        "--cache-size sets the memory for cached tokens, in GiB",
    ),
    **_rows(
        "speculative-config= spec-method= spec-model= spec-tokens=",
        "speculation changes no output, and --draft-model and --prompt-lookup set it",
    ),
    **_rows(
        "disable-log-requests enable-log-requests no-enable-log-requests disable-log-stats max-log-len= "
        "disable-uvicorn-access-log uvicorn-log-level=",
        "each request logs one line with none of its content, which --log-level warning turns off",
    ),
    **_rows(
        "limit-mm-per-prompt= mm-processor-cache-gb= mm-processor-cache-type= mm-encoder-tp-mode= skip-mm-profiling",
        "only text is served",
    ),
    **_rows(
        "tensor-parallel-size= pipeline-parallel-size= data-parallel-size=",
        _DEFAULT,
        f"drop it, or to use several GPUs, {ON_VLLM}",
        "1",
    ),
    **_rows("tokenizer-mode=", _FROM_FILES, "drop it, or name a vocabulary with --tokenizer", "auto hf slow mistral"),
    **_rows(
        "config-format= load-format=", _FROM_FILES, f"drop it, since {_FROM_FILES}", "auto hf mistral safetensors gguf"
    ),
    **_rows("quantization=", _FROM_FILES, f"use --dtype int8 or a GGUF file, or {ON_VLLM}", "gguf none"),
    **_rows("kv-cache-dtype= mamba-ssm-cache-dtype=", _DEFAULT, "drop it, since the cache follows --dtype", "auto"),
    **_rows("model-impl=", _DEFAULT, "use --backend torch for transformers' own code", "auto vllm"),
    **_rows("task= runner=", _DEFAULT, "serve embeddings and classifiers with vLLM itself", "auto generate"),
    **_rows("response-role=", _DEFAULT, "drop it, since replies have the role assistant", "assistant"),
    **_rows("max-logprobs=", _DEFAULT, "drop it, since a request may ask for 20", "20"),
    **_rows("logprobs-mode=", _DEFAULT, "drop it, since log-probabilities are the model's own", "raw_logprobs"),
    **_rows("scheduling-policy=", "requests get equal shares", "drop it, since requests get equal shares", "fcfs"),
    **_rows("seed=", way_out="send a seed in each request"),
    **_rows("no-enable-prefix-caching", way_out="send a new cache_salt in each request that must share nothing"),
    **_rows("return-tokens-as-token-ids", way_out="send return_tokens_as_token_ids in each request"),
    **_rows("enable-force-include-usage", way_out="send stream_options.include_usage in each request"),
    **_rows("trust-request-chat-template", way_out="give the template as --chat-template"),
    **_rows(
        "enable-lora lora-modules+ max-loras= max-lora-rank=",
        way_out="name the adapter as MODEL, with a server for each adapter",
    ),
    **_rows("hf-overrides= rope-scaling= rope-theta=", way_out="edit config.json in a copy of the model's folder"),
    **_rows("download-dir=", way_out="set HF_HUB_CACHE to that folder"),
    **_rows("hf-token=", way_out="set HF_TOKEN"),
    **_rows("tokenizer-revision= code-revision=", way_out="use --revision, or name a folder with --tokenizer"),
    **_rows(
        "tool-parser-plugin= reasoning-parser-plugin=",
        way_out="drop it, and see whether `tokenseam check` finds the model's tool calls readable",
    ),
    **_rows(
        "uds= root-path= middleware= allow-credentials allowed-methods= allowed-headers= ssl-ca-certs= ssl-cert-reqs= "
        "ssl-ciphers= enable-ssl-refresh",
        way_out=_PROXY,
    ),
}
