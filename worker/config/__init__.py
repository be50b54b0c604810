"""The parts that `worker.settings` is made from: sources, names and value parsers."""
