"""Labels in a table."""

import csv
import io
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from imagenet18.errors import UsageError
from tests.support.layouts import JPEG, counts, write
from training.packing.layout import ReadOptions
from training.packing.recognise import recognise
from training.packing.tables import ImageIndex, read_table
from training.tools.prepare import prepare

LABELS = {"1.jpg": "cat", "2.jpg": "café", "my 3.jpg": "cat", "4.jpg": "café", "5.jpg": "cat"}
ROWS = "".join(f"{name},{label}\n" for name, label in LABELS.items())


def files(root, *names):
    for name in names:
        write(root / name, JPEG)
    return root


def read(tmp_path, table, **options):
    """Returns each image's label, and the warnings."""
    write(tmp_path / "t.csv", table if isinstance(table, bytes) else table.encode())
    options = ReadOptions(labels=[str(tmp_path / "t.csv")], scoring=True, **options)
    layout = recognise(str(files(tmp_path / "flat", *LABELS)), options)
    return {sample.name: sample.key for sample in layout.samples("validation")}, layout.warnings


@pytest.mark.parametrize(
    "table",
    [
        ROWS,
        ("File;Breed\n" + ROWS.replace(",", ";")).replace("\n", "\r\n").encode("cp1252"),
        ("sep=\t\nMy pets\t\n\t\nfile\tlabel\n" + ROWS.replace(",", "\t") + "\t\n").encode(
            "utf-16"
        ),
        ("label,id\n" + "".join(f'" {v} ",{k[:-4]}\n' for k, v in LABELS.items())).encode(
            "utf-8-sig"
        ),
        ",file,breed\n" + "".join(f"{n},{row}\n" for n, row in enumerate(ROWS.splitlines(), 1)),
        "path,by,Class Name\n"
        + "".join(f"C:\\pets\\{k.upper()},me,{v}\n" for k, v in LABELS.items()),
        ROWS.replace(",", " "),
        "file,cat,café\n" + ROWS.replace("cat", "1.0,0").replace("café", "0,1"),
        f"file,label\n{ROWS}file,label\n{ROWS}",
    ],
)
def test_a_table_as_it_was_saved(tmp_path, table):
    assert read(tmp_path, table) == (LABELS, [])


@given(
    st.lists(st.text('ab ,;"é=', min_size=1).map(str.strip).filter(bool), min_size=3, max_size=3),
    st.sampled_from(",;\t"),
    st.booleans(),
)
def test_what_csv_writes_is_read_back(labels, delimiter, class_first):
    images = [f"dir/{number}.png" for number in range(3)]
    rows = [("file", "label"), *zip(images, labels, strict=True)]
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(
        row[::-1] if class_first else row for row in rows
    )
    found = read_table(text.getvalue(), "t", ImageIndex(images), None, [])
    assert [(*row.images, row.label) for row in found] == rows[1:]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("file,breed,by\n" + ROWS.replace("\n", ",me\n"), "could hold the classes: breed, by"),
        ("0.jpg,cat\n" + ROWS, r"1 row with no image .*'0\.jpg' \(line 1\)"),
        (ROWS + "1.png,cat\n", r"'1\.png' \(line 6\)"),
        (ROWS + "1.jpg,dog\n", "line 6: 1.jpg is 'dog' .* already 'cat'"),
        ("file,label,split\n1.jpg,cat,train\n2.jpg,cat,later\n", "line 3: 'later' is no split"),
        ("left,right,label\n1.jpg,2.jpg,cat\n", "columns 1 and 2 could each name the images"),
        ("file,label,weight\n1.jpg,,4.5\n2.jpg,,3.5\n", "the column label is empty"),
        ("file,breed,by\n1.jpg,pug,me\n2.jpg,lab,me\n", "could hold the classes: breed, by"),
        (
            "file label\n1.jpg golden eagle\n2.jpg cat\n",
            "line 2: it has more cells than the header",
        ),
        ("file,label\n1.jpg,cat\n2.jpg,cat, wild\n", "line 3: it has more cells"),
        ("file,cat,dog\n1.jpg,1,1\n2.jpg,0,1\n4.jpg,0,0\n", "could hold the classes: cat, dog"),
        (",file,breed\n0,1.jpg,\n1,2.jpg,\n", "no column of classes"),
        ("id,breed\n8,pug\n9,pug\n1,cat\n", r"2 rows with no image .*'8' \(line 2\)"),
        ("id,breed\npug_1,pug\n1,cat\n", r"'pug_1' \(line 2\)"),
        ("9,pug\n1,cat\n", r"'9' \(line 1\)"),
        ('file,label\n1.jpg,cat\n2.jpg,"dog\n4.jpg,cat\n\n', "line 3: the class goes on"),
        ("name,age\nTom,33\n", "no row with the name of an image"),
        (b"PK\x03\x04", "save it as CSV"),
    ],
)
def test_a_doubtful_table_is_refused(tmp_path, table, expected):
    with pytest.raises(UsageError, match=expected):
        read(tmp_path, table)


