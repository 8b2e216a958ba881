"""Measuring, through its API, how a running server samples."""

from logitsieve.probing.probe import probe
from logitsieve.probing.report import Probe, ProbeError

__all__ = ["Probe", "ProbeError", "probe"]
