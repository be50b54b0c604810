"""Our KV cache sizes equal those that vLLM plans for its real model, built without data."""

import contextlib
import importlib
import json
import os
from unittest import mock

import pytest

from tests.harness.checkpoints import CONFIGS
from worker.config import table
from worker.sizing import layers
from worker.sizing.kv_cache import KvCache
from worker.sizing.shape import Shape
from worker.vllm_glue import engine_options, registry, vllm_config

pytestmark = [pytest.mark.contract, pytest.mark.engine]

ROOM = 21 * 2**30 + 12345
BATCHED_TOKENS = 2048
_SMALL = {
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "hidden_size": 2048,
    "intermediate_size": 4096,
    "vocab_size": 32000,
    "max_position_embeddings": 32768,
}
_MAMBA = {"mamba_d_state": 128, "mamba_d_conv": 4, "mamba_expand": 2, "mamba_n_groups": 1}
_MAMBA2 = _MAMBA | {"mamba_n_heads": 64, "mamba_d_head": 64}
_LINEAR = {k: v for k, v in CONFIGS["qwen3-next-80b"].items() if k.startswith("linear")}
_GEMMA3 = {"sliding_window": 1024, "num_hidden_layers": 34, "hidden_size": 2560}


def small(family, **more):
    return _SMALL | {"model_type": family} | more


MODELS = {
    "LlamaForCausalLM": CONFIGS["llama-3.1-8b"],
    "MistralForCausalLM": small("mistral", sliding_window=4096),
    "MixtralForCausalLM": CONFIGS["mixtral-8x7b"],
    "Phi3ForCausalLM": small("phi3", sliding_window=2047, pad_token_id=0),
    "Qwen2ForCausalLM": small("qwen2", sliding_window=4096, max_window_layers=8),
    "Qwen3ForCausalLM": small("qwen3", hidden_size=1024),
    "Qwen3MoeForCausalLM": CONFIGS["qwen3-30b-a3b"] | {"num_hidden_layers": 8},
    "Gemma2ForCausalLM": CONFIGS["gemma-2-2b"],
    "Gemma3ForCausalLM": {"model_type": "gemma3_text", "torch_dtype": "bfloat16"} | _GEMMA3,
    "Gemma4ForCausalLM": small(
        "gemma4_text",
        num_hidden_layers=18,
        sliding_window=512,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        hidden_size_per_layer_input=0,
    ),
    "GptOssForCausalLM": CONFIGS["gpt-oss-20b"],
    "Llama4ForCausalLM": small("llama4_text", head_dim=128),
    "DeepseekV2ForCausalLM": CONFIGS["deepseek-v2-lite"] | {"num_hidden_layers": 8},
    "DeepseekV3ForCausalLM": CONFIGS["deepseek-v2-lite"]
    | {"model_type": "deepseek_v3", "num_hidden_layers": 4, "q_lora_rank": 1536},
    "MiniCPM3ForCausalLM": small(
        "minicpm3", kv_lora_rank=256, q_lora_rank=768, qk_nope_head_dim=64, qk_rope_head_dim=32
    ),
    "Qwen3NextForCausalLM": CONFIGS["qwen3-next-80b"] | {"num_hidden_layers": 12},
    "Qwen3_5ForCausalLM": small(
        "qwen3_5_text",
        **_LINEAR,
        head_dim=256,
        mamba_ssm_dtype="float32",
        layer_types=["linear_attention", "linear_attention", "linear_attention", "full_attention"]
        * 2,
    ),
    "NemotronHForCausalLM": small(
        "nemotron_h",
        hybrid_override_pattern="M-M*-M-M",
        head_dim=128,
        mamba_num_heads=64,
        mamba_head_dim=64,
        ssm_state_size=128,
        conv_kernel=4,
        n_groups=8,
    ),
    "GraniteMoeHybridForCausalLM": small(
        "granitemoehybrid", **_MAMBA2, layer_types=["mamba"] * 5 + ["attention"] + ["mamba"] * 2
    ),
    "FalconH1ForCausalLM": small("falcon_h1", **_MAMBA2, mamba_d_ssm=4096),
    "JambaForCausalLM": small(
        "jamba",
        mamba_d_state=16,
        mamba_d_conv=4,
        mamba_expand=2,
        attn_layer_period=8,
        attn_layer_offset=4,
    ),
    "Lfm2ForCausalLM": small(
        "lfm2", full_attn_idxs=[2, 5], conv_L_cache=3, conv_dim=2048, block_dim=2048
    ),
}
VARIANTS = {
    "plain": {},
    "fp8": {"kv_cache_dtype": "fp8"},
    "2 GPUs": {"tensor_parallel_size": 2},
}
CASES = [(name, variant) for name in MODELS for variant in VARIANTS]
VARIANTS |= {
    "16 GPUs": {"tensor_parallel_size": 16},
    "float32": {"dtype": "float32"},
    "no prefix cache": {"enable_prefix_caching": False},
    "Ampere": {},
    "one kind": {"disable_hybrid_kv_cache_manager": True},
}
CASES += [
    ("LlamaForCausalLM", "16 GPUs"),
    ("LlamaForCausalLM", "float32"),
    ("Qwen3NextForCausalLM", "no prefix cache"),
    ("Qwen3NextForCausalLM", "Ampere"),
    ("Gemma3ForCausalLM", "one kind"),
]


