"""What a task can see of its worker."""

import faulthandler
import gc
import locale
import logging
import multiprocessing
import os
import re
import resource
import signal
import sys
import threading
import warnings

import dask
import psutil


def look(dask_worker):
    """In a worker: all that a task could see, by aspect."""

    def flat(name, value):
        if not isinstance(value, dict):
            return {name: value}
        return {k: v for key in value for k, v in flat(f"{name}.{key}", value[key]).items()}

    def attributes(owner, names):
        return {name: getattr(owner, name) for name in names.split()}

    worker, process, own = dask_worker, psutil.Process(), multiprocessing.current_process()
    os.umask(umask := os.umask(0))
    loggers = ("", "distributed", "distributed.worker", "tornado", "bokeh", "mine")
    aspects = {
        "env": dict(os.environ),
        "env at start": {
            name: process.environ().get(name)
            for name in ("MALLOC_TRIM_THRESHOLD_", "OMP_NUM_THREADS", "LD_LIBRARY_PATH")
        },
        "config": dask.config.config,
        "limit": {n: resource.getrlimit(v) for n, v in vars(resource).items() if "RLIMIT" in n},
        "process": {
            **process.as_dict(["nice", "ionice", "cpu_affinity", "cwd", "uids", "gids"]),
            **attributes(own, "name daemon"),
            "umask": umask,
            "stdin": os.readlink("/proc/self/fd/0"),
            "stdout": os.readlink("/proc/self/fd/1"),
            "blocked": signal.pthread_sigmask(signal.SIG_BLOCK, ()),
            "ignored": [n for n in signal.Signals if signal.getsignal(n) == signal.SIG_IGN],
            "survives USR1": callable(signal.getsignal(signal.SIGUSR1)),
            "start method": multiprocessing.get_start_method(),
        },
        "python": {
            **attributes(sys, "argv warnoptions _xoptions dont_write_bytecode"),
            "flags": attributes(sys.flags, "optimize bytes_warning dev_mode utf8_mode isolated"),
            "path": [
                one for one in dict.fromkeys(sys.path) if not re.search("scratch-|/bin$", one)
            ],
            "unbuffered": sys.stdout.write_through,
            "encodings": (sys.stdout.encoding, locale.getpreferredencoding()),
            "hash": hash("dask") if os.environ.get("PYTHONHASHSEED") else "random",
            "gc": (gc.isenabled(), gc.get_threshold()),
            "faulthandler": faulthandler.is_enabled(),
            "recursion": sys.getrecursionlimit(),
            "user warnings": [one[0] for one in warnings.filters if one[2] is UserWarning],
            "threads": sorted(t.name for t in threading.enumerate() if t.name.startswith("mine")),
        },
        "logging": {
            name: (one.level, one.propagate, [(type(h).__name__, h.level) for h in one.handlers])
            for name in loggers
            for one in [logging.getLogger(name)]
        },
        "worker": {
            **attributes(worker, "lifetime lifetime_restart death_timeout _protocol ip"),
            **attributes(worker.state, "nthreads validate transfer_incoming_count_limit"),
            **attributes(worker.memory_manager, "memory_limit memory_target_fraction"),
            "class": type(worker),
            "name": None if "://" in str(worker.name) else worker.name,
            "contact": worker.contact_address if worker.address != worker.contact_address else None,
            "has nanny": bool(worker.nanny),
            "resources": {name: float(n) for name, n in worker.state.total_resources.items()},
            "scratch": os.path.dirname(worker.local_directory),
            "data": type(worker.data),
            "plugins": sorted(name.partition("-")[0] for name in worker.plugins),
            "preloads": [one.name for one in worker.preloads],
            "http host": [sock.getsockname()[0] for sock in worker.http_server._sockets.values()],
            "has bokeh": "bokeh.server" in sys.modules,
            "marks": getattr(worker, "marks", None),
        },
    }
    return {k: repr(v) for name in aspects for k, v in flat(name, aspects[name]).items()}