def test_the_ways_past_a_refusal_and_what_they_leave_out(tmp_path):
    table = "file,breed,by\n0.jpg,dog,me\n1.jpg,cat,me\n2.jpg,Cat,me\n4.jpg,,me\n"
    found, warnings = read(tmp_path, table, label_column="Breed", skip_bad=True)
    assert found == {"1.jpg": "cat", "2.jpg": "Cat"}
    for warning, named in zip(
        warnings, ("'0.jpg'", "4.jpg, 5.jpg, my 3.jpg", "Cat, cat"), strict=True
    ):
        assert named in warning


SPLIT = ["train/1.jpg", "train/2.jpg", "val/1.jpg", "test/1.jpg"]
FLAT = ["images/1.jpg", "images/2.jpg", "images/3.jpg"]


@pytest.mark.parametrize(
    ("images", "tables"),
    [
        (SPLIT, {"train.txt": "1.jpg a\n2.jpg b\n", "val.txt": "1.jpg b\n", "test.txt": "1.jpg 0"}),
        (SPLIT, {"labels.csv": "train/1.jpg,a\ntrain/2.jpg,b\nval/1.jpg,b\n"}),
        (SPLIT, {"train/metadata.csv": "1.jpg,a\n2.jpg,b\n", "val/metadata.csv": "1.jpg,b\n"}),
        (FLAT, {"train.txt": "1.jpg a\n2.jpg b\n", "val.txt": "3.jpg b\n", "labels.txt": "a\nb"}),
        (FLAT, {"train.csv": "id,label\n1,a\n2,b\n", "valid.csv": "id,label\n3,b\n"}),
        (FLAT, {"labels.csv": "file,kind,split\n1.jpg,a,train\n2.jpg,b,Train\n3.jpg,b,val\n"}),
        (FLAT, {"labels.csv": "file,kind,stage\n/up/1.jpg,a,train\n2.jpg,b,train\n3.jpg,b,val\n"}),
        (FLAT, {"labels.csv": "file,kind,is_valid\n1.jpg,a,False\n2.jpg,b,FALSE\n3.jpg,b,True\n"}),
        (
            [
                "train/a/images/1.jpg",
                "train/b/images/1.jpg",
                "val/images/v.jpg",
                "test/images/t.jpg",
            ],
            {"val/val_annotations.txt": "v.jpg\tb\t0\t0\t9\t9\n"},
        ),
    ],
)
def test_a_known_layout_needs_no_option(tmp_path, images, tables):
    root = files(tmp_path / "x/set", *images)
    for name, text in tables.items():
        write(root / name, text.encode())
    for source in (root, shutil.make_archive(tmp_path / "set", "gztar", tmp_path / "x")):
        assert counts(source) == ({"a": 1, "b": 1}, {"b": 1})
        assert recognise(str(source), ReadOptions()).warnings == []


def test_a_list_beside_class_folders_is_not_read_unasked(tmp_path):
    files(tmp_path, "train/a/1.jpg", "train/b/2.jpg", "val/a/3.jpg")
    write(tmp_path / "val.txt", b"3.jpg 0\n")
    assert counts(tmp_path) == ({"a": 1, "b": 1}, {"a": 1})


def test_a_name_that_two_images_have(tmp_path):
    write(files(tmp_path, *SPLIT) / "labels.csv", b"1.jpg,a\n2.jpg,b\n")
    with pytest.raises(UsageError, match=r"1\.jpg could be train/1\.jpg, val/1\.jpg"):
        counts(tmp_path)


def test_other_labels_make_another_pack(tmp_path):
    write(files(tmp_path / "d", *LABELS) / "labels.csv", ROWS.encode())
    arguments = str(tmp_path / "d"), str(tmp_path / "pack"), ["full"]
    found = prepare(*arguments, val_fraction=0.3)
    assert (found["classes"], found["train_images"], found["val_images"]) == (["café", "cat"], 3, 2)
    write(tmp_path / "d/labels.csv", ROWS.replace("cat", "dog").encode())
    with pytest.raises(UsageError, match="a pack of other data"):
        prepare(*arguments, val_fraction=0.3)


@pytest.mark.parametrize(
    ("table", "named"),
    [
        (ROWS.replace("café", "NA"), "no label; empty cells are left out: NA"),
        (ROWS.replace("1.jpg,cat", "1.jpg,cat café"), "each counts as one: cat café"),
        ("file,label,split\n" + ROWS.replace("\n", ",0\n"), "the column split"),
        ("file,by,breed\n" + ROWS.replace("\n", ",\n"), "column by of"),
        ("id,breed\nrex,pug\n" + ROWS, "line 2 of"),
    ],
)
def test_a_doubtful_table_that_can_be_read_gets_a_warning(tmp_path, table, named):
    (warning,) = read(tmp_path, table)[1]
    assert named in warning


