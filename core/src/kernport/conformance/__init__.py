"""Checks any backend against float64 arithmetic. `kernport check` runs it."""

from kernport.conformance.case import Case
from kernport.conformance.cases import CASES, TABLE
from kernport.conformance.runner import Outcome, all_cases, check_case, example_calls

__all__ = ["CASES", "TABLE", "Case", "Outcome", "all_cases", "check_case", "example_calls"]
