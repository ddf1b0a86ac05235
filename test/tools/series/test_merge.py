"""Our merge beside git's, and beside a merge of the items that the lines spell."""

import random
import subprocess

import pytest

from batchrules_tools.series.merge import Conflict, contains, merge


def ours_or_none(path, *texts):
    try:
        return merge(path, *texts)
    except Conflict:
        return None


def gits_or_none(folder, base, ours, theirs):
    for name, text in {"ours": ours, "base": base, "theirs": theirs}.items():
        (folder / name).write_text(text)
    command = ["git", "merge-file", "--stdout", "ours", "base", "theirs"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return None if done.returncode else done.stdout


def spelled(table):
    entries = (
        f"- name: {name}()\n" + "".join(f"  {key}: {value}\n" for key, value in keys.items())
        for name, keys in table.items()
    )
    return "\n".join(entries)


def facts(text):
    """Each line, beside the entry that it is in."""
    found, entry = [], None
    for line in filter(None, text.splitlines()):
        entry = line if line.startswith("-") else entry
        found.append((entry, line))
    return found


def edited(table, rng):
    """Few names, keys and values, so that the sides meet, and lines repeat."""
    entries = [(name, dict(keys)) for name, keys in table.items()]
    for _ in range(rng.randint(1, 2)):
        at = rng.randrange(len(entries))
        keys, kind = entries[at][1], rng.choice(["add", "remove", "set", "set", "unset"])
        if kind == "add":
            entries.insert(at + rng.randint(0, 1), (rng.choice("wxyz"), {"self": rng.randrange(3)}))
        elif kind == "remove":
            del entries[at]
        elif kind == "set":
            keys[rng.choice(["self", "other", "result"])] = rng.randrange(3)
        elif keys:
            del keys[rng.choice(list(keys))]
    return dict(entries)


def test_random_tables(tmp_path):
    rng, beyond_git, conflicts = random.Random(0), 0, 0
    for _ in range(300):
        table = {name: {"self": rng.randrange(3)} for name in "abc"}
        texts = [spelled(t) for t in (table, edited(table, rng), edited(table, rng))]
        base, ours, theirs = (set(facts(text)) for text in texts)
        wanted = sorted((ours & theirs) | ((ours | theirs) - base))
        got, gits = ours_or_none("x.yaml", *texts), gits_or_none(tmp_path, *texts)
        assert ours_or_none("x.cpp", *texts) == gits
        if got is not None:
            assert gits in (None, got) and sorted(facts(got)) == wanted, texts
            keys = [(entry, line.partition(":")[0]) for entry, line in facts(got)]
            assert len(set(keys)) == len(keys), texts
        elif gits is not None:
            keys = [(entry, line.partition(":")[0]) for entry, line in facts(gits)]
            assert sorted(facts(gits)) != wanted or len(set(keys)) < len(keys), texts
        beyond_git += got is not None and gits is None
        conflicts += got is None
    assert beyond_git > 20 and conflicts > 20


def function(name, decorated=False):
    return "@skip\n" * decorated + f"def {name}():\n    check({name})\n\n"


F, G, H = map(function, "fgh")
ENTRY = "- name: a()\n  self: 1\n"


@pytest.mark.parametrize(
    "base,ours,theirs,merged",
    [
        ("a\n", "a\nb\n", "a\nc\n", "a\nb\nc\n"),
        ("a\nb\n", "A\nb\n", "a\nB\n", "A\nB\n"),
        ("[\n a\n b\n]\n", "[\n]\n", "[\n a\n c\n b\n]\n", "[\n c\n]\n"),
        (F, G + F, H + F, G + H + F),
        (F + G, G, F + H + G, H + G),
        (
            ENTRY,
            ENTRY + "\n- name: b()\n",
            ENTRY + "  out: 2\n",
            ENTRY + "  out: 2\n\n- name: b()\n",
        ),
    ],
)
def test_neighbouring_items_merge_in_lists_alone(base, ours, theirs, merged):
    assert merge("test/x.py", base, ours, theirs) == merged
    assert ours_or_none("x.cpp", base, ours, theirs) is None


@pytest.mark.parametrize(
    "base,ours,theirs",
    [
        ("a\n", "b\n", "c\n"),
        ("a\n", "a\nb", "a\nc\n"),
        ("a\n", "a\nb\nc\n", "a\nb\n"),
        ("a\0\n", "a\0\nb\n", "a\0\nc\n"),
        (F + G + H, F + H, F + function("g", decorated=True) + H),
        (F, G + F, function("f", decorated=True)),
        (F + G + H, F + H, F + G.replace("(g)\n", "(g)\n    more()\n") + H),
        ("if a:\n x\nif b:\n y\n", "if a:\n x\n", "if a:\n x\nif b:\n y\nelse:\n z\n"),
        ("f(\n a\n)\ng(\n b\n)\n", "f(\n a\n)\n", "f(\n a\n)\ng(\n b\n c\n)\n"),
        (F + G, function("test_a") + F + G, F + G + function("test_a")),
    ],
)
def test_no_line_is_joined_to_another_item_or_repeated(base, ours, theirs):
    assert ours_or_none("test/x.py", base, ours, theirs) is None
    assert ours_or_none("test/x.py", base, theirs, ours) is None


def test_our_line_in_another_entry_is_not_our_patch():
    other, line = ENTRY.replace("a()", "b()"), "  result: 2\n"
    assert contains(ENTRY + other, ENTRY + line + other, other + ENTRY + line)
    assert not contains(ENTRY + other, ENTRY + line + other, ENTRY + other + line)