def test_a_test_set_in_a_table(tmp_path):
    root, rows = files(tmp_path, *FLAT), ["1.jpg,a,1\n2.jpg,b,1\n", "3.jpg,b,0\n"]
    write(both := root / "blood_test.csv", "".join(["file,label,is_train\n", *rows]).encode())
    expected = ({"a": 1, "b": 1}, {"b": 1})
    assert counts(root, labels=[str(both)], val_on_test=True) == expected
    write(both, b"1.jpg,a\n2.jpg,b\n3.jpg,b\n")
    assert counts(root, labels=[str(both)], val_fraction=0.5) == expected
    both.unlink()
    for name, text in zip(("train", "test"), rows, strict=True):
        write(root / f"{name}.csv", f"file,label,by\n{text}".encode())
    with pytest.raises(UsageError, match="--val-on-test"):
        counts(root)
    assert counts(root, val_on_test=True) == expected


IN_TWO_FOLDERS = ["jan/1.jpg", "jan/2.jpg", "feb/3.jpg", "feb/4.jpg"]


@pytest.mark.parametrize(
    ("name", "table", "warned"),
    [
        ("labels.csv", "file,label\njan/1.jpg,a\njan/2.jpg,b\nfeb/3.jpg,a\nfeb/4.jpg,b\n", True),
        ("HAM_metadata.csv", "lesion;image;dx\nL;1;nv\nL;2;mel\nL;3;nv\nL;9;nv\n", True),
        ("list.txt", "jan/1.jpg 7\njan/2.jpg 7\nfeb/3.jpg 0\nfeb/4.jpg 0\n", False),
        ("noisy.csv", "path,noisy,true\n1.jpg,a,a\n2.jpg,b,a\n3.jpg,b,b\n4.jpg,b,b\n", False),
        ("README.txt", "Photographs, by month.\n", False),
        ("jan/1.txt", "1 0.5 0.5\n2 0.1 0.1\n", False),
    ],
)
@pytest.mark.parametrize("archive", [None, "gztar"])
def test_a_table_that_disagrees_with_the_folders_is_named(tmp_path, name, table, warned, archive):
    write((root := files(tmp_path / "d", *IN_TWO_FOLDERS)) / name, table.encode())
    source = shutil.make_archive(tmp_path / "a", archive, tmp_path, "d") if archive else str(root)
    warnings = recognise(source, ReadOptions(val_fraction=0.5)).warnings
    assert [f"{name} lists the images, but is not read" in w for w in warnings] == [True] * warned
    assert counts(source, val_fraction=0.5) == ({"jan": 1, "feb": 1},) * 2


def test_a_long_table_in_a_split_is_named_though_it_begins_as_the_folders_do(tmp_path):
    images = [f"{n // 1100}/{n}.jpg" for n in range(1300)]
    files(tmp_path / "val", "0/v.jpg")
    rows = "".join(f"{image},{'ab'[n >= 1200]}\n" for n, image in enumerate(images))
    write(files(tmp_path / "train", *images) / "metadata.csv", rows.encode())
    (warning,) = recognise(str(tmp_path), ReadOptions()).warnings
    assert "train/metadata.csv lists the images" in warning


@pytest.mark.parametrize("heading", ["", "Unnamed: 0"])
def test_pandas_row_numbers_are_not_the_images_names(heading):
    index = ImageIndex(["0.jpg", "1.jpg", "2.jpg"])
    rows = read_table(f"{heading},id,breed\n0,2,a\n1,0,b\n2,7,a\n", "t", index, None, [])
    assert [(row.images, row.label) for row in rows] == [
        (["2.jpg"], "a"),
        (["0.jpg"], "b"),
        ([], "a"),
    ]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("id,label\n0,1\n10,0\n7,0\n", [("000.jpg", "1"), ("010.jpg", "0"), ("007.jpg", "0")]),
        ("n,id,label\n0,007,a\n7,010,b\n10,000,b\n", [("007.jpg", "a"), ("010.jpg", "b")]),
        ("label,id\n#1 grade,007\n# sorted by hand,\nb,010\n", [("007.jpg", "#1 grade")]),
        (
            "id,fish,dog,target\n007,0,0,1\n010,1,0,0\n000,0,1,0\n",
            [("007.jpg", "target"), ("010.jpg", "fish")],
        ),
        ("id,benign,target\n007,0,1\n010,1,0\n000,1,0\n", [("007.jpg", "1"), ("010.jpg", "0")]),
    ],
)
def test_ids_and_classes_that_look_like_something_else(table, expected):
    rows = read_table(table, "t", ImageIndex(["000.jpg", "007.jpg", "010.jpg"]), None, [])
    assert [(*row.images, row.label) for row in rows][: len(expected)] == expected
    assert all(row.images for row in rows)
