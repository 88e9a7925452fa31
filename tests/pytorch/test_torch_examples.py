"""examples/pytorch trains distilgpt2 under torchrun, and each form follows the losses of one process."""

import importlib.util
import os
import re
import signal
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/pytorch"
SHORT = ["--steps=3", "--batch=4", "--length=12"]
TOLERANCE = 1e-4  # the order of a sum moves a loss by a few 1e-6

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch"),
    pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers"),
    pytest.mark.timeout(900),
]


@pytest.fixture(scope="module")
def hub_fault():
    """Fetches the model, so that the ranks need no network, or else returns why it cannot."""
    import huggingface_hub as hub

    name, files = "distilbert/distilgpt2", ["config.json", "model.safetensors", "tokenizer.json"]
    missing = [file for file in files if not isinstance(hub.try_to_load_from_cache(name, file), str)]
    try:
        for file in missing:
            hub.get_hf_file_metadata(hub.hf_hub_url(name, file))  # unlike a download, it gives up at once
    except Exception as error:  # whichever the release's HTTP client raises
        return f"the hub is out of reach ({type(error).__name__})"
    for file in missing:
        hub.hf_hub_download(name, file)
    return None


@pytest.fixture
def pretrained(hub_fault):
    if hub_fault:
        pytest.skip(f"needs distilgpt2's weights, and {hub_fault}")


def torchrun(size, *arguments):
    """Each form's losses."""
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *meeting, f"--nproc-per-node={size}"]
    # Faulting in 4 KiB pages would take a third of the time.
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "THP_MEM_ALLOC_ENABLE": "1"}
    with subprocess.Popen([*command, *arguments], env=environment, stdout=subprocess.PIPE) as job:
        try:
            output = job.communicate(timeout=800)[0].decode()
        finally:
            job.send_signal(signal.SIGTERM)  # it ends its ranks
    print(output)
    assert job.returncode == 0
    assert output.splitlines()[0].endswith(", covey")
    curves = {}
    for form, loss in re.findall(r"^(\S+) step \d+ loss (\S+)$", output, re.MULTILINE):
        curves.setdefault(form, []).append(float(loss))
    return curves


def assert_forms_follow(size, forms, *arguments):
    curves = torchrun(size, EXAMPLE / "train.py", "single", *forms, *arguments)
    expected = curves.pop("single")
    assert len(expected) >= 3
    assert curves == dict.fromkeys(forms, pytest.approx(expected, abs=TOLERANCE))
    return expected


def test_ddp_fsdp_and_tp_on_the_cpu(pretrained):
    losses = assert_forms_follow(2, ["ddp", "fsdp", "tp"], "--device=cpu", *SHORT)
    assert max(losses) < 8  # untrained weights give 11


@pytest.mark.slow
def test_every_form_on_four_ranks_with_zero_copy_on_the_cpu(pretrained):
    assert_forms_follow(4, ["ddp", "fsdp", "tp", "fsdp+tp"], "--device=cpu", "--zero-copy", *SHORT)


@pytest.mark.gpu
def test_every_form_on_the_gpu(hub_fault):
    options = ["--device=cuda", "--steps=4"]
    if hub_fault:
        warnings.warn(f"distilgpt2's configuration trains from seeded weights, since {hub_fault}", stacklevel=1)
        options.append("--seeded")
    with ThreadPoolExecutor() as jobs:  # which spend most of their time starting
        plain = jobs.submit(assert_forms_follow, 2, ["ddp", "fsdp", "tp"], *options)
        pooled = jobs.submit(assert_forms_follow, 4, ["ddp", "fsdp+tp"], "--zero-copy", *options)
    assert plain.result() == pytest.approx(pooled.result(), abs=TOLERANCE)


SPOILT_FORMS = f"""
import sys

sys.path.insert(0, {str(EXAMPLE)!r})
import train
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook


def unreduced(model, device):
    model, *part = train.ddp(model, device)
    model.register_comm_hook(None, noop_hook)
    return model, *part


def summed_in_one_block(model, device):
    model, *part = train.fsdp(model, device)
    model.transformer.h[3].set_force_sum_reduction_for_comms(True)
    model.transformer.h[3].set_gradient_divide_factor(1)
    return model, *part


train.FORMS.update(unreduced=unreduced, summed=summed_in_one_block)
train.main()
"""


@pytest.mark.slow
def test_the_tolerance_catches_a_missing_or_wrong_reduction(pretrained, tmp_path):
    (tmp_path / "spoilt.py").write_text(SPOILT_FORMS)
    curves = torchrun(2, tmp_path / "spoilt.py", "single", "unreduced", "summed", "--device=cpu", *SHORT)
    for form in "unreduced", "summed":
        assert curves[form][0] == pytest.approx(curves["single"][0], abs=TOLERANCE)
        assert curves[form] != pytest.approx(curves["single"], abs=10 * TOLERANCE)
