import csv
import io
import json
import os
import random
import re
import unicodedata

import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsewise.course.graph import GraphError, read_graph
from sparsewise.course.graph import rows as rows_module

NUMBERS = [*map(str, range(1, 25)), "007"]
WORDS = ["Zoë", "Köln", "O'Neil", "NA", *(a + b for a in "BCDFG" for b in ("an", "el", "ip", "os"))]


def make_edges(names, types=("1", "2"), count=120):
    rng = random.Random(0)
    return [(rng.choice(types), *rng.sample(names, 2)) for _ in range(count)]


def lines(rows, separator=" ", end="\n"):
    return "".join(separator.join(row) + end for row in rows)


def as_csv(rows, **options):
    buffer = io.StringIO()
    csv.writer(buffer, **options).writerows(rows)
    return buffer.getvalue()


def write(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.fixture
def read(tmp_path):
    return lambda content, **options: read_graph(write(tmp_path / "edges.txt", content), **options)


def named(graph, part):
    return [(graph.edge_types[t], graph.nodes[a], graph.nodes[b], *rest) for t, a, b, *rest in part.tolist()]


def contents(graph):
    return [named(graph, part) for part in (graph.train, graph.valid, graph.test)]


def true_edges(graph):
    rows = [row for part in contents(graph) for row in part if row[3:] != (0,)]
    return {(row[0], frozenset(row[1:3])) for row in rows}


HEADER = ("type", "source", "target")
FORMS = {
    "tabs": lambda e: lines(e, "\t"),
    "commas": lambda e: lines(e, ","),
    "double colons": lambda e: lines(e, "::"),
    "printed tuples": lambda e: "".join(f"({', '.join(row)})\n" for row in e),
    "JSON lists": lambda e: "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in e),
    "semicolons": lambda e: lines(e, ";"),
    "bars": lambda e: lines(e, " | "),
    "comma and space": lambda e: lines(e, ", "),
    "aligned": lambda e: "".join(f"  {t:>3} {a:>8} {b:<8}\n" for t, a, b in e),
    "crlf": lambda e: lines(e, end="\r\n"),
    "cr": lambda e: lines(e, end="\r"),
    "no last newline": lambda e: lines(e).rstrip(),
    "blank lines": lambda e: "\n" + lines(e, end="\n \n\n"),
    "bom": lambda e: lines(e).encode("utf-8-sig"),
    "utf-16": lambda e: lines(e, "\t", "\r\n").encode("utf-16"),
    "utf-32": lambda e: lines(e).encode("utf-32"),
    "windows-1252": lambda e: lines(e, ";").encode("cp1252"),
    "decomposed accents": lambda e: lines(e[:60]) + unicodedata.normalize("NFD", lines(e[60:])),
    "quoted": lambda e: as_csv(e, quoting=csv.QUOTE_ALL),
    "quoted with spaces": lambda e: as_csv(e, quoting=csv.QUOTE_ALL, delimiter=" "),
    "header": lambda e: lines([HEADER, *e], ","),
    "header with equal names": lambda e: "edge_type node node\n" + lines(e),
    "header in a comment": lambda e: "# src dst type\n" + lines([(a, b, t) for t, a, b in e]),
    "other column order": lambda e: lines([("Head", "Relation", "Tail"), *((a, t, b) for t, a, b in e)], ","),
    "index and weight": lambda e: (
        ",type,source,target,weight\n" + lines([(str(i), *row, "0.5") for i, row in enumerate(e)], ",")
    ),
    "decimal commas": lambda e: "type;source;target;weight\n" + lines([(*row, "0,5") for row in e], ";"),
    "titles": lambda e: "My graph\nExported 2024-01-05, by me\n\n" + lines(e),
    "title that names columns": lambda e: "Links from products to products\n" + lines(e),
    "title and header": lambda e: "My graph,,\n,,\n" + lines([HEADER, *e], ","),
    "excel separator line": lambda e: "sep=;\n" + lines(e, ";"),
    "empty rows and columns": lambda e: ",,,,\n" + lines([("", *row, "") for row in e], ",") + ",,,,\n",
    "comments": lambda e: "% made today\n" + lines(e[:9]) + "# 1 2 3\n// more\n" + lines(e[9:]),
    "typed header": lambda e: "type:token\tsrc_id:token\tdst_id:token\n" + lines(e, "\t"),
    "remarks": lambda e: lines([(*HEADER, "Remarks"), (*e[0], "new"), *e[1:]], ","),
    "triples": lambda e: lines([(a, t, b) for t, a, b in e], "\t"),
    "networkx": lambda e: lines([(*row, "{}") for row in e]),
    "weights without a header": lambda e: lines([(*row, f"{i}.5") for i, row in enumerate(e)]),
    "code fence": lambda e: f"```csv\n{lines(e)}```\n",
    "two exports joined": lambda e: b"".join(
        lines([HEADER, *part], ",").encode("utf-8-sig") for part in (e[:50], e[50:])
    ),
    "header with another separator": lambda e: "type,source,target\n" + lines(e),
    "weights on some lines": lambda e: lines(
        [(*HEADER, "weight"), *e[:60], *((*r, "2") for r in e[60:])], ","
    ),
    "reversed and repeated": lambda e: lines([(t, b, a) for t, a, b in e[::-1]] + e),
}


@pytest.mark.parametrize("names", [NUMBERS, WORDS], ids=["numbers", "words"])
@pytest.mark.parametrize("form", FORMS)
def test_files_as_people_save_them_equal_the_clean_one(read, form, names):
    edges = make_edges(names)
    graph = read(FORMS[form](edges))
    assert true_edges(graph) == {(t, frozenset(ends)) for t, *ends in edges}
    assert contents(graph) == contents(read(lines(edges)))


ids = st.text(st.sampled_from("ab07 ,;|\"'#%é東😀"), min_size=1, max_size=6).map(str.strip).filter(bool)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.lists(ids, min_size=20, max_size=20, unique=True),
    st.sampled_from("\t,; "),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_quoted_id_survives(tmp_path_factory, names, separator, encoding):
    edges = make_edges(names)
    content = as_csv([HEADER, *edges], delimiter=separator, quoting=csv.QUOTE_ALL).encode(encoding)
    path = write(tmp_path_factory.mktemp("ids") / "edges.csv", content)
    graph = read_graph(path, lines="2-")  # or it would ask about a rare id such as "%"
    assert true_edges(graph) == {(t, frozenset(ends)) for t, *ends in edges}


def test_ids_are_text(read):
    graph = read(lines(make_edges([*NUMBERS, "7.0", "NaN", "ivy", "Ivy"])))
    assert {"007", "7", "7.0", "NaN", "ivy", "Ivy"} <= set(graph.nodes)
    assert "kept 2 pairs of look-alike ids apart, such as '7' and '7.0'" in graph.notes
    assert "took ['NaN'] for ids, not for missing values" in graph.notes


def test_ids_with_spaces_need_no_quotes_between_other_separators(read):
    names = [f"{word} Lee" for word in WORDS]
    for content in lines(make_edges(names), "\t"), lines([HEADER, *make_edges(names)], ","):
        assert read(content).nodes == sorted(names)
        assert read(content.replace(" ", "\xa0", 5)).nodes == sorted(names)


@pytest.mark.parametrize("separator", [";", "|", "\t"])
def test_ids_may_hold_commas_and_spaces_here_and_there(read, separator):
    names = [word + ["", ", The", " II", " (1999)"][number % 4] for number, word in enumerate(WORDS)]
    assert read("Links from a to b\n" + lines(make_edges(names), separator)).nodes == sorted(names)


def test_ids_that_a_spreadsheet_rounded_are_pointed_out(read):
    graph = read(lines(make_edges([*NUMBERS, "1.23E+11"])))
    assert "a spreadsheet may have rounded and merged ids such as '1.23E+11'" in graph.notes


def test_two_columns_are_one_edge_type(read):
    pairs = [edge[1:] for edge in make_edges(NUMBERS)]
    graph = read("user friend\n" + lines(pairs))
    assert true_edges(graph) == {("edge", frozenset(pair)) for pair in pairs}


def test_a_first_edge_that_looks_like_a_header_is_kept(read):
    pairs = [("u", "v"), *(edge[1:] for edge in make_edges([*WORDS, "u", "v"]))]
    assert true_edges(read(lines(pairs))) == {("edge", frozenset(pair)) for pair in pairs}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "names", [[*NUMBERS, "é"], [a + b for a in "éèüßñ" for b in "é$<>ø"]], ids=["one", "all"]
)
def test_ids_that_look_like_no_language_keep_their_spelling(read, encoding, names):
    assert read(lines(make_edges(names)).encode(encoding)).nodes == sorted(names)


