import platform

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from muster_workers.models.capabilities import Part
from muster_workers.models.hf.text import by_length
from muster_workers.models.pytorch import onednn
from muster_workers.models.pytorch.encoder import Encoded
from muster_workers.models.pytorch.likelihood import rolling


def parts_of(lengths):
    return [[each.length for each in part] for part in by_length([Encoded(None, length) for length in lengths])]


def test_one_long_text_does_not_pad_a_whole_batch():
    assert parts_of([500, 20, 19, 18]) == [[500], [20, 19, 18]]
    assert parts_of([60, 58, 55, 0]) == [[60, 58, 55, 0]]
    assert parts_of([20] * 16 + [19] * 16) == [[20] * 16 + [19] * 16]


@given(st.lists(st.integers(0, 512), min_size=1, max_size=64))
def test_cuts_keep_every_text_in_order_and_each_pays_for_its_call(lengths):
    lengths.sort(reverse=True)
    parts = parts_of(lengths)
    assert [length for part in parts for length in part] == lengths
    assert sum(max(part) * len(part) for part in parts) + 40 * (len(parts) - 1) <= max(lengths) * len(lengths)


@pytest.mark.parametrize("bias", [True, False])
def test_a_linear_layer_on_onednn_gives_the_matrix_product(bias, monkeypatch):
    torch.manual_seed(0)
    layer, tokens = torch.nn.Linear(512, 512, bias), torch.randn(3, 5, 512)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    onednn.use_for_linear_layers(model := torch.nn.Sequential(layer))
    assert model[0] is layer
    if platform.machine() == "x86_64":
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    onednn.use_for_linear_layers(model)
    assert (model[0] is not layer, model[0].weight is layer.weight) == (platform.machine() == "x86_64", True)
    for given_input in (tokens, tokens[:, 0], tokens.transpose(0, 1), tokens[0, 0], tokens[:0]):
        with torch.inference_mode():
            expected = given_input.double() @ layer.weight.double().T + (layer.bias if bias else 0)
            torch.testing.assert_close(model(given_input), expected.float())
    assert model(tokens).requires_grad


@given(st.lists(st.integers(-9, -1), max_size=2), st.integers(1, 60), st.integers(1, 12), st.integers(1, 9), st.data())
def test_windows_score_each_token_once_after_the_prefix_with_all_the_context_that_fits(
    prefix, length, room, parts, data
):
    stride = data.draw(st.integers(1, room))
    windows = rolling(prefix, range(length), room, stride)
    assert [token for each in windows for token in each.tokens[-each.scored :]] == list(range(not prefix, length))
    for each in windows:
        last = each.tokens[-1]
        assert each.tokens == [*prefix, *range(max(last - room, 0), last + 1)]
    assert all(each.scored <= stride for each in windows[1:])
    shared = [rolling(prefix, range(length), room, stride, Part(number, parts)) for number in range(parts)]
    assert [each for part in shared for each in part] == windows
    assert max(map(len, shared)) - min(map(len, shared)) <= 1
