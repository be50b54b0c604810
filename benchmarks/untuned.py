"""The worker without the pre-faulting of memory, which shortens a start only on a CPU."""

from worker.cli import main
from worker.vllm_glue import cpu_tuning

if __name__ == "__main__":
    cpu_tuning.engine_bytes = lambda settings, model: 0
    main()
