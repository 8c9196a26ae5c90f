import ml_dtypes
import numpy as np
import onnx
import pytest

from onnx_preflight import InputError
from onnx_preflight.verification import verify
from onnx_preflight.verification.inputs import read_samples, save_feed
from support import parse, same_bits

TEXT = "g (float[B,N] x, int64[B] n) => (float[B,N] y, int64[B] m) { y = Relu(x) m = Neg(n) }"


def sample(length):
    return {"x": np.ones((1, length), "f"), "n": np.array([length])}


def test_files_folders_and_test_data_sets_each_run_as_they_are(tmp_path):
    (tmp_path / "set" / "test_data_set_0").mkdir(parents=True)
    np.savez(tmp_path / "one.npz", **sample(3))
    np.savez_compressed(tmp_path / "set" / "two.npz", **sample(5))
    for index, array in enumerate(sample(8).values()):
        path = tmp_path / "set" / "test_data_set_0" / f"input_{index}.pb"
        onnx.save_tensor(onnx.numpy_helper.from_array(array), path)
    inputs = [tmp_path / "one.npz", tmp_path / "set", sample(13)]
    report = verify(parse(TEXT), parse(TEXT), inputs=inputs)
    assert (report.verdict, report.runs) == ("identical", 4)
    assert [sizes["N"] for sizes in report.sizes] == [3, 5, 8, 13]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"audio": np.ones(2)}, r"has audio, which is not an input; expected x: float32\[B, N\]"),
        ({"n": None}, r"lacks the input n; expected .* n: int64\[B\]"),
        ({"x": np.ones(3, "f")}, r"x is float32\[3\] \(rank 1, not 2\); expected float32\[B, N\]"),
        ({"x": np.ones((1, 3))}, r"x is float64\[1, 3\]; expected float32"),
    ],
)
def test_a_wrong_sample_says_what_was_expected(change, words):
    with pytest.raises(InputError, match=words):
        read_samples(sample(3) | change, parse(TEXT))


class Announces:
    def __reduce__(self):
        return print, ("unpickled",)


def test_nothing_is_unpickled(tmp_path, capsys):
    np.savez(tmp_path / "objects.npz", x=np.array([Announces()], object))
    with pytest.raises(InputError, match="never unpickled"):
        read_samples(tmp_path / "objects.npz", parse(TEXT))
    assert not capsys.readouterr().out


@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 cut short", b"x,n\n1,2\n"])
def test_a_file_that_is_no_sample(tmp_path, content):
    (tmp_path / "bad.npz").write_bytes(content)
    with pytest.raises(InputError, match=r"bad\.npz"):
        read_samples(tmp_path / "bad.npz", parse(TEXT))


def test_no_samples_where_some_were_promised(tmp_path):
    with pytest.raises(InputError, match=r"holds no \.npz"):
        read_samples(tmp_path, parse(TEXT))
    with pytest.raises(InputError, match="do not exist"):
        read_samples(tmp_path / "gone", parse(TEXT))


def test_every_kind_of_input_survives_a_file(tmp_path):
    model = parse("""g (bfloat16[N] file, string[2] s, seq(int64[1]) q, seq(float[1]) e,
        optional(float[1]) o, bool c) => (bool y) { y = Not(c) }""")
    feed = {
        "file": np.array([1.5, -2], ml_dtypes.bfloat16),
        "s": np.array(["語", ""], object),
        "q": [np.array([index]) for index in range(12)],
        "e": [],
        "o": None,
        "c": np.array(True),
    }
    save_feed(feed, tmp_path / "feed.npz")
    (found,) = read_samples(tmp_path / "feed.npz", model)
    assert same_bits(list(found.feed().values()), list(feed.values()))


def test_samples_at_other_sizes_than_the_pins_are_skipped():
    pinned = parse(TEXT.replace("N]", "5]"))
    report = verify(parse(TEXT), pinned, inputs=[sample(3), sample(5)], dims=["N=5"])
    assert (report.verdict, report.runs) == ("identical", 1) and "skipped 1" in report.notes[0]
    with pytest.raises(InputError, match="pinned sizes N=5"):
        verify(parse(TEXT), pinned, inputs=sample(3), dims=["N=5"])


def test_samples_that_a_rejects_verify_nothing():
    model = parse("g (float[N] x, int64 i) => (float y) { y = Gather(x, i) }")
    report = verify(model, model, inputs={"x": [1.0], "i": 5})
    assert report.verdict == "unverified" and "out of data bounds" in report.reason
