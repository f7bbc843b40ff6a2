"""A config of Hugging Face's accelerate, as changes to ours."""

from pathlib import Path

from ...cluster.job import detect
from .deepspeed import read_deepspeed
from .draft import Draft
from .foreign import NO_OFFLOAD, Sheet, reading, word

Choices = dict[str, dict[str, object]]

_STAGE, _RESHARD, _DTYPE = "distributed.stage", "distributed.reshard_after_forward", "distributed.model_dtype"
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
_STRATEGIES: Choices = {  # older files give their number, from 1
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


def read_accelerate(draft: Draft, path: Path) -> None:
    with reading(draft, path) as top:
        top.choose("compute_environment", {"local_machine": {}})
        kind = top.choose("distributed_type", _TYPES)
        top.choose("mixed_precision", _PRECISIONS)
        top.choose("use_cpu", {"yes": {"device": "cpu"}, "no": {}})
        if top.take("num_processes") != -1:
            top.copy("num_processes", "ranks")
        if word(gpus := top.take("gpu_ids")) not in ("all", "none"):
            top.give("gpu_ids", "env.CUDA_VISIBLE_DEVICES", gpus)
        if word(machines := top.take("num_machines") or 1) != "1" and detect().world_size == 1:
            top.refuse("num_machines", "this command starts ranks on one machine; run it under torchrun or srun")
        for name in ("fsdp", "deepspeed"):
            if kind not in (None, name):
                top.require_off(f"distributed_type is {kind}, so it would not be used", f"{name}_config")
        if kind in (None, "fsdp") and ((section := top.section("fsdp_config")) or kind):
            _fsdp(section, machines)
        if kind in (None, "deepspeed") and ((section := top.section("deepspeed_config")) or kind):
            _deepspeed(section)
        _mesh(top.section("parallelism_config"))
        for section in (top, dynamo := top.section("dynamo_config")):
            section.choose("dynamo_backend", {"no": {}, "inductor": {"distributed.compile": True}})
        dynamo.finish("dynamo_mode", "dynamo_use_*")
        top.finish(
            *("machine_rank", "main_process_*", "rdzv_backend", "same_network", "main_training_function"),
            *("debug", "enable_cpu_affinity", "mpirun_config"),
        )


def _fsdp(section: Sheet, machines: object) -> None:
    numbered = {str(number): name for number, name in enumerate(_STRATEGIES, 1)}
    choices = _STRATEGIES | {number: _STRATEGIES[name] for number, name in numbered.items()}
    choices |= {"yes": _STRATEGIES["full_shard"], "no": _STRATEGIES["shard_grad_op"]}  # FSDP2's
    keys = "fsdp_reshard_after_forward", "fsdp_sharding_strategy"
    chosen = {key: numbered.get(choice, choice) for key in keys if (choice := section.choose(key, choices))}
    if not chosen:
        section.give(keys[1], _STAGE, 3)
    for key, choice in chosen.items():
        if choice.startswith("hybrid"):
            section.give(key, "distributed.dp_replicate", machines)
    policy = section.choose(
        "fsdp_auto_wrap_policy", {"transformer_based_wrap": {}, "no_wrap": {"distributed.units": []}}
    )
    if policy != "no_wrap" and (classes := section.take(key := "fsdp_transformer_layer_cls_to_wrap")):
        names = [name.strip() for name in classes.split(",")] if isinstance(classes, str) else classes
        section.give(key, "distributed.units", names)
    for key in ("fsdp_backward_prefetch_policy", "fsdp_backward_prefetch"):
        section.choose(key, _PREFETCHES)
    section.choose("fsdp_activation_checkpointing", {"yes": {"distributed.activation_checkpointing": True}, "no": {}})
    section.require_off(NO_OFFLOAD, "fsdp_offload_params", "fsdp_activation_checkpointing_offload")
    section.finish(
        *("fsdp_version", "fsdp_forward_prefetch", "fsdp_state_dict_type", "fsdp_use_orig_params"),
        *("fsdp_sync_module_states", "fsdp_cpu_ram_efficient_loading", "fsdp_min_num_params", "*_cls_to_wrap"),
    )


def _deepspeed(section: Sheet) -> None:
    name, stage = section.take("deepspeed_config_file"), section.take("zero_stage")
    if stage is not None or not name:
        section.give("zero_stage", _STAGE, 2 if stage is None else stage)
        section.draft.has_deepspeed_stage = True
    section.copy("gradient_accumulation_steps", "training.gradient_accumulation_steps")
    if word(section.take("gradient_clipping")) != "none":
        section.copy("gradient_clipping", "training.max_grad_norm")
    section.require_off(NO_OFFLOAD, "offload_optimizer_device", "offload_param_device")
    if name:
        if path := section.document.find(str(name)):
            read_deepspeed(section.draft, path)
        else:
            section.refuse("deepspeed_config_file", "there is no such file")
    section.finish("zero3_init_flag", "zero3_save_16bit_model", "deepspeed_multinode_launcher", "*_nvme_path")


def _mesh(section: Sheet) -> None:
    for theirs, ours in (("dp_replicate_size", "dp_replicate"), ("dp_shard_size", "dp_shard"), ("tp_size", "tp_size")):
        section.copy(f"parallelism_config_{theirs}", f"distributed.{ours}")
    for axis in ("cp", "sp"):
        section.choose(f"parallelism_config_{axis}_size", {"1": {}})
    section.finish("parallelism_config_[cs]p_*")
