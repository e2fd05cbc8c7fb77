"""tw.Tensor and tw.Device, in one process."""

import weakref

import numpy as np
import pytest
import tensorwire as tw
from tensorwire.protos import tensorwire_pb2 as pb
from tensorwire.transport import dtypes

from .optional import jnp, torch


def test_it_describes_the_memory_that_it_shares():
    array = np.arange(24, dtype=np.float32).reshape(4, 6)[:, ::2]
    tensor = tw.Tensor(array, name="x")
    assert (tensor.name, tensor.shape, tensor.ndim, tensor.size) == ("x", (4, 3), 2, 12)
    assert (tensor.nbytes, tensor.dtype, tensor.strides) == (48, "float32", (24, 8))
    assert (tensor.device, tensor.is_cpu, tensor.is_contiguous) == ("cpu", True, False)
    assert tensor.data_ptr == array.ctypes.data
    assert repr(tensor) == "Tensor(name='x', shape=(4, 3), dtype=float32, device='cpu')"
    for alias in (tensor.numpy(), np.asarray(tensor), np.from_dlpack(tensor)):
        assert (alias.ctypes.data, alias.strides) == (tensor.data_ptr, tensor.strides)
    torch.from_dlpack(tensor)[0, 0] = 99
    assert array[0, 0] == 99


@pytest.mark.filterwarnings("ignore:Setting the shape:DeprecationWarning")
def test_reshaping_an_array_leaves_the_handle_alone():
    array = np.zeros(6)
    tensor = tw.Tensor(array)
    array.shape = (2, 3)
    tensor.numpy().shape = (3, 2)
    assert tensor.shape == (6,)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "bool", "complex64"])
def test_dlpack_carries_types_that_numpy_cannot(name):
    source = torch.ones(64).to(getattr(torch, name))
    tensor = tw.Tensor(torch.to_dlpack(source))
    assert (tensor.dtype.name, tensor.data_ptr) == (name, source.data_ptr())
    again = torch.from_dlpack(tensor)
    assert (again.dtype, again.data_ptr()) == (source.dtype, source.data_ptr())
    assert jnp.from_dlpack(tensor).dtype.name == name


def test_a_jax_array_is_shared_and_stays_read_only():
    source = jnp.arange(64, dtype=jnp.bfloat16)
    tensor = tw.Tensor(source)
    assert tensor.data_ptr == source.unsafe_buffer_pointer()
    assert not tensor.numpy().flags.writeable
    assert jnp.from_dlpack(tensor).unsafe_buffer_pointer() == tensor.data_ptr


def test_a_capsule_is_used_once_and_frees_its_producer(no_gc):
    array = np.arange(3)
    alive, capsule = weakref.ref(array), array.__dlpack__()
    tensor = tw.Tensor(capsule)
    with pytest.raises(tw.InvalidArgumentError, match="used already"):
        tw.Tensor(capsule)
    view = torch.from_dlpack(tensor)[1:]
    del array, capsule, tensor
    assert (view.tolist(), alive() is None) == ([1, 2], False)
    del view
    assert alive() is None


def test_from_pointer_keeps_its_owner(no_gc):
    owner = np.arange(6, dtype=np.int16)
    alive = weakref.ref(owner)
    row = tw.Tensor.from_pointer(owner.ctypes.data, (2, 3), "int16", "cpu", owner).numpy()[1]
    del owner
    assert (row.tolist(), alive() is None) == ([3, 4, 5], False)
    del row
    assert alive() is None
    assert tw.Tensor.from_pointer(0, (0, 3), torch.float32).shape == (0, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, (2,), "int8"), "null pointer"),
        ((-1, (2,), "int8"), "not an address"),
        ((64, (-2,), "int8"), "negative dimension"),
        ((64, (2**40, 2**40), "int8"), "overflows"),
        ((64, (1.5,), "int8"), "not a shape"),
        ((64, (2,), "text"), "cannot convert text to"),
        ((64, (2,), ["int8"]), "cannot convert"),
        ((64, (2,), ">i4"), "byte order"),
    ],
)
def test_from_pointer_refuses_nonsense(arguments, message):
    with pytest.raises(tw.Error, match=message):
        tw.Tensor.from_pointer(*arguments)


def test_view_and_same_memory():
    array = np.ones((2, 4), np.float32)
    tensor = tw.Tensor(array)
    halves = tensor.view("bfloat16")
    assert (halves.shape, halves.numpy()[0, :2].tolist()) == ((2, 8), [0, 1])
    assert halves.same_memory(tensor)
    assert tensor.same_memory(torch.from_numpy(array)[1])
    assert not tensor.same_memory(array.copy())
    assert not tw.Tensor(array[:, ::2]).same_memory(array[:, 1::2])
    with pytest.raises(tw.InvalidArgumentError, match="cannot view"):
        tw.Tensor(array.T).view(np.uint8)


def test_a_reversed_tensor_does_not_abort_torch():
    tensor = tw.Tensor(np.arange(3)[::-1])
    assert torch.from_dlpack(tensor).tolist() == [2, 1, 0]
    with pytest.raises(BufferError, match="without a copy"):
        tensor.__dlpack__(copy=False)


def test_what_is_no_tensor_is_refused():
    with pytest.raises(tw.UnsupportedError, match="cannot convert list to a tensor"):
        tw.Tensor([1, 2])


@pytest.mark.parametrize(
    ("spellings", "name", "dlpack"),
    [
        (["cpu", "CPU", " cpu:0 ", (1, 0)], "cpu", (1, 0)),
        (["cpu_pinned", "CPU_Pinned", (3, 0)], "cpu_pinned", (3, 0)),
        (["cuda", "GPU"], "cuda", (2, 0)),
        (["cuda:1", "Gpu:1", (2, 1), (13, 1)], "cuda:1", (2, 1)),
    ],
)
def test_every_spelling_of_a_device(spellings, name, dlpack):
    assert {tw.Device(spelling) for spelling in spellings} == {tw.Device(tw.Device(name))}
    assert (str(tw.Device(name)), tw.Device(name).dlpack) == (name, dlpack)


@pytest.mark.parametrize("name", ["cpu", "cuda:1"])
def test_a_device_of_torch(name):
    assert tw.Device(torch.device(name)) == tw.Device(name)


@pytest.mark.parametrize("spelling", ["", "tpu", "cuda:", "cuda:-1", "cpu:1", 0, (2, -1), (7, 0)])
def test_other_devices_are_refused(spelling):
    with pytest.raises(tw.Error, match="device"):
        tw.Device(spelling)


def test_the_dtype_table_covers_the_wire_and_agrees_with_jax():
    assert set(dtypes.BY_WIRE) == set(pb.DType.values()) - {pb.DTYPE_UNSPECIFIED}
    for dtype in dtypes.TABLE:
        if 0 < dtype.itemsize < 8:
            assert tw.Tensor(jnp.ones(2, dtype.numpy).__dlpack__()).dtype == dtype.numpy
