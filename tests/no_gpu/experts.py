"""The experts of a mixture-of-experts layer. vLLM's own router chooses among them."""

import torch
from torch.nn import functional


def pack(weight, packed, _instruction_set):
    """The real kernel reorders the weights for its instruction set. Ours reads them as they are."""
    packed.copy_(weight)


def run(
    output, tokens, up, down, up_bias, down_bias, weights, chosen, already_weighted, activation, _
):
    """Fill `output` with the weighted sum of each token's `chosen` experts."""
    if activation not in _ACTIVATIONS:
        raise NotImplementedError(
            f"tests/no_gpu has no stand-in for cpu_fused_moe with the activation {activation}."
        )
    total = torch.zeros_like(output, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        rows, ranks = (chosen == expert).nonzero(as_tuple=True)
        hidden = _ACTIVATIONS[activation](_linear(tokens[rows], up, up_bias, expert))
        result = _linear(hidden, down, down_bias, expert).float()
        total[rows] += result if already_weighted else result * weights[rows, ranks, None]
    output.copy_(total)


def _linear(tokens, weights, biases, expert):
    return functional.linear(tokens, weights[expert], None if biases is None else biases[expert])


def _gated_silu(hidden):
    gate, value = hidden.chunk(2, -1)
    return functional.silu(gate) * value


def _gpt_oss_swiglu(hidden):
    """gpt-oss interleaves gates and values, and clamps both."""
    gate, value = hidden[:, ::2].clamp(max=7), hidden[:, 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (value + 1)


_ACTIVATIONS = {"silu": _gated_silu, "swigluoai": _gpt_oss_swiglu}
