"""What a sink gets its frames from: the renderer, or for a crop, the picture as it is."""

import av

from ..picture import convert
from ..settings import Settings
from ..stages import Mapped
from .render import Renderer


class Painter:
    """Gives frames in `pixel_format`. `layout` and `matrix` are as for `Renderer`."""

    def __init__(self, settings: Settings, layout: str, matrix: int) -> None:
        self._layout, self._matrix = layout, matrix
        self._render = None if settings.mode == "crop" else Renderer(settings, layout, matrix)
        self.pixel_format = self._render.pixel_format if self._render else layout

    def __call__(self, mapped: Mapped) -> av.VideoFrame:
        if self._render:
            return self._render(mapped.picture, mapped.saliency)
        return convert(mapped.picture.frame, self._layout, self._matrix)

    def notes(self) -> list[str]:
        return self._render.backdrop.notes if self._render else []

    def close(self) -> None:
        if self._render:
            self._render.backdrop.close()
