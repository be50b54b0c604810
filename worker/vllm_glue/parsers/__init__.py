"""Choose the parsers of tool calls and of reasoning from the model's chat template."""
