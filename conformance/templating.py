"""The Jinja settings that all of the suite's templates are written for."""

from jinja2 import Environment, PackageLoader, StrictUndefined


def templates_of(package: str, *, html: bool = False) -> Environment:
    """HTML is escaped, and its included files add no line break of their own."""
    return Environment(
        loader=PackageLoader(package),
        autoescape=html,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=not html,
    )
