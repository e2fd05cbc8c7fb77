"""Whether a figure reaches its target."""

from collections.abc import Iterator, Mapping, Sequence

from .report import Row, figures


def at_least(ratio: float, target: float | None) -> Row:
    if target is None:
        return {"ratio": ratio}
    return {"ratio": ratio, "target": float(target), "result": result(ratio >= target)}


def result(met: bool) -> str:
    return "met" if met else "missed"


def judge(
    rows: list[Row],
    ours: str,
    rivals: Sequence[str],
    targets: Mapping[str, float | None],
    figure: str = "median_us",
) -> Iterator[Row]:
    """The best rival's time divided by ours, at each workload that `targets` names."""
    for workload, found in figures(rows, figure).items():
        ran = [rival for rival in rivals if rival in found]
        if workload not in targets or ours not in found or not ran:
            continue
        peer = min(ran, key=found.__getitem__)
        absent = ", ".join(rival for rival in rivals if rival not in ran)
        yield (
            {"contender": ours, "workload": workload, "ours_us": found[ours]}
            | {"peer": peer, "peer_us": found[peer]}
            | at_least(found[peer] / found[ours], targets[workload])
            | ({"note": f"without {absent}"} if absent else {})
        )
