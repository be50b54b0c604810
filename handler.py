"""RunPod's entry point. It ends in `runpod.serverless.start`: see worker/platforms/runpod.py."""

from worker.cli import main

if __name__ == "__main__":
    main()
