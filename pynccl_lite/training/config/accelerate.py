"""Translating a config of Hugging Face's accelerate into changes to ours."""

from pathlib import Path

from ...cluster.job import detect
from .deepspeed import import_deepspeed
from .importer import NO_OFFLOAD, Choices, SectionReader, as_keyword, importing
from .merge import MergedConfig

_STAGE = "distributed.stage"
_RESHARD = "distributed.reshard_after_forward"
_DTYPE = "distributed.model_dtype"

_TYPES: Choices = {
    "no": {_STAGE: 0},
    "multi_gpu": {_STAGE: 0},
    "multi_cpu": {_STAGE: 0, "device": "cpu"},
    "fsdp": {},
    "deepspeed": {},
}
_PRECISIONS: Choices = {
    "no": {_DTYPE: "fp32"},
    "fp16": {_DTYPE: "fp16"},
    "bf16": {_DTYPE: "bf16"},
    "fp8": {_DTYPE: "bf16", "distributed.float8_recipe": "tensorwise"},
}
# Older files give a strategy's position in this table, from 1.
_STRATEGIES: Choices = {
    "full_shard": {_STAGE: 3, _RESHARD: True},
    "shard_grad_op": {_STAGE: 3, _RESHARD: False},
    "no_shard": {_STAGE: 0},
    "hybrid_shard": {_STAGE: 3, _RESHARD: True},
    "hybrid_shard_zero2": {_STAGE: 3, _RESHARD: False},
}
_PREFETCHES: Choices = {
    "backward_pre": {"distributed.prefetch": "pre"},
    "backward_post": {"distributed.prefetch": "post"},
    "no_prefetch": {"distributed.prefetch": "none"},
}


def import_accelerate(merged: MergedConfig, path: Path) -> None:
    """Apply an accelerate config to ours. docs/training-config.md lists what each key becomes.

    Args:
        merged: Our config, which is changed.
        path: The other tool's file.

    Raises:
        ArgumentError: If the file cannot be read, or has settings that cannot be honoured.
    """
    with importing(merged, path) as top:
        top.choose("compute_environment", {"local_machine": {}})
        kind = top.choose("distributed_type", _TYPES)
        top.choose("mixed_precision", _PRECISIONS)
        top.choose("use_cpu", {"yes": {"device": "cpu"}, "no": {}})
        if top.read("num_processes") != -1:
            top.copy("num_processes", "ranks")
        gpus = top.read("gpu_ids")
        if as_keyword(gpus) not in ("all", "none"):
            top.set("gpu_ids", "env.CUDA_VISIBLE_DEVICES", gpus)
        machines = top.read("num_machines") or 1
        if as_keyword(machines) != "1" and detect().world_size == 1:
            top.refuse("num_machines", "this command starts ranks on one machine; run it under torchrun or srun")
        for name in ("fsdp", "deepspeed"):
            if kind not in (None, name):
                top.require_off(f"distributed_type is {kind}, so it would not be used", f"{name}_config")
        # Without a distributed_type, a section counts if it is there.
        if kind == "fsdp" or (kind is None and top.section("fsdp_config")):
            _import_fsdp(top.section("fsdp_config"), machines)
        if kind == "deepspeed" or (kind is None and top.section("deepspeed_config")):
            _import_deepspeed_section(top.section("deepspeed_config"))
        _import_mesh(top.section("parallelism_config"))
        dynamo = top.section("dynamo_config")
        for section in (top, dynamo):
            section.choose("dynamo_backend", {"no": {}, "inductor": {"distributed.compile": True}})
        dynamo.finish("dynamo_mode", "dynamo_use_*")
        top.finish(
            *("machine_rank", "main_process_*", "rdzv_backend", "same_network", "main_training_function"),
            *("debug", "enable_cpu_affinity", "mpirun_config"),
        )


def _import_fsdp(section: SectionReader, machines: object) -> None:
    aliases = {str(number): name for number, name in enumerate(_STRATEGIES, 1)}
    aliases |= {"yes": "full_shard", "no": "shard_grad_op"}  # FSDP2 has a boolean.
    choices = {**_STRATEGIES, **{alias: _STRATEGIES[name] for alias, name in aliases.items()}}
    strategies = {}
    for key in ("fsdp_reshard_after_forward", "fsdp_sharding_strategy"):
        if choice := section.choose(key, choices):
            strategies[key] = aliases.get(choice, choice)
    if not strategies:
        section.set("fsdp_sharding_strategy", _STAGE, 3)
    for key, strategy in strategies.items():
        if strategy.startswith("hybrid"):
            section.set(key, "distributed.dp_replicate", machines)
    policy = section.choose(
        "fsdp_auto_wrap_policy", {"transformer_based_wrap": {}, "no_wrap": {"distributed.units": []}}
    )
    if policy != "no_wrap" and (classes := section.read("fsdp_transformer_layer_cls_to_wrap")):
        names = [name.strip() for name in classes.split(",")] if isinstance(classes, str) else classes
        section.set("fsdp_transformer_layer_cls_to_wrap", "distributed.units", names)
    for key in ("fsdp_backward_prefetch_policy", "fsdp_backward_prefetch"):
        section.choose(key, _PREFETCHES)
    section.choose("fsdp_activation_checkpointing", {"yes": {"distributed.activation_checkpointing": True}, "no": {}})
    section.require_off(NO_OFFLOAD, "fsdp_offload_params", "fsdp_activation_checkpointing_offload")
    section.finish(
        *("fsdp_version", "fsdp_forward_prefetch", "fsdp_state_dict_type", "fsdp_use_orig_params"),
        *("fsdp_sync_module_states", "fsdp_cpu_ram_efficient_loading", "fsdp_min_num_params", "*_cls_to_wrap"),
    )


def _import_deepspeed_section(section: SectionReader) -> None:
    file_name = section.read("deepspeed_config_file")
    stage = section.read("zero_stage")
    if stage is not None or not file_name:
        section.set("zero_stage", _STAGE, 2 if stage is None else stage)
        section.merged.has_deepspeed_stage = True
    section.copy("gradient_accumulation_steps", "training.gradient_accumulation_steps")
    if as_keyword(section.read("gradient_clipping")) != "none":
        section.copy("gradient_clipping", "training.max_grad_norm")
    section.require_off(NO_OFFLOAD, "offload_optimizer_device", "offload_param_device")
    if file_name:
        if path := section.file.find_path(str(file_name)):
            import_deepspeed(section.merged, path)
        else:
            section.refuse("deepspeed_config_file", "there is no such file")
    section.finish("zero3_init_flag", "zero3_save_16bit_model", "deepspeed_multinode_launcher", "*_nvme_path")


def _import_mesh(section: SectionReader) -> None:
    for theirs, ours in (("dp_replicate_size", "dp_replicate"), ("dp_shard_size", "dp_shard"), ("tp_size", "tp_size")):
        section.copy(f"parallelism_config_{theirs}", f"distributed.{ours}")
    for axis in ("cp", "sp"):
        section.choose(f"parallelism_config_{axis}_size", {"1": {}})
    section.finish("parallelism_config_[cs]p_*")
