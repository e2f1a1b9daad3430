"""What all the records of a results file share."""

from typing import Any

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    # Later releases may add fields without changing the format.
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)


class Worded(Record):
    """Its message is made from its fields, for people to read. Code goes by the fields."""

    message: str = ""

    def model_post_init(self, context: Any, /) -> None:
        self.message = self.message or self.in_words()

    def in_words(self) -> str:
        raise NotImplementedError


def times(ratio: float) -> str:
    if ratio < 10:
        return f"{ratio:.1f}×"
    return f"{ratio:,.0f}×" if ratio < 1e6 else f"{ratio:.0e}×"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def share(value: float | None) -> str:
    if value is None:
        return "not finite"
    if value >= 0.1:
        return f"{100 * value:,.0f}%"
    return f"{100 * value:.2g}%" if value >= 1e-5 or not value else f"{value:.1e}"
