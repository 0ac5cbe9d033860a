"""The conformance suite must fail every backend that some call shows to be wrong."""

import random
from functools import cache, wraps
from itertools import chain, tee
from typing import get_args

import pytest

import kernport as kp
from kernport.backend import FALLBACK, OPERATIONS
from kernport.calls import ARRAY_TYPES, IN_PLACE
from kernport.conformance import CASES, check_case
from kernport.conformance.guards import Layout
from kernport.conformance.pairwise import Grid
from kernport.conformance.runner import attempts
from kernport.conformance.trial import Subject, Trial
from kernport.operations.arithmetic import ACTIVATIONS
from tests.core.planted import defaults, faults, faulty, features, first_array, given, named

PLANNER = Subject(FALLBACK)


def call_of(case):
    calls = PLANNER.calls(case)
    return next((call for call in calls if call.operation != "copy"), calls[0])


def arguments_of(case):
    call = call_of(case)
    return named(call.operation, call.arguments, call.out)


@cache
def cases_of(operation):
    """The grids first, whose cases are the smallest."""
    return [case for case in CASES[::-1] if call_of(case).operation == operation]


def grids_of(operation):
    return [case for case in cases_of(operation) if isinstance(case, Grid)]


class Suite:
    """An operation's cases, for a backend whose fault is changed from one run to the next."""

    def __init__(self, operation, takes, on_device=False):
        self.backend = faulty(operation, takes, on_device)
        self.subject = Subject(self.backend)
        self._attempts = chain(*(attempts(self.subject, case) for case in cases_of(operation)))

    def plant(self, fault, shows=lambda _: True):
        self.backend.fault, self.backend.shows = fault, shows

    def fails(self):
        self._attempts, each = tee(self._attempts)
        return any(attempt().status == "failed" for attempt in each)

    def is_wrong(self, case, layouts, updated=None):
        """On a call that is the test's choice, and not the suite's."""
        try:
            with kp.using(self.backend):
                trial = Trial(self.subject, case, layouts, updated)
                trial.call(), trial.replay()
        except Exception:
            return True
        return False


def can_show(operation, fault, arguments):
    """Whether the contract of a method leaves room for the fault."""
    x, name = arguments.get(fault.argument), fault.name
    if name == "clears out first" or "dtype" in name:
        return False  # The search tries these on the calls that show them.
    if name == "reads out":
        return operation not in IN_PLACE and x.dtype.kind == "f"
    if "stride" not in name or x is None:
        return True
    if fault.argument == "out":
        is_strided = operation in IN_PLACE or (operation == "attention" and "outer" in name)
        return is_strided and "zero" not in name
    return x.ndim > ("outer" in name)


def missed(operation, suite, arguments, shows=lambda _: True, about=None):
    for fault in faults(operation, arguments):
        if about in (None, fault.argument) and can_show(operation, fault, arguments):
            suite.plant(fault, shows)
            if not suite.fails():
                yield fault.name


def each_option_alone(operation):
    """The arguments of a call for each option, with as few others as will do."""
    cases = {}
    for grid in grids_of(operation):
        for form in grid.forms:
            if len(form.given) <= 2 and not cases.get(key := (grid, form.given)):
                cases[key] = grid.make(**form.values)
    calls = sorted(
        map(arguments_of, filter(None, cases.values())),
        key=lambda each: len(given(operation, each)),
    )
    return {
        name: next((each for each in calls if name in given(operation, each)), None)
        for name in defaults(operation, calls[0])
    }


def like(operation, example):
    """Takes only calls that have the example's dtypes, formats, ranks and options."""

    def form(arguments):
        arrays = [x for x in arguments.values() if isinstance(x, ARRAY_TYPES)]
        return features(operation, arguments), [(x.dtype, x.ndim) for x in arrays]

    return lambda arguments: form(arguments) == form(example)


#: A backend that declines these is asked about thousands of forms.
MANY_FORMS = "linear", "conv2d", "conv2d_nhwc", "attention", "pool2d_nhwc", "shared_linear"


def slow_for(*slow):
    each = [pytest.param(x, marks=[pytest.mark.slow] * (x in slow)) for x in OPERATIONS]
    return pytest.mark.parametrize("operation", each)


