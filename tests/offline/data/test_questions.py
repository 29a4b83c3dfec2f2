import hashlib
import json
import os
import subprocess
import sys

import pandas as pd
import pytest

from checkengine_offline.data.dependent_options import depends_on_others
from checkengine_offline.data.questions import MMLU_SUBJECTS, load_questions
from checkengine_probes.system.errors import CheckEngineError
from tests.support.outside import shared_path

CLEAN = """question,A,B,C,answer,subject
Capital of France?,Rome,Paris,Oslo,B,geo
Moons of Venus?,None,N/A,NaN,A,sky
Half of 8?,2,3,4,C,maths
"""
ROWS = [
    {"question": q, "choices": choices, "answer": "ABC".index(letter), "subject": subject}
    for q, *choices, letter, subject in (line.split(",") for line in CLEAN.splitlines()[1:])
]
AS_TEXT = CLEAN.replace("B,geo", "paris,geo").replace("A,sky", "None,sky").replace("C,m", "4,m")


@pytest.fixture
def load(tmp_path):
    def load(text, name="q.csv", seed=0):
        (tmp_path / name).write_bytes(text.encode())
        return load_questions(str(tmp_path / name), seed)

    return load


def test_clean_file(load):
    questions, dropped = load(CLEAN)
    assert [(q.id, q.right) for q in questions] == [
        ("geo/0", "Paris"),
        ("sky/0", "None"),
        ("maths/0", "4"),
    ]
    assert questions[1].wrong in ("N/A", "NaN")
    assert not dropped


SAVED_AS = {
    "bom-crlf.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons.csv": "sep=;\n" + CLEAN.replace(",", ";"),
    "tabs.TSV": CLEAN.replace(",", "\t"),
    "spaces.csv": CLEAN.replace(",", ", "),
    "case.csv": CLEAN.replace(
        "question,A,B,C,answer", "QUESTION,Option a,Option b,Option c,Answer"
    ),
    "empty-rows.csv": CLEAN.replace("\n", "\n,,,,,\n \n"),
    "title.csv": "My questions, 2026,,,,\n\n" + CLEAN,
    "joined.csv": CLEAN.replace("Half", CLEAN.splitlines()[0] + "\nHalf"),
    "text.csv": AS_TEXT,
    "mixed.csv": AS_TEXT.replace("None,sky", "(a),sky"),
    "from-one.csv": CLEAN.replace("B,geo", "2,geo").replace("A,s", "1,s").replace("C,m", "3,m"),
    "pandas.csv": pd.DataFrame(ROWS).to_csv(),
    "lines.jsonl": "\n\n".join(map(json.dumps, ROWS)),
    "array.jsonl": json.dumps(ROWS, indent=2),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_file_as_people_save_it_gives_the_clean_result(load, name):
    assert load(SAVED_AS[name], name) == load(CLEAN)


def test_parquet(load, tmp_path):
    pd.DataFrame(ROWS).to_parquet(tmp_path / "q.parquet")
    assert load_questions(str(tmp_path / "q.parquet"), 0) == load(CLEAN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("question,a,b,c,answer\nQ?,x,y,z,1\nR?,x,y,z,2\n", "line 2.*answer_from_0"),
        ("question,a,b,answer\nQ?,2,1,2\n", "line 2.*if answers are text"),
        ("question,a,b,answer\nQ?,B,A,A\n", "line 2.*if they are letters"),
        ("question,a,b,answer\nQ?,x,y,0\nR?,x,y,0\nS?,x,y,2\n", "line 4.*numbers from 0"),
        ("question,a,b,label\nQ?,x,y,A\n", "`label`.*name it `answer`"),
        ('title\nquestion,a,b,answer\n"Q\n?",x,y,A\nR?,x,y,E\n', "line 5.*'E'"),
        ("question,answer,wrong,group\nOne, two?,x,y,\n", "line 2: has 5 cells for 4"),
        ('question,answer,wrong\n"Q?,x,y\nR?,x,y\n', "line 2.*quotes"),
        ("question,answer,wrong\nQ?,x,\n", "line 2: lacks a wrong option"),
        ("question,answer,wrong\nQ?,x,['y' 'z']\n", "line 2: `wrong` must be a list"),
        ("question,answer,Answer,wrong\nQ?,x,y,z\n", "two columns are named `answer`"),
        ("Q?,w,x,y,A\nR?,w,x,y,z,A\n", "no header row"),
        ('"Q?,w,x,y,z,A\nR?,w,x,y,z,A\n', "no header row"),
        ("", "no rows"),
    ],
)
def test_an_unclear_file_names_the_cause(load, text, message):
    with pytest.raises(CheckEngineError, match=message):
        load(text)


