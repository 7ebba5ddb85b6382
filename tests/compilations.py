"""Counting the programs that XLA compiles."""

import contextlib

import jax


@contextlib.contextmanager
def programs():
    names = []

    def listen(event, _, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@contextlib.contextmanager
def no_compiling():
    with programs() as names:
        yield
    assert names == []
