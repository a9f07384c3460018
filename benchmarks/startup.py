"""Times a new process until it prints its first token, against what each row names.

`openvino` is our own backend of that name, and `first-start` is tokenseam with an empty cache folder. The model is on
disk, and in the system's file cache after the warm-up round. GenAI runs on an export, with and without its cache of
compiled models, which the warm-up round fills.
"""

import json
import tempfile
from functools import partial

import engines
import peers
from harness import alternate, report, until_it_prints

PROMPT = "The capital of France is"
ANSWER = b"Paris"
TRANSFORMERS = """
import sys, torch, transformers
name, prompt, threads = sys.argv[1:]
torch.set_num_threads(int(threads))
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.AutoModelForCausalLM.from_pretrained(name)
ids = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=1, do_sample=False)
print(tokenizer.decode(ids[0, -1:]), flush=True)
"""
GENAI = """
import json, sys, openvino_genai
folder, prompt, settings = sys.argv[1:]
pipeline = openvino_genai.LLMPipeline(folder, "CPU", **json.loads(settings))
print(pipeline.generate(prompt, max_new_tokens=1, do_sample=False, apply_chat_template=False), flush=True)
"""


def genai_commands(args, cache):
    folder, settings = engines.ir_folder(args.exports), engines.genai_settings("16-bit", args.threads)

    def genai(**more):
        return ["-c", GENAI, folder, PROMPT, json.dumps(settings | more, default=lambda each: each.get_type_name())]

    return {"GenAI": genai(), "GenAI, compiled before": genai(CACHE_DIR=cache)}


def first_start(command, round_number):
    with tempfile.TemporaryDirectory() as empty:
        return until_it_prints(ANSWER, command, TOKENSEAM_CACHE=empty)(round_number)


def main():
    parser = peers.options(__doc__, ["openvino", "first-start", "transformers", "genai"], exported=True)
    peers.add_backend_option(parser)
    args = parser.parse_args()
    threads = str(args.threads)
    ours = ["-m", "tokenseam", "generate", args.model, PROMPT, "--max-tokens", "1", "--temperature", "0"]
    ours += ["--threads", threads, "--backend"]
    with tempfile.TemporaryDirectory() as cache:
        commands = {"tokenseam": [*ours, args.backend]}
        if "openvino" in args.rows:
            commands["tokenseam on openvino"] = [*ours, "openvino"]
        if "transformers" in args.rows:
            commands["transformers"] = ["-c", TRANSFORMERS, args.model, PROMPT, threads]
        if "genai" in args.rows:
            commands |= genai_commands(args, cache)
        contenders = {name: until_it_prints(ANSWER, command) for name, command in commands.items()}
        if "first-start" in args.rows:
            contenders["its first start ever"] = partial(first_start, commands["tokenseam"])
        report(f"{args.model}, from the start to the first token", alternate(contenders, args.rounds))


if __name__ == "__main__":
    main()
