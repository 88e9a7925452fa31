"""A rank's values on their way to the parent: whole, or as they are to be shown."""

import base64
import contextlib
import io
import json
import pickle
import sys
from typing import Any

from covey import _display
from covey._array import GpuArray
from covey._pool.messages import Bundle, Shown
from covey._pool.transcript import shortened
from covey._rank_process import CodePickler

_MOST_TEXT = 20_000  # characters of a repr
_MOST_RICH = 8 << 20  # bytes of a value's other forms
_FORMS = {
    "_repr_html_": "text/html",
    "_repr_markdown_": "text/markdown",
    "_repr_latex_": "text/latex",
    "_repr_svg_": "image/svg+xml",
    "_repr_png_": "image/png",
    "_repr_jpeg_": "image/jpeg",
}


def _is(value: object, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and isinstance(value, kind)


def _same(value: object) -> object:
    return value


def _on_host(value: Any) -> Any:
    """A copy of an array that unpickles with no GPU, or None if the value needs none."""
    if isinstance(value, GpuArray):
        return value.to_numpy()
    if _is(value, "cupy", "ndarray"):
        return value.get()
    if _is(value, "jax", "Array") and type(value).__name__ == "ArrayImpl":  # keys and tracers are of other classes
        return sys.modules["numpy"].asarray(value)
    if _is(value, "torch", "Tensor") and value.is_cuda:
        torch = sys.modules["torch"]
        if type(value) is torch.nn.Parameter:
            return torch.nn.Parameter(value.detach().cpu(), value.requires_grad)
        if type(value) is torch.Tensor:
            return value.detach().cpu().requires_grad_(value.requires_grad)
    return None


class _Pickler(CodePickler):
    """Copies GPU arrays to the host, however deep they lie, so that the parent need not use a GPU."""

    def reducer_override(self, value: object) -> Any:
        copy = _on_host(value)
        return super().reducer_override(value) if copy is None else (_same, (copy,))


def packed(result: object) -> bytes:
    try:
        return _Pickler.dumps(result)
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(f"the code has run, but its result cannot be fetched: {error}") from None


def png_of(figure: Any) -> bytes:
    written = io.BytesIO()
    figure.savefig(written, format="png", bbox_inches="tight")
    return written.getvalue()


def _rich_forms(value: Any) -> Bundle:
    """By IPython's conventions, which ranks follow without importing it."""
    if _is(value, "matplotlib.figure", "Figure"):
        return {"image/png": png_of(value)}
    if isinstance(value, type) or hasattr(value, "_ipython_canary_method_should_not_exist_"):
        return {}
    forms: Bundle = {}
    for method, kind in {**_FORMS, "_repr_mimebundle_": None}.items():
        with contextlib.suppress(Exception):  # it is missing or faulty, and the repr stands in
            form = getattr(value, method)() if kind else getattr(value, method)(include=None, exclude=None)
            form = form[0] if isinstance(form, tuple) else form
            forms |= {kind: form} if kind else form
    forms.pop("application/vnd.jupyter.widget-view+json", None)  # a widget lives in the kernel that made it
    return {kind: form for kind, form in forms.items() if form is not None}


def shown(value: object) -> Shown:
    if table := _display.of(value):
        return table
    forms = {
        kind: base64.b64encode(form).decode() if isinstance(form, bytes) else form
        for kind, form in _rich_forms(value).items()
    }
    text = shortened(str(forms.pop("text/plain", None) or repr(value)), _MOST_TEXT)
    written = json.dumps(forms, default=repr)  # which leaves only plain data
    if len(written) > _MOST_RICH:
        return {"text/plain": f"{text}\n[too large to be shown otherwise: fetch it, or save it]"}
    return {"text/plain": text, **json.loads(written)}