def purchases(user="{}", item="{}"):
    rng = random.Random(0)
    return [(user.format(u), item.format(i)) for u in range(1, 101) for i in rng.sample(range(1, 151), 15)]


@pytest.mark.parametrize(
    ("header", "form", "columns", "kinds"),
    [
        ("user_id,item_id", "{},{}", "", ("user", "item")),
        ("userId,movieId,rating,timestamp", "{},{},4.5,964982703", "", ("user", "movie")),
        ("price,user_id,item_id", "9,{},{}", "", ("user", "item")),
        ("order_id,user_id,item_id", "5,{},{}", "", ("user", "item")),
        ("user_id:token,item_id:token,rating:float", "{},{},3", "", ("user", "item")),
        ("# uid,iid", "{},{}", "", ("uid", "iid")),
        ("", "{},{}", "user,item", ("user", "item")),
        ("", "{},3,{}", "pupil, -, club", ("pupil", "club")),
        ("source,target", "{},{}", "user,item", ("user", "item")),
        ("user,shop,item,book", "{},1,2,{}", "book,user", ("user", "book")),
    ],
)
def test_users_and_items_with_the_same_numbers_stay_apart(read, header, form, columns, kinds):
    graph = read("\n".join([header, *(form.format(*pair) for pair in purchases())]), columns=columns)
    assert true_edges(graph) == untyped(purchases(*(f"{kind}:{{}}" for kind in kinds)))


