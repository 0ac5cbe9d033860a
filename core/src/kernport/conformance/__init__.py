"""Checks any backend against float64 arithmetic. `kernport check` runs it."""

from kernport.conformance.cases import CASES, Case
from kernport.conformance.runner import Outcome, all_cases, check_case, example_calls

__all__ = ["CASES", "Case", "Outcome", "all_cases", "check_case", "example_calls"]
