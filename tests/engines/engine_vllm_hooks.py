"""What loading the plugin changes in one of vLLM's processes, and what it refuses."""

import importlib
import os
import pkgutil
import sys
import traceback
import types
from pathlib import Path
from unittest import mock

import pytest

from .ranks import run_to_the_end
from .vllm_setup import keep_on_the_host, load_plugins, prepare, start

COMMUNICATORS = "vllm.distributed.device_communicators"


def load(mode):
    os.environ["PYNCCL_LITE_PLUGIN"] = mode
    load_plugins("cpu")


def config_with_the_fusion(on=True):
    from vllm.config import CompilationConfig, DeviceConfig, PassConfig, VllmConfig

    compilation = CompilationConfig(pass_config=PassConfig(fuse_allreduce_rms=on))
    return VllmConfig(device_config=DeviceConfig("cpu"), compilation_config=compilation)


def cache_key(config):
    from vllm.compilation.caching import compute_env_and_config_hashes

    return compute_env_and_config_hashes(config)[:2]


def unset_variable_changes_nothing():
    from vllm.distributed.device_communicators import pynccl

    theirs, variables, finders = pynccl.PyNcclCommunicator, dict(os.environ), list(sys.meta_path)
    load_plugins("cpu")
    assert "pynccl_lite.compat.plugins" in sys.modules  # the entry point was found
    assert "pynccl_lite.compat.plugins.vllm" not in sys.modules
    assert (pynccl.PyNcclCommunicator, dict(os.environ), sys.meta_path) == (theirs, variables, finders)
    assert config_with_the_fusion().compilation_config.pass_config.fuse_allreduce_rms


def server_process_imports_no_worker_or_model():
    before = set(sys.modules)
    load("low-latency")
    assert not [name for name in set(sys.modules) - before if name.startswith(("vllm.v1.worker", "vllm.models"))]


def earlier_imports_get_our_class_and_a_second_load_is_harmless():
    import vllm.plugins
    from vllm.config import VllmConfig

    names = ("vllm.distributed.eplb.eplb_communicator", f"{COMMUNICATORS}.pynccl_allocator", f"{COMMUNICATORS}.pynccl")
    modules = [importlib.import_module(name) for name in names]
    load("watch")
    assert {module.PyNcclCommunicator.__module__.split(".")[0] for module in modules} == {"pynccl_lite"}
    hooked = VllmConfig.compile_factors
    vllm.plugins.plugins_loaded = False
    load("watch")
    assert VllmConfig.compile_factors is hooked


def config_has_no_kernels_and_a_cache_key_of_its_own():
    import vllm.envs

    fused = config_with_the_fusion()
    keys = [cache_key(fused), cache_key(config_with_the_fusion(on=False))]
    load("watch")
    config = config_with_the_fusion()
    assert not config.compilation_config.pass_config.fuse_allreduce_rms
    assert config.parallel_config.disable_custom_all_reduce
    assert not (vllm.envs.VLLM_ALLREDUCE_USE_FLASHINFER or vllm.envs.VLLM_ALLREDUCE_USE_SYMM_MEM)
    assert cache_key(config)[1] not in [key[1] for key in keys]

    # A worker is sent its config before it loads plugins.
    from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

    keep_on_the_host()
    with mock.patch.multiple(
        "vllm.v1.worker.gpu_worker",
        init_distributed_environment=mock.DEFAULT,
        ensure_model_parallel_initialized=mock.DEFAULT,
    ):
        init_worker_distributed_environment(fused, 0)
    assert cache_key(fused) == cache_key(config)


def rays_actors_inherit_our_variables():
    load("watch")
    assert "PYNCCL_LITE_PLUGIN" in pkgutil.resolve_name("vllm.ray.ray_env:get_env_vars_to_copy")()


