"""How an operand's text is taken apart."""

import random

from cubinery.diagnostics import Error
from cubinery.isa.syntax import parse_operand

PIECES = ["R2", "UR4", ".64", ".", "C", "DESC", "[", "[", "]", "+", "+", "-", " ", "0X1F", "1E", "|", "~", "_"]


def parsed(text):
    try:
        return parse_operand(text)
    except Error as error:
        return str(error)


def test_an_operand_that_ends_in_a_number_is_read_as_it_is_with_a_space_after_it():
    rng = random.Random(0)
    for _ in range(5000):
        text = "".join(rng.choices(PIECES, k=rng.randrange(6))) + f"0X{rng.randrange(4096):X}" + rng.choice(["", "]"])
        assert parsed(text) == parsed(f"{text} "), text
    assert parsed("[R2.64+-0X1F0]") == ("", "[R.64+#]", False, ("R2", "-0X1F0"))
