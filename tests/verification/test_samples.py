import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnx_preflight import InputError
from onnx_preflight.cli import main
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
        ({"x": None, "audio": 1}, r"lacks the input x, and has audio; expected x: float32\[B, N"),
        ({"n": None}, r"lacks the input n; expected .* n: int64\[B\]"),
        ({"x": np.ones((2, 2, 3), "f")}, r"x is float32\[2, 2, 3\]; expected float32\[B, N\]"),
        ({"x": np.full((1, 3), 1e300)}, r"1e\+300, which float32 cannot hold"),
        ({"x": np.full((1, 3), 900, np.int16)}, "may need scaling"),
        ({"x": np.array([["a"]])}, r"x is <U1\[1, 1\]; expected float32"),
        ({"x": np.ones((1, 3), complex)}, "x is complex128"),
        ({"n": np.array([2.5])}, "2.5, which int64 cannot hold"),
        ({"n": np.array([np.nan])}, "nan, which int64 cannot hold"),
        ({"n": np.array([2**63], np.uint64)}, "9223372036854775808, which int64"),
    ],
)
def test_a_wrong_sample_says_what_was_expected(change, words):
    with pytest.raises(InputError, match=words):
        read_samples(sample(3) | change, parse(TEXT))


def model_of(inputs):
    return parse(f"g ({inputs}) => (int64 y) {{ y = Size(x) }}")


@pytest.mark.parametrize(
    ("declared", "given", "expected"),
    [
        ("float[N]", np.array([0.1, -np.inf, 1e-60]), np.array([0.1, -np.inf, 0], "f")),
        ("float16[N]", np.array([0.1], ">f4"), np.array([0.1], "f2")),
        ("bfloat16[N]", np.array([1.5]), np.array([1.5], ml_dtypes.bfloat16)),
        ("int64[N]", np.array([-7], np.int32), np.array([-7], np.int64)),
        ("int32[N]", np.array([-(2**31)], np.int64), np.array([-(2**31)], np.int32)),
        ("int64[N]", np.array([1.0, 0.0]), np.array([1, 0], np.int64)),
        ("bool[N]", np.array([1, 0]), np.array([True, False])),
        ("float[N]", np.array([1, 0], np.uint8), np.array([1, 0], "f")),
        ("float[B,N]", np.ones(3), np.ones((1, 3), "f")),
        ("float[B,1]", np.ones(3), np.ones((3, 1), "f")),
        ("float[1,1,T]", np.ones(3), np.ones((1, 1, 3), "f")),
        ("float[T,batch,F]", np.ones((5, 3)), np.ones((5, 1, 3), "f")),
        ("float[N]", np.ones((1, 3)), np.ones(3, "f")),
        ("int64[1]", np.array(16000), np.array([16000], np.int64)),
        ("float[B,N]", np.ones(0), np.ones((1, 0), "f")),
        ("float[2,3]", np.arange(6.0).reshape(3, 2).T, np.array([[0, 2, 4], [1, 3, 5]], "f")),
    ],
)
def test_an_array_is_converted_where_no_meaning_is_lost(tmp_path, declared, given, expected):
    np.save(tmp_path / "one.npy", given)
    np.savez(tmp_path / "unnamed.npz", given)
    np.savez(tmp_path / "other_name.npz", image=given)
    inputs = [*tmp_path.iterdir(), given, {"x": given}]
    found = read_samples(inputs, model_of(f"{declared} x"))
    assert len(found) == 5 and all(same_bits([each.feed()["x"]], [expected]) for each in found)


@pytest.mark.parametrize(
    ("declared", "given", "words"),
    [
        ("int32[N]", np.array([2**31]), "2147483648, which int32 cannot hold"),
        ("uint64[N]", np.array([-1]), "-1, which uint64 cannot hold"),
        ("bool[N]", np.array([2]), "2, which bool cannot hold"),
        ("float16[N]", np.array([-1e9], "f"), "which float16 cannot hold"),
        ("uint8[N]", np.array([0.5]), "0.5, which uint8 cannot hold"),
        ("float[B,3,H,W]", np.ones((8, 8, 3)), "channels are last"),
        ("float[B,H,W,3]", np.ones((1, 3, 8, 8)), "channels are first"),
        ("float[1,4]", np.ones((10, 4)), "stack of 10 samples"),
    ],
)
def test_otherwise_the_cause_is_named(declared, given, words):
    with pytest.raises(InputError, match=words):
        read_samples(given, model_of(f"{declared} x"))


def test_extra_arrays_are_noted_and_never_read(tmp_path):
    np.savez(tmp_path / "s.npz", **sample(3), label=np.array([{"cat"}], object))
    report = verify(parse(TEXT), parse(TEXT), inputs=tmp_path / "s.npz")
    assert (report.verdict, report.runs) == ("identical", 1)
    assert "ignored arrays that are no input: label" in report.notes


def test_npy_files_in_a_folder_are_samples_or_one_samples_inputs(tmp_path):
    np.save(tmp_path / "x.npy", np.ones(3))
    np.save(tmp_path / "n.npy", np.ones(1, int))
    assert [s.dims for s in read_samples(tmp_path, parse(TEXT))] == [{"B": 1, "N": 3}]
    assert [s.dims for s in read_samples(tmp_path, model_of("float[N] x"))] == [{"N": 1}, {"N": 3}]
    with pytest.raises(InputError, match="does not name its arrays"):
        read_samples(tmp_path / "x.npy", parse(TEXT))


def test_rewrite_takes_a_npy_for_the_one_input_that_is_not_set(tmp_path):
    source, clip = tmp_path / "m.onnx", tmp_path / "clip.npy"
    ir.save(parse(TEXT), source)
    np.save(clip, np.linspace(-1, 1, 7))
    flags = ["-o", str(tmp_path / "out.onnx"), "--set", "n=[3]", "--inputs", str(clip)]
    assert main(["rewrite", str(source), *flags]) == 0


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
