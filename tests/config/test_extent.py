from pathlib import Path

import pytest
import yaml

from ortsweep.cli import main
from ortsweep.config.parse import read_yaml
from ortsweep.errors import UserError
from ortsweep.sweep.expand import plan_sweep

pytestmark = pytest.mark.usefixtures("workdir")


def aliases(first, each, count=30):
    """Every line names the one before, where `each` has an @."""
    return "\n".join(
        [f"a0: &a0 {first}", *(f"a{n + 1}: &a{n + 1} {each.replace('@', f'*a{n}')}" for n in range(count))]
    )


DEEP, ENDLESS, LARGE = "nested more than 100 levels deep", "holds an alias of itself", "repeat more than 1,000,000"
CASES = {
    "lists": ("a: " + "[" * 5000 + "]" * 5000, DEEP),
    "JSON": ('{"a":' * 5000 + "1" + "}" * 5000, DEEP),
    "indented": ("".join(" " * level + "a:\n" for level in range(150)), "line 101 is " + DEEP),
    "a chain of aliases": (aliases("[1]", "[@]", 200), DEEP),
    "a list in itself": ("seed: 1\na: &a [*a]", "line 2 " + ENDLESS),
    "a mapping in itself": ("a: &a {b: {c: *a}}", ENDLESS),
    "merged into itself": ("a: &a {<<: *a}", ENDLESS),
    "a bomb of lists": (aliases("[1]", "[@, @, @]"), LARGE),
    "a bomb of mappings": (aliases("{x: 1}", "{x: @, y: @, z: @}"), LARGE),
    "a bomb of merges": (aliases("{x: 1}", "{<<: [@, @, @]}"), LARGE),
    "a bomb of one long text": (aliases("x" * 20000, "[@, @, @]", 9), LARGE),
}


@pytest.mark.parametrize("case", CASES)
def test_a_file_without_bounds_is_refused(case):
    text, expected = CASES[case]
    Path("my.yaml").write_text(text)
    with pytest.raises(UserError, match=rf"^my\.yaml.*{expected}"):
        read_yaml(Path("my.yaml"))


@pytest.mark.parametrize("case", ["a chain of aliases", "a mapping in itself", "a bomb of lists", "a bomb of mappings"])
def test_so_are_values_that_another_program_has_read(case):
    text, expected = CASES[case]
    with pytest.raises(UserError, match=expected):
        plan_sweep(yaml.safe_load(text))


def test_so_is_a_dotted_key():
    with pytest.raises(UserError, match=DEEP):
        plan_sweep({"sweep": {"grid": {"model.args" + ".a" * 5000: [1]}}})


@pytest.mark.parametrize("case", ["indented", "a mapping in itself", "a bomb of mappings"])
def test_so_is_an_override(case, capsys):
    text, expected = CASES[case]
    Path("my.yaml").write_text("seed: 1")
    assert main(["check", "my.yaml", "--config", f"model={text}"]) == 1
    assert expected in capsys.readouterr().err


def test_ordinary_aliases_and_the_deepest_nesting_are_read():
    text = aliases("{x: 1}", "{<<: @, y: [@, @]}", 5) + "\nb: " + "[" * 99 + "]" * 99
    Path("my.yaml").write_text(text)
    assert read_yaml(Path("my.yaml")) == yaml.safe_load(text)
