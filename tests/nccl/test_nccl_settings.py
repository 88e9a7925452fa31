"""NCCL's variables, file, log and parameters, each in a fresh process. nccl_settings.c has what needs a GPU."""

import ctypes
import inspect
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from covey import _nccl

DOCS = Path(__file__).parents[2] / "docs/nccl-settings.md"
ARGUMENT, USAGE = 4, 5
PRELUDE = """
import ctypes, os, sys
from ctypes import byref
nccl, libc = ctypes.CDLL(sys.argv[1]), ctypes.CDLL(None)
nccl.ncclGetLastError.restype = libc.getenv.restype = ctypes.c_char_p
def make_id():
    result = nccl.ncclGetUniqueId(ctypes.create_string_buffer(128))
    if result:
        sys.exit(f"result {result}: {nccl.ncclGetLastError(None).decode()}")
"""


@pytest.fixture
def run(tmp_path):
    def run(script="make_id()", code=0, **variables):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("NCCL_", "COVEY_LOG"))}
        environment = inherited | {"HOME": str(tmp_path)} | variables
        flags = [] if "covey" in script else ["-S"]  # which halves the time of a run
        result = subprocess.run(
            [sys.executable, *flags, "-c", PRELUDE + script, _nccl.path()],
            env={name: value for name, value in environment.items() if value is not None},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=100,
        )
        assert result.returncode == code, result.stdout + result.stderr
        return result

    if os.path.exists("/etc/nccl.conf"):
        pytest.skip("this host's /etc/nccl.conf would add to the variables")
    return run


@pytest.fixture
def given(run):
    def given(**variables):
        log = run(NCCL_DEBUG="INFO", **variables).stdout
        return dict(re.findall(r"NCCL INFO \w+ gives COVEY_(\w+)=(.*)", log))

    return given


def ignored(result):
    (line,) = re.findall(r"covey\[\d+\] warn: Covey stands in for NCCL, and ignores (.*); see docs", result.stderr)
    return line


def test_the_docs_have_the_table_of_the_code(run):
    dump = run("nccl.ncclParamDumpAll()", NCCL_PARAM_DUMP_ALL="1").stdout
    code = re.findall(r'(?m)^(\w+) \(.*?\) (.*)\n    value=".*" default="(.*)"$', dump)
    table = DOCS.read_text().split("| Variable | Default | Meaning |")[1].split("\n\n")[0]
    rows = re.findall(r"(?m)^\| `(\w+)` \| `?(.*?)`? \| (.*) \|$", table)
    assert len(code) > 30 and rows == [(name, default, meaning) for name, meaning, default in code]


def test_every_variable_that_the_layer_reads_is_in_the_table():
    sources = "".join(path.read_text() for path in (DOCS.parents[1] / "bindings/nccl").glob("*.c"))
    read = set(re.findall(r'(?:getenv|nccl_\w*variable\w*|read_int)\("(NCCL_\w+)"', sources))
    assert "NCCL_COMM_ID" in read and read <= set(re.findall(r"(?m)^\| `(\w+)` \|", DOCS.read_text()))


def test_loading_does_nothing(run, tmp_path):
    (tmp_path / ".nccl.conf").write_text("FROM_FILE=1")
    script = "nccl.ncclGetVersion(byref(ctypes.c_int())); assert not libc.getenv(b'FROM_FILE')"
    result = run(script, NCCL_DEBUG="TRACE", NCCL_DEBUG_FILE="log", NCCL_BUFFSIZE="1")
    assert result.stdout == result.stderr == "" and not (tmp_path / "log").exists()


# ---- Settings ----