@slow_for(*MANY_FORMS)
@pytest.mark.parametrize("on_device", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_fault_is_caught_in_a_backend_of_the_plainest_form(operation, on_device):
    arguments = arguments_of(grids_of(operation)[-1])
    suite = Suite(operation, like(operation, arguments), on_device)
    assert not suite.fails()
    assert [*missed(operation, suite, arguments)] == []


@slow_for(*MANY_FORMS[1:])
def test_each_option_is_tried_with_the_others_at_their_defaults(operation):
    suite = Suite(operation, lambda _: True)
    for name, arguments in each_option_alone(operation).items():
        assert arguments, f"no grid has {name}"
        options = given(operation, arguments)

        def is_alone(arguments, options=options):
            return given(operation, arguments) == options

        suite.plant(next(x for x in faults(operation, arguments) if x.argument == name), is_alone)
        assert suite.fails(), name


@pytest.mark.slow
@pytest.mark.parametrize("operation", OPERATIONS)
def test_each_fault_of_an_option_is_caught_in_a_backend_that_takes_no_other(operation):
    for name, arguments in each_option_alone(operation).items():
        suite = Suite(operation, like(operation, arguments), on_device=True)
        assert [*missed(operation, suite, arguments, about=name)] == []


def test_declining_strides_is_no_excuse_since_dispatch_remembers_the_answer():
    def is_contiguous(arguments):
        return arguments["x"].flags.c_contiguous

    backend, (grid,) = faulty("softmax", is_contiguous, False), grids_of("softmax")
    assert check_case(backend, grid).status == "passed"
    backend.fault = next(x for x in faults("softmax", arguments_of(grid)) if "strides" in x.name)
    backend.shows = lambda _: True
    assert "with gaps" in check_case(backend, grid).detail


def is_caught(operation, takes, change):
    """Whether a grid fails a backend that is right but for a change to its arguments."""
    method = getattr(FALLBACK, operation)

    def mistaken(_, *arguments, out):
        return method(*change(named(operation, arguments, out)).values())

    def declines(_, call):
        return None if takes(named(operation, call.arguments, call.out)) else "it is picky"

    backend = type("Mistaken", (kp.Backend,), {"name": "mistaken", "declines": declines})
    setattr(backend, operation, wraps(getattr(backend, operation))(mistaken))
    subject = Subject(backend())
    found = (each() for grid in grids_of(operation) for each in attempts(subject, grid))
    return next((each.detail for each in found if each.status == "failed"), "").count("NMSE")


@pytest.mark.parametrize("operation", ["linear", "conv2d", "conv2d_nhwc"])
@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_each_activation_is_tried(operation, activation):
    def is_it(arguments):
        return arguments["activation"] is activation

    assert is_caught(operation, is_it, lambda each: each | {"activation": None})


def test_one_form_of_gelu_is_not_taken_for_the_other():
    def is_exact(arguments):
        return arguments["activation"] is ACTIVATIONS["gelu"]

    assert is_caught("linear", is_exact, lambda x: x | {"activation": ACTIVATIONS["gelu_tanh"]})


def test_a_boolean_mask_differs_between_batch_entries():
    def is_boolean(arguments):
        return arguments["mask"] is not None and arguments["mask"].dtype == bool

    def first_for_all(arguments):
        mask = arguments["mask"]
        return arguments | {"mask": mask[:1] if mask.ndim == 4 else mask}

    assert is_caught("attention", is_boolean, first_for_all)


@pytest.mark.parametrize(
    ("operation", "takes", "option"),
    [
        ("linear", lambda each: each["out"].shape[-1] % 128 == 0, "residual"),
        ("linear", lambda each: each["x"].shape[-1] >= 512, "bias"),
        ("rms_norm", lambda each: each["x"].shape[-1] % 256 == 0, "weight"),
        ("attention", lambda each: each["q"].shape[-1] == 128, "soft_cap"),
        ("conv2d", lambda each: each["window"].size == (1, 1), "activation"),
    ],
)
def test_options_are_tried_on_the_sizes_of_real_models(operation, takes, option):
    assert is_caught(operation, takes, lambda each: each | {option: None})


def restrictions(operation, example):
    """What an author might ask of a call, all of which the example meets."""

    def same(of):
        wanted = of(example)
        return lambda arguments: of(arguments) == wanted

    def arrays(arguments):
        return [x for x in arguments.values() if isinstance(x, ARRAY_TYPES)]

    options = given(operation, example)
    return {
        "dtype": same(lambda each: first_array(each).dtype),
        "dtypes": same(lambda each: {x.dtype for x in arrays(each) if x.dtype.kind not in "bi"}),
        "result": same(lambda each: each["out"].dtype),
        "format": same(lambda each: features(operation, each)["format"]),
        "rank": same(lambda each: first_array(each).ndim),
        "round": same(lambda each: first_array(each).shape[-1] % 32 == 0),
        "expression": same(lambda each: each.get("expression")),
        "these options": lambda each: given(operation, each) <= options,
        "just these options": same(lambda each: given(operation, each)),
        "so many options": lambda each: len(given(operation, each)) <= len(options),
    }


def conditions(operation, example, fault):
    """Where a fault might be confined to, all of which the example meets."""
    found = {"always": lambda _: True}
    if fault.may_hide:
        for name, value in features(operation, example).items():
            found[f"if {name} is {value}"] = lambda each, name=name, value=value: (
                features(operation, each)[name] == value
            )
        if (options := given(operation, example)) <= {fault.argument}:
            found["if alone"] = lambda each: given(operation, each) == options
    return found


def test_any_fault_in_any_corner_of_any_backend_is_caught(search):
    """Each case is one backend's way of declining, with a few dozen faults in turn."""

    def check(seed):
        rng = random.Random(seed)
        grid, case = rng.choice(grids_of(operation := rng.choice(OPERATIONS))), None
        while case is None:
            case = grid.make(**rng.choice(grid.forms).values)
        example = arguments_of(case)
        possible = restrictions(operation, example)
        rules = {name: possible[name] for name in rng.sample([*possible], rng.randrange(6))}
        takes = lambda each: all(rule(each) for rule in rules.values())  # noqa: E731
        suite, survivors = Suite(operation, takes, on_device=rng.random() < 0.5), []
        for fault in sorted(faults(operation, example), key=str):
            where, shows = rng.choice([*conditions(operation, example, fault).items()])
            suite.plant(fault, shows)
            layouts = {key: rng.choice(get_args(Layout)) for key in case.arguments}
            layouts["out"] = rng.choice(["dense", "shifted", "swapped"])
            arrays = [key for key, x in case.arguments.items() if getattr(x, "format", 1) is None]
            updated = next((key for key in arrays if PLANNER.can_update(case, key)), None)
            arrangement = ({}, updated) if fault.name == "clears out first" else (layouts,)
            if suite.is_wrong(case, *arrangement) and not suite.fails():
                suite.plant(fault, lambda _: False)  # One sum that cancels is no fault's doing.
                survivors += [f"{fault} {where}"] * (not suite.is_wrong(case, *arrangement))
        assert survivors == [], f"{case}, taken by {[*rules]}"

    search(check, 3)
