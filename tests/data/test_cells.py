"""What a column is taken to hold."""

import csv
from datetime import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import lightning_reg as reg
from lightning_reg.data.digests import numbered
from lightning_reg.data.paths import Opening


def table(cells, name="c", rows=120, **options):
    with Path("t.csv").open("w", newline="", encoding="utf-8") as file:
        body = ((cells[n % len(cells)], n % 11, "pq"[n % 2]) for n in range(rows))
        csv.writer(file).writerows([(name, "x", "y"), *body])
    return reg.TabularDataModule("t.csv", "y", **options)


def features(encoder, cells, name="c"):
    return next(encoder.batches([{name: cell, "x": "1"} for cell in cells], 1000))[1]


@pytest.mark.parametrize(
    "cells",
    [
        ("$10", "€10", "¥10"),
        ("US$5", "R$5", "5"),
        ("5'9", "59", "5'11"),
        ("5 9", "59"),
        ("50%", "50", "0.5"),
        ("007", "7", "07"),
        ("AA", "Aa", "aa"),
        ("mW", "MW", "kW"),
        ("1 kg", "1 g"),
        ("A/5 21171", "113803", "PC 17599"),
        ("09:30", "21:30", "9:31"),
    ],
)
def test_cells_that_differ_stay_different(cells):
    assert len(features(table(cells).encoder, cells).unique(dim=0)) == len(cells)


def test_an_occasional_capital_is_a_slip():
    encoder = table(["red", "blue"] * 15 + ["Red"]).encoder
    assert encoder.categories == {"c": ["blue", "red"]}


def test_where_case_counts_a_new_spelling_is_taken_only_if_it_is_clear():
    encoder = table(["AA", "Aa", "wild"]).encoder
    wild, shouted, unclear = features(encoder, ["wild", "WILD", "aa"])[:, 1:].tolist()
    assert (wild, unclear) == ([0, 0, 1], [0, 0, 0])
    assert shouted == wild


@pytest.mark.parametrize(("labels", "classes"), [("aAbB", 4), (("yes", "Yes", "no"), 2), (("on", "ON"), 2)])
def test_labels_differ_by_case_if_they_are_codes(labels, classes):
    table(labels)
    data = reg.TabularDataModule("t.csv", "c")
    assert data.num_classes == classes
    assert "data.labels" in data.notes[0]


@pytest.mark.parametrize("share", [0.03, 0.26, 0.7])
def test_numbers_among_codes_are_codes(share):
    rng = np.random.default_rng(0)
    prefixes = rng.choice(["A/5 ", "PC ", "STON/O2. ", "C"], 300)
    cells = [f"{prefix * (rng.random() < share)}{rng.integers(1000, 400_000)}" for prefix in prefixes]
    assert list(table(cells, rows=300).encoder.categories) == ["c"]


@pytest.mark.parametrize("odd", ["30-35", "01-Mar", "1/2"])
def test_one_odd_cell_among_numbers_is_named(odd):
    with pytest.raises(reg.InputError, match=f"line 9, column 'c': '{odd}' is not a number"):
        table([odd if n == 7 else n % 60 for n in range(120)]).setup()


@pytest.mark.parametrize(
    ("cell", "usual", "value"),
    [("05", "{}", 5), ("1 year", "{} years", 1), (" $-  ", "${}", 0), ("#NULL!", "{}", None)],
)
def test_a_cell_that_is_written_otherwise_is_still_a_number(cell, usual, value):
    data = table([cell, *(usual.format(n) for n in range(2, 121))])
    np.testing.assert_equal(data._source.continuous[0, 0], np.nan if value is None else value)


@pytest.mark.parametrize("delimiter", ";\t")
def test_dots_that_may_mark_thousands_are_not_guessed(delimiter):
    rows = [("price", "y"), *((f"{n:,}".replace(",", "."), "pq"[n % 2]) for n in range(900, 2000, 7))]
    Path("t.csv").write_text("\n".join(map(delimiter.join, rows)))
    with pytest.raises(reg.InputError, match=r"the dot in '1\.005' may mark thousands"):
        reg.TabularDataModule("t.csv", "y").setup()
    assert reg.TabularDataModule("t.csv", "y", decimal=",").encoder.mean[0] == pytest.approx(1450, abs=50)


@pytest.mark.parametrize(("trained", "new", "mark"), [("0.5", "c;x\n2,125;1", ","), ("0,5", "c,x\n2.125,1", ".")])
def test_the_decimal_mark_of_training_is_not_forced_on_a_file_in_the_other_manner(trained, new, mark):
    rows = (f"{trained}{n};{n};{'pq'[n % 2]}" for n in range(60))
    Path("t.csv").write_text("\n".join(["c;x;y", *rows]).replace(";", "," if mark == "," else ";"))
    encoder = reg.TabularDataModule("t.csv", "y").encoder
    Path("new.csv").write_text(new)
    with pytest.raises(reg.InputError, match="--decimal"):
        next(encoder.batches("new.csv", 1))
    told = next(encoder.batches("new.csv", 1, Opening(decimal=mark)))[1]
    torch.testing.assert_close(told, features(encoder, [2.125]))


@pytest.mark.parametrize(
    ("cells", "date_format"),
    [
        (("31/12/1950", "13/01/1970 06:00"), None),
        (("31/12/50", "13/01/70 06:00"), None),
        (("1950-12-31 00:00:00 UTC", "1970-01-13 06:00:00 UTC"), None),
        (("1950123100", "1970011306"), "%Y%m%d%H"),
    ],
)
def test_dates_as_programs_export_them(cells, date_format):
    assert table(cells, date_format=date_format)._source.continuous[:2, 1].tolist() == [-6941, 12.25]