@pytest.mark.parametrize(
    ("variables", "settings"),
    [
        (
            "IB_HCA=^=mlx5_0:1,mlx5_1::0:1 NET=socket NVLS_ENABLE=0 MNNVL_ENABLE=0 NET_GDR_LEVEL=LOC",
            "VERBS_DEVICES=^=mlx5_0:1,mlx5_1::0:1 TRANSPORT=tcp MULTICAST=off NVLINK_DOMAIN=off GPU_COMBINE=cpu",
        ),
        ("P2P_DISABLE=0x1 NET=IB NVTX_DISABLE=1 RAS_ENABLE=0", "PEER_ACCESS=off TRANSPORT=verbs NVTX=off STATUS=off"),
        ("P2P_LEVEL=0 SHM_DISABLE=1 NET=Libfabric", "PEER_ACCESS=off PRETEND_HOSTS=99999999 TRANSPORT=plugin"),
        ("IB_DISABLE=1 NET_PLUGIN=none SHM_DISABLE=1 PROTO=^ll,LL128", "TRANSPORT=tcp GPU_SMALL_LIMIT=1"),
        ("IB_DISABLE=1 NET_PLUGIN=some IB_HCA=mlx5 PROTO=LL", "VERBS_DEVICES==none GPU_SMALL_LIMIT=1G"),
        (
            "IB_DISABLE=0 P2P_DISABLE=true NVLS_ENABLE=1 IB_GID_INDEX=-1 P2P_LEVEL=NVL PROTO=^LL128 ALGO=^PAT",
            "",
        ),
        ("ALGO=^NVLS PROTO=LL;AllGather:Simple", "MULTICAST=off GPU_SMALL_LIMIT=1"),
        ("ALGO=allreduce:tree", "MULTICAST=off ALGORITHM=all_reduce:tree,all_reduce:logarithmic"),
        (
            "ALGO=NVLS;AllGather:PAT,NVLS;Broadcast:ring;",
            "ALGORITHM=broadcast:ring,all_gather:direct,all_gather:logarithmic,reduce_scatter:direct,all_reduce:direct",
        ),
    ],
)
def test_variables_give_settings(given, variables, settings):
    named = dict(f"NCCL_{each}".split("=", 1) for each in variables.split())
    assert given(**named) == dict(each.split("=", 1) for each in settings.split())


@pytest.mark.skipif(os.path.exists("/sys/class/infiniband"), reason="it is ignored on a host with InfiniBand")
def test_a_gid_index_is_read_as_nccl_reads_it(given):
    assert given(NCCL_IB_GID_INDEX=" 3rd") == {"VERBS_GID": "3"}


def test_interfaces_are_chosen_in_every_form(run, given):
    others = ",".join(name for _, name in socket.if_nameindex() if name != "lo")
    for form, setting in {"=lo:1,absent": "=lo,absent", f"^=absent,{others}": f"^=absent,{others}"}.items():
        assert given(NCCL_SOCKET_IFNAME=form, COVEY_INTERFACE=None) == {"INTERFACE": setting}
    error = run(NCCL_SOCKET_IFNAME="=l", COVEY_INTERFACE=None, code=1).stderr
    assert f"result {USAGE}: " in error and "(here NCCL_SOCKET_IFNAME gives COVEY_INTERFACE)" in error


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("NCCL_ALGO", "Ring,Spiral", '"Spiral" where one of Tree, Ring'),
        ("NCCL_ALGO", "AllReduce:Tree;Ring", "names no function"),
        ("NCCL_PROTO", "Gather:LL", '"Gather" where one of Broadcast'),
    ],
)
def test_a_list_that_nccl_refuses_is_refused(run, name, value, words):
    error = run(code=1, **{name: value}).stderr
    assert f"result {USAGE}: {name}" in error and words in error


def test_covey_itself_sees_neither_the_variables_nor_a_change_in_its_log(run):
    script = """
import covey
lines = []
covey.log_to(lambda *record: lines.append(record))
make_id()
assert covey.get_setting("peer_access") == ("on", "default")
covey.init().close()
covey.log_to(None)
assert "NCCL_BUFFSIZE" in str(lines)
"""
    result = run(script, NCCL_P2P_DISABLE="1", NCCL_BUFFSIZE="1", NCCL_DEBUG="ATTN")
    assert result.stderr == "" and "NCCL ATTN Covey stands in for NCCL" in result.stdout


# ---- The line of ignored variables ----


def test_one_line_lists_what_is_ignored_and_no_value(run):
    listed = {
        "NCCL_BUFFSIZE": "",
        "NCCL_SOCKET_IFNAME": " (COVEY_INTERFACE is set)",
        "NCCL_IB_DISABLE": " (not a number, so taken as 0)",
        "NCCL_DEBUG": " (not a value that it takes)",
        "NCCL_CTA_POLICY": " (not a value that it takes)",
        "NCCL_CONF_FILE": " (it cannot be read)",
        "NCCL_P2P_LEVEL": " (only LOC and SYS have a meaning)",
        "NCCL_%s\n\x1b[2Jforged": "",
    }
    silent = {"NCCL_VERSION": "2", "NCCL_TESTS_DEVICE": "0", "NCCL_EMPTY": "", "NCCL_MAX_CTAS": "4"}
    result = run("make_id(); make_id()", **dict.fromkeys(listed, "private"), **silent)
    assert ignored(result) == re.sub("[\n\x1b]", " ", ", ".join(name + why for name, why in listed.items()))
    assert result.stdout == "" and result.stderr.count("\n") == 1


