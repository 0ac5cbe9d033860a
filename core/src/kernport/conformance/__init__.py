"""Checks any backend against float64 arithmetic. `kernport check` runs it."""

from kernport.conformance.cases import CASES, Case
from kernport.conformance.runner import Outcome, check_case, example_calls

__all__ = ["CASES", "Case", "Outcome", "check_case", "example_calls"]
