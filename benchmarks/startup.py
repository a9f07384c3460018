"""Times a new process until it prints its first token, against transformers and against OpenVINO GenAI on an export.

The model is on disk, and in the system's file cache after the warm-up round. GenAI runs with and without its cache of
compiled models, which the warm-up round fills.
"""

import json
import tempfile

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


def main():
    args = peers.options(__doc__, ["first token"], exported=True).parse_args()
    folder, threads = engines.ir_folder(args.exports), str(args.threads)
    settings = engines.genai_settings("16-bit", args.threads)

    def genai(**more):
        return ["-c", GENAI, folder, PROMPT, json.dumps(settings | more, default=lambda each: each.get_type_name())]

    ours = ["generate", args.model, PROMPT, "--max-tokens", "1", "--temperature", "0", "--threads", threads]
    with tempfile.TemporaryDirectory() as cache:
        commands = {
            "tokenseam": ["-m", "tokenseam", *ours],
            "transformers": ["-c", TRANSFORMERS, args.model, PROMPT, threads],
            "GenAI": genai(),
            "GenAI, compiled before": genai(CACHE_DIR=cache),
        }
        contenders = {name: until_it_prints(ANSWER, command) for name, command in commands.items()}
        report(f"{args.model}, from the start to the first token", alternate(contenders, args.rounds))


if __name__ == "__main__":
    main()