def test_a_column_before_users_and_items_is_the_type(read):
    graph = read("action,user,item\n" + lines([("view", *pair) for pair in purchases("u{}", "i{}")], ","))
    assert graph.edge_types == ["view"] and "u1" in graph.nodes


def test_the_first_edges_are_shown_as_they_were_understood(read):
    graph = read("Sales\n\nuser;price;item\n" + lines([(u, "9", i) for u, i in purchases()], ";"))
    user, item = purchases()[0]
    assert 'With columns="user,-,item"' in repr(graph)
    assert f"line 4: 'user:{user}' – 'item:{item}', of type 'edge'" in repr(graph)
    assert "skipped 1 lines of edges.txt, from line 1: 'Sales'" in graph.notes


EDGES = make_edges(NUMBERS)
TOP, REST = lines(EDGES[:4], ","), lines(EDGES[4:], ",")
PAIRS, NAMED_PAIRS = ([edge[1:] for edge in make_edges(names)] for names in (NUMBERS, WORDS))
TYPED = {(t, frozenset(ends)) for t, *ends in EDGES}
PLAYS = [(f"u{u}", f"i{i % 45}") for u in range(20) for i in range(2 * u, 2 * u + 30)]
TRACKS = [(user, item.replace("i1", "Track # 1")) for user, item in PLAYS]


def untyped(pairs):
    return {("edge", frozenset(pair)) for pair in pairs}


@pytest.mark.parametrize(
    ("content", "pairs"),
    [
        ("user1,user2\n" + lines(PAIRS, ","), PAIRS),
        ("Von;Nach\n" + lines(PAIRS, ";"), PAIRS),
        ("# FromNodeId\tToNodeId\n" + lines(PAIRS, "\t"), PAIRS),
        ("user,item\n" + lines(TRACKS, ","), TRACKS),
    ],
    ids=["numbered names", "unknown names", "SNAP", "# in ids"],
)
def test_two_columns_need_no_help(read, content, pairs):
    assert true_edges(read(content)) == untyped(pairs)


