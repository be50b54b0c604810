#!/usr/bin/env bash
# Install the worker from /app, and do now what every start would otherwise do.
set -euo pipefail
export VLLM_NO_USAGE_STATS=1

python3 --version
command -v python >/dev/null || ln -s "$(command -v python3)" /usr/local/bin/python
site="$(python3 -c 'import sysconfig; print(sysconfig.get_path("purelib"))')"
echo /app >"$site/llm-worker.pth"
printf '#!%s\n' "$(command -v python3)" | cat - handler.py >/usr/local/bin/llm-worker
chmod +x /usr/local/bin/llm-worker

python3 -m worker.cli.option_table
VLLM_TARGET_DEVICE=cpu python3 -c '
from worker.vllm_glue import registry
failed = registry.fill_model_registry()
print(f"Cached the model registry; left for their first start: {failed}")'
python3 -m compileall -qq /app
