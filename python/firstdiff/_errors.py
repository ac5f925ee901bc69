import traceback


class InputError(ValueError):
    """A file, option or value is wrong. An engine's constructor raises it to refuse a model or an option."""


class EngineError(RuntimeError):
    """The engine failed, and there is no report: it could not be tested, or the job gives none."""


class AdapterError(RuntimeError):
    """An engine's wrapper raises it for a failure of its own, which ends the job with no verdict."""


def describe(error: BaseException) -> str:
    """One line: the exception, and the last place outside this package that it passed through."""
    text = f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
    places = [
        f"{frame.f_code.co_filename}:{line}, in {frame.f_code.co_name}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not frame.f_globals.get("__name__", "").startswith(("firstdiff._", "importlib"))
    ]
    return " ".join(text.split()) + (f" ({places[-1]})" if places else "")
