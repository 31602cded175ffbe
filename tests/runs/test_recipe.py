import copy
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from lightning_reg import InputError
from lightning_reg.recipe.recipe import Recipe, load_recipe, merge, without_nulls

keys = st.sampled_from("abc")
leaves = st.one_of(
    st.integers(), st.booleans(), st.floats(allow_nan=False), st.text(max_size=5), st.lists(st.integers(), max_size=2)
)
trees = st.recursive(
    st.dictionaries(keys, leaves), lambda inner: st.dictionaries(keys, inner | leaves | st.none()), max_leaves=8
)
paths = st.lists(keys, min_size=1, max_size=3).map(".".join)


@given(trees, trees)
def test_merging_changes_neither_side_and_twice_is_once(base, changes):
    before = copy.deepcopy((base, changes))
    merged = merge(base, changes)
    assert (base, changes) == before
    assert without_nulls(merge(merged, changes)) == without_nulls(merged)
    assert without_nulls(merge({}, base)) == without_nulls(base)


@given(trees, paths, leaves)
def test_an_override_sets_its_key_and_null_removes_it(base, key, value):
    text = yaml.safe_dump([value], default_flow_style=True).strip()[1:-1]
    recipe = Recipe("", base).overridden([f"{key}={text}"])
    assert recipe.get(key) == value
    assert recipe.overridden([f"{key}=null"]).get(key) is None
    assert all(recipe.settings.get(other) == base[other] for other in base if other != key[0])


@given(trees)
def test_a_resolved_recipe_reads_back_as_it_was(tmp_path_factory, tree):
    path = tmp_path_factory.mktemp("recipe") / "resolved.yaml"
    path.write_text(Recipe("", tree).as_yaml(), encoding="utf-8")
    assert load_recipe(path).settings == without_nulls(tree)


def test_extends_takes_names_and_paths_beside_the_file():
    Path("sub").mkdir()
    Path("sub/base.yaml").write_text("extends: image\nregularize: {mix: null, ema: {warmup: false}}")
    Path("sub/my.yaml").write_text("extends: base.yaml\noptimizer: {lr: 1e-2}")
    recipe = load_recipe("sub/my.yaml", ["regularize.flip=null", "out=007", "wandb.name=2024-01-01"])
    assert recipe.get("regularize.ema") == {"decay": 0.999, "warmup": False}
    assert not {"mix", "flip"} & recipe.section("regularize").keys()
    assert (recipe.get("optimizer.lr"), recipe.get("out"), recipe.get("wandb.name")) == (0.01, "007", "2024-01-01")


def test_text_that_looks_like_a_number_survives_the_run_folder():
    Path("r.yaml").write_text(Recipe("", {"wandb": {"name": "1e3"}}).as_yaml())
    assert load_recipe("r.yaml").get("wandb.name") == "1e3"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(encoding):
    Path("r.yaml").write_text("seed: 3\ndata: {path: café}\n", encoding=encoding, newline="\r\n")
    assert load_recipe("r.yaml").settings == {"seed": 3, "data": {"path": "café"}}


BOMB = "a: &a [1, 1, 1, 1, 1, 1, 1, 1, 1, 1]\n" + "".join(
    f"{n}: &{n} [{f'*{p}, ' * 10}]\n" for p, n in zip("abcdefgh", "bcdefghi", strict=True)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 0\ndata: {path: [}\n", r"r\.yaml, line 2: expected"),
        ("seed: 0\nseed: 1\n", "line 2: 'seed' is given twice"),
        ("regularize:\n  ema:\n", r"line 2: 'ema' has no value. Write \{\} for its defaults"),
        ("- seed", "is not a recipe"),
        ("extends: imgae", "Did you mean 'image'"),
        ("extends: r.yaml", "form a cycle"),
        ("seed: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        pytest.param("a: " + "[" * 5000, "passes the limits", id="nesting"),
        pytest.param(BOMB, "passes the limits", id="aliases"),
        ("a: &a [*a]", "passes the limits"),
        pytest.param("#" * 1_000_001, "larger than 1,000,000 bytes", id="size"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(text, message):
    Path("r.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_recipe("r.yaml")
