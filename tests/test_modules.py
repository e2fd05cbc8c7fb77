"""State dicts in the store, and a torch module as the target of get."""

from collections import OrderedDict

import numpy as np
import pytest
import tensorwire as tw

from .harness import echo
from .optional import require

torch = require("torch")
nn = torch.nn


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb, self.norm = nn.Embedding(300, 100), nn.BatchNorm1d(100)
        self.head = nn.Linear(100, 300, bias=False)
        self.head.weight = self.emb.weight
        self.register_buffer("cache", torch.rand(2), persistent=False)
        self.norm(torch.rand(4, 100))


class Stateful(Tied):
    def __init__(self, state=None):
        super().__init__()
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


class Versioned(nn.Linear):
    """Version 1 saved its weight halved."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[prefix + "weight"] = state[prefix + "weight"] * 2
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def renaming():
    """It saves a transposed copy of its weight, under another name."""

    def save(module, state, prefix, metadata):
        state[prefix + "kernel"] = state.pop(prefix + "weight").detach().T.clone()

    def load(module, state, prefix, *rest):
        for name in ("kernel", "old_kernel"):
            if prefix + name in state:
                state[prefix + "weight"] = state.pop(prefix + name).T

    layer = nn.Linear(200, 200)
    layer.register_state_dict_post_hook(save)
    layer.register_load_state_dict_pre_hook(load)
    return nn.Sequential(layer)


def copying():
    model = Tied()
    model.register_state_dict_post_hook(
        lambda module, state, *rest: state.update({k: v.clone() for k, v in state.items()})
    )
    return model


def snapshot(model):
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return {name: tensor.tolist() for name, tensor in tensors if name != "cache"}


MODELS = {
    "tied": Tied,
    "extra state": Stateful,
    "versioned": lambda: nn.Sequential(Versioned(3, 3)),
    "renaming": renaming,
    "copying": copying,
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(3, 3)),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)),
    "bfloat16": lambda: Stateful().bfloat16(),
}


@pytest.mark.parametrize("kind", MODELS)
def test_a_module_loads_as_from_the_original_state_dict(any_store, key, kind):
    source, model, by_hand = (MODELS[kind]() for _ in range(3))
    before = [(parameter, parameter.data_ptr()) for parameter in model.parameters()]
    loss = sum((parameter * parameter).sum() for parameter in model.parameters())
    any_store.put(key, source.state_dict())
    assert any_store.get(key, into=model, framework="tensor").keys() == source.state_dict().keys()
    by_hand.load_state_dict(any_store.get(key, framework="torch"))
    assert snapshot(model) == snapshot(by_hand) == snapshot(source)
    for parameter, (old, pointer) in zip(model.parameters(), before, strict=True):
        assert (parameter is old, parameter.data_ptr()) == (True, pointer)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_ordinary_module_is_written_in_place(any_store, key):
    model = Tied()
    any_store.put(key, Tied().state_dict())
    assert any_store.get(key, into=model)["emb.weight"] is model.emb.weight


def test_the_senders_versions_decide_what_is_converted(any_store, key):
    source, model = nn.Linear(2000, 2000), Versioned(2000, 2000)  # Large values go another way.
    any_store.put(key, source.state_dict())
    any_store.get(key, into=model)
    assert torch.equal(model.weight, source.weight * 2)
    any_store.put(key, model.state_dict())
    any_store.get(key)._metadata[""]["version"] = 1  # What is received is the reader's own.
    assert any_store.get(key, select=["bias"])._metadata == {"": {"version": 2}}


def test_only_a_state_dict_arrives_as_an_ordered_dict(client):
    state = nn.BatchNorm1d(2).state_dict()
    state.update(dict.fromkeys(map(str, range(100))))
    back, plain = echo(client, [state, OrderedDict(a=1)])
    assert (type(back), back._metadata, type(plain)) == (OrderedDict, state._metadata, dict)
    assert client.call("anything", state).keys() == state.keys()
    state._metadata[""]["code"] = print
    with pytest.raises(tw.InvalidArgumentError, match=r"_metadata is not JSON.*dict\(\)"):
        echo(client, state)


def test_extra_state_is_loaded_in_the_form_that_it_has(any_store, key):
    def state(n):
        tensors = {"amax": torch.full((n,), 2.0), "counts": np.arange(n), "mean": np.float32(n)}
        return {"step": n, "name": "a" * n, **tensors}

    model = Stateful(state(1))
    any_store.put(key, Stateful(state(30_000)).state_dict())
    any_store.get(key, into=model)
    for name, expected in state(30_000).items():
        assert type(model.state[name]) is type(expected)
        assert np.array_equal(model.state[name], expected)
    any_store.put(key, Stateful(torch.ones(2)).state_dict())
    any_store.get(key, into=model)
    assert torch.equal(model.state, torch.ones(2))


@pytest.mark.parametrize("state", [None, {"step": 1}, torch.ones(2)], ids=type)
def test_a_state_dict_with_extra_state_is_no_target(any_store, key, state):
    model = nn.Sequential(Stateful(state))
    any_store.put(key, model.state_dict())
    with pytest.raises(tw.InvalidArgumentError, match=r'^into\["0._extra_state"\]: .*into=model'):
        any_store.get(key, into=model.state_dict())


@pytest.mark.parametrize("make", [Tied, Stateful, copying])
def test_a_checkpoint_may_omit_a_tied_weight_or_the_count_of_batches(any_store, key, make):
    source, model = make(), make()
    omitted = "head.weight", "norm.num_batches_tracked"
    any_store.put(key, {k: v for k, v in source.state_dict().items() if k not in omitted})
    any_store.get(key, into=model)
    assert snapshot(model) == snapshot(source)


FAULTS = [
    ({"head.weight": torch.ones(300, 100)}, "emb.weight.*head.weight.*share memory"),
    ({"norm.bias": torch.ones(100).double()}, r'norm.bias"\]: it is float32 .* but float64'),
    ({"norm.bias": torch.ones(7)}, r"norm.bias.*7"),
    ({"norm.bias": ...}, "norm.bias"),
    ({"more": torch.ones(1)}, "more"),
    ({"step": 1}, "step"),
]


@pytest.mark.parametrize("make", [Tied, Stateful, copying])
def test_a_value_that_does_not_fit_the_module_is_refused(any_store, key, make):
    for index, (change, reason) in enumerate(FAULTS):
        model = make()
        before = snapshot(model)
        any_store.put(
            key, {k: v for k, v in (make().state_dict() | change).items() if v is not ...}
        )
        with pytest.raises(tw.InvalidArgumentError, match=reason):
            any_store.get(key, into=model)
        if make is not copying or index < 2:  # Only its hooks know which names and shapes fit.
            assert snapshot(model) == before
    any_store.put(key, [torch.ones(1)])
    with pytest.raises(tw.InvalidArgumentError, match=r"^into"):
        any_store.get(key, into=model)


@pytest.mark.parametrize("make", [Tied, Stateful, copying])
def test_a_selection_loads_part_of_a_module(any_store, key, make):
    source, model = make(), make()
    expected = snapshot(model) | {"emb.weight": source.emb.weight.tolist()}
    any_store.put(key, source.state_dict())
    any_store.get(key, select=["emb.weight"], into=model)
    assert snapshot(model) == expected


def test_missing_extra_state_is_refused(any_store, key):
    any_store.put(key, Tied().state_dict())
    with pytest.raises(tw.InvalidArgumentError, match="no extra state came"):
        any_store.get(key, into=Stateful())


def test_a_tensor_that_a_hook_renames_is_not_cast(any_store, key):
    model = renaming()
    state = {"0.old_kernel": torch.ones(200, 200), "0.bias": torch.ones(200)}
    any_store.put(key, state)
    any_store.get(key, into=model)
    any_store.put(key, state | {"0.old_kernel": torch.zeros(200, 200).double()})
    with pytest.raises(tw.InvalidArgumentError, match=r"float32, but torch\.float64 came"):
        any_store.get(key, into=model)
    assert model[0].weight.min() == 1


def test_a_lazy_module_takes_its_shapes_from_the_value(any_store, key):
    source, model = nn.Linear(3, 2), nn.LazyLinear(2)
    any_store.put(key, source.state_dict())
    any_store.get(key, into=model)
    assert snapshot(model) == snapshot(source)


@pytest.mark.parametrize("make", [Tied, Stateful, copying])
def test_a_module_without_memory_is_refused(key, make):
    with pytest.raises(tw.UnsupportedError, match=r'^into\["emb.weight"\]: .*meta'):
        tw.Store().get(key, into=make().to("meta"))


@pytest.mark.parametrize("make", [Tied, copying])
def test_names_that_differ_are_shown(key, make):
    store, compiled = tw.Store(), nn.ModuleDict({"_orig_mod": make()})
    for stored, model in ((compiled, make()), (make(), compiled)):
        store.put(key, stored.state_dict())
        with pytest.raises(tw.InvalidArgumentError, match=r"torch\.compile adds") as error:
            store.get(key, into=model)
        assert f'value["{next(iter(stored.state_dict()))}"]' in str(error.value)


def test_a_module_is_never_skipped_in_silence(client, key):
    into = {"model": Tied(), "x": np.ones(1)}
    with pytest.raises(tw.InvalidArgumentError, match=r'^into\["model"\]: a module can only'):
        client.get(key, into=into)
    with pytest.raises(tw.InvalidArgumentError, match="only for get"):
        echo(client, 1, into=Tied())


def test_errors_say_what_to_put_and_name_all_that_a_module_lacks(server, key):
    model = torch.nn.Linear(2, 2)
    with tw.connect(server.address) as client:
        with pytest.raises(tw.InvalidArgumentError, match=r"Send its state_dict\(\)"):
            client.put(key, model)
        client.put(key, {**model.state_dict(), "a": torch.ones(1), "b": torch.ones(1)})
        with pytest.raises(tw.InvalidArgumentError, match=r'into\["a"\].*, nor into\["b"\]'):
            client.get(key, into=model)
        client.delete(key)
