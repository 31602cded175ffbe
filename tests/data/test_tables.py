import csv
import gzip
import json
import zipfile
from datetime import date
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow
import pyarrow.parquet
import pytest
import torch
import xlwt

import lightning_reg as reg
from lightning_reg import augment
from tests.data.batches import everything, same, texts_of

HEADER = ["size", "price", "colour", "day", "kind"]
ROWS = [
    [
        place,
        "" if place % 9 == 0 else 1000 + 37.25 * place,
        ["red", "dark blue", ""][place % 3],
        f"2024-03-{1 + place % 28:02}",
        "ab"[place % 2],
    ]
    for place in range(60)
]


def write(name, rows=ROWS, header=HEADER, delimiter=",", before="", encoding="utf-8"):
    with Path(name).open("w", newline="", encoding=encoding) as file:
        file.write(before)
        csv.writer(file, delimiter=delimiter).writerows([header, *rows] if header else rows)
    return name


def changed(column, change):
    return [
        [change(cell) if place == column and cell != "" else cell for place, cell in enumerate(row)] for row in ROWS
    ]


def records():
    return [{name: None if cell == "" else cell for name, cell in zip(HEADER, row, strict=True)} for row in ROWS]


def json_lines():
    Path("t.jsonl").write_text("\n".join(json.dumps({k: v for k, v in r.items() if v is not None}) for r in records()))
    return "t.jsonl"


def parquet():
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records()), "t.parquet")
    return "t.parquet"


def workbook():
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    for row in (["Stock"], [], HEADER, *ROWS):
        sheet.append(row)
    book.save("t.xlsx")
    return "t.xlsx"


def sheets(suffix):
    with pd.ExcelWriter(f"t.{suffix}") as book:
        frame().iloc[:25].to_excel(book, sheet_name="first", index=False)
        frame().iloc[25:, ::-1].to_excel(book, sheet_name="second", index=False, startrow=2)
    return f"t.{suffix}"


def old_workbook():
    book = xlwt.Workbook()
    sheet = book.add_sheet("stock")
    for line, row in enumerate([HEADER, *ROWS]):
        for place, cell in enumerate(row):
            sheet.write(line, place, cell)
    book.save("t.xls")
    return "t.xls"


def frame():
    return pd.DataFrame(records()).astype({"day": "datetime64[ns]", "colour": "category"})


def written(name, content):
    Path(name).write_bytes(content)
    return name


def zipped():
    with zipfile.ZipFile("t.csv.zip", "w") as archive:
        archive.write(write("t.csv"))
    return "t.csv.zip"


def spaced():
    Path("t.csv").write_text("\n".join(", ".join(map(str, row)) for row in [HEADER, *ROWS]))
    return "t.csv"


FORMS = {
    "tabs": lambda: write("t.tsv", delimiter="\t"),
    "semicolons and decimal commas": lambda: write(
        "t.csv", changed(1, lambda v: f"{v:,}".translate(str.maketrans(",.", ".,"))), delimiter=";"
    ),
    "currency and thousands": lambda: write("t.csv", changed(1, lambda v: f"${v:,.2f}")),
    "units": lambda: write("t.csv", changed(0, lambda v: f"{v} mm")),
    "byte-order mark": lambda: write("t.csv", encoding="utf-8-sig"),
    "title": lambda: write("t.csv", before="Stock, by kind\n\n"),
    "blank rows": lambda: write("t.csv", [[], *ROWS[:9], [""] * 5, *ROWS[9:], []]),
    "joined files": lambda: write("t.csv", [*ROWS[:9], HEADER, *ROWS[9:]]),
    "unnamed index": lambda: write("t.csv", [[n, *row] for n, row in enumerate(ROWS)], ["", *HEADER]),
    "spaces": spaced,
    "marks for missing": lambda: write(
        "t.csv",
        [[cell if cell != "" else "?NA"[n % 2 : 1 + 2 * (n % 2)] for cell in row] for n, row in enumerate(ROWS)],
    ),
    "letter case": lambda: write("t.csv", changed(2, str.upper), [name.title() for name in HEADER]),
    "day first": lambda: write("t.csv", changed(3, lambda day: "/".join(day.split("-")[::-1]))),
    "json lines": json_lines,
    "parquet": parquet,
    "xlsx": workbook,
    "records": records,
    "records of text": lambda: list(csv.DictReader(Path(write("t.csv")).read_text().splitlines())),
    "json array": lambda: written("t.json", json.dumps(records(), indent=1).encode()),
    "json array in an object": lambda: written("t.json", json.dumps({"count": 60, "rows": records()}).encode()),
    "gzip": lambda: written("t.csv.gz", gzip.compress(Path(write("t.csv")).read_bytes())),
    "zip": zipped,
    "xls": old_workbook,
    "two sheets": lambda: sheets("xlsx"),
    "ods": lambda: sheets("ods"),
    "pandas": frame,
    "pandas with gaps as NA": lambda: frame().convert_dtypes(),
    "pandas of objects": lambda: frame().astype(object),
    "polars": lambda: pl.from_pandas(frame()),
    "date serials": lambda: write("t.csv", changed(3, lambda day: (date.fromisoformat(day) - date(1899, 12, 30)).days)),
    "a running number": lambda: write("t.csv", [[n, *row] for n, row in enumerate(ROWS)], ["ItemID", *HEADER]),
    "apostrophes for thousands": lambda: write("t.csv", changed(1, lambda v: f"{v:,}".replace(",", "'"))),
    "a rule below the header": lambda: write("t.csv", [["-"] * 5, *ROWS]),
    "R's row names": lambda: written(
        "t.csv",
        "\n".join([",".join(HEADER), *(f'"{n}",' + ",".join(map(str, row)) for n, row in enumerate(ROWS))]).encode(),
    ),
    "trailing delimiters": lambda: write("t.csv", [row + [""] * (n % 2) for n, row in enumerate(ROWS)]),
}


