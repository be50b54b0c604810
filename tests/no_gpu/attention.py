"""Attention over vLLM's paged KV cache.

A batch holds the tokens of all its sequences in one row, and `starts` says where each begins.
The caches have the shape [blocks, KV heads, tokens in a block, head size].
"""

import itertools

import torch


def map_slots(starts, positions, block_table, slots, block_size):
    """Fill `slots` with each token's place in the cache."""
    for blocks, (start, end) in zip(block_table, itertools.pairwise(starts.tolist()), strict=True):
        position = positions[start:end]
        slots[start:end] = blocks[position // block_size] * block_size + position % block_size


def write_cache(key, value, key_cache, value_cache, slots, *_):
    if key_cache.dtype != key.dtype:
        raise NotImplementedError(
            "tests/no_gpu has no stand-in for cpu_attn_reshape_and_cache with a quantized cache."
        )
    block_size = key_cache.shape[2]
    (tokens,) = (slots[: len(key)] >= 0).nonzero(as_tuple=True)  # Padding has the slot -1.
    slots = slots[tokens]
    blocks, offsets = slots // block_size, slots % block_size
    key_cache[blocks, :, offsets] = key[tokens]
    value_cache[blocks, :, offsets] = value[tokens]


def attend(
    query,
    key_cache,
    value_cache,
    output,
    starts,
    lengths,
    scale,
    causal,
    alibi_slopes,
    window,
    block_table,
    soft_cap,
    _thread_plan,
    sinks,
    causal_by_sequence,
    *_,
):
    """Fill `output`. The queries are the last tokens of their sequence, and are in the cache."""
    if causal_by_sequence is not None:
        raise NotImplementedError(
            "tests/no_gpu has no stand-in for cpu_attention_with_kv_cache with dynamic_causal."
        )
    kv_heads = key_cache.shape[1]
    spans = itertools.pairwise(starts.tolist())
    for (start, end), length, blocks in zip(spans, lengths.tolist(), block_table, strict=False):
        keys, values = _read(key_cache, blocks, length), _read(value_cache, blocks, length)
        # The heads that share a KV head are multiplied with it as one matrix.
        queries = query[start:end].transpose(0, 1).reshape(kv_heads, -1, query.shape[-1])
        scores = (queries.float() @ keys.mT).view(-1, end - start, length).mul_(scale)
        if soft_cap:
            scores = (scores / soft_cap).tanh() * soft_cap
        distance = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        if alibi_slopes is not None:
            scores -= alibi_slopes[:, None, None] * distance.abs()
        if causal:
            scores.masked_fill_(distance < 0, -torch.inf)
        if window > 0:
            scores.masked_fill_(distance.abs() >= window, -torch.inf)
        if sinks is not None:  # A sink takes part in the softmax, and has no value.
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, end - start, 1)], -1)
        weights = scores.softmax(-1)[..., :length].reshape(kv_heads, -1, length)
        output[start:end] = (weights @ values).view(len(scores), end - start, -1).transpose(0, 1)


def attend_to_latents(output, query, cache, scale, block_table, lengths):
    """Multi-head latent attention (MLA) for one new token of each sequence.

    All heads share one cached vector for a token. That is the key, and its start is the value.
    vLLM does the prompts in PyTorch itself.
    """
    for row, length in enumerate(lengths.tolist()):
        (latents,) = _read(cache[:, None], block_table[row], length)
        weights = (query[row].float() @ latents.T * scale).softmax(-1)
        output[row] = weights @ latents[:, : output.shape[-1]]


def _read(cache, blocks, length):
    """One sequence's keys or values, as [KV heads, length, head size]."""
    used = blocks[: -(-length // cache.shape[2])]
    return cache[used].transpose(0, 1).flatten(1, 2)[:, :length].float()
