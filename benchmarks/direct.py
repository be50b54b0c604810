"""The engine with nothing in front: batches of requests on stdin, token counts on stderr."""

import asyncio
import json
import sys
import uuid


async def main():
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.sampling_params import RequestOutputKind
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm.v1.engine.async_llm import AsyncLLM

    arguments = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args()
    engine = AsyncLLM.from_engine_args(
        AsyncEngineArgs.from_cli_args(arguments), usage_context=UsageContext.OPENAI_API_SERVER
    )

    async def count(body):
        parameters = SamplingParams(
            temperature=0,
            max_tokens=body["max_tokens"],
            ignore_eos=body.get("ignore_eos", False),
            output_kind=RequestOutputKind["DELTA" if body.get("stream") else "FINAL_ONLY"],
        )
        prompt = body.get("prompt") or engine.get_tokenizer().apply_chat_template(
            body["messages"], add_generation_prompt=True, tokenize=False
        )
        outputs = engine.generate(prompt, parameters, uuid.uuid4().hex)
        return sum([len(output.outputs[0].token_ids) async for output in outputs])

    while line := await asyncio.to_thread(sys.stdin.readline):
        number, bodies = json.loads(line)
        total = sum(await asyncio.gather(*map(count, bodies)))
        print(f"Answered {number}: {total}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    asyncio.run(main())