@pytest.mark.parametrize("form", FORMS)
def test_files_as_people_save_them_give_what_a_clean_one_gives(form):
    clean, messy = (reg.TabularDataModule(path, "kind") for path in (write("clean.csv"), FORMS[form]()))
    assert messy.classes == ["a", "b"]
    same(messy.train_dataloader(), clean.train_dataloader())


def test_columns_are_encoded_from_the_training_rows_alone():
    data = reg.TabularDataModule(write("t.csv"), "kind")
    x, _ = everything(data.train_dataloader())
    names = data.encoder.feature_names
    assert names[:3] == ["size", "price", "day: day"]
    assert names[-4:] == ["price is missing", "colour = missing", "colour = dark blue", "colour = red"]
    assert data.encoder.mean[0] == np.mean(data.splits["train"])
    assert (x[:, 0].mean().item(), x[:, 0].std(correction=0).item()) == pytest.approx((0, 1), abs=1e-5)
    assert x[:, -3:].sum(dim=1).tolist() == [1] * len(x)
    assert not x[x[:, -4] == 1, 1].any()


def test_noise_reaches_only_continuous_columns_and_mixing_blends_one_hot_rows():
    plain, noisy, mixed = (
        everything(reg.TabularDataModule(write("t.csv"), "kind", transform=transform).train_dataloader())[0]
        for transform in (None, augment.FeatureNoise(0.5), augment.MixUp(num_classes=2))
    )
    assert torch.equal(noisy[:, -4:], plain[:, -4:])
    assert (noisy - plain)[:, :-4].std() == pytest.approx(0.5, abs=0.06)
    torch.testing.assert_close(mixed[:, -3:].sum(dim=1), torch.ones(len(mixed)))
    assert 0 < mixed[:, -3:].frac().max() < 1


@pytest.mark.parametrize(("target", "options", "classes"), [("size", {}, 0), ("price", {}, 0), ("colour", {}, 2)])
@pytest.mark.filterwarnings("ignore:.*without a target")
def test_the_task_is_inferred(target, options, classes):
    assert reg.TabularDataModule(write("t.csv"), target, **options).num_classes == classes


def test_few_whole_numbers_are_classes_in_their_order_unless_told_otherwise():
    write("t.csv", changed(0, lambda size: [2, 10, "9.0"][size % 3]))
    assert reg.TabularDataModule("t.csv", "size").classes == ["2", "9", "10"]
    assert reg.TabularDataModule("t.csv", "size", task="regression").classes is None


def test_identical_rows_and_named_groups_stay_on_one_side():
    data = reg.TabularDataModule(write("t.csv", ROWS * 3), "kind")
    assert sum(len(set(data.splits[name] % 60)) for name in ("train", "val", "test")) == 60
    data = reg.TabularDataModule("t.csv", "kind", group="day")
    assert sum(len(set(data.splits[name] % 60 % 28)) for name in ("train", "val", "test")) == 28
    assert not data.encoder.dates


