"""Replicas of a server as Ray actors."""

import contextlib
from collections.abc import Mapping
from typing import Any, Self, Unpack

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from .server.loading import App, check_count, load_one_of
from .server.settings import ServerOptions
from .transport.address import Address
from .transport.deadline import NEVER
from .transport.errors import (
    DeadlineExceededError,
    Error,
    InvalidArgumentError,
    RemoteError,
    UnavailableError,
    summary,
)
from .transport.keywords import check_keywords

_EXIT_SECONDS = 5.0
_RESTARTED = {"max_restarts": -1, "max_task_retries": -1}


class _Ports:
    """Ray restarts an actor with its first arguments, so its port must be remembered elsewhere."""

    def __init__(self) -> None:
        self._ports: dict[int, int] = {}

    def get(self, index: int) -> int:
        return self._ports.get(index, 0)

    def set(self, index: int, port: int) -> None:
        self._ports[index] = port


class _Replica:
    def __init__(self, app: App, index: int, count: int, options: ServerOptions, ports: Any):
        host, port = ray.util.get_node_ip_address(), ray.get(ports.get.remote(index))
        self._failure: Error | None = None
        try:
            self._server = load_one_of(count, app, str(Address(host, port)), options)
            try:
                self._server.start()
            except UnavailableError:  # Another process has taken the port meanwhile.
                self._server.configure(str(Address(host, 0)))
                self._server.start()
        except Exception as error:
            if port:
                raise
            self._failure = summary(error) if isinstance(error, Error) else RemoteError.of(error)
        else:
            ray.get(ports.set.remote(index, Address.parse(self._server.address).port))

    def address(self) -> str | Error:
        """Ray would wrap an error that was raised in a class of its own."""
        return self._failure or self._server.address

    def stop(self, grace: float) -> None:
        self._server.stop(grace)


class Replicas(list[str]):
    """The replicas' addresses, for `connect`. They run until `stop`, or the end of the Ray job."""

    def __init__(self, group: Any) -> None:
        super().__init__()
        self.actors: list[Any] = []
        self._group = group
        self._ports = ray.remote(_Ports).options(num_cpus=0, **_RESTARTED).remote()
        _RUNNING[id(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def refresh(self, timeout: float | None = 300.0) -> Self:
        """Wait until all are up, and ask again where: one whose node died has moved."""
        try:
            answers = ray.get([actor.address.remote() for actor in self.actors], timeout=timeout)
        except ray.exceptions.GetTimeoutError:
            raise DeadlineExceededError(
                f"the replicas were not up in {timeout} s: they ask for "
                f"{self._group.bundle_specs}, and the cluster has {ray.cluster_resources()}"
            ) from None
        except ray.exceptions.RayError as error:
            raise UnavailableError(f"a replica did not start: {error}") from None
        for answer in answers:
            if isinstance(answer, Error):
                raise answer
        self[:] = answers
        return self

    def stop(self, grace: float = 5.0) -> None:
        """Give calls in flight `grace` seconds, end the actors, and free their resources."""
        if _RUNNING.pop(id(self), None) is None or not ray.is_initialized():
            return
        if self:
            stops = [actor.stop.remote(grace) for actor in self.actors]
            ray.wait(stops, num_returns=len(stops), timeout=grace + _EXIT_SECONDS)
        for actor in (*self.actors, self._ports):
            ray.kill(actor)
        ray.util.remove_placement_group(self._group)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


def serve(
    app: App,
    replicas: int = 1,
    *,
    num_cpus: float = 1,
    num_gpus: float = 0,
    resources: Mapping[str, float] | None = None,
    runtime_env: Mapping[str, Any] | None = None,
    timeout: float | None = 300.0,
    **options: Unpack[ServerOptions],
) -> Replicas:
    """Run replicas of a server on Ray, each with these resources, and wait until they listen.

    `app` is "module:attribute", or a function that returns a server. `options` go to its
    `configure`. Ray restarts a replica that dies, at the same address while its node lives.
    """
    check_count("replicas", replicas)
    NEVER.within(timeout)
    check_keywords(options, ServerOptions)
    if not (isinstance(app, str) or callable(app)) or options.get("store") is not None:
        raise InvalidArgumentError(
            "a server or a store cannot be sent to an actor: give 'module:attribute', "
            "or a function that makes the server"
        )
    asked = {"CPU": num_cpus, "GPU": num_gpus, **(resources or {})}
    if not (bundle := {name: amount for name, amount in asked.items() if amount}):
        raise InvalidArgumentError("a replica must ask for some resource, such as num_cpus=0.1")
    # A bundle keeps its node, so a replica that restarts in it keeps its host.
    group = ray.util.placement_group([bundle] * replicas, strategy="SPREAD")
    running = Replicas(group)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(running.stop)
        for index in range(replicas):
            actor = ray.remote(_Replica).options(
                num_cpus=num_cpus,
                num_gpus=num_gpus,
                resources=dict(resources or {}),
                runtime_env=runtime_env and dict(runtime_env),
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
                **_RESTARTED,
            )
            running.actors.append(actor.remote(app, index, replicas, options, running._ports))
        running.refresh(timeout)
        cleanup.pop_all()
    return running


# Ray ends an actor with its last handle, and a caller may keep only a client.
_RUNNING: dict[int, Replicas] = {}