def test_no_number_or_length_of_variables_is_too_much(run):
    many = {f"NCCL_{index}_{'X' * 200}": "1" for index in range(100)}
    line = ignored(run(NCCL_IB_HCA="x" * 5000, NCCL_IB_GID_INDEX="9" * 30, **many))
    assert "NCCL_IB_HCA (longer than" in line and "NCCL_IB_GID_INDEX (not a value" in line
    assert line.count("_X") + int(re.search(r"and (\d+) more$", line)[1]) == len(many)


# ---- The log ----


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, set()),
        ({"NCCL_DEBUG": "VERSION"}, {"version"}),
        ({"NCCL_DEBUG": " warn "}, {"version", "WARN"}),
        ({"NCCL_DEBUG": "INFO"}, {"version", "WARN", "ATTN", "INFO", "gives"}),
        ({"NCCL_DEBUG": "TRACE", "NCCL_DEBUG_SUBSYS": "^env"}, {"version", "WARN", "ATTN", "INFO"}),
        ({"NCCL_DEBUG_LEVELS": "ATTN"}, {"ATTN"}),
    ],
)
def test_levels_and_subsystems_choose_the_lines(run, variables, expected):
    log = run("make_id(); nccl.ncclGetVersion(None)", NCCL_BUFFSIZE="1", NCCL_NET="Socket", **variables).stdout
    assert set(re.findall(r"NCCL(?:_NET)? (version|WARN|ATTN|INFO|gives)", log)) == expected
    for line in log.splitlines():
        assert re.match(r"NCCL version 2\.32\.3\+covey|(\[[-\d]{10} [:\d]{8}\] )?\S+:\d+:\d+ \[0\] NCCL ", line)


def test_a_value_cannot_forge_a_line(run):
    log = run(NCCL_DEBUG="INFO", NCCL_NO_CACHE="%n\x1b\u2028\nNCCL WARN forged").stdout
    assert re.search(r"to %n +\n\S+ \[0\] NCCL INFO \| NCCL WARN forged\n", log)


def test_each_process_has_its_file_and_a_reset_reads_the_variables_again(run, tmp_path):
    script = """
nccl.ncclGetVersion(None)
if os.fork() == 0:
    os._exit(nccl.ncclGetUniqueId(None))
os.wait()
nccl.ncclResetDebugInit()
nccl.ncclGetVersion(None)
os.environ["NCCL_DEBUG_FILE"] = "/dev/stderr"
os.environ["NCCL_DEBUG_TIMESTAMP_FORMAT"] = "%Y_%3f%%3f_"
nccl.ncclResetDebugInitInternal()
nccl.ncclGetVersion(None)
"""
    result = run(script, NCCL_DEBUG="WARN", NCCL_DEBUG_FILE="%h.%p.%%.%q%")
    assert result.stdout == "" and re.fullmatch(r"\d{4} \d{3}%3f \S+ \[0\] NCCL WARN ncclGetVersion.*\n", result.stderr)
    logs = {path.name: re.findall(r"(\S+):(\d+):\d+ .* WARN", path.read_text()) for path in tmp_path.iterdir()}
    assert sorted(map(len, logs.values())) == [1, 2]
    assert all(name == f"{host}.{process}.%.%q%" for name, lines in logs.items() for host, process in lines)


def test_a_file_that_cannot_be_written_leaves_the_lines_on_stdout(run):
    result = run(NCCL_DEBUG="INFO", NCCL_DEBUG_FILE="absent/log")
    assert "NCCL INFO" in result.stdout and ignored(result) == "NCCL_DEBUG_FILE (it cannot be written)"


def test_a_warning_may_turn_info_on(run):
    script = "nccl.ncclGetVersion(None); make_id()"
    assert "NCCL INFO" in run(script, NCCL_DEBUG="WARN", NCCL_WARN_ENABLE_DEBUG_INFO="1").stdout


# ---- nccl.conf ----

LINES = {
    "NCCL_IB_HCA==mlx5_0:1": ("NCCL_IB_HCA", "=mlx5_0:1"),
    "  export nccl_algo = ring;allreduce:tree \t# why": ("NCCL_ALGO", "ring;allreduce:tree"),
    'A="b # c" # d': ("A", "b # c"),
    "B\xa0=\xa0'$HOME/é' ": ("B", "$HOME/é"),
    "C=“curly”": ("C", "curly"),
    'D="open#': ("D", '"open#'),
    "E= # none": ("E", ""),
    "exported=two words": ("exported", "two words"),
}


def read_back(run, names, **variables):
    script = f"make_id(); import json; print(json.dumps([(libc.getenv(n.encode()) or b'').decode() for n in {names}]))"
    result = run(script, **variables)
    return json.loads(result.stdout), result


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_the_file_is_read_as_people_write_it(run, tmp_path, encoding, end):
    (tmp_path / ".nccl.conf").write_bytes(end.join([*LINES, "", "# F=1", ";F=1", "export F"]).encode(encoding))
    names, values = zip(*LINES.values(), ("F", ""), strict=True)
    found, result = read_back(run, names)
    assert (found, result.stderr) == (list(values), "")


