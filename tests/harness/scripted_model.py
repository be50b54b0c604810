"""A tiny model with a real family's template, whose output is forced inside the real engine."""

import json
from pathlib import Path

from vllm.v1.sample.logits_processor import AdapterLogitsProcessor

from tests.harness import models, templates
from tests.harness.processes import ROOT


def scripted(folder, template, script):
    """The variables that serve it. It writes the text of the first key that is in its prompt."""
    import torch
    import transformers

    tokenizer = templates.tokenizer(templates.template(template), special=True)
    tokenizer.save_pretrained(folder)
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = models._tiny_text_config(
        vocab_size=len(tokenizer), max_position_embeddings=4096, **ends
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    (folder / "script.json").write_text(json.dumps(script))
    return {
        "MODEL_NAME": folder,
        "LOGITS_PROCESSORS": f"{__name__}:Script",
        "VLLM_USE_V2_MODEL_RUNNER": "0",  # The other runner has another interface.
        "PYTHONPATH": ROOT,
    }


class Script(AdapterLogitsProcessor):
    def __init__(self, vllm_config, device, is_pin_memory):
        import tokenizers

        super().__init__(vllm_config, device, is_pin_memory)
        folder = Path(vllm_config.model_config.tokenizer)
        self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._script = json.loads((folder / "script.json").read_text())
        tokens = range(self._tokenizer.get_vocab_size())
        self._blanks = [token for token in tokens if self._tokenizer.decode([token]).isspace()]

    def is_argmax_invariant(self):
        return False

    def new_req_logits_processor(self, params):
        wanted = []

        def force(prompt_ids, output_ids, logits):
            if not wanted:
                prompt = self._tokenizer.decode(prompt_ids, skip_special_tokens=False)
                text = next((text for key, text in self._script.items() if key in prompt), "")
                wanted.extend(self._tokenizer.encode(f"{text}</s>").ids)
            if list(output_ids) == wanted[: len(output_ids)] != wanted:
                logits[wanted[len(output_ids)]] += 2000
            # Where a grammar forbids that, end as soon as it allows.
            logits[wanted[-1]] += 500
            logits[self._blanks] -= 500
            return logits

        return force