def models_set_up_no_fused_sum():
    """With None for their groups and configs, vLLM's own versions of these would raise."""
    import torch

    torch.library.define("_C::minimax_allreduce_rms_qk", "() -> ()")
    load("watch")
    for path, arguments in {
        f"{COMMUNICATORS}.flashinfer_all_reduce:get_fi_ar_workspace": 6,
        f"{COMMUNICATORS}.flashinfer_all_reduce:get_fi_ar_quant_workspace": 6,
        "vllm.models.beam.nvidia.allreduce:BeamAllReduceWorkspace.create": 4,
        "vllm.models.inkling2.nvidia.ops.allreduce:Inkling2AllReduceWorkspace.create": 2,
        "vllm.models.muse_spark.nvidia.ops.gemm_rs:maybe_create_gemm_rs": 2,
        "vllm.models.muse_spark.nvidia.ops.mnnvl_fusions:maybe_create_all_reduce_dual_norm": 2,
    }.items():
        assert pkgutil.resolve_name(path)(*[None] * arguments) is None, path

    from vllm.model_executor.layers.minimax_rms_norm import rms_norm_tp
    from vllm.models.inkling.nvidia.ops import lamport

    assert rms_norm_tp._MINIMAX_FUSED_AR_RMS_QK is None
    with mock.patch.object(lamport, "LamportRSConv"):
        lamport.initialize_lamport_rs_conv(1024, 4, 16)
    assert lamport.get_lamport_rs_conv(1024, 4) is None

    # These two packages do not import without a GPU. Kimi's module does without its package.
    models = Path(sys.modules["vllm.models"].__file__).parent
    for name in ("kimi_k3", "kimi_k3.nvidia"):
        package = sys.modules[f"vllm.models.{name}"] = types.ModuleType(name)
        package.__path__ = [str(models.joinpath(*name.split(".")))]
    kimi = importlib.import_module("vllm.models.kimi_k3.nvidia.latent_moe_runner")
    assert kimi.get_symmetric_memory_topology(None).name == "UNSUPPORTED"
    source = (models / "minimax_m3/nvidia/ops/finalize_allreduce_norm.py").read_text()
    assert "\ndef supports_fused_moe_finalize(" in source


def refuses(problem):
    return pytest.raises(SystemExit, match=rf"cannot hook into vLLM 0\.35\.0: .*{problem}.*unset PYNCCL_LITE_PLUGIN")


def changed_communicator_is_refused():
    from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator

    PyNcclCommunicator.all_reduce = lambda self, tensor, op: None
    with refuses(r"all_reduce takes \(self, tensor, op\)"):
        load("watch")


def missing_variable_is_refused():
    import vllm.envs

    del vllm.envs.environment_variables["VLLM_ALLREDUCE_USE_FLASHINFER"]
    with refuses("VLLM_ALLREDUCE_USE_FLASHINFER was not found"):
        load("watch")


def missing_module_is_refused():
    is_file = Path.is_file
    with (
        mock.patch.object(Path, "is_file", lambda path: path.name != "gpu_worker.py" and is_file(path)),
        refuses("gpu_worker was not found"),
    ):
        load("watch")


def changed_worker_is_refused_on_import():
    from importlib.machinery import SourceFileLoader

    get_code = SourceFileLoader.get_code

    def renamed(loader, name):
        if name != "vllm.v1.worker.gpu_worker":
            return get_code(loader, name)
        return compile(loader.get_source(name).replace("def wake_up(", "def awaken("), loader.path, "exec")

    load("watch")
    with mock.patch.object(SourceFileLoader, "get_code", renamed), refuses(r"Worker\.wake_up was not found"):
        importlib.import_module("vllm.v1.worker.gpu_worker")


CASES = (
    unset_variable_changes_nothing,
    server_process_imports_no_worker_or_model,
    earlier_imports_get_our_class_and_a_second_load_is_harmless,
    config_has_no_kernels_and_a_cache_key_of_its_own,
    rays_actors_inherit_our_variables,
    models_set_up_no_fused_sum,
    changed_communicator_is_refused,
    missing_variable_is_refused,
    missing_module_is_refused,
    changed_worker_is_refused_on_import,
)


def run_cases(rank, size, port, device):
    """Each in a fork, since importing vLLM takes long. The API server has imported this much when it loads plugins."""
    prepare(device)
    importlib.import_module("vllm.engine.arg_utils")
    for case in CASES:
        if not (child := os.fork()):
            try:
                case()
                print(f"[{case.__name__} passed]")
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        os.waitpid(child, 0)


@pytest.fixture(scope="module")
def output():
    return run_to_the_end(run_cases, "cpu", size=1)[0]


@pytest.mark.parametrize("case", [case.__name__ for case in CASES])
def test_loading(output, case):
    assert f"[{case} passed]" in output


def start_with_a_new_way_to_sum(rank, size, port, device):
    prepare(device)
    from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator

    from pynccl_lite.errors import Error

    CudaCommunicator._log_all_reduce_backend_selection = lambda self: setattr(self, "faster_comm", object())
    with pytest.raises(Error, match="would sum past our communicator, with faster_comm"):
        start(rank, size, port, device)


def test_an_all_reduce_that_we_do_not_know_is_refused():
    run_to_the_end(start_with_a_new_way_to_sum, "cpu", env={"PYNCCL_LITE_PLUGIN": "watch"})
