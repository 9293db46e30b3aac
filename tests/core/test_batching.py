import pytest
import torch

from conceptlens.core.batching import in_batches


def test_pytorchs_own_error_halves_the_batch_whatever_its_message():
    def work(rows):
        if rows.stop - rows.start > 2:
            raise torch.OutOfMemoryError("Allocation on device")
        return rows.start

    assert list(in_batches(5, 4, work)) == [0, 2, 4]


@pytest.mark.parametrize(
    "message",
    [
        "DefaultCPUAllocator: not enough memory: you tried to allocate 31850496000 bytes.",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "Invalid buffer size: 24.00 GB",
    ],
)
def test_each_allocators_words_halve_the_batch(message):
    def work(rows):
        if rows.stop - rows.start > 1:
            raise RuntimeError(message)
        return rows.start

    assert list(in_batches(2, 2, work)) == [0, 1]
