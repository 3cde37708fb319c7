"""What the commands that run an engine share."""

import logging
import os
import sys
from collections.abc import Collection

from app.settings.command_line import CommandLine, parse_command_line
from app.settings.loader import load_settings
from app.settings.sections import Dialect, Settings

logger = logging.getLogger(__name__)


def read_command_line(arguments: list[str], usage: str, sections: Collection[str]) -> CommandLine:
    if "--help" in arguments or "-h" in arguments:
        from app.settings.reference import help_text

        print(help_text(usage, sections), flush=True)
        sys.exit(0)
    return parse_command_line(arguments)


def configure(line: CommandLine, dialect: Dialect, sections: Collection[str]) -> Settings:
    """Load the settings, start logging, and name the flags that will have no effect."""
    settings, ignored = load_settings(line, os.environ, dialect, sections)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%m-%d %H:%M:%S")
    for package in ("app", "tokenization"):
        logging.getLogger(package).setLevel(logging.INFO)
    if ignored:
        logger.warning("Accepted, but without effect here: %s", " ".join(ignored))
    return settings
