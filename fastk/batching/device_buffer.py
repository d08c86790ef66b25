"""Arrays of one shape, stored on the device if they fit and otherwise prefetched from disk."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from fastk.common import device as devices

BatchReader = Callable[[int], Tensor]  # batch index -> the batch, on the device
PREFETCH_BATCH_COUNT = 4  # each is loaded in its own thread
UPLOAD_ROW_COUNT = 256  # rows per host-to-device copy


class DeviceBuffer:
    """Serves batches of rows on a device.

    Args:
        load_row: Returns the array at a row index. All rows have the same shape and dtype.
        row_count: The number of rows.
        device: All rows are copied to it at once if they fit its memory budget.
    """

    def __init__(
        self, load_row: Callable[[int], np.ndarray], row_count: int, device: torch.device
    ) -> None:
        self.load_row = load_row
        self.count = row_count
        self.device = device
        self.device_rows: Tensor | None = None  # [row_count, ...], or None if the rows are streamed
        first_row = torch.tensor(load_row(0))
        if row_count * first_row.nbytes <= devices.get_memory_budget(device):
            self.device_rows = first_row.new_empty(row_count, *first_row.shape, device=device)
            for start in range(0, row_count, UPLOAD_ROW_COUNT):
                stop = min(start + UPLOAD_ROW_COUNT, row_count)
                self.device_rows[start:stop] = self._load_batch(np.arange(start, stop))

    def _load_batch(self, rows: np.ndarray) -> Tensor:
        batch = torch.from_numpy(np.stack([self.load_row(row) for row in rows.tolist()]))
        is_streamed_to_gpu = self.device_rows is None and self.device.type == "cuda"
        return batch.pin_memory() if is_streamed_to_gpu else batch

    def create_reader(self, batch_rows: np.ndarray) -> BatchReader:
        """Returns a function from a batch index to that batch, [batch_size, ...].

        Args:
            batch_rows: Row indices [batch_count, batch_size]. Prefetching assumes that the batches
                are read in order.
        """
        device_rows = self.device_rows
        if device_rows is not None:
            indices = torch.from_numpy(batch_rows).to(self.device)
            return lambda batch_index: device_rows[indices[batch_index]]
        executor = ThreadPoolExecutor(PREFETCH_BATCH_COUNT)
        futures: dict[int, Future[Tensor]] = {}

        def read_batch(batch_index: int) -> Tensor:
            stop = min(batch_index + PREFETCH_BATCH_COUNT + 1, len(batch_rows))
            for index in range(batch_index, stop):
                if index not in futures:
                    futures[index] = executor.submit(self._load_batch, batch_rows[index])
            batch = futures.pop(batch_index).result()
            return batch.to(self.device, non_blocking=self.device.type == "cuda")

        return read_batch
