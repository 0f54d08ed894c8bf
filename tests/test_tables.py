"""The CSV readers, on files as people and spreadsheets save them."""

import gzip

import pytest

from benchmarks.datasets.ballots import read_ballots
from examples.texts import read_texts
from labelnoise_toolkit.tables import tidy_labels

TEXTS = 'text,noisy_label,clean_label,split\n"a, b",x,x,train\nc,y,y,test\nd,y,,validation\n'
VOTES = "image,p,q,r\na.png,cat,cat,cat\nb.png,dog,dog,dog\nc.png,cat,,dog\n"
RESAVED = {
    "as it is": lambda text: text,
    "semicolons": lambda text: text.replace(",", ";").replace("; ", ", "),
    "tabs": lambda text: text.replace(",", "\t").replace("\t ", ", "),
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "trailing commas": lambda text: text.replace("\n", ",\n").replace(",\n", "\n", 1),
    "title and blank rows": lambda text: "Labels, March\n\n" + text + ",,,\n",
    "capital headings": lambda text: text[: text.index("\n")].title().replace(",", ", ") + text[text.index("\n") :],
    "other case": lambda text: text.replace("test", "Test").replace("y,y", "y,Y.").replace("g,dog\n", "g,Dog.\n"),
    "NA": lambda text: text.replace(",,", ",NA,"),
    "-1": lambda text: text.replace(",,", ",-1,"),
    "notes": lambda text: text.replace("\n", ",ask again\n").replace("ask again", "notes", 1),
    "repeated header": lambda text: text + text[: text.index("\n")],
}


@pytest.fixture
def saved(tmp_path):
    def save(content, name="table.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    for name in "abc":
        save(b"", f"{name}.png")
    return save


@pytest.mark.parametrize("form", RESAVED)
def test_every_form_of_a_file_reads_the_same(form, saved):
    table, classes = read_texts(saved(RESAVED[form](TEXTS)))
    expected = [["a, b", "x", "x", "train"], ["c", "y", "y", "test"], ["d", "y", "", "validation"]]
    assert classes == ["x", "y"] and table.to_numpy().tolist() == expected
    expected = {"a.png": ("cat",) * 3, "b.png": ("dog",) * 3, "c.png": ("cat", None, "dog")}
    assert read_ballots(saved(RESAVED[form](VOTES))) == expected


def test_a_compressed_file_and_a_path_in_the_last_column_are_read(saved):
    assert len(read_texts(saved(gzip.compress(TEXTS.encode()), "table.csv.gz"))[0]) == 3
    ballots = read_ballots(saved(",p,q,image\n0,1,1.0,a.png\n1,0,0,b.png\n"))
    assert ballots == {"a.png": ("1", "1"), "b.png": ("0", "0")}


@pytest.mark.parametrize(
    ("read", "content", "message"),
    [
        (read_texts, TEXTS.replace("c,y", "é,y").encode("cp1252"), "CSV UTF-8"),
        (read_texts, TEXTS.replace('"', ""), "Line 2 .* more cells"),
        (read_texts, TEXTS.replace("c,y", '"c,y'), "Line 3 .* stray quote"),
        (read_texts, TEXTS.replace("test", "holdout"), "Line 3 .* 'holdout'"),
        (read_texts, TEXTS.replace("noisy_", ""), "needs a header with"),
        (read_ballots, "image,p,q,quality\na.png,cat,cat,blurry\nb.png,dog,dog,\n", "column 'quality'"),
        (read_ballots, VOTES[VOTES.index("a.png") :], "Put a header"),
        (read_ballots, VOTES + "a.png,dog,dog,dog\n", "Line 5 .* repeats"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(read, content, message, saved):
    with pytest.raises((ValueError, SystemExit), match=message):
        read(saved(content))


@pytest.mark.parametrize(
    ("cells", "classes"),
    [("-1 1", "-1 1"), ("-2 -1 0", "-2 -1 0"), ("-1 0 1 2", "0 1 2"), ("none hate", "none hate"), ("None 0 1", "0 1")],
)
def test_a_mark_is_a_gap_or_a_class_as_the_other_labels_show(cells, classes):
    assert [name for name in tidy_labels(cells.split()).values() if name] == classes.split()


@pytest.mark.parametrize("cells", ["-1 0 1", "NA EU", "None Mild"])
def test_a_mark_that_could_be_either_must_be_declared(cells):
    mark = cells.split()[0]
    with pytest.raises(ValueError, match="could be a class"):
        tidy_labels(cells.split())
    assert [tidy_labels(cells.split(), missing)[mark] for missing in ([], [mark])] == [mark, None]
