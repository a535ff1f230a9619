"""Print, as JSON, the CPU seconds that idle OpenMP threads use before, during and after `limit_spin_waiting`."""

import json
import time

import torch

from twinview.utils.openmp import limit_spin_waiting

REGION_COUNT = 10
IDLE_SECONDS = 0.02
TEAM_CHANGE_SECONDS = 0.2  # The idle team starts and ends asynchronously.


def measure_idle_cpu_seconds():
    time.sleep(TEAM_CHANGE_SECONDS)
    values = torch.zeros(1 << 18)
    start_seconds = time.process_time()
    for _ in range(REGION_COUNT):
        values.add_(1)
        time.sleep(IDLE_SECONDS)
    return time.process_time() - start_seconds


def main():
    torch.set_num_threads(2)
    cpu_seconds = {"before": measure_idle_cpu_seconds()}
    with limit_spin_waiting():
        cpu_seconds["during"] = measure_idle_cpu_seconds()
    cpu_seconds["after"] = measure_idle_cpu_seconds()
    print(json.dumps(cpu_seconds))


if __name__ == "__main__":
    main()