@pytest.fixture(scope="module", autouse=True)
def _without_a_gpu():
    with mock.patch.dict(os.environ, VLLM_TARGET_DEVICE="cpu"):
        vllm_config.import_vllm()
        registry.inspect_models_here()
        yield


def test_each_family_that_may_be_refused_is_compared():
    assert {config["model_type"] for config in MODELS.values()} >= layers.VERIFIED


@pytest.mark.parametrize(("architecture", "variant"), CASES)
def test_blocks_and_tokens_are_exactly_vllms(architecture, variant, tmp_path):
    if architecture not in table.load().architectures:
        pytest.skip("This release of vLLM has dropped it.")
    config = MODELS[architecture] | {"architectures": [architecture]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = VARIANTS[variant] | {"max_num_batched_tokens": BATCHED_TOKENS}
    shape = Shape(config)
    width = 4 if variant == "float32" else 2
    capability = 8 if variant == "Ampere" else 9
    ours = KvCache(
        layers.of(shape, options, width, options.get("tensor_parallel_size", 1), capability),
        options,
        BATCHED_TOKENS,
    )
    with _linear_attention_as_on(capability), _as_one_of_several_gpus(tmp_path, options) as theirs:
        for room in (ROOM, ours.bytes_for(5000)):
            length = ours.longest(room, shape.max_length)
            expected = ours.blocks_in(room), length, ours.sequences(room, length)
            assert _plan(theirs, room) == expected


def _linear_attention_as_on(capability):
    """Make Qwen's linear attention choose the kernel that it would on such an NVIDIA GPU.

    The kernel decides how vLLM pages the layer's states.
    """
    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as module

    gpu = mock.Mock(wraps=module.current_platform, device_type="cpu")
    gpu.is_cuda = gpu.is_cuda_alike = lambda: True
    gpu.is_cpu = lambda: False
    gpu.is_device_capability = lambda asked: asked == capability * 10
    gpu.is_device_capability_family = lambda asked: False
    return mock.patch.object(module, "current_platform", gpu)


@contextlib.contextmanager
def _as_one_of_several_gpus(folder, options):
    """vLLM's config once its model is built, with a GPU's attention backends and no peers."""
    import torch
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.platforms import current_platform
    from vllm.platforms.interface import Platform
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backends

    def backend(_, attn_selector_config, **more):
        mla = attn_selector_config.use_mla
        return (Backends.TRITON_MLA if mla else Backends.TRITON_ATTN).get_path()

    def group(size):
        ends = {"is_first_rank": True, "is_last_rank": True}
        made = mock.Mock(world_size=size, rank_in_group=0, rank=0, **ends)
        made.device_group.configure_mock(**{"size.return_value": size, "rank.return_value": 0})
        return made

    size = options.get("tensor_parallel_size", 1)
    groups = {name: group(size if name in ("_TP", "_EP") else 1) for name in _GROUPS}
    fixed = {"model": folder, "skip_tokenizer_init": True, "max_model_len": -1}
    fixed |= {"enforce_eager": True, "async_scheduling": True, "block_size": 16}
    with (
        mock.patch("vllm.platforms.cpu.CpuPlatform.check_and_update_config"),
        mock.patch.object(current_platform, "get_attn_backend_cls", backend),
        mock.patch.multiple(parallel_state, **groups),
    ):
        _, arguments = vllm_config.parse(engine_options.arguments(fixed | options))
        config = arguments.create_engine_config()
        with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
            with torch.device("meta"):
                initialize_model(config)
            Platform.update_block_size_for_backend(config)
            yield config


_GROUPS = ("_TP", "_EP", "_PP", "_DP", "_DCP", "_PCP")


def _plan(config, room):
    """The blocks, the context and the concurrency that vLLM arrives at."""
    from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
    from vllm.v1.core import kv_cache_utils
    from vllm.v1.worker.gpu import attn_utils

    release = table.vllm_release()
    if release < (0, 35):
        from vllm.v1.core.single_type_kv_cache_manager import register_all_kvcache_specs

        register_all_kvcache_specs(config)
        specs = attn_utils.get_kv_cache_spec(config)
    else:
        specs = attn_utils.get_kv_cache_layer_configs(config)
    resolve_kv_cache_layout(config, [["LBNHC"]], list(specs.values()))
    if release < (0, 33):
        (cache,) = kv_cache_utils.get_kv_cache_configs(config, [specs], [room])
    else:
        planning = importlib.import_module("vllm.v1.core.kv_cache_planning")
        groups = planning.get_global_kv_cache_groups(config, [specs])
        if release < (0, 36):
            (cache,) = planning.get_kv_cache_configs(config, [specs], [room], groups)
        else:
            cache, _ = planning.plan_kv_cache(config, [specs], [room], groups)
    _, concurrency = kv_cache_utils.get_kv_cache_capacity(config, cache)
    return cache.num_blocks, config.model_config.max_model_len, concurrency
