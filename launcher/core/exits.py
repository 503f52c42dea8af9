"""How a script's process is ending."""

import dis
import sys
import traceback
from typing import Any, NoReturn

from launcher.runs import protocol


class Exit:
    """Python tells nobody the code of a `SystemExit`, so `sys.exit` has to."""

    def __init__(self) -> None:
        *_, (self._outermost, _) = traceback.walk_stack(sys._getframe())
        self._last_exit: SystemExit | None = None
        self._plain_exit, sys.exit = sys.exit, self._exit

    def _exit(self, code: Any = None) -> NoReturn:
        leaving = SystemExit(code)
        if self._is_running():  # or it ends a thread
            self._last_exit = leaving
        raise leaving

    def _is_running(self) -> bool:
        return any(frame is self._outermost for frame, _ in traceback.walk_stack(sys._getframe()))

    def close(self) -> None:
        if sys.exit == self._exit:
            sys.exit = self._plain_exit

    def outcome(self) -> tuple[BaseException | None, bool]:
        """What it has failed with, if that is known, and whether it is known to exit with 0."""
        self.close()
        frame = self._outermost
        is_running = self._is_running()  # as in multiprocessing's child
        has_returned = dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_")
        error = (
            sys.exception()
            if is_running
            else getattr(sys, "last_value", None) or (None if has_returned else self._last_exit)
        )
        if not isinstance(error, SystemExit):
            return error, error is None and (is_running or has_returned)
        if error.code in (0, None):
            return None, True
        if error.code == protocol.EXIT_RESUMABLE:
            return error, False
        return error.__context__ or RuntimeError(f"The script has called sys.exit({error.code!r})."), False