@pytest.mark.parametrize(
    ("make", "message", "fix"),
    [
        (lambda: write("t.csv", header=None), r"no column 'kind'.*data\.columns", {"columns": HEADER}),
        (
            lambda: write("t.csv", changed(1, lambda v: f"{int(v):,}")),
            r"line 3, column 'price'.*'1,037'.*data\.decimal",
            {"decimal": "."},
        ),
        (
            lambda: write("t.csv", changed(3, lambda day: "01/02/2024")),
            r"two ways.*data\.date_format",
            {"date_format": "%d/%m/%Y"},
        ),
        (
            lambda: write("t.csv", changed(0, lambda v: "7O" if v == 5 else v)),
            "line 7, column 'size': '7O'",
            {"categorical": "size"},
        ),
        (
            lambda: write("t.csv", changed(2, lambda v: "rosé"), encoding="cp1252"),
            r"not text in utf-8.*data\.encoding",
            {"encoding": "cp1252"},
        ),
        (lambda: write("t.csv", [*ROWS, ["Source: our shop"]]), "line 62: 1 cells under a header of 5", None),
        (lambda: write("t.csv", header=[*HEADER[:4], "kynd"]), "no column 'kind'. Did you mean 'kynd'", None),
        (lambda: write("t.csv", header=["size", "Size", *HEADER[2:]]), "two columns named", None),
        (lambda: write("t.csv", []), "no rows", None),
        (lambda: write("t.csv", [*ROWS, [sum(range(60)), "", "", "", ""]]), "line 62.*row of totals", None),
        (lambda: write("t.csv", encoding="utf-16-le"), "not text in utf-8", {"encoding": "utf-16-le"}),
        (
            lambda: write("t.csv", changed(0, lambda v: f"{v}%" if v > 9 else v)),
            "line 12.*'10%' is not in the unit of '1'",
            {"categorical": "size"},
        ),
        (
            lambda: write("t.csv", changed(0, lambda v: f"{'$€'[v > 9]}{v}")),
            r"line 12.*'€10' is not in the unit of '\$0'",
            {"categorical": "size"},
        ),
        (
            lambda: write("t.csv", changed(0, lambda v: "<20" if v < 20 else v)),
            "'<20' is not a number",
            {"drop": "size"},
        ),
        (lambda: write("t.csv", [*ROWS, ["Total", 9, "", "", ""]]), "line 62.*row of totals", None),
        (
            lambda: write("t.csv", changed(0, lambda v: f"{v} {'cm' if v == 3 else 'mm'}")),
            "line 5.*'3 cm'",
            {"drop": "size"},
        ),
        (
            lambda: write("t.csv", [*ROWS[:59], [*ROWS[59][:4], "b."]]),
            "'b.' and 'b' may be one class",
            {"labels": {"b.": "b"}},
        ),
    ],
)
def test_what_is_unclear_names_its_cause_and_the_setting_that_resolves_it(make, message, fix):
    with pytest.raises(reg.InputError, match=message):
        reg.TabularDataModule(make(), "kind").setup()
    if fix:
        assert len(reg.TabularDataModule("t.csv", "kind", **fix).index.targets) == 60


def test_new_rows_must_be_in_the_units_of_training():
    encoder = reg.TabularDataModule(write("t.csv", changed(0, lambda v: f"{v} kg")), "kind").encoder
    with pytest.raises(reg.InputError, match="the unit is lb, but in training it was kg"):
        next(encoder.batches(write("new.csv", changed(0, lambda v: f"{v} lb")), 8))
    torch.testing.assert_close(*(next(encoder.batches(path, 8))[1] for path in ("t.csv", write("bare.csv"))))


def test_an_empty_cell_in_a_single_column_is_a_row():
    Path("t.csv").write_text('x\n1\n""\n\n3\n')
    assert len(texts_of("t.csv", ["x"])["x"]) == 3


def test_a_single_column_may_hold_commas():
    Path("t.csv").write_text("x\n12,5\n3\n")
    assert texts_of("t.csv", ["x"]) == {"x": ["12,5", "3"]}


def test_targets_that_cannot_be_learnt_as_asked_are_refused():
    write("t.csv", changed(0, lambda v: 1.7e9 + v / 7))
    with pytest.raises(reg.InputError, match="varies too little around 1"):
        reg.TabularDataModule("t.csv", "size").setup()
    with pytest.raises(reg.InputError, match="Set it to regression"):
        reg.TextDataModule("t.csv", "colour", "size").setup()


def test_a_test_split_that_repeats_training_is_pointed_out():
    with pytest.warns(UserWarning, match="90% of the test split repeats training"):
        reg.TabularDataModule(write("t.csv"), "kind", test_path=write("copy.csv")).setup()


def test_test_labels_that_training_never_saw():
    options = {"test_path": write("test.csv", changed(4, lambda label: f"{label}."))}
    with pytest.raises(reg.InputError, match=r"'test.csv', line 2.*no label 'a\.'. Did you mean 'a'.*data\.labels"):
        reg.TabularDataModule(write("t.csv"), "kind", **options).setup()
    data = reg.TabularDataModule("t.csv", "kind", labels={"a.": "a", "b.": "b"}, **options)
    assert everything(data.test_dataloader())[1].tolist() == [0, 1] * 30


def test_a_quote_that_is_never_closed_does_not_swallow_rows():
    Path("t.csv").write_text('text,label\nfine,a\n"unclosed,b\nlost,a\n')
    with pytest.raises(reg.InputError, match="line 3: a quote is out of place"):
        texts_of("t.csv", ["text"])


def test_real_files(real_data):
    for file in (real_data / "formats/csv/csvs").iterdir():
        expected = json.loads((real_data / f"formats/csv/json/{file.stem}.json").read_text())
        columns = texts_of(file, list(expected[0]))
        assert columns == {name: [row[name].strip().replace("\r", "") for row in expected] for name in expected[0]}
    wine = reg.TabularDataModule(real_data / "wine-quality/winequality-red.csv", "quality")
    assert (len(wine.encoder.numbers), len(set(wine.index.groups))) == (11, 1599 - 240)
