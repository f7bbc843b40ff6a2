"""Translating a DeepSpeed config into changes to ours."""

from pathlib import Path

from .fields import normalize_choice
from .importer import NO_OFFLOAD, Choices, SectionReader, as_keyword, importing
from .merge import MergedConfig

_DTYPE = "distributed.model_dtype"
# DeepSpeed's Adam is AdamW by default.
_OPTIMIZERS = {"adam": "adamw", "adamw": "adamw", "fusedadam": "adamw", "sgd": "sgd"}
_SCHEDULES: Choices = {
    "warmuplr": {"optimizer.schedule": "constant"},
    "warmupdecaylr": {"optimizer.schedule": "linear", "optimizer.min_lr_ratio": 0},
    "warmupcosinelr": {"optimizer.schedule": "cosine", "optimizer.min_lr_ratio": 1e-4},
}
_ZERO_TUNING_KEYS = (
    *("stage3_*", "*_bucket_size", "allgather_partitions", "overlap_comm", "reduce_scatter", "contiguous_gradients"),
    *("sub_group_size", "round_robin_gradients", "memory_efficient_linear", "ignore_unused_parameters"),
    *("gather_16bit_weights_on_model_save", "load_from_fp32_weights", "elastic_checkpoint", "use_multi_rank_*"),
)


def import_deepspeed(merged: MergedConfig, path: Path) -> None:
    """Apply a DeepSpeed config to ours. docs/training-config.md lists what each key becomes.

    Args:
        merged: Our config, which is changed.
        path: The other tool's file.

    Raises:
        ArgumentError: If the file cannot be read, or has settings that cannot be honoured.
    """
    with importing(merged, path) as top:
        zero = top.section("zero_optimization")
        zero.copy("stage", "distributed.stage")
        if zero.read("stage") is not None:
            merged.has_deepspeed_stage = True
        if not zero:
            merged.set_default("distributed.stage", 0, str(path), "it has no zero_optimization")
        zero.choose("zero_hpz_partition_size", {"0": {}, "1": {}})
        zero.require_off(NO_OFFLOAD, "offload_optimizer", "offload_param", "cpu_offload", "cpu_offload_params")
        zero.finish(*_ZERO_TUNING_KEYS)
        top.copy("train_batch_size", "training.global_batch_size")
        top.copy("train_micro_batch_size_per_gpu", "training.micro_batch_size")
        top.copy("gradient_accumulation_steps", "training.gradient_accumulation_steps")
        top.copy("gradient_clipping", "training.max_grad_norm")
        if as_keyword(top.read("steps_per_print")) not in ("inf", "infinity"):
            top.copy("steps_per_print", "training.log_every")
        top.copy("communication_data_type", "distributed.reduce_dtype")
        _import_precision(top)
        optimizer = top.section("optimizer")
        _import_optimizer(optimizer)
        scheduler = top.section("scheduler")
        _import_scheduler(scheduler)
        if optimizer and not scheduler:
            merged.set_default("optimizer.schedule", "constant", str(path), "it has an optimizer and no scheduler")
        top.finish(
            *("wall_clock_breakdown", "memory_breakdown", "dump_state", "flops_profiler", "comms_logger", "aio"),
            *("tensorboard", "wandb", "csv_monitor", "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer"),
            *("prescale_gradients", "gradient_predivide_factor"),
        )


def _import_precision(top: SectionReader) -> None:
    enabled = []
    for key, dtype in (("fp16", "fp16"), ("bf16", "bf16"), ("bfloat16", "bf16")):
        section = top.section(key)
        # Disabling a dtype changes something only if it is the one in force.
        if_disabled = {_DTYPE: "fp32"} if normalize_choice(top.merged.get(_DTYPE)) == dtype else {}
        if section.choose("enabled", {"yes": {_DTYPE: dtype}, "no": if_disabled}) == "yes":
            enabled.append(key)
            section.require_off("the loss scale is always dynamic, which is 0", "loss_scale")
        section.finish("*loss_scale*", "initial_scale_power", "*hysteresis", "auto_cast")
    if len(enabled) > 1:
        top.refuse(enabled[1], f"{enabled[0]} is enabled too, expected one")


def _import_optimizer(section: SectionReader) -> None:
    kind = section.choose("type", {key: {"optimizer.name": name} for key, name in _OPTIMIZERS.items()})
    params = section.section("params")
    if as_keyword(params.read("adam_w_mode")) == "no" and kind in ("adam", "fusedadam"):
        params.set("adam_w_mode", "optimizer.name", "adam")
    for key in ("lr", "betas", "eps", "weight_decay", "momentum"):
        params.copy(key, f"optimizer.{key}")
    params.finish("torch_adam")
    section.finish()


def _import_scheduler(section: SectionReader) -> None:
    kind = section.choose("type", _SCHEDULES)
    params = section.section("params")
    params.copy("warmup_max_lr", "optimizer.lr")
    params.copy("warmup_num_steps", "optimizer.warmup_steps")
    params.copy("total_num_steps", "optimizer.decay_steps")
    params.copy("cos_min_ratio", "optimizer.min_lr_ratio")
    params.choose("last_batch_iteration", {"-1": {}})
    params.require_off("the warm-up always starts from 0", "warmup_min_lr", "warmup_min_ratio")
    if params.choose("warmup_type", {"linear": {}}) is None and kind:
        section.merged.notes.append(f"{section.file.path}: the warm-up is linear, where DeepSpeed's default is log")
    params.finish()
    section.finish()
