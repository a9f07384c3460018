"""Ends the OpenMP threads that loading a model has started."""

import ctypes

_SOFT_PAUSE = 1


def end_idle_threads(library: str) -> None:
    """For the calling thread, and the OpenMP that the loaded `library` is linked to, if there is one.

    OpenMP keeps a set of threads for each thread that calls it, and a model is not run on the thread that loaded it.
    With two sets there are more threads than cores, so GNU OpenMP sleeps at every barrier where it would spin.
    """
    if pause := getattr(ctypes.CDLL(library), "omp_pause_resource_all", None):
        pause(_SOFT_PAUSE)