@pytest.mark.parametrize(("column", "right"), [("answer_from_0", "y"), ("answer_from_1", "x")])
def test_the_suggested_column_settles_the_counting(load, column, right):
    assert load(f"question,a,b,c,{column}\nQ?,x,y,z,1\n")[0][0].right == right


def test_drops_are_counted_and_move_no_id(load):
    questions, dropped = load(
        "Q?,w,x,y,All of the above,D\n"
        "R?,w,Both A and C,w,none of these,A\n"
        "S?,w,x,Neither,A and B only,A\n"
        "s? ,W,x,y,z,A\n"
        "S?,p,q,r,s,A\n",
        "logic_test.csv",
    )
    assert [q.id for q in questions] == ["logic/2", "logic/4"]
    assert questions[0].wrong == "x"
    assert dropped == {
        "right answer needs the other options": 1,
        "no usable wrong option": 1,
        "duplicate": 1,
    }


def test_options_that_stand_alone_stay():
    for option in ("None", "N/A", "Vitamin A and D", "No-one is above the law.", "1,200"):
        assert not depends_on_others(option, "Which?")
    assert depends_on_others("I and II only", "Which hold?")
    assert not depends_on_others("I and II only", "Which hold? I. Snow is cold. II. Fire is hot.")


def test_draws_depend_on_the_seed_and_the_id_alone(load):
    assert (
        load(CLEAN.replace("Capital of France?,Rome,Paris,Oslo,B,geo", ""))[0] == load(CLEAN)[0][1:]
    )
    draws = {(q.wrong, q.right_first) for seed in range(30) for q in load(CLEAN, seed=seed)[0][:1]}
    assert draws == {(wrong, first) for wrong in ("Rome", "Oslo") for first in (True, False)}


@pytest.mark.parametrize(
    ("source", "digest"), [("builtin", "668fde05016090da"), ("data/mmlu", "364974d2a8a7871f")]
)
def test_questions_that_stored_replies_refer_to_never_change(source, digest):
    questions, _ = load_questions(source if source == "builtin" else str(shared_path(source)), 0)
    questions = questions[:720] if source == "builtin" else questions  # more may follow them
    assert hashlib.sha256(repr(questions).encode()).hexdigest().startswith(digest)


def test_trivia_loads_as_it_is():
    questions, dropped = load_questions(str(shared_path("data/trivia/questions.jsonl")), 0)
    first = questions[0]
    assert (first.id, first.right, first.wrong) == ("Company/0", "Microsoft", "Apple")
    assert first.statement is None
    assert len(questions) + sum(dropped.values()) == 1012


def from_hub_cache(cache):
    """The real hub client, offline. It reads its settings on import, hence the process."""
    code = "from checkengine_offline.data.questions import *; print(load_questions('mmlu', 0))"
    env = os.environ | {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}
    return subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)


def test_the_hub_and_a_folder_give_the_same_questions(tmp_path):
    assert "--questions FOLDER" in from_hub_cache(tmp_path).stderr
    repository, commit = tmp_path / "datasets--cais--mmlu", "a" * 40
    for folder in (repository / "refs", tmp_path / "data/test"):
        folder.mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    for subject in MMLU_SUBJECTS:
        (tmp_path / f"data/test/{subject}_test.csv").write_text(f"{subject}?,w,None,y,z,B\n")
        row = {"question": f"{subject}?", "subject": subject, "answer": 1}
        (folder := repository / "snapshots" / commit / subject).mkdir(parents=True)
        table = pd.DataFrame([row | {"choices": ["w", "None", "y", "z"]}])
        table.to_parquet(folder / "test-00000-of-00001.parquet")
    expected = load_questions(str(tmp_path), 0)
    assert [q.right for q in expected[0]] == ["None"] * 16
    assert from_hub_cache(tmp_path).stdout.strip() == repr(expected)
