"""A DeepSpeed config, as changes to ours."""

from pathlib import Path

from .draft import Draft
from .fields import plainly
from .foreign import NO_OFFLOAD, Sheet, reading, word

_DTYPE = "distributed.model_dtype"
_OPTIMIZERS = {"adam": "adamw", "adamw": "adamw", "fusedadam": "adamw", "sgd": "sgd"}  # its Adam is AdamW by default
_SCHEDULES: dict[str, dict[str, object]] = {
    "warmuplr": {"optimizer.schedule": "constant"},
    "warmupdecaylr": {"optimizer.schedule": "linear", "optimizer.min_lr_ratio": 0},
    "warmupcosinelr": {"optimizer.schedule": "cosine", "optimizer.min_lr_ratio": 1e-4},
}
_TUNING_OF_ZERO = (
    *("stage3_*", "*_bucket_size", "allgather_partitions", "overlap_comm", "reduce_scatter", "contiguous_gradients"),
    *("sub_group_size", "round_robin_gradients", "memory_efficient_linear", "ignore_unused_parameters"),
    *("gather_16bit_weights_on_model_save", "load_from_fp32_weights", "elastic_checkpoint", "use_multi_rank_*"),
)


def read_deepspeed(draft: Draft, path: Path) -> None:
    with reading(draft, path) as top:
        zero = top.section("zero_optimization")
        zero.copy("stage", "distributed.stage")
        draft.has_deepspeed_stage |= zero.take("stage") is not None
        if not zero:
            draft.set_default("distributed.stage", 0, str(path), "it has no zero_optimization")
        zero.choose("zero_hpz_partition_size", {"0": {}, "1": {}})
        zero.require_off(NO_OFFLOAD, "offload_optimizer", "offload_param", "cpu_offload", "cpu_offload_params")
        zero.finish(*_TUNING_OF_ZERO)
        top.copy("train_batch_size", "training.global_batch_size")
        top.copy("train_micro_batch_size_per_gpu", "training.micro_batch_size")
        top.copy("gradient_accumulation_steps", "training.gradient_accumulation_steps")
        top.copy("gradient_clipping", "training.max_grad_norm")
        if word(top.take("steps_per_print")) not in ("inf", "infinity"):
            top.copy("steps_per_print", "training.log_every")
        top.copy("communication_data_type", "distributed.reduce_dtype")
        _precision(top)
        _optimizer(optimizer := top.section("optimizer"))
        _scheduler(scheduler := top.section("scheduler"))
        if optimizer and not scheduler:
            draft.set_default("optimizer.schedule", "constant", str(path), "it has an optimizer and no scheduler")
        top.finish(
            *("wall_clock_breakdown", "memory_breakdown", "dump_state", "flops_profiler", "comms_logger", "aio"),
            *("tensorboard", "wandb", "csv_monitor", "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer"),
            *("prescale_gradients", "gradient_predivide_factor"),
        )


def _precision(top: Sheet) -> None:
    enabled = []
    for key, dtype in (("fp16", "fp16"), ("bf16", "bf16"), ("bfloat16", "bf16")):
        section = top.section(key)
        in_force = plainly(top.draft.get(_DTYPE)) == dtype
        if section.choose("enabled", {"yes": {_DTYPE: dtype}, "no": {_DTYPE: "fp32"} if in_force else {}}) == "yes":
            enabled.append(key)
            section.require_off("the loss scale is always dynamic, which is 0", "loss_scale")
        section.finish("*loss_scale*", "initial_scale_power", "*hysteresis", "auto_cast")
    if len(enabled) > 1:
        top.refuse(enabled[1], f"{enabled[0]} is enabled too, expected one")


def _optimizer(section: Sheet) -> None:
    kind = section.choose("type", {key: {"optimizer.name": name} for key, name in _OPTIMIZERS.items()})
    params = section.section("params")
    if word(params.take("adam_w_mode")) == "no" and kind in ("adam", "fusedadam"):
        params.give("adam_w_mode", "optimizer.name", "adam")
    for key in ("lr", "betas", "eps", "weight_decay", "momentum"):
        params.copy(key, f"optimizer.{key}")
    params.finish("torch_adam")
    section.finish()


def _scheduler(section: Sheet) -> None:
    kind, params = section.choose("type", _SCHEDULES), section.section("params")
    params.copy("warmup_max_lr", "optimizer.lr")
    params.copy("warmup_num_steps", "optimizer.warmup_steps")
    params.copy("total_num_steps", "optimizer.decay_steps")
    params.copy("cos_min_ratio", "optimizer.min_lr_ratio")
    params.choose("last_batch_iteration", {"-1": {}})
    params.require_off("the warm-up always starts from 0", "warmup_min_lr", "warmup_min_ratio")
    if params.choose("warmup_type", {"linear": {}}) is None and kind:
        section.draft.notes.append(f"{section.document.path}: the warm-up is linear, where DeepSpeed's default is log")
    params.finish()
    section.finish()
