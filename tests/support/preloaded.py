"""Runs `vllm serve` in forks of one process that has imported vLLM, which saves most of a start.

Each line on standard input asks for one server; its pid goes to standard output.
"""

import gc
import importlib
import json
import multiprocessing
import os
import signal
import sys

PRELOAD = """
vllm.entrypoints.cli.benchmark.main vllm.entrypoints.cli.launch vllm.entrypoints.cli.openai
vllm.entrypoints.cli.run_batch vllm.entrypoints.cli.serve vllm.entrypoints.cli.snapshot
vllm.entrypoints.generate.api_router vllm.entrypoints.openai.responses.serving
vllm.entrypoints.openai.chat_completion.serving vllm.entrypoints.anthropic.serving
vllm.v1.engine.async_llm vllm.v1.engine.core vllm.v1.worker.cpu_worker
vllm.v1.worker.cpu.standalone_model_runner vllm.model_executor.models.transformers
vllm.v1.core.sched.async_scheduler
"""


def become_server(order):
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    log = os.open(order["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for target, source in ((0, os.open(os.devnull, os.O_RDONLY)), (1, log), (2, log)):
        os.dup2(source, target)
    os.environ.clear()
    os.environ.update(order["env"])
    sys.argv = order["argv"]
    from vllm.entrypoints.cli.main import main

    main()
    sys.exit()


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    from vllm.utils import system_utils

    # The CPU platform insists on spawning the engine core, which would import everything again.
    system_utils.get_mp_context = lambda: multiprocessing.get_context("fork")
    gc.disable()
    for name in PRELOAD.split():
        importlib.import_module(name)
    gc.freeze()  # Or each of a start's collections walks, and so copies, all that was imported.
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if not (pid := os.fork()):
            answers.close()
            become_server(json.loads(line))
        print(pid, file=answers, flush=True)


if __name__ == "__main__":
    main()
