"""Puts vLLM into this Python's environment, with kernels for a dense model on a CPU. Its wheel has only a GPU's.

oneDNN stays out: with it, vLLM repacks each linear weight and empties the parameter, which no trainer could sync into.
"""

import hashlib
import importlib.util
import io
import re
import runpy
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from urllib.request import urlopen

VERSION = "0.32.0"
SOURCE = (
    "https://files.pythonhosted.org/packages/d5/df/5471312c76e335eaa2b8333e87ea39f0d37bfe24f10a582620e34ff12e33/"
    f"vllm-{VERSION}.tar.gz"
)
SOURCE_SHA256 = "d2c957d5eee3d0985012151315ddc62cbe0cd368fc96a5fc3510438d9dddf2ad"
UNITS = "activation cpu_attn cpu_isa layernorm pos_encoding sampling_kernels spec_decode_utils utils"
OPERATORS = (
    *("compute_slot_mapping", "cpu_attention_", "cpu_attn_", "cpu_has_amx_fp8", "fused_add_rms_norm"),
    *("fused_gumbel_argmax", "gelu_", "get_scheduler_metadata", "greedy_argmax", "init_cpu_memory_env"),
    *("rms_norm", "rotary_embedding", "silu_and_mul"),
)
HEAD_SIZE = 32  # the tests' model's; each further one lengthens the build


def home_of(package):
    return Path(importlib.util.find_spec(package).origin).parent


def install(source):
    pip = [sys.executable, "-m", "pip", "install", "--quiet"]
    subprocess.run([*pip, "--no-deps", f"vllm=={VERSION}"], check=True)
    wanted = Path(__file__).with_name("vllm.txt"), source / "requirements" / "common.txt"
    subprocess.run([*pip, *(f"--requirement={file}" for file in wanted)], check=True)


def compile_kernels(kernels):
    dispatch = runpy.run_path(str(kernels / "generate_cpu_attn_dispatch.py"))
    dispatch["HEAD_DIMS_16"].clear()
    dispatch["HEAD_DIMS_32"][:] = [HEAD_SIZE]
    dispatch["main"]()
    bindings = re.finditer(
        r'ops\.(?:def|impl)\(\s*"(\w+).*?\);$', (kernels / "torch_bindings.cpp").read_text(), re.S | re.M
    )
    kept = "\n".join(binding[0] for binding in bindings if binding[1].startswith(OPERATORS))
    includes = "".join(f'#include "{unit}.cpp"\n' for unit in UNITS.split())
    (kernels / "all.cpp").write_text(f"{includes}#include <torch/library.h>\nTORCH_LIBRARY(_C, ops) {{\n{kept}\n}}\n")

    torch, library = home_of("torch"), home_of("vllm") / "_C.abi3.so"
    headers = kernels.parent, torch / "include", torch / "include/torch/csrc/api/include"
    flags = "-std=c++20 -O1 -w -shared -fPIC -fopenmp -mavx2 -mf16c -DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED"
    linked = f"-L{torch / 'lib'}", "-lc10", "-ltorch_cpu"
    command = ["g++", *flags.split(), *(f"-I{folder}" for folder in headers), kernels / "all.cpp", *linked]
    subprocess.run([*command, "-o", library], check=True)
    for instructions in ("AVX2", "AVX512"):  # the processor decides which name is loaded
        shutil.copy(library, library.with_name(f"_C_{instructions}.abi3.so"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, urlopen(SOURCE) as answer:
        archive = answer.read()
        if hashlib.sha256(archive).hexdigest() != SOURCE_SHA256:
            sys.exit(f"{SOURCE} is not the release that this build was written for.")
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(scratch, filter="data")
        install(Path(scratch, f"vllm-{VERSION}"))
        importlib.invalidate_caches()
        compile_kernels(Path(scratch, f"vllm-{VERSION}", "csrc", "cpu"))
