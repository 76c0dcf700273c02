"""How the commands' `--help` shows their options."""

from typing import Any

from typer.core import TyperCommand, TyperOption


class Command(TyperCommand):
    """Names an option's value after the option, where typer would show its Python type."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        for option in self.params:
            if isinstance(option, TyperOption) and not option.metavar and not option.is_flag:
                option.metavar = max(option.opts, key=len).lstrip("-").upper()
