import gzip

import pytest
from typer.testing import CliRunner

from exprc import ExprcError
from exprc.cli import app
from exprc.cli.prompts import read_prompts
from tests.helpers import refused

WESTERN = [
    "café",
    "naïve",
    "Größe\nIt’s 5 €",
    "£5 is",
    "était",
    "ação",
    "Lo stream è già chiuso",
    "a",
    "Convert 20°C to °F",
    "5 ± 2 µm",
    "3 × 4 ÷ 2 =",
    "ÜBER",
    "A ½ cup\n two words",
]
JAPANESE = [
    "日本の首都は",
    "こんにちは\nありがとう",
    "むかしむかし、あるところに",
    "①番目の髙橋さん\n表示する",
    "Translate: 犬",
    "The capital of France is\n" * 500 + "東京はどこですか",
]
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]


def prompts(folder, data, *encoding):
    (path := folder / "prompts.txt").write_bytes(data)
    return list(read_prompts(path, *encoding).values())


@pytest.mark.parametrize("end", ["", "\n", "\r\n"])
@pytest.mark.parametrize(
    ("encoding", "texts"),
    [
        ("cp932", JAPANESE),
        ("cp1252", WESTERN),
        (
            "utf-8",
            [
                "\x1b[31mred\x1b[0m",
                "GIF89a is",
                "%PDF-1.7 — why?",
                "a+AGE-b",
                "<meta charset='shift_jis'> é",
                "😀",
                *JAPANESE,
            ],
        ),
        *((encoding, [*WESTERN, "日本の首都は\nOnce upon"]) for encoding in UNICODE),
        ("euc-jp", ["日本の首都は"]),
        ("gbk", ["中国的首都是"]),
        ("big5", ["台灣的首都是哪裡"]),
        ("euc-kr", ["한국의 수도는"]),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_the_encoding_is_detected(tmp_path, encoding, texts, end):
    for text in texts:
        assert prompts(tmp_path, (text.replace("\n", end or "\n") + end).encode(encoding)) == text.split("\n")


def test_only_a_guess_is_reported(tmp_path, capsys):
    prompts(tmp_path, "café".encode()), prompts(tmp_path, "café".encode("cp1252"), "cp1252")
    assert capsys.readouterr().err == ""
    prompts(tmp_path, "café".encode("cp1252"))
    assert "read as cp1252. If that is wrong, use --encoding" in capsys.readouterr().err


@pytest.mark.parametrize(
    "data",
    [
        gzip.compress(b"a prompt", mtime=0),
        bytes(range(256)),
        bytes(64),
        b"a long line with just one \0 in it",
        "Столица России это".encode("cp1251"),
        "日本の首都は".encode("utf-16")[:-1],
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_way_out(tmp_path, data):
    with refused(ExprcError, "bad-text", r"prompts\.txt.*--encoding"):
        prompts(tmp_path, data)


def test_the_encoding_can_be_named(tmp_path):
    assert prompts(tmp_path, "Zażółć".encode("cp1250"), "windows-1250") == ["Zażółć"]
    for encoding, code in (("utf-8", "bad-text"), ("klingon", "bad-option"), ("hex", "bad-option")):
        options = ["--prompts", str(tmp_path / "prompts.txt"), "--encoding", encoding]
        assert CliRunner().invoke(app, ["generate", str(tmp_path), *options]).exception.code == code


@pytest.mark.parametrize("data", [b"", b" \r\n\n", "\n".encode("utf-16")])
def test_a_file_without_prompts_is_refused(tmp_path, data):
    with refused(ExprcError, "empty-prompt"):
        prompts(tmp_path, data)
