"""Whether some settings are really greedy: a proof, or a counterexample that has been run."""

from logitsieve.settings.auditing.audit import audit
from logitsieve.settings.auditing.report import Audit

__all__ = ["Audit", "audit"]
