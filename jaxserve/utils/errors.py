"""The errors that users see. Any other exception is a bug."""


class Error(Exception):
    """A failure whose text names the cause. `code` is the name of its gRPC status, such as "UNAVAILABLE"."""

    def __init__(self, message: str, code: str = "INTERNAL") -> None:
        super().__init__(message)
        self.code = code


class InvalidArgument(Error, ValueError):
    """A mistake in a request, an option, a file or a model."""

    def __init__(self, message: str, code: str = "INVALID_ARGUMENT") -> None:
        super().__init__(message, code)


class ContextLengthExceeded(InvalidArgument):
    """A prompt that does not fit the context. Clients such as LiteLLM know it by how its text opens."""

    OPENING = "This model's maximum context length is"

    @classmethod
    def of(cls, context: int, cause: str, source: str = "max_model_len") -> "ContextLengthExceeded":
        return cls(f"{cls.OPENING} {context} tokens ({source}), and {cause}")


class QueueFull(Error):
    def __init__(self, message: str, code: str = "RESOURCE_EXHAUSTED", retry_seconds: float = 0) -> None:
        super().__init__(message, code)
        self.retry_seconds = retry_seconds


def error_for(code: str, message: str) -> Error:
    """Rebuilds an error that came over a wire."""
    if code != "INVALID_ARGUMENT":
        return Error(message, code)
    too_long = message.startswith(ContextLengthExceeded.OPENING)
    return ContextLengthExceeded(message) if too_long else InvalidArgument(message)


def brief(cause: object, limit: int = 240) -> str:
    """Returns another library's error text, or a user's value, as one short line."""
    line = " ".join(str(cause).split())
    return line if len(line) <= limit else line[:limit] + "..."
