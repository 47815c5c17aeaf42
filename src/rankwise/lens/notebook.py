"""Letting a notebook show a result as its page. This module does not import torch."""

import html
import weakref
from collections.abc import Callable
from typing import Any

FRAME = (
    '<iframe sandbox="allow-scripts" style="width: 100%; height: 640px; border: 1px solid #ccc" srcdoc="{}"></iframe>'
)


class Displayable:
    """A result whose page is made only when a notebook asks for it.

    The result does not keep its lens alive, because a list of results would then fill the GPU with their models.
    """

    def offer_page(self, lens: Any, make_page: Callable[[Any], str]) -> None:
        """Say how to make the page from the lens."""
        vars(self)["_page"] = (weakref.ref(lens), make_page)

    def _repr_html_(self) -> str | None:
        """Return the page in a frame. With None, the notebook shows the result as text."""
        if "_page" not in vars(self):
            return None
        find_lens, make_page = vars(self)["_page"]
        lens = find_lens()
        if lens is None:
            return None
        return FRAME.format(html.escape(make_page(lens)))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_page"}
