"""The parts of a call that vary. In a sample, each is one character for private use."""

from enum import Enum


class Slot(Enum):
    NAME = "\ue000"
    ID = "\ue001"
    INDEX = "\ue002"
    ARGUMENTS = "\ue003"


KEY = "\ue004"
"""An argument's name."""
