"""NaN, infinities and huge values reach the results that see them, and no others."""

import kernport as kp
from tests.hidden_keys import check_hidden_keys
from tests.plugins.jit.targets import every_target

pytestmark = every_target


def test_what_is_hidden_from_attention_has_no_effect(target, search):
    with kp.using(target):
        search(check_hidden_keys, 40)
