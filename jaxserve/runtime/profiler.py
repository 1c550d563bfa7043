"""Records traces of the live engine, for `--profile-dir`."""

import logging
import time
from contextlib import AbstractContextManager

import jax

from jaxserve.utils.errors import InvalidArgument, brief
from jaxserve.utils.files import make_writable, user_path

logger = logging.getLogger(__name__)

LONGEST_SECONDS = 60  # a trace grows in memory until it ends


class JaxProfiler:
    def __init__(self, folder: str) -> None:
        self._folder = user_path(folder)
        self._began: float | None = None
        try:
            make_writable(self._folder)
        except OSError as error:
            raise InvalidArgument(f"--profile-dir {folder} cannot be written to: {error.strerror}") from None

    def stage(self, name: str) -> AbstractContextManager[object]:
        if self._began is not None and time.monotonic() - self._began > LONGEST_SECONDS:
            self.trace(False)
        return jax.profiler.TraceAnnotation(name)

    def trace(self, on: bool) -> str:
        if on == (self._began is not None):
            return ""
        try:
            if on:
                options = jax.profiler.ProfileOptions()
                options.python_tracer_level = 0  # which would slow the very stages that are measured
                jax.profiler.start_trace(self._folder, profiler_options=options)
            else:
                self._began = time.monotonic()  # if this fails, JAX counts the trace as still running
                jax.profiler.stop_trace()
                logger.info("Wrote a trace under %s", self._folder)
        except RuntimeError as error:
            logger.error("%s", failure := f"the profiler failed: {brief(error)}")
            return failure
        self._began = time.monotonic() if on else None
        return ""