@pytest.mark.parametrize(("columns", "doubted"), [("", True), ("node,node", False)])
def test_shared_ids_are_one_node_with_a_note_unless_that_was_said(read, columns, doubted):
    graph = read(lines(PAIRS), columns=columns)
    assert true_edges(graph) == untyped(PAIRS)
    assert any('set columns="user,item"' in note for note in graph.notes) == doubted


# The file, the words beside each choice that its owner would take, and the right graph.
APART = untyped(purchases("user:{}", "item:{}"))
BASKETS = {f"u{u}": [f"i{i}" for i in range(u, u + 9 + u % 7)] for u in range(40)}
BOUGHT = untyped((user, item) for user, items in BASKETS.items() for item in items)
AMBIGUOUS = {
    "numbered apart": (lines(purchases()), ["two kinds"], APART),
    "numbered apart under source,target": ("source target\n" + lines(purchases()), ["two kinds"], APART),
    "one kind after all": (
        lines(purchases()),
        ["one kind"],
        untyped(pair for pair in purchases() if pair[0] != pair[1]),
    ),
    "user item stars": (
        lines((*pair, str(i % 5)) for i, pair in enumerate(purchases())),
        ["1 and 2 hold the nodes", "two kinds"],
        APART,
    ),
    "user item plays": (
        lines((*pair, str(i * 7)) for i, pair in enumerate(PLAYS)),
        ["1 and 2 hold the nodes"],
        untyped(PLAYS),
    ),
    "type or weight": (lines((a, b, t) for t, a, b in EDGES), ["column 3 the edge's type"], TYPED),
    "unknown names": ("Art,Von,Nach\n" + TOP + REST, ["column 1 the edge's type"], TYPED),
    "label as type": ("label,from,to\n" + TOP + REST, ["its type"], TYPED),
    "total": ("a,b\n" + lines([*PLAYS, ("Total", "600")], ","), ["leave out"], untyped(PLAYS)),
    "missing value": (TOP + "1,#N/A,5\n" + REST, ["leave out"], TYPED),
    "edge made a comment": (TOP + "#1,6,5\n" + REST, ["leave out"], TYPED),
    "short line": (TOP + "1,5\n" + REST, ["leave out"], TYPED),
    "long line": (TOP[:-1] + ",new\n" + REST, ["ignore the rest"], TYPED),
    "counts": ("25 120\n" + lines(PAIRS), ["leave out"], untyped(PAIRS)),
    "title of three words": ("Shop,graph,2019\n" + TOP + REST, ["column 1 the edge's type"], TYPED),
    "header of words": ("who whom\n" + lines(NAMED_PAIRS), ["leave out"], untyped(NAMED_PAIRS)),
    "rare id": (
        TOP + "1,5,x\n1,x,6\n1,x,7\n" + REST,
        ["every line"],
        TYPED | {("1", frozenset(("x", n))) for n in "567"},
    ),
    "a user and its items": (lines((u, *items) for u, items in BASKETS.items()), ["neighbours"], BOUGHT),
    "its items after a tab": (
        lines(((user, ",".join(items)) for user, items in BASKETS.items()), "\t"),
        ["neighbours"],
        BOUGHT,
    ),
    "its items as pandas saves a list": (
        as_csv([("user", "items"), *BASKETS.items()]),
        ["neighbours"],
        BOUGHT,
    ),
}


@pytest.mark.parametrize("case", AMBIGUOUS)
def test_following_the_advice_gives_the_right_graph(read, case):
    content, answers, expected = AMBIGUOUS[case]
    options = {}
    for answer in answers:
        with pytest.raises(GraphError, match=r"edges\.txt, line \d") as caught:
            read(content, **options)
        name, value = re.search(rf'(?m)^  (columns|lines)="(.*)" .*{answer}', str(caught.value)).groups()
        options[name] = value
    assert true_edges(read(content, **options)) == expected


