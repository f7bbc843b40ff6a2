"""A DeepSpeed config, as changes to ours."""

from pathlib import Path

from .draft import Draft
from .foreign import NO_OFFLOAD, Sheet, reading, word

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
        zero.require_off(NO_OFFLOAD, "offload_optimizer", "offload_param", "cpu_offload", "cpu_offload_params")
        zero.finish(*_TUNING_OF_ZERO)
        top.copy("train_batch_size", "training.global_batch_size")
        top.copy("train_micro_batch_size_per_gpu", "training.micro_batch_size")
        top.copy("gradient_accumulation_steps", "training.gradient_accumulation_steps")
        top.copy("gradient_clipping", "training.max_grad_norm")
        top.copy("steps_per_print", "training.log_every")
        top.copy("communication_data_type", "distributed.reduce_dtype")
        _precision(top)
        _optimizer(top.section("optimizer"))
        _scheduler(top.section("scheduler"))
        top.finish(
            *("wall_clock_breakdown", "memory_breakdown", "dump_state", "flops_profiler", "comms_logger", "aio"),
            *("tensorboard", "wandb", "csv_monitor", "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer"),
            *("prescale_gradients", "gradient_predivide_factor"),
        )


def _precision(top: Sheet) -> None:
    answers = {}
    for key in ("fp16", "bf16", "bfloat16"):
        if section := top.section(key):
            answers[key] = section.choose("enabled", {"yes": {"distributed.model_dtype": key}, "no": {}})
            if answers[key] == "yes":
                section.require_off("the loss scale is always dynamic, which is 0", "loss_scale")
            section.finish("*loss_scale*", "initial_scale_power", "*hysteresis", "auto_cast")
    if len(enabled := [key for key, answer in answers.items() if answer == "yes"]) > 1:
        top.refuse(enabled[1], f"{enabled[0]} is enabled too, expected one")
    elif set(answers.values()) == {"no"}:
        top.give(next(iter(answers)), "distributed.model_dtype", "fp32")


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
    params.require_off("the warm-up always starts from 0", "warmup_min_lr", "warmup_min_ratio")
    if params.choose("warmup_type", {"linear": {}}) is None and kind:
        section.draft.notes.append(f"{section.document.path}: the warm-up is linear, where DeepSpeed's default is log")
    params.finish()
    section.finish()
