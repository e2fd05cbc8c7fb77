"""Methods that declare their inputs and outputs, on every lane."""

import ml_dtypes
import numpy as np
import pytest
import tensorwire as tw

from ..harness import assert_same

X = np.ones((2, 3), np.float32)


def test_what_fits_passes(client):
    assert_same(client.call("scale", {"x": X, "factor": 3})["y"], 3 * X)
    assert client.call("scale", {"x": X[:0]}, outputs=["total"]) == {"total": 0}
    assert_same(client.call("negate", {"x": X.ravel()[:4]}), -X.ravel()[:4])
    assert client.call("shout", {"words": np.array([], object)})["words"].size == 0
    assert client.call("open_ended", {"x": np.ones(2, ml_dtypes.bfloat16), "more": 1}) == 2
    assert list(client.call("promise", {"value": {"a": X}}, outputs=["a"])) == ["a"]


@pytest.mark.parametrize(
    ("method", "inputs", "message"),
    [
        ("scale", {"x": X.astype(float)}, r'inputs\["x"\]: it is float64 \[2, 3\], .* \[-1, 3\]'),
        ("scale", {"x": X.T}, r"it is float32 \[3, 2\]"),
        ("scale", {"x": X[0]}, r"it is float32 \[3\]"),
        ("scale", {"x": X, "bias": 1.0}, r'inputs\["bias"\]: it is a float'),
        ("shout", {"words": np.array([b"a"])}, r"it is bytes \[1\], but the method declares text"),
        ("open_ended", {"more": 1}, 'needs the input "x"'),
    ],
)
def test_a_wrong_input_never_reaches_the_handler(client, method, inputs, message):
    with pytest.raises(tw.InvalidArgumentError, match=message) as caught:
        client.call(method, inputs)
    assert not caught.value.may_have_run


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ({"a": X, "b": X.T}, r'result\["b"\]: it is float32 \[3, 2\]'),
        ({"a": X}, 'the declared "b" is missing'),
        (X, "declares a mapping"),
    ],
)
def test_a_wrong_result_is_the_fault_of_the_handler(client, result, message):
    with pytest.raises(tw.RemoteError, match=message):
        client.call("promise", {"value": result})


def test_a_loan_is_checked_like_any_tensor(client):
    assert client.call("lend_rows", {"columns": 3})["y"].sum() == 30_000
    with pytest.raises(tw.RemoteError, match=r"it is float32 \[10000, 4\]"):
        client.call("lend_rows", {"columns": 4})


def test_describe_shows_them(client):
    method = client.describe()["methods"]["scale"]
    assert method["inputs"] == {
        "x": {"required": True, "dtype": "float32", "shape": [-1, 3]},
        "bias": {"required": False, "dtype": "float32", "shape": [3]},
        "factor": {"required": False},
    }
    assert method["outputs"]["total"] == {"dtype": "float32", "shape": []}


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (["x"], "must map each name"),
        ({"x": "float32"}, "not a dtype and a shape"),
        ({"x": ("float32", [1.5])}, "not a dtype and a shape"),
        ({"x": ("float32", [-2])}, "not a shape"),
        ({"x": ("float33", [1])}, r'inputs\["x"\]: cannot convert float33'),
        ({"z": ("float32", [1])}, 'takes no input "z"'),
    ],
)
def test_a_bad_declaration_is_refused_at_once(inputs, message):
    with pytest.raises(tw.Error, match=message):
        tw.Server().method(lambda x: x, name="f", inputs=inputs)
