"""Runs the commands of guides, as a reader would, in the current folder and with the programs on PATH.

    python tests/guides.py [--skip TEXT]... GUIDE.md...

A server gets a free port, and runs until its guide ends. A command that fails ends the run.
"""

import argparse
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from threading import Thread

WRITTEN_ADDRESS = "http://127.0.0.1:8000"


def commands(guide):
    """The lines of its `sh` blocks, with continued lines joined."""
    blocks = re.findall(r"^```sh\n(.*?)^```$", guide.read_text(), re.DOTALL | re.MULTILINE)
    return [line for line in "".join(blocks).replace("\\\n", " ").splitlines() if line]


def start_server(command, environment, cleanup):
    """Returns its address, once it is serving."""
    server = subprocess.Popen(
        ["bash", "-c", f"exec {command} --port 0"], env=environment, stderr=subprocess.PIPE, text=True
    )
    cleanup.callback(server.wait)
    cleanup.callback(server.terminate)
    for line in server.stderr:
        sys.stderr.write(line)
        if line.startswith("tokenseam: serving "):
            Thread(target=sys.stderr.writelines, args=[server.stderr]).start()
            return line.split()[-1]
    raise subprocess.CalledProcessError(server.wait(), command)


def run_guide(guide, skipped=()):
    environment, address = dict(os.environ), None
    with ExitStack() as cleanup:
        for command in commands(guide):
            if WRITTEN_ADDRESS in command:
                assert address, f"{guide.name} calls a server before it starts one"
                command = command.replace(WRITTEN_ADDRESS, address)
            is_skipped = any(text in command for text in skipped)
            print("skipped:" if is_skipped else "$", command, flush=True)
            if is_skipped:
                continue
            if variable := re.fullmatch(r"(?:export )?(\w+)=(\S+)", command):
                environment[variable[1]] = variable[2]
            elif command.startswith("tokenseam serve "):
                address = start_server(command, environment, cleanup)
            else:
                subprocess.run(["bash", "-o", "pipefail", "-c", command], env=environment, check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("guides", nargs="+", type=Path)
    parser.add_argument("--skip", action="append", default=[], help="leave out the commands that hold this text")
    arguments = parser.parse_args()
    for each in arguments.guides:
        run_guide(each, arguments.skip)
