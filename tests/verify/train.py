"""Fine-tune a LoRA with trl, and record it with a copy of the recorder that stands alone.

Usage: train.py BASE FOLDER STEPS. The recorder is copied to FOLDER/../lone.
"""

import json
import random
import shutil
import sys
from pathlib import Path

import datasets
import peft
import torch
import transformers
import trl

base, folder, steps = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
(lone := folder.with_name("lone")).mkdir(parents=True, exist_ok=True)
shutil.copyfile("worker/record.py", lone / "record.py")
sys.path.insert(0, str(lone))
sys.modules["worker"] = None  # Any import of the worker fails from here on.

import record  # noqa: E402

PORTS = ["Oslo", "Kiel", "Bergen", "Turku", "Riga", "Visby", "Hull", "Cork"]
rows = [
    [
        {"role": "user", "content": f"When does the ferry to {port} leave?"},
        {"role": "assistant", "content": f"Ahoy! Steps:\n\n1. Be at pier {n}.\n2. Sail to {port}."},
    ]
    for n, port in enumerate(PORTS, 1)
]
torch.manual_seed(0)
options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
options |= {"max_steps": steps, "save_steps": steps // 2, "per_device_train_batch_size": 2}
lora = {"r": 8, "lora_alpha": 16, "lora_dropout": 0.1, "target_modules": "all-linear"}
trainer = trl.SFTTrainer(
    transformers.AutoModelForCausalLM.from_pretrained(base).float(),
    trl.SFTConfig(str(folder), learning_rate=1e-3, neftune_noise_alpha=5, **options),
    train_dataset=datasets.Dataset.from_list([{"messages": row} for row in rows]),
    processing_class=transformers.AutoTokenizer.from_pretrained(base),
    peft_config=peft.LoraConfig(task_type="CAUSAL_LM", **lora),
    callbacks=[record.RecordCallback(examples=2)],
)
trainer.train()
trainer.save_model()
(folder.parent / "examples.jsonl").write_text("\n".join(json.dumps({"messages": r}) for r in rows))

# Recording in the middle of training must change nothing that training goes on with.
model = trainer.model.train()


def state():
    modes = [module.training for module in model.modules()]
    flags = [weight.requires_grad for weight in model.parameters()]
    hooks = [len(module._forward_hooks) for module in model.modules()]
    return modes, flags, hooks, torch.get_rng_state().tolist(), random.getstate()


before = state()
record.record(model, getattr(trainer, "processing_class", None), folder.with_name("again"))
assert state() == before
