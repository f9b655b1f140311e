"""Makes Triton's interpreter several times faster, without changing a result."""

import dataclasses
from functools import cache


@cache
def speed_up():
    from triton.runtime import interpreter

    # It patches the whole language again at every call of a device function. Once a launch is enough.
    patch, run, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        languages = tuple(name for name in ("tl", "core") if name in function.__globals__)
        if languages and languages in patched:
            return None
        patched.add(languages)
        return patch(function)

    def run_afresh(self, *arguments, **keywords):
        patched.clear()
        try:
            return run(self, *arguments, **keywords)
        finally:
            patched.clear()

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, run_afresh
    # It repeats integer arithmetic in 64 bits for an overflow check that only debug builds report.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
