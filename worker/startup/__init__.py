"""The start of a worker, from settings to a loaded engine. `steps.boot` lists its steps."""
