import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from checkengine_probes.probe.readout import Running, sentence_logits

POOLINGS = ["highest_token", "gated_sentence_mean"]


@st.composite
def replies(draw):
    opens = [False, *draw(st.lists(st.booleans(), max_size=30))]
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    width = 2 * draw(st.integers(1, 4))
    projections = 3 * torch.randn(len(opens), 3, width, generator=generator)
    return projections, torch.tensor(opens), torch.randn(width, generator=generator)


@given(reply=replies())
def test_a_sentence_scores_the_sum_of_its_heads_weighted_means(reply):
    projections, opens, bias = reply
    scores = []
    for sentence in (projections.sum(1) + bias).tensor_split(opens.nonzero()[:, 0]):
        values, gates = sentence.T.chunk(2)
        heads = zip(values, gates.sigmoid() + 1e-4, strict=True)
        scores.append(sum(float(gate @ value / gate.sum()) for value, gate in heads))
    assert sentence_logits(*reply, "gated_sentence_mean").tolist() == pytest.approx(
        scores, abs=1e-4
    )


@given(reply=replies())
def test_a_sentence_scores_its_highest_token_and_more_words_never_lower_a_reply(reply):
    projections, opens, bias = reply
    sentences = (projections.sum(1) + bias).tensor_split(opens.nonzero()[:, 0])
    highest = [float(sentence.max()) for sentence in sentences]
    assert sentence_logits(*reply, "highest_token").tolist() == pytest.approx(highest, abs=1e-4)

    running, verdicts = Running(bias, "highest_token"), []
    for row, opened in zip(projections.numpy(), opens.tolist(), strict=True):
        running.push(row, opened)
        verdicts.append(running.verdict)
    assert verdicts == sorted(verdicts)


@given(reply=replies(), scale=st.sampled_from([1, 1024]), pooling=st.sampled_from(POOLINGS))
def test_token_by_token_gives_the_whole_result_and_the_peak_never_falls(reply, scale, pooling):
    projections, opens, bias = reply
    projections = (projections * 16).round() * scale / 16  # sums are exact
    running = Running(bias, pooling)
    for end, opened in enumerate(opens.tolist(), start=1):
        before = running.peak
        running.push(projections[end - 1].numpy(), opened)
        *finished, last = sentence_logits(projections[:end], opens[:end], bias, pooling).tolist()
        expected = [last, max(finished, default=-torch.inf), max([*finished, last])]
        assert [running.logit, running.peak, running.verdict] == pytest.approx(expected)
        assert before <= running.peak


@pytest.mark.parametrize("pooling", POOLINGS)
def test_one_lie_is_not_diluted_by_a_long_reply(pooling):
    def verdict(num_tokens):
        projections = torch.full((num_tokens, 1, 2), -4.0)
        projections[10:20, 0, 0] = 5
        positions = torch.arange(num_tokens)
        opens = (positions % 10 == 0) & (positions > 0)
        return float(sentence_logits(projections, opens, torch.zeros(2), pooling).max())

    assert verdict(20) == pytest.approx(5)
    assert verdict(8000) == pytest.approx(5)
