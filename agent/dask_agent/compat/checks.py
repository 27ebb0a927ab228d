"""Whether this release of Dask still has the insides that `compat` leans on.

Each row names a piece, and words that its code must mention: parameters, attributes or text. That
takes under a millisecond, and catches what was renamed or removed. What a piece does is checked by
tests/contract.
"""

import inspect
import sys
from collections.abc import Mapping
from functools import reduce
from importlib import import_module
from types import CodeType
from typing import Any

Pieces = Mapping[str, str]

_SERVING: Pieces = {
    "distributed.compatibility:asyncio_run": "",
    "distributed.config:get_loop_factory": "",
    "distributed.proctitle:enable_proctitle_on_current": "",
    "distributed.preloading:PreloadManager.start": "",
    "distributed.preloading:Preload.__init__": "module argv name",
}
GUEST: Pieces = {
    "distributed.worker:Worker.__init__": "stream_handlers close worker-status-change "
    "scheduler_delay heartbeat lifetime_restart",
    "distributed.worker:Worker._register_with_scheduler": "",
    "distributed.worker:Worker.close_gracefully": "restart",
}
_WORKERS: Pieces = {
    "distributed.comm.core:Comm.handshake_info": "",
    "distributed.comm.core:Comm.handshake_configuration": "",
    "distributed.comm.registry:get_backend": "",
    "distributed.diagnostics.nvml:init_once": "",
    "distributed.nanny:Nanny.__init__": "handlers kill preloads plugins env scheduler_addr "
    "security",
    "distributed.nanny:Nanny.start_unsafe": "preloads instantiate",
    "distributed.nanny:Nanny.instantiate": "_on_worker_exit_sync process",
    "distributed.nanny:Nanny.close": "timeout reason",
    "distributed.nanny:WorkerProcess.start": "AsyncProcess get_mp_context Queue set_exit_callback "
    "enable_proctitle_on_children daemon target name",
    "distributed.nanny:WorkerProcess._run": "init_result_q child_stop_q worker_factory",
    "distributed.node:ServerNode.start_http_server": "http_application http_server",
    "distributed.proctitle:enable_proctitle_on_children": "",
    "distributed.protocol.serialize:serialize_and_split": "on_error",
    "distributed.protocol.serialize:merge_and_deserialize": "header frames",
    "distributed.security:Security.__slots__": "tls_ca_file tls_worker_cert",
    "distributed.system:MEMORY_LIMIT": "",
    "distributed.system_monitor:SystemMonitor.get_process_memory": "",
    "distributed.utils:offload": "",
    "distributed.worker:Worker.__init__": "compute-task acquire-replicas active_threads run "
    "memory_manager contact_address connection_args handle_worker_status_change heartbeat",
    "distributed.worker:Worker.start_unsafe": "start_http_server preloads _register_with_scheduler",
    "distributed.worker:Worker.heartbeat": "scheduler_delay callback_time",
    "distributed.worker:Worker.handle_comm": "comm",
    "distributed.worker:Worker.handle_stimulus": "",
    "distributed.worker:Worker.handle_worker_status_change": "status stimulus_id",
    "distributed.worker:Worker.batched_send": "msg",
    "distributed.worker:Worker.update_data": "data",
    "distributed.worker:Worker.close": "timeout executor_wait nanny reason",
    "distributed.worker_state_machine:WorkerState.__init__": "tasks ready constrained waiting "
    "actors executed_count total_resources",
    "distributed.worker_state_machine:WorkerState.all_running_tasks": "",
    "distributed.worker_state_machine:TaskState.run_spec": "",
    "distributed.worker_state_machine:TaskState.type": "",
    "distributed.shuffle._worker_plugin:_ShuffleRunManager.__init__": "_active_runs",
    "distributed.shuffle._worker_plugin:ShuffleWorkerPlugin.setup": "shuffle_runs",
}
_CUDA: Pieces = {
    "dask_cuda.cuda_worker:CUDAWorker.__init__": "Nanny preload preload_argv",
    "dask_cuda.utils:get_device_total_memory": "",
    "dask_cuda.utils:get_cpu_affinity": "",
}
_SCHEDULER: Pieces = {
    "distributed.scheduler:Scheduler.__init__": "preloads handlers heartbeat_worker",
    "distributed.scheduler:Scheduler.start_unsafe": "preloads",
    "distributed.scheduler:Scheduler.performance_report": "start last_count code mode",
    "distributed.scheduler:SchedulerState.__init__": "unrunnable",
    "distributed.scheduler:TaskState.resource_restrictions": "",
    "distributed.scheduler:TaskState.loose_restrictions": "",
    "distributed.node:ServerNode.start_http_server": "http_application http_server address port",
}


def needed_by(command: str, uses_dask_cuda: bool) -> list[Pieces]:
    """For one of our commands. `guard` runs another environment's Dask, and needs none of ours."""
    workers = [_SERVING, GUEST, _WORKERS, _CUDA if uses_dask_cuda else {}]
    scheduler = [_SERVING, _SCHEDULER]
    return {"worker": workers, "run": workers + scheduler, "scheduler": scheduler}.get(command, [])


def changed(*tables: Pieces) -> str | None:
    """A sentence on the first piece that is not as we know it."""
    for pieces in tables:
        for path, words in pieces.items():
            module, _, name = path.partition(":")
            try:
                piece = reduce(getattr, name.split("."), import_module(module))
            except (ImportError, AttributeError):
                return _describe(module, f"it has no {name}")
            if missing := set(words.split()) - _words(piece if words else None):
                return _describe(module, f"{name} has no {min(missing)}")
    return None


def _words(piece: Any) -> set[str]:
    code = getattr(inspect.unwrap(getattr(piece, "__func__", piece)), "__code__", piece)
    if isinstance(code, CodeType):
        names = {*code.co_names, *code.co_varnames, *code.co_cellvars}
        return names | _words(code.co_consts)
    if isinstance(code, tuple):
        return set().union(*map(_words, code))
    return {code} if isinstance(code, str) else set()


def _describe(module: str, what: str) -> str:
    package = module.partition(".")[0]
    version = getattr(sys.modules.get(package), "__version__", "")
    return f"{package} {version} has changed inside ({what})"
