"""Long prompts, weights, and prompt files."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sdgraph
from sdgraph.api.prompt_syntax import weighted_chunks, weighted_text
from sdgraph.host.text import decode
from sdgraph.jobs.prompt_file import clean_lines, parse_lines
from sdgraph.models import tokenizer
from tests import oracle, reference


def prompts_in(path):
    return [line.changes.item["prompt"] for line in parse_lines(clean_lines(path), path)]


LONG = reference.facts("sd1")["prompts"]["long"]


@pytest.mark.parametrize(
    "prompt, runs",
    [
        ("a (red:1.5) fox", [("a ", 1), ("red", 1.5), (" fox", 1)]),
        ("((a)) [b]", [("a", 1.21), (" ", 1), ("b", 1 / 1.1)]),
        ("(a (b:2) c:.5)", [("a ", 0.5), ("b", 1), (" c", 0.5)]),
        (r"\(a\) 3:2) ]", [("(a) 3:2) ]", 1)]),
        ("(open", [("open", 1.1)]),
        ("a BREAK b", [("a ", 1), (None, 1), (" b", 1)]),
    ],
)
def test_weights(prompt, runs):
    assert weighted_text(prompt) == [(text, pytest.approx(weight)) for text, weight in runs]


def test_a_full_chunk_ends_at_a_near_comma_and_loses_nothing():
    chunks = [[token for token, _ in chunk] for chunk in weighted_chunks(LONG, tokenizer.encode)]
    assert len(chunks) == 2 and chunks[0][-1:] == tokenizer.encode(",")
    assert chunks[0] + chunks[1] == tokenizer.encode(LONG)


@pytest.fixture(scope="module")
def pipe(checkpoint):
    return sdgraph.load(checkpoint("sd1"), reference.config("sd1"), device="cpu", use_graph=False)


def test_a_cut_prompt_is_announced(pipe, caplog):
    oracle.draw_ours(pipe, LONG, steps=1, prompt_syntax="a1111")
    assert "was cut" not in caplog.text
    oracle.draw_ours(pipe, LONG, steps=1)
    assert "was cut" in caplog.text


@torch.no_grad()
def test_chunks_and_weights_match_embeddings_built_by_hand(checkpoint, pipe):
    stock = oracle.pipeline("sd1", checkpoint("sd1"))
    first, second, empty = (stock.encode_prompt(text, "cpu", 1, False)[0] for text in ("a red fox", "snow", ""))
    weighted = first.clone()
    weighted[:, 2] *= 1.4
    embeds = torch.cat([weighted * first.mean() / weighted.mean(), second], 1)
    theirs = oracle.draw(stock, None, prompt_embeds=embeds, negative_prompt_embeds=empty.repeat(1, 2, 1))
    reference.assert_same_pictures(oracle.draw_ours(pipe, "a (red:1.4) fox BREAK snow", prompt_syntax="a1111"), theirs)


LINES = st.lists(st.text("abc ,é€“", max_size=12).map(lambda text: f"a {text}".strip()), min_size=1, max_size=5)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])


@given(LINES, ENCODINGS, st.sampled_from(["\n", "\r\n", "\r", "\n \n", " \r\n\r\n"]), st.booleans())
def test_prompt_files_as_people_save_them(tmp_path_factory, lines, encoding, newline, ends):
    path = tmp_path_factory.mktemp("prompts") / "prompts.txt"
    path.write_bytes((newline.join(lines) + newline * ends).encode(encoding))
    assert list(prompts_in(path)) == lines


@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufeff")))
def test_any_utf8_is_read_as_utf8(text):
    assert decode(text.encode()) == text


@pytest.mark.parametrize(
    "data, message",
    [
        (b"\x89PNG\r\n\x1a\nabcdefgh\0", "not a text"),
        (b"a\n" + b"x" * 10_001, "line 2"),
        ("a café".encode("utf-16-le"), "without a byte-order mark"),
        ("a café".encode("utf-16-be"), "without a byte-order mark"),
    ],
)
def test_bad_prompt_files(tmp_path, data, message):
    (tmp_path / "prompts.txt").write_bytes(data)
    with pytest.raises(sdgraph.InputError, match=message):
        list(prompts_in(tmp_path / "prompts.txt"))