@pytest.mark.parametrize("one_a_line", [True, False])
def test_the_advice_for_json_converts_it(read, tmp_path, monkeypatch, one_a_line):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(GraphError, match="this is JSON") as caught:
        read(pandas.DataFrame(EDGES, columns=HEADER).to_json(orient="records", lines=one_a_line))
    exec(str(caught.value).partition("convert it with ")[2], {"pandas": pandas, "path": "edges.txt"})
    assert true_edges(read_graph("edges.csv")) == TYPED


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": "type,node"}, "must name two columns of nodes"),
        ({"columns": "node,node"}, "has more than 2 columns"),
        ({"columns": "-,-,node,node"}, "lacks one of the columns"),
        ({"columns": True}, "must be text"),
        ({"lines": "two"}, "not a list of line numbers"),
        ({"lines": "500-"}, "no edges in lines='500-'"),
    ],
)
def test_parameters_that_do_not_fit_are_refused(read, options, message):
    with pytest.raises(GraphError, match=message):
        read(TOP + REST, **options)


BROKEN = {
    "empty cell": (TOP + "1,,5\n" + REST, "line 5: '1,,5' lacks"),
    "line numbers count blanks": ("\n# hi\n" + TOP + "1\n" + REST, "line 7: '1' lacks"),
    "a lost comma": (lines(EDGES, ", ") + "1, 5 6\n", "line 121: '1, 5 6' lacks"),
    "two separators": (lines(EDGES[:-1], "\t") + lines(EDGES[-1:]), "line 120: .* check its separator"),
    "open quote": (TOP + '1,"5,6\n' + REST, "line 5: .* quote a whole id"),
    "one column": ("a\nb\n", "cannot be split into columns"),
    "binary": (TOP + "\0\n" + REST, "not plain text"),
    "workbook": (b"PK\x03\x04\x14\0....", "not plain text"),
    "empty": ("", "there are no edges"),
    "only a header": ("source,target\n", "there are no edges"),
    "tiny": (lines([HEADER, *make_edges(WORDS)[:10]]), "too few edges"),
    "complete graph": (lines((str(a), str(b)) for a in range(9) for b in range(a)), "nothing to score"),
    "too many types": (lines([HEADER, *((f"t{i}", "a", "b") for i in range(150))]), "limit is 100"),
}


@pytest.mark.parametrize("case", BROKEN)
def test_a_broken_or_ambiguous_file_is_named_with_line_and_cause(read, case):
    content, message = BROKEN[case]
    with pytest.raises(GraphError, match=rf"edges\.txt.*{message}"):
        read(content)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from([*'12a ,;\t"#\n\n\r\ufeff', "source", "target", "type", TOP, REST]), max_size=12)
)
def test_any_text_gives_a_graph_or_a_message(tmp_path_factory, pieces):
    path = write(tmp_path_factory.mktemp("any") / "edges.txt", "".join(pieces))
    try:
        assert len(read_graph(path).test) > 0
    except GraphError as error:
        assert str(error).startswith(str(path))


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    with open(tmp_path / "big.txt", "wb") as file:
        file.truncate(rows_module.MAX_BYTES + 1)
    with pytest.raises(GraphError, match=r"big\.txt: .* the limit is 1,000,000,000"):
        read_graph(tmp_path / "big.txt")


def test_a_file_that_would_exhaust_memory_is_refused_unparsed(read, monkeypatch):
    monkeypatch.setattr(rows_module, "free_memory", lambda device: 10**8)
    with pytest.raises(GraphError, match=r"edges\.txt: it needs 0.7 GB of memory, and 0.1 is free"):
        read("a b\n" * 1_000_000)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_refused_instead_of_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe.txt")
    with pytest.raises(GraphError, match=r"pipe\.txt: this is not a regular file"):
        read_graph(tmp_path / "pipe.txt")


