"""What each config should hold and move, in closed form. Amounts are multiples of the model's bytes, P."""

from typing import NamedTuple

from .plan import CONFIGS, ITEM_BYTES, Config, Plan

_ALIGNMENT = 4  # elements, of which each rank's share of a unit is a multiple


class State(NamedTuple):
    """Summed over the ranks."""

    parameters: float
    gradients: float
    optimizer: float


class Payload(NamedTuple):
    calls: int
    nbytes: int  # of the whole buffers


def state(config: Config, ranks: int) -> State:
    def copies(sharded_from: int) -> int:
        return 1 if config.stage >= sharded_from else ranks

    return State(copies(3), copies(2), 2 * copies(1))


def calls(config: Config, units: int) -> dict[str, int]:
    """In a step. Each is of one whole unit."""
    if config.stage == 0:
        return {"all_reduce": units}
    again = units - 1 if config.stage == 3 and config.reshard_after_forward else 0  # the last unit is still whole
    return {"all_gather": units + again, "reduce_scatter": units}


def ring_factor(operation: str, ranks: int) -> float:
    """The bytes that a rank sends for each byte of payload."""
    return (2 if operation == "all_reduce" else 1) * (ranks - 1) / ranks


def _padded_unit(config: Config, plan: Plan) -> int:
    step = _ALIGNMENT * (plan.ranks if config.stage else 1)
    return -(-(plan.width**2) // step) * step


def stored(config: Config, plan: Plan) -> State:
    """`state`, with the padding and AdamW's step counters, which show in a small model."""
    ideal, padding = state(config, plan.ranks), _padded_unit(config, plan) / plan.width**2
    return State(ideal.parameters * padding, ideal.gradients * padding, ideal.optimizer + plan.ranks / plan.width**2)


def payloads(config: Config, plan: Plan) -> dict[str, Payload]:
    unit = _padded_unit(config, plan) * ITEM_BYTES
    return {operation: Payload(count, count * unit) for operation, count in calls(config, plan.layers).items()}


def estimate(parameters: float, ranks: int, units: int) -> list[dict[str, str | int]]:
    """Bytes on one rank, for fp32 and AdamW."""
    rows: list[dict[str, str | int]] = []
    for config in CONFIGS:
        amounts = {name: total / ranks for name, total in state(config, ranks)._asdict().items()}
        amounts["state"] = sum(amounts.values())
        whole = 0 if config.stage < 3 else min(2, units) if config.reshard_after_forward else units
        amounts["gathered"] = whole / units
        amounts["sent"] = sum(ring_factor(name, ranks) * count / units for name, count in calls(config, units).items())
        sizes = {f"{name}_bytes": round(amount * parameters * ITEM_BYTES) for name, amount in amounts.items()}
        rows.append({"config": config.name, **sizes})
    return rows
