"""An engine that misbehaves in decode, in the way that `--engine-option does=...` says."""

import atexit
import ctypes
import os
import signal

from numpy_engine import Stateful

import firstdiff

libc = ctypes.CDLL(None)
print("imported")
atexit.register(print, "exited")


class Unruly(Stateful):
    def __init__(self, config):
        super().__init__(config)
        self.does = config.options.get("does")
        self.itself = self
        libc.puts(b"native chatter")
        if self.does == "refuse":
            raise firstdiff.InputError("not this model")

    def __del__(self):
        print("freed")

    def eval(self, seq, tokens, tap):
        super().eval(seq, tokens, tap)
        match self.does if len(tokens) == 1 else None:
            case "exit":
                libc.exit(0)
            case "crash":
                os.kill(os.getpid(), signal.SIGSEGV)
            case "hang":
                libc.pause()
            case "no-memory":
                bytearray(1 << 60)
            case "flood":
                print("x" * 500_000)
            case "adapter":
                raise firstdiff.AdapterError("unknown cache")
