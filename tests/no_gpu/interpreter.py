"""Run Triton kernels in Triton's interpreter, without the work that only a debugger needs."""

import dataclasses

import numpy


def turn_on(knobs):
    knobs.runtime.interpret = True


def speed_up(interpreter):
    _patch_the_language_once(interpreter)
    # The interpreter copies the arguments from the GPU and back. Ours are on the CPU already.
    interpreter.GridExecutor._init_args_hst = lambda _, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
    # Turn off the check for overflows. It repeats all integer arithmetic in 64 bits, and only debug
    # mode reads its result.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    # This builds a table of all types at each call, and nearly every operation calls it.
    interpreter._get_np_dtype = _cached_by_name(interpreter._get_np_dtype)
    interpreter._convert_float = _with_quick_bfloat16(interpreter._convert_float)


def _patch_the_language_once(interpreter):
    """The interpreter swaps every function of `triton.language` for its own at each launch, and
    back afterwards. Nothing is compiled in this process, so the swap can stay."""
    patch = interpreter._patch_lang
    patched_modules = set()

    def patch_once(kernel):
        if kernel.__module__ not in patched_modules:
            patched_modules.add(kernel.__module__)
            patch(kernel)
        return interpreter._LangPatchScope()  # An empty one, which restores nothing.

    interpreter._patch_lang = patch_once


def _cached_by_name(numpy_type_of):
    known = {}

    def look_up(triton_type):
        name = triton_type.scalar.name
        if name not in known:
            known[name] = numpy_type_of(triton_type)
        return known[name]

    return look_up


def _with_quick_bfloat16(convert):
    """The interpreter widens floats field by field. A bfloat16 is the upper half of a float32."""

    def convert_quickly(bits, source, target, rounding):
        if source.is_bf16() and target.is_fp32():
            return bits.astype(numpy.uint32) << 16
        return convert(bits, source, target, rounding)

    return convert_quickly