def test_durations_in_minutes_beside_ones_in_hours_are_refused():
    with pytest.raises(reg.InputError, match="'57:29' may be hours or minutes"):
        table(["57:29", "1:00:30"]).setup()


def test_a_category_that_training_never_saw_is_named():
    with pytest.warns(UserWarning, match="nothing about some values of 'c', such as '1234'"):
        features(table(["01234", "10001"]).encoder, ["10001", "", "1234"])


def test_columns_that_arrow_does_not_take():
    frame = pd.DataFrame({"c": ["1.1", "1.10"] * 30, "k": ["u", "v", "w"] * 20, "y": [0, 1] * 30})
    encoder = reg.TabularDataModule(pd.get_dummies(frame, columns=["k"], sparse=True), "y").encoder
    assert (encoder.categories["c"], encoder.categories["k_u"]) == (["1.1", "1.10"], ["false", "true"])
    with pytest.raises(reg.InputError, match="A Series is no table"):
        next(encoder.batches(frame.iloc[0], 1))


def test_times_of_day_are_times_in_any_notation():
    encoder = table([f"{n % 24:02}:{n:02}" for n in range(60)]).encoder
    assert encoder.feature_names[1] == "c: hour"
    hours = features(encoder, ["14:30", "2:30 PM", "14:30:00", "12:15 am", "9pm"])[:, 1] * encoder.std[1]
    assert (hours + encoder.mean[1]).tolist() == pytest.approx([14.5, 14.5, 14.5, 0.25, 21], abs=1e-4)
    typed = next(encoder.batches(pd.DataFrame({"c": [time(14, 30)], "x": [1]}), 1))[1]
    torch.testing.assert_close(typed, features(encoder, ["14:30"]))
    with pytest.raises(reg.InputError, match="'noon' is not a time"):
        features(encoder, ["noon"])


def test_a_spreadsheets_day_numbers_are_dates():
    encoder = table([f"2024-03-{day:02}" for day in range(1, 29)]).encoder
    torch.testing.assert_close(features(encoder, ["45352"]), features(encoder, ["2024-03-01"]))
    serials = list(range(45_000, 45_060))
    assert list(table(serials, "created_at").encoder.dates) == ["created_at"]
    assert not table(serials, "Sales per Day").encoder.dates
    unclear = table(serials, "salary")
    assert (unclear.encoder.numbers, "format them as dates" in unclear.notes[0]) == (["salary", "x"], True)


def test_new_rows_must_be_in_the_currency_of_training():
    encoder = table([f"${n}" for n in range(60)]).encoder
    torch.testing.assert_close(features(encoder, ["$5"]), features(encoder, ["5"]))
    with pytest.raises(reg.InputError, match=r"the unit is €, but in training it was \$"):
        features(encoder, ["€5"])


@pytest.mark.parametrize("kind", ["category", "str", "object"])
@pytest.mark.parametrize("through_a_file", [False, True])
def test_typed_sources_stay_typed(kind, through_a_file):
    codes = pd.Series([10115, 80331, 20095] * 20)
    frame = pd.DataFrame({"zip": (codes if kind == "category" else codes.map(str)).astype(kind), "y": [0, 1] * 30})
    frame["x"] = np.arange(60) + 1.234
    frame["note"] = "1,5"
    if through_a_file:
        frame.to_parquet("t.parquet")
    encoder = reg.TabularDataModule("t.parquet" if through_a_file else frame, "y").encoder
    assert encoder.categories == {"zip": ["10115", "20095", "80331"]}
    assert encoder.mean[0] < 60


@pytest.mark.parametrize(
    "name", ["Id", "", "Unnamed: 0", "PassengerId", "customer_id", "userid", "Row No.", "#", "UUID"]
)
def test_an_identifier_is_no_feature_unless_it_is_kept(name):
    cells = [f"a{n:x}" if name == "UUID" else 3 * n for n in range(120)]
    data = table(cells, name)
    assert data.encoder.columns == ["x"]
    assert "identifiers" in data.notes[0]
    assert len(table(cells, name, keep=name or "Unnamed: 0").encoder.columns) == 2


@pytest.mark.parametrize(("name", "count"), [("humid", 120), ("heat index", 120), ("paid", 120), ("store_id", 12)])
def test_other_columns_are_not_taken_for_identifiers(name, count):
    assert table(list(range(count)), name).encoder.numbers == [name, "x"]


def test_a_few_repeats_do_not_make_a_feature_of_an_identifier():
    assert table(list(range(117)), "Id").encoder.columns == ["x"]
    assert table([n / 7 for n in range(120)], "NO").encoder.columns == ["NO", "x"]


def test_rows_that_differ_only_by_their_identifier_stay_on_one_side():
    frame = pd.DataFrame({"id": range(180), "x": [*range(60)] * 3, "y": ["p", "q"] * 90})
    splits = reg.TabularDataModule(frame, "y").splits
    assert sum(len(set(splits[name] % 60)) for name in ("train", "val", "test")) == 60


def test_equal_digests_are_numbered_in_order_of_appearance():
    values = np.random.default_rng(0).integers(0, 300, 1000).astype(np.uint64)
    assert numbered(values).tolist() == pd.factorize(values)[0].tolist()
