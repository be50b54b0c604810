"""Mamba 2, one token at a time. The letters are those of the Mamba papers.

A sequence's state has the shape [heads, head size, state size].
"""

import itertools

import torch
from torch.nn import functional


def scan_prompts(
    output, states, x, dt, A, B, C, D, z, starts, chunk_states=None, chunk_starts=None
):
    """Fill `output` and advance `states`. `chunk_states` gets the state after each chunk."""
    chunk_ends = [] if chunk_states is None else chunk_starts[1:].tolist()
    skip = None if D is None else D.view(len(A), -1)
    for state, (start, end) in zip(states, itertools.pairwise(starts.tolist()), strict=True):
        for at in range(start, end):
            step = dt[at, :, None]
            output[at] = _advance(state, x[at], step, A[:, None, None], B[at], C[at], skip)
            if at + 1 in chunk_ends:
                chunk_states[chunk_ends.index(at + 1)] = state
    if z is not None:
        output *= functional.silu(z)


def decode(
    states, x, dt, A, B, C, D, z, dt_bias, softplus, sources, targets, padding, output, accepted, _
):
    """Advance each sequence by one token, from its state in `sources` to that in `targets`."""
    if accepted is not None:
        raise NotImplementedError(
            "tests/no_gpu has no stand-in for selective_state_update_cpu with draft tokens."
        )
    dt = dt.float() if dt_bias is None else dt.float() + dt_bias
    dt = functional.softplus(dt) if softplus else dt
    targets = sources if targets is None else targets
    for row in range(len(x)):
        if (source := sources[row].item()) != padding:
            state = states[source].to(torch.float32, copy=True)
            output[row] = _advance(state, x[row], dt[row], A, B[row], C[row], D)
            states[targets[row].item()] = state
    if z is not None:
        output *= functional.silu(z)


def convolve(x, histories, weight, bias, activation, sources, draft_starts, padding):
    """The causal convolution for one new token of each sequence. Updates `histories`."""
    if draft_starts is not None:
        raise NotImplementedError(
            "tests/no_gpu has no stand-in for causal_conv1d_update_cpu_vec with draft tokens."
        )
    output = torch.zeros_like(x)
    for row, source in enumerate(sources.flatten().tolist()):
        if source != padding:
            window = torch.cat([histories[source], x[row, :, None]], -1)
            histories[source] = window[:, 1:]
            output[row] = (window * weight).sum(-1) + (0 if bias is None else bias)
    return functional.silu(output) if activation else output


def _advance(state, x, dt, A, B, C, D):
    """Update `state` in place with one token, and return the token's output."""
    B, C = (shared.repeat_interleave(len(state) // len(shared), 0)[:, None] for shared in (B, C))
    state.mul_((dt[..., None] * A).exp()).add_((dt * x)[..., None] * B)
    output = (state * C).sum(-1)
    return output if D is None else output + D * x
