"""Python programs in processes that are forked from a server, which saves each the 7 s of importing torch and timm."""

import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

import torch

PRELOADED_MODULES = ["torch", "torch._dynamo", "timm", "sklearn.linear_model", "twinview.training.session"]

if "forkserver" in multiprocessing.get_all_start_methods():
    CONTEXT = multiprocessing.get_context("forkserver")
    CONTEXT.set_forkserver_preload(PRELOADED_MODULES)
else:
    CONTEXT = multiprocessing.get_context("spawn")


class ForkedProcess:
    """Runs a module or a script with one thread, behind the part of `subprocess.Popen`'s interface that tests use.

    Variables that a library reads on import have no effect. `setup_code` is Python source that runs first.
    """

    def __init__(self, program, arguments, environment, setup_code=""):
        self._directory = tempfile.TemporaryDirectory()
        self._output_paths = [Path(self._directory.name, name) for name in ("stdout", "stderr")]
        command_line = [program, *map(str, arguments)]
        self._process = CONTEXT.Process(
            target=run_program, args=(command_line, dict(environment), Path.cwd(), self._output_paths, setup_code)
        )
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self._process.exitcode

    def send_signal(self, signal_number):
        os.kill(self.pid, signal_number)

    def communicate(self, timeout=None):
        self._process.join(timeout)
        if self._process.is_alive():
            self._process.kill()
            raise TimeoutError(f"process {self.pid} did not exit in {timeout} s")
        return tuple(path.read_text() for path in self._output_paths)


def run_program(command_line, environment, working_directory, output_paths, setup_code):
    for descriptor, path in enumerate(output_paths, start=1):
        with path.open("w") as file:
            os.dup2(file.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(working_directory)
    torch.set_num_threads(1)
    program = command_line[0]
    sys.argv = [str(program), *command_line[1:]]
    exec(setup_code, {})
    if isinstance(program, Path):
        runpy.run_path(str(program), run_name="__main__")
    else:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
