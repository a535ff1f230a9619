"""Run a twinview command, then print the seconds of its Python function: python timed_cli.py COMMAND [ARGUMENT ...]

commands.py times this whole process, so it imports nothing that the `twinview` program does not.
"""

import sys
import time

import twinview
import twinview.cli


def main():
    command_name = sys.argv[1]
    durations = []

    def call_with_timer(*arguments, **keywords):
        # The function is imported on first use, which is not timed. Without the override, the lookup finds it.
        delattr(twinview, command_name)
        function = getattr(twinview, command_name)
        start_time = time.perf_counter()
        result = function(*arguments, **keywords)
        durations.append(time.perf_counter() - start_time)
        return result

    setattr(twinview, command_name, call_with_timer)
    twinview.cli.main(sys.argv[1:])
    print(durations[0])


if __name__ == "__main__":
    main()
