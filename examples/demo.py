"""`make demo`: run one job on a small model, and show the answer without the engine's log."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from worker import terminal

HANDLER = Path(__file__).parents[1] / "handler.py"
MODEL = os.environ.get("MODEL_NAME") or "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = os.environ.get("QUESTION") or "What is the capital of France?"


def main() -> None:
    job = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "max_tokens": 200}
    command = [sys.executable, str(HANDLER), "--test_input", json.dumps({"input": job})]
    env = os.environ | {"MODEL_NAME": MODEL, "LOG_LEVEL": "INFO"}
    log = ""
    with tempfile.TemporaryFile() as stdout, terminal.waiting(MODEL) as show:
        show("starting")
        with subprocess.Popen(
            command, env=env, stdout=stdout, stderr=subprocess.PIPE, errors="replace"
        ) as worker:
            for line in worker.stderr or ():
                log += line
                if step := re.search(r"\[llm-worker\] (Downloading .*|Merging|Ready)", line):
                    show(step[1])
                elif "[llm-worker] Downloaded" in line:
                    show("starting")
        stdout.seek(0)
        result = json.loads(stdout.read() or "{}")
    if "output" not in result:
        sys.exit(json.loads(result["error"])["message"] if result else log)
    (seconds,) = re.findall(r"\[llm-worker\] Ready in ([\d.]+ s)", log)
    answer = result["output"][0]["choices"][0]["message"]["content"] or ""
    rows = ("Question", QUESTION), ("Answer", " ".join(answer.split())), ("Started in", seconds)
    terminal.table([("Model", MODEL), *rows])


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