def test_the_environment_wins_and_then_the_first_line_of_the_named_file(run, tmp_path):
    (tmp_path / ".nccl.conf").write_text("C=home")
    (tmp_path / "named").write_text("A=file\nB=first\na secret\nB=second\nNCCL_BUFFSIZE=1")
    found, result = read_back(run, ["A", "B", "C"], A="environment", NCCL_CONF_FILE="named")
    assert found == ["environment", "first", ""] and ignored(result) == "line 3 of named, NCCL_BUFFSIZE"


def test_the_file_reaches_the_log_and_covey(run, tmp_path):
    (tmp_path / ".nccl.conf").write_text("NCCL_DEBUG=INFO\nNCCL_NET=IB\nCOVEY_TRANSPORT=tcp\nNCCL_P2P_DISABLE=1")
    result = run()
    assert "gives COVEY_PEER_ACCESS=off" in result.stdout and ignored(result) == "NCCL_NET (COVEY_TRANSPORT is set)"


def test_no_file_fails_or_holds_up_a_job(run, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert run(NCCL_CONF_FILE="pipe").stderr == ""
    assert "binary file /dev/zero" in ignored(run(NCCL_CONF_FILE="/dev/zero"))
    assert "cannot be read" in ignored(run(NCCL_CONF_FILE="."))


# ---- Parameters ----


def check_parameters(nccl):
    handle, length, text = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_char_p()
    out = ctypes.create_string_buffer(8)
    for key, value, spelled, getters, raw in [
        ("NCCL_DEBUG_SUBSYS", "coll, INIT", "INIT,COLL", ["U64"], ctypes.c_uint64(3)),
        ("NCCL_DEBUG_SUBSYS", "INIT,what", "INIT,ENV,BOOTSTRAP", ["U64"], ctypes.c_uint64(0x1081)),
        ("NCCL_DEBUG_TIMESTAMP_LEVELS", "all", "ALL", ["U32"], ctypes.c_uint32(0x7E)),
        ("NCCL_SET_THREAD_NAME", "t", "TRUE", [], ctypes.c_bool(True)),
        ("NCCL_MAX_CTAS", "0x10", "16", ["I64"], ctypes.c_int64(16)),
        ("NCCL_IB_HCA", "mlx5", "mlx5", ["Str"], b"mlx5\0"),
    ]:
        os.environ[key] = value
        assert nccl.ncclParamGetParameter(key.encode(), ctypes.byref(text), ctypes.byref(length)) == 0
        assert (text.value.decode(), length.value) == (spelled, len(spelled))
        assert nccl.ncclParamBind(ctypes.byref(handle), key.encode()) == 0
        assert nccl.ncclParamGet(handle, out, 8, ctypes.byref(length)) == 0 and out.raw[: length.value] == bytes(raw)
        assert nccl.ncclParamGet(handle, out, length.value - 1, ctypes.byref(length)) == ARGUMENT
        for suffix in [f"{sign}{bits}" for sign in "IU" for bits in (8, 16, 32, 64)] + ["Str"]:
            typed = ctypes.c_char_p() if suffix == "Str" else ctypes.c_uint64()
            result = getattr(nccl, f"ncclParamGet{suffix}")(handle, ctypes.byref(typed))
            expected = (0, value.encode() if suffix == "Str" else raw.value) if suffix in getters else None
            assert (result, typed.value) == expected if expected else result == ARGUMENT
    assert nccl.ncclParamBind(ctypes.byref(handle), b"NCCL_ABSENT") == nccl.ncclParamBind(None, None) == ARGUMENT
    assert nccl.ncclParamGetI64(None, out) == nccl.ncclParamGetI64(out, out) == ARGUMENT
    keys = ctypes.POINTER(ctypes.c_char_p)()
    for shows_all in (False, True):
        os.environ["NCCL_PARAM_DUMP_ALL"] = str(shows_all)
        assert nccl.ncclParamGetAllParameterKeys(ctypes.byref(keys), ctypes.byref(length)) == 0
        assert b"NCCL_DEBUG" in keys[: length.value] and (b"NCCL_NO_CACHE" in keys[: length.value]) == shows_all


def test_parameters_have_nccls_types_and_values(run):
    """Not in this process, where a later import of torch would take the layer for its NCCL."""
    script = f"ARGUMENT = {ARGUMENT}\n{inspect.getsource(check_parameters)}\ncheck_parameters(nccl)\nprint('checked')"
    assert run(script).stdout == "checked\n"