def test_a_missing_relative_path_names_the_folder_tried(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(GraphError) as caught:
        read_graph("edges.csv")
    assert f"A relative path starts from {tmp_path}" in str(caught.value)


def test_a_missing_path_is_named(tmp_path):
    with pytest.raises(GraphError, match=r"nowhere\.csv: No such file"):
        read_graph(tmp_path / "nowhere.csv")


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "train.txt", "x a b\nx b c\nx c d\nx d e\nx e f\nx f g\n")
    write(tmp_path / "valid.txt", "x a c 1\nx a g 0\n")
    write(tmp_path / "test.txt", "x b d 1\nx b g 0\nx a new 1\nx other new 0\nx c b 1\n")
    return tmp_path


def test_a_folder_keeps_its_split_and_reports_unseen_nodes_and_leaks(folder):
    graph = read_graph(folder)
    assert graph.nodes == list("abcdefg")
    assert named(graph, graph.valid) == [("x", "a", "c", 1), ("x", "a", "g", 0)]
    assert named(graph, graph.test) == [("x", "b", "d", 1), ("x", "b", "g", 0), ("x", "c", "b", 1)]
    assert graph.unseen_nodes == ["new", "other"]
    assert "2 test nodes are unseen in training" in repr(graph)
    assert "left out 2 of 5 test pairs: a node has no training edge" in graph.notes
    assert "1 of the 2 test edges are training edges too; kept" in graph.notes


def test_every_node_without_a_training_edge_is_counted(folder):
    write(folder / "valid.txt", "x a c 1\nx a g 0\nx a only_here 1\n")
    write(folder / "train.txt", (folder / "train.txt").read_text() + "x loop loop\n")
    graph = read_graph(folder)
    assert graph.left_out_nodes == ["loop", "new", "only_here", "other"]
    assert "4 more nodes have no training edge" in repr(graph)


def test_a_folder_of_users_and_items_follows_each_files_own_header(tmp_path):
    write(tmp_path / "train.csv", "user,item\n1,1\n1,2\n2,2\n2,3\n3,3\n")
    write(tmp_path / "valid.csv", "item,user,label\n3,1,1\n1,2,0\n")
    write(tmp_path / "test.csv", "1,3,1\n2,1,0\n")
    graph = read_graph(tmp_path)
    expected = [("edge", "user:1", "item:3", 1), ("edge", "user:2", "item:1", 0)]
    assert named(graph, graph.valid) == named(graph, graph.test) == expected


def test_a_folder_whose_non_edges_lie_within_one_side_is_pointed_out(folder):
    write(folder / "test.txt", "x a d 1\nx a c 0\nx a f 0\n")
    assert any("1 of its 2 test non-edges lie within one" in note for note in read_graph(folder).notes)


def test_each_file_of_a_folder_may_have_its_own_form(folder):
    expected = contents(read_graph(folder))
    (folder / "valid.txt").unlink()
    write(folder / "Val.CSV", "Label;From;To;Type\r\nTRUE;a;c;x\r\nFALSE;a;g;x\r\n".encode("utf-16"))
    assert contents(read_graph(folder)) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("valid.txt", "x a c 1\nx a g 2\n", r"valid\.txt, line 2: .* has the label '2'"),
        (
            "valid.txt",
            "x a c 1\nz a g 0\n",
            r"valid\.txt, line 2: 'z a g 0' has a type that no training edge has",
        ),
        ("test.txt", "x a c\nx a g\n", r"test\.txt, line 1: .* and a label"),
        ("test.txt", "type source target\nx a c\n", r"test\.txt, line 2: .* and a label"),
        ("test.txt", "x a c 1\nx a g 1\n", "no edge type has both a test edge and a non-edge"),
        ("test.txt", "x p q 1\nx p r 0\n", "2 of 2 pairs name another node"),
        ("test.csv", "", r"both test\.csv and test\.txt"),
        ("valid.txt", None, r"there is no valid\.txt"),
    ],
)
def test_a_broken_folder_is_refused(folder, name, content, message):
    (folder / name).unlink() if content is None else write(folder / name, content)
    with pytest.raises(GraphError, match=message):
        read_graph(folder)
