"""What each config should hold and send, in closed form. A "factor" is a multiple of the model's bytes, P."""

from typing import NamedTuple

from .settings import CONFIGS, ITEM_BYTES, StudySettings, ZeroConfig

_ALIGNMENT = 4  # each rank's shard of a unit is padded to a multiple of this many elements


class StateFactors(NamedTuple):
    """The training state that all ranks together hold."""

    parameters: float
    gradients: float
    optimizer: float


class Payload(NamedTuple):
    """One rank's calls of one collective in a step."""

    calls: int
    nbytes: int  # of their unsharded buffers together


def _ideal_state(config: ZeroConfig, ranks: int) -> StateFactors:
    """What is sharded exists once, and what is not exists on every rank. AdamW has two moments for each weight."""
    return StateFactors(
        parameters=1 if config.stage >= 3 else ranks,
        gradients=1 if config.stage >= 2 else ranks,
        optimizer=2 if config.stage >= 1 else 2 * ranks,
    )


def _calls_in_a_step(config: ZeroConfig, units: int) -> dict[str, int]:
    """By operation. Each call carries one unsharded unit."""
    if config.stage == 0:
        return {"all_reduce": units}
    gathers = units
    if config.stage == 3 and config.reshard_after_forward:
        gathers += units - 1  # the backward pass gathers again, but for the last unit, which is still unsharded
    return {"all_gather": gathers, "reduce_scatter": units}


def _units_gathered_at_once(config: ZeroConfig, units: int) -> int:
    if config.stage < 3:
        return 0
    return min(2, units) if config.reshard_after_forward else units


def _padded_unit_elements(config: ZeroConfig, settings: StudySettings) -> int:
    shards = settings.ranks if config.stage > 0 else 1
    multiple = _ALIGNMENT * shards
    return (settings.width**2 + multiple - 1) // multiple * multiple


def ring_factor(operation: str, ranks: int) -> float:
    """Find how much a rank sends in a ring.

    Args:
        operation: "all_reduce", "all_gather" or "reduce_scatter".
        ranks: The ranks in the ring.

    Returns:
        The bytes that it sends for each byte of payload.
    """
    passes = 2 if operation == "all_reduce" else 1
    return passes * (ranks - 1) / ranks


def expected_state(config: ZeroConfig, settings: StudySettings) -> StateFactors:
    """Find the state that a config holds after its backward pass.

    Args:
        config: How the model is sharded.
        settings: The model's size, and the ranks.

    Returns:
        The factors, with the padding and AdamW's step counters, both of which show in a small model.
    """
    ideal = _ideal_state(config, settings.ranks)
    padding = _padded_unit_elements(config, settings) / settings.width**2
    step_counters = settings.ranks / settings.width**2  # each rank has one for each layer
    return StateFactors(ideal.parameters * padding, ideal.gradients * padding, ideal.optimizer + step_counters)


def expected_payloads(config: ZeroConfig, settings: StudySettings) -> dict[str, Payload]:
    """Find the collectives that a config makes in a step.

    Args:
        config: How the model is sharded.
        settings: The model's size, and the ranks.

    Returns:
        One rank's calls and bytes, by operation.
    """
    unit_bytes = _padded_unit_elements(config, settings) * ITEM_BYTES
    calls = _calls_in_a_step(config, settings.layers)
    return {operation: Payload(count, count * unit_bytes) for operation, count in calls.items()}


def estimate(parameters: float, ranks: int, units: int) -> list[dict[str, str | int]]:
    """Estimate one rank's memory and traffic for any model, in fp32 and with AdamW.

    Args:
        parameters: The model's number of parameters.
        ranks: The number of ranks.
        units: The number of equal units that the model is sharded in.

    Returns:
        A row for each config: the bytes of each kind of state and of all three, those gathered at once, and those
        sent in a step.
    """
    rows: list[dict[str, str | int]] = []
    for config in CONFIGS:
        factors = {name: total / ranks for name, total in _ideal_state(config, ranks)._asdict().items()}
        factors["state"] = sum(factors.values())
        factors["gathered"] = _units_gathered_at_once(config, units) / units
        calls = _calls_in_a_step(config, units)
        factors["sent"] = sum(ring_factor(operation, ranks) * count / units for operation, count in calls.items())
        sizes = {f"{name}_bytes": round(factor * parameters * ITEM_BYTES) for name, factor in factors.items()}
        rows.append({"config": config.name, **sizes})
    return rows
