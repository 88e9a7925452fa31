"""The matplotlib backend of a notebook's ranks, with which plt.show() puts the figures in the cell's output."""

from typing import Any

from matplotlib.backend_bases import FigureManagerBase
from matplotlib.backends.backend_agg import FigureCanvasAgg

from covey._pool.session import in_this_process


class FigureManager(FigureManagerBase):
    @classmethod
    def pyplot_show(cls, **_: Any) -> None:
        for session in in_this_process:
            session.show_figures()

    def show(self) -> None:
        for session in in_this_process:
            session.show_figure(self.canvas.figure)


class FigureCanvas(FigureCanvasAgg):
    manager_class = FigureManager
