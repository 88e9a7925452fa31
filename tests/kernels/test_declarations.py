"""libcore/cuda/driver.h agrees with NVIDIA's own headers."""

import os
import re
import subprocess

import pytest
from kernel_tools import DRIVER_HEADER, TIMEOUT, function_table, package_files

HEADERS = ["cuda.h", "nvml.h", "nvrtc.h", "nvJitLink.h"]
TEXT = re.sub(r"/\*.*?\*/", "", DRIVER_HEADER.read_text(), flags=re.S)
TABLES = {
    "COVEY_CUDA_FUNCTIONS": "CUresult",
    "COVEY_CUDA_OPTIONAL_FUNCTIONS": "CUresult",
    "COVEY_NVML_FUNCTIONS": "nvmlReturn_t",
    "COVEY_NVML_OPTIONAL_FUNCTIONS": "nvmlReturn_t",
    "COVEY_NVRTC_FUNCTIONS": "nvrtcResult",
    "COVEY_NVJITLINK_FUNCTIONS": "nvJitLinkResult",
}

# The driver goes on exporting these, though newer headers give their plain names to a later form.
OLDER_FORMS = {
    "cuStreamGetCaptureInfo_v2",
    "cuGraphNodeGetDependencies",
    "cuGraphAddDependencies",
    "cuGraphRemoveDependencies",
}
# Covey passes only pointers to these, whose structs have no tag in NVIDIA's headers.
UNTAGGED = {"nvmlGpuFabricInfoV_t;"}


@pytest.fixture(scope="module")
def real_headers():
    found = [package_files("nvidia", f"*/include/{name}") for name in HEADERS]
    if not all(found):
        pytest.skip("it needs the wheels nvidia-cuda-runtime, nvidia-cuda-nvrtc, nvidia-nvjitlink and nvidia-nvml-dev")
    return [paths[0] for paths in found]


def output_of(folder, headers, statements, prelude=""):
    includes = "".join(f'#include "{header}"\n' for header in headers)
    body = "\n".join(statements)
    source = folder / "program.c"
    source.write_text(f"#include <stddef.h>\n#include <stdio.h>\n{includes}{prelude}\nint main(void) {{\n{body}\n}}\n")
    core = DRIVER_HEADER.parents[1]
    command = [os.environ.get("CC", "cc"), "-std=gnu11", f"-I{core}/include", source, "-o", folder / "program"]
    subprocess.run(command, check=True, timeout=TIMEOUT)
    return subprocess.check_output(folder / "program", text=True, timeout=TIMEOUT).splitlines()


def members(body):
    """Every path to a member, as offsetof takes it."""
    paths = []
    for inner, declarators in re.findall(r"(?:struct|union) \{((?:[^{}]|\{[^{}]*\})*)\}([^;]*);", body):
        prefixes = [f"{name}." for name in re.findall(r"\w+", declarators)] or [""]
        paths += [prefix + path for prefix in prefixes for path in members(inner)]
    return paths + re.findall(r"(\w+)(?:\[\d+\])?[,;]", re.sub(r"\{(?:[^{}]|\{[^{}]*\})*\}", "", body))


def test_constants_and_layouts_match(real_headers, tmp_path):
    constants = sorted(set(re.findall(r"\b(?:CU|CUDA|NVML|NVRTC|NVJITLINK)_[A-Z0-9_]+|(?<=#define )nvml\w+", TEXT)))
    facts = [f"(long long)(size_t){name}" for name in constants]
    for name in re.findall(r"typedef enum (\w+)", TEXT):
        facts.append(f"sizeof({name})")
    for name, body in re.findall(r"typedef (?:struct|union) ((?:CU|nvml)\w+) \{(.*?)\} \1;", TEXT, flags=re.S):
        facts += [f"sizeof({name})", f"_Alignof({name})"]
        for member in members(body):
            facts += [f"offsetof({name}, {member})", f"sizeof((({name} *)0)->{member})"]
    assert len(constants) > 70
    assert "offsetof(CUstreamBatchMemOpParams, writeValue.value64)" in facts
    assert {"offsetof(nvmlGpuFabricInfo_v2_t, cliqueId)", "(long long)(size_t)nvmlGpuFabricInfo_v2"} <= set(facts)
    statements = [f'printf("{fact} = %lld\\n", (long long){fact});' for fact in facts]
    assert output_of(tmp_path, [DRIVER_HEADER], statements) == output_of(tmp_path, real_headers, statements)


def test_prototypes_and_symbols_match(real_headers, tmp_path):
    # C11 accepts a repeated typedef or prototype only if it is the same.
    prelude = [line for line in re.findall(r"^typedef [^{};]+;", TEXT, flags=re.M) if line.split()[-1] not in UNTAGGED]
    assert len(prelude) > 12
    prelude += ["#define QUOTE(name) #name", "#define EXPAND(name) QUOTE(name)"]
    suffix = re.search(r"__nvJitLinkCreate(_\d+_\d+)", real_headers[-1].read_text())[1]
    expected = []
    for table, result in TABLES.items():
        for name, symbol, parameters in function_table(table):
            declared = symbol + suffix if result == "nvJitLinkResult" else symbol
            if symbol in OLDER_FORMS:
                oldest = re.findall(rf"CUresult CUDAAPI {symbol}\(.*?\);", real_headers[0].read_text())[-1]
                prelude += [f"#undef {symbol}", oldest]
            elif result != "nvJitLinkResult":
                expected.append((name, symbol))
            same = f"__builtin_types_compatible_p(__typeof__({declared}), {result} {parameters})"
            prelude.append(f'_Static_assert({same}, "{symbol}");')
    statements = [f"puts(EXPAND({name}));" for name, _ in expected]
    assert output_of(tmp_path, real_headers, statements, "\n".join(prelude)) == [symbol for _, symbol in expected]
