"""The base of every reader."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from fastk.runtime.datasets.samples import Sample


class Reader(ABC):
    """Lists a dataset's files as `Sample` records. A subclass implements `read`."""

    notes: Sequence[str] = ()  # `read` may set these; `caveats` returns them

    @abstractmethod
    def read(self) -> list[Sample]:
        """Returns every sample in a fixed order, without decoding any image."""

    def caveats(self, samples: Sequence[Sample]) -> list[str]:
        """Returns notes to show beside any metric that is measured on these samples."""
        return [*self.notes]
