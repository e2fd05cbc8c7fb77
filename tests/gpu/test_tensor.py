"""tw.Tensor on a GPU."""

import numpy as np
import pytest
import tensorwire as tw

from . import rig


def test_it_describes_gpu_memory_and_refuses_to_read_it():
    array = rig.upload(np.arange(6, dtype=np.int32))
    tensor = tw.Tensor(array[2:])
    assert (tensor.device, tensor.is_cpu, tensor.committed) == ("cuda:0", False, False)
    assert (tensor.data_ptr, tensor.__dlpack_device__()) == (array.data.ptr + 8, (2, 0))
    assert tensor.same_memory(array)
    for read in (tensor.numpy, lambda: np.asarray(tensor)):
        with pytest.raises(tw.InvalidArgumentError, match=r'use to\("cpu"\)'):
            read()
    interface = tensor.__cuda_array_interface__
    assert (interface["data"], interface["shape"]) == ((tensor.data_ptr, False), (4,))
    assert not hasattr(tw.Tensor(np.ones(1)), "__cuda_array_interface__")


def test_to_moves_any_layout_and_commits():
    host = np.arange(12, dtype=">i4").reshape(3, 4).T
    tensor = tw.Tensor(host, name="x")
    for device in ("cuda", "cpu_pinned", "gpu:0", "cpu"):
        tensor = tensor.to(device)
        assert (tensor.device.kind, tensor.name, tensor.committed) == (
            tw.Device(device).kind,
            "x",
            True,
        )
        assert tensor.to(device).same_memory(tensor)
    assert tensor.numpy().tolist() == host.tolist()
    assert tw.Tensor(rig.upload(np.arange(4))[::-2]).to("cpu").numpy().tolist() == [3, 1]


def test_a_handle_waits_for_the_work_that_was_queued_before_it():
    array = rig.upload(np.zeros(4))
    with rig.side_stream() as stream:
        rig.slowly(array, 1)
        tensor = tw.Tensor(array)
    assert not tensor.is_ready()
    assert tensor.block_until_ready().is_ready()
    assert rig.download(array).tolist() == [1] * 4
    del stream


def test_the_host_copy_is_of_the_value_when_it_was_started():
    array = rig.upload(np.zeros(4))
    tensor = tw.Tensor(array)
    tensor.to("cpu_pinned")  # Allocating pinned memory for the first time may wait for the GPU.
    rig.slowly(array, 1)
    tensor.copy_to_host_async()
    assert not tensor.is_ready()
    rig.slowly(array, 2)
    rig.runtime.deviceSynchronize()
    assert tensor.to("cpu").numpy().tolist() == [1] * 4
    assert tensor.to("cpu").same_memory(tensor.to("cpu"))


def test_dlpack_orders_the_consumers_stream():
    array, consumer = rig.upload(np.zeros(4)), rig.side_stream()
    with rig.side_stream():
        rig.slowly(array, 1)
        capsule = tw.Tensor(array).__dlpack__(stream=consumer.ptr)
    consumer.synchronize()
    assert rig.download(array).tolist() == [1] * 4
    assert tw.Tensor(capsule).data_ptr == array.data.ptr
    with pytest.raises(BufferError, match="stream 0"):
        tw.Tensor(array).__dlpack__(stream=0)
