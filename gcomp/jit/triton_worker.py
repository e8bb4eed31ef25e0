"""The compiler process of `compile_pool`, run as a script. It imports Triton alone, so it starts quickly.

It reads pickled jobs from standard input until that closes, and answers each on standard output.
"""

import json
import linecache
import os
import pickle
import signal
import sys
import tempfile
import traceback
from types import ModuleType
from typing import Any

# The back end, the architecture and the warp size.
type Chip = tuple[str, int | str, int]
# Triton's metadata as JSON, the binary, and the PTX or AMD's assembly.
type Result = tuple[str, bytes, str]


def compile_kernel(name: str, source: str, options: dict[str, Any], chip: Chip) -> Result:
    """The signature comes from the annotations, so no size of a call is compiled in."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    module = sys.modules["gcomp_kernel"] = ModuleType("gcomp_kernel")
    filename = f"<gcomp kernel {name}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    exec(compile(source, filename, "exec"), vars(module))
    function = getattr(module, name)
    signature = {parameter.name: parameter.annotation for parameter in function.params}
    alignments = {
        (index,): [["tt.divisibility", 16]]
        for index, annotation in enumerate(signature.values())
        if annotation.startswith("*")
    }
    with tempfile.TemporaryDirectory() as cache_directory:
        triton.knobs.cache.dir = cache_directory
        kernel = triton.compile(ASTSource(function, signature, attrs=alignments), GPUTarget(*chip), options)
    assembly = kernel.asm["ptx" if chip[0] == "cuda" else "amdgcn"]
    return json.dumps(kernel.metadata._asdict(), default=vars), kernel.kernel, assembly


def assemble_kernel(name: str, assembly: str, options: dict[str, Any], chip: Chip, metadata: str) -> Result:
    """Run only the last stage of `compile_kernel`, on the results of that function under a new `name`."""
    from triton.backends.compiler import GPUTarget, Language
    from triton.compiler import make_backend

    fields, backend = json.loads(metadata), make_backend(GPUTarget(*chip))
    assembly, fields["name"] = assembly.replace(fields["name"], name), name
    stages: dict[str, Any] = {}
    backend.add_stages(stages, backend.parse_options(dict(options)), Language.TRITON)
    return json.dumps(fields), stages[backend.binary_ext](assembly, fields), assembly


def serve_jobs() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A notebook's kernel survives an interrupt.
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Triton and its tools may print.
    while True:
        try:
            function_name, job = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            response: Any = globals()[function_name](*job)
        except Exception:
            response = RuntimeError(f"Triton failed to compile {job[0]}:\n{traceback.format_exc()}")
        pickle.dump(response, responses)
        responses.flush()


if __name__ == "__main__":
    serve_jobs()
