"""A real Jupyter kernel, driven through nbclient as a notebook's front end would."""

import ast
import contextlib
import importlib.util
import os
import re
import tempfile

import pytest

needs_jupyter = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("ipykernel", "nbclient"))), reason="needs ipykernel and nbclient"
)


class Outputs(list):
    def stream(self, name):
        return "".join(each.text for each in self if each.output_type == "stream" and each.name == name)

    def shown(self, kind):
        return [each.data[kind] for each in self if each.get("data", {}).get(kind)]

    @property
    def error(self):
        [found] = [each for each in self if each.output_type == "error"]
        return found

    @property
    def traceback(self):
        return re.sub(r"\x1b\[[\d;]*m", "", "\n".join(self.error.traceback))


class Kernel:
    def __init__(self, client):
        self._client = client
        self.manager = client.km

    def run(self, source, fails=False, on_message=None):
        import nbformat

        cell = nbformat.v4.new_code_cell(source)
        self._client.nb.cells.append(cell)
        process = type(self._client).process_message

        def watch(message, *rest):
            if on_message:
                on_message(message)
            return process(self._client, message, *rest)

        self._client.process_message = watch
        self._client.execute_cell(cell, len(self._client.nb.cells) - 1)
        outputs = Outputs(cell.outputs)
        failed = any(each.output_type == "error" for each in outputs)
        assert failed == fails, outputs.traceback if failed else outputs
        return outputs

    def value(self, expression):
        return ast.literal_eval(self.run(expression).shown("text/plain")[-1])


@contextlib.contextmanager
def client_of(notebook, environment=None):
    """Its kernel is this interpreter, talks over Unix sockets, and reads none of the user's settings."""
    import jupyter_client
    import nbclient

    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        manager = jupyter_client.AsyncKernelManager(
            kernel_spec_manager=jupyter_client.kernelspec.KernelSpecManager(kernel_dirs=[]),
            transport="ipc",
            ip=os.path.join(folder, "kernel"),
            connection_file=os.path.join(folder, "kernel.json"),
        )
        patience = dict.fromkeys(("timeout", "startup_timeout", "iopub_timeout"), 200)
        client = nbclient.NotebookClient(notebook, manager, allow_errors=True, **patience)
        variables = os.environ | {"IPYTHONDIR": folder, "OPENBLAS_NUM_THREADS": "1"} | (environment or {})
        with client.setup_kernel(cwd=folder, env=variables, cleanup_kc=True):
            client.reset_execution_trackers()
            yield client


@contextlib.contextmanager
def kernel(environment=None):
    import nbformat

    with client_of(nbformat.v4.new_notebook(), environment) as client:
        yield Kernel(client)
