"""Timing that survives a busy machine, and Markdown tables."""

import math
import multiprocessing
import time

TURNS = 8


def race(contenders, seconds, clock=time.perf_counter):
    """The best seconds per call for each of {name: callable}. They take turns, and each gets about `seconds`.

    Each has been called before, so that nothing compiles here. One that is far behind is not run again.
    """
    best, spent = dict.fromkeys(contenders, math.inf), dict.fromkeys(contenders, 0.0)
    for turn in range(1, TURNS + 1):
        for name, run in contenders.items():
            is_owed = turn <= 3 and best[name] < 4 * seconds  # a slow call still gets three tries
            while is_owed or spent[name] < seconds * turn / TURNS:
                start = clock()
                run()
                took = clock() - start
                best[name], spent[name], is_owed = min(best[name], took), spent[name] + took, False
    return best


def _run_all(jobs):
    for job in jobs:
        job()


def compile_ahead(jobs, count, method="fork"):
    """Run the callables in `count` processes, which leave their kernels in the cache on disk.

    Forking saves seconds of imports, but then this process must not have used a GPU or several threads yet.
    """
    context = multiprocessing.get_context(method)
    children = [context.Process(target=_run_all, args=(jobs[first::count],)) for first in range(min(count, len(jobs)))]
    for child in children:
        child.start()
    for child in children:
        child.join()


def clock_for(threads):
    """One thread is timed by its CPU time, which leaves out the time given to other processes."""
    return time.thread_time if threads == 1 else time.perf_counter


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_head(title, labels, figures):
    """Labels are aligned left, and figures right."""
    print(f"\n{title}\n")
    print_row(*labels, *figures)
    print_row(*["---"] * len(labels), *["--:"] * len(figures))
